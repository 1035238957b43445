"""Trains a small recommender on the custom device, then makes two mistakes that it catches."""

import numpy
import torch
from torch import nn

from torch_custom import readback  # importing torch_custom registers the device

DEVICE = "custom"
USERS, ITEMS, RATINGS, WIDTH = 2000, 1000, 200_000, 16


class Recommender(nn.Module):
    """Predicts a rating as the product of a user's and an item's vector."""

    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(USERS, WIDTH)
        self.items = nn.Parameter(torch.randn(ITEMS, WIDTH) / 4)
        nn.init.normal_(self.users.weight, std=0.25)

    def forward(self, users, items):
        return (self.users(users) * self.items[items]).sum(1)


def made_up_ratings():
    users, items = torch.randint(USERS, (RATINGS,)), torch.randint(ITEMS, (RATINGS,))
    tastes, traits = torch.randn(USERS, 3), torch.randn(ITEMS, 3)
    return users, items, (tastes[users] * traits[items]).sum(1)


def train(model, users, items, ratings):
    optimizer = torch.optim.SGD(model.parameters(), lr=100, momentum=0.8)
    for step in range(41):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(users, items), ratings)
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"  step {step:2}: loss {loss.item():.4f}")


@torch.library.custom_op("demo::median", mutates_args=())
def numpy_median(values: torch.Tensor) -> torch.Tensor:
    """An op that quietly does its work on the host."""
    return values.new_tensor(numpy.median(values.cpu().numpy()))


def main():
    torch.manual_seed(0)
    print(f"Training on {DEVICE}: {torch.custom.get_device_name()}")
    model = Recommender().to(DEVICE)
    users, items, ratings = (tensor.to(DEVICE) for tensor in made_up_ratings())
    with readback.track() as tracker:
        train(model, users, items, ratings)
    print(f"  {tracker.launches} kernel launches, {tracker.fallbacks.total()} host fallbacks")

    print("\nWriting to an item that does not exist:")
    popularity = torch.zeros(ITEMS, device=DEVICE).index_add_(0, items, torch.ones_like(ratings))
    try:
        popularity[torch.tensor([3, ITEMS + 7], device=DEVICE)] = 0
    except IndexError as error:
        print(f"  IndexError: {error}")
    print(f"  Nothing was written: all {popularity.sum().item():.0f} ratings are still counted.")

    print("\nCalling an op that works on the host, under readback.strict():")
    try:
        with readback.strict():
            numpy_median(popularity)
    except readback.FallbackError as error:
        print(f"  FallbackError: {error}")


if __name__ == "__main__":
    main()
