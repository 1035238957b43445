"""Fits an exact Gaussian process with gpytorch, with host fallbacks forbidden, and plots it.

Needs gpytorch and matplotlib.
"""

import argparse
from pathlib import Path

import gpytorch
import torch
from matplotlib.figure import Figure

from torch_custom import readback

DEVICE = "custom"
NOISE = 0.2


class Regression(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        self.covariance = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.covariance(x))


def truth(x):
    return torch.sin(3 * x) + x / 2


def fit(x, y, steps):
    model = Regression(x, y).to(DEVICE)
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        loss = -evidence(model(x), y)
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step:3}: loss {loss.item():.3f}")
    return model.eval()


def plot(path, observed, grid, mean, band):
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*observed, ".", color="0.5", markersize=3, label="observations")
    axes.plot(grid, truth(grid), "k--", linewidth=1, label="true function")
    axes.plot(grid, mean, label="posterior mean")
    axes.fill_between(grid, *band, alpha=0.25, label="two standard deviations")
    axes.set(xlabel="x", ylabel="y", title="An exact Gaussian process, fitted on the custom device")
    axes.legend(loc="upper left")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=400)
    parser.add_argument("--steps", type=int, default=81)
    parser.add_argument("--plot", type=Path, default=Path("gaussian_process.png"))
    options = parser.parse_args()

    torch.manual_seed(0)
    x = 5 * torch.rand(options.points) - 3
    x += x > 0  # leaves a gap, where the model should be unsure
    y = truth(x) + NOISE * torch.randn_like(x)
    grid = torch.linspace(-3.5, 3.5, 281)
    with readback.strict():
        model = fit(x.to(DEVICE), y.to(DEVICE), options.steps)
        with torch.no_grad():
            posterior = model(grid.to(DEVICE))
            mean, band = (
                posterior.mean.cpu(),
                [bound.cpu() for bound in posterior.confidence_region()],
            )

    error = (mean - truth(grid))[grid.abs() < 3].square().mean().sqrt()
    print(f"learnt noise: {model.likelihood.noise.sqrt().item():.3f} (true: {NOISE})")
    print(f"root mean square error: {error:.3f}")
    plot(options.plot, (x, y), grid, mean, band)
    print(f"wrote {options.plot}")


if __name__ == "__main__":
    main()
