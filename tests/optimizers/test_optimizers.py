"""Optimizers, mixed precision and the profiler."""

import math
from functools import partial

import pytest
import torch
from torch import nn, optim

from agreement import agree, noise
from torch_custom import readback
from torch_custom._patches.pytorch import optimizer_default

X = noise((9, 21), torch.float32)


def trained(optimizer, **options):
    def run(x):
        parameters = [nn.Parameter(x.clone()), nn.Parameter(x.T[::2].clone())]
        steps = optimizer(parameters, lr=0.1, **options)
        for step in range(3):
            for parameter in parameters:
                parameter.grad = parameter.detach() * parameter.detach() - step
            steps.step()
        return [parameter.detach() for parameter in parameters]

    return run


@pytest.mark.parametrize(
    "optimizer, options",
    [
        pytest.param(optim.AdamW, {}, marks=pytest.mark.kernels),
        (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
        (optim.Adam, {"betas": (0.0, 0.5)}),
        (optim.SGD, {"weight_decay": 0.1}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (optim.SGD, {"momentum": 0.5, "dampening": 0.2}),
        (optim.Adagrad, {"lr_decay": 0.3, "weight_decay": 0.1}),
    ],
)
@pytest.mark.parametrize("fused", [True, None])
def test_fused_optimizers(optimizer, options, fused):
    oracle = trained(optimizer, **options)
    agree(trained(optimizer, fused=fused, **options), X, oracle=oracle, rtol=1e-5, atol=1e-5)


def with_gradients(device="custom", count=3):
    parameters = [nn.Parameter(X.to(device, copy=True)) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = parameter.detach() / 2
    return parameters


@pytest.mark.parametrize("optimizer", [optim.Adam, optim.AdamW, partial(optim.SGD, momentum=0.9)])
def test_a_default_step_is_one_planned_op_while_a_schedule_changes_its_numbers(optimizer):
    def run(device):
        parameters = with_gradients(device)
        steps = optimizer(parameters, lr=0.1)
        schedule = optim.lr_scheduler.OneCycleLR(steps, 0.1, total_steps=10)
        for _ in range(6):
            with readback.track() as seen:
                steps.step()
            schedule.step()
        return parameters, steps.state_dict()["state"], seen

    *results, seen = run("custom")
    assert (seen.hits, seen.misses, seen.uploads) == (1, 0, 0) and seen.launches == 1
    assert all(state["step"].is_cpu for state in results[1].values() if "step" in state)
    torch.testing.assert_close(results, list(run("cpu")[:2]), check_device=False)


@pytest.mark.parametrize("optimizer", [optim.Adam, partial(optim.SGD, lr=0.1, momentum=0.9)])
def test_a_default_step_leaves_to_pytorch_what_does_not_fuse(optimizer):
    def run(x):
        plain, narrow, late, expanded = (x.clone(), x.bfloat16(), x.clone(), x.clone())
        tensors = [plain, narrow, x.cpu().clone(), torch.complex(x, x), late]
        groups = [[nn.Parameter(tensor) for tensor in tensors], [nn.Parameter(expanded)]]
        steps = optimizer([{"params": group} for group in groups])
        for step in range(3):
            for parameter in groups[0] if step else groups[0][:-1]:
                parameter.grad = parameter.detach() / 2
            groups[1][0].grad = x[0].expand_as(x)
            steps.step()
        return [parameter.detach().to(x.device) for group in groups for parameter in group]

    torch.testing.assert_close(run(X.custom()), run(X), check_device=False)


def test_a_backward_pass_notices_a_default_step():
    [parameter] = with_gradients(count=1)
    loss = parameter.square().sum()
    optim.Adam([parameter]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("optimizer", [optim.AdamW, optim.RMSprop])
def test_foreach_optimizers(optimizer):
    agree(trained(optimizer, foreach=True), X, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "name, options",
    [
        pytest.param("Adam", {"fused": True, "amsgrad": True}, marks=pytest.mark.kernels),
        pytest.param("SGD", {"momentum": 0.9}, marks=pytest.mark.kernels),
        *(
            (name, {})
            for name in ["Adam", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop"]
        ),
    ],
)
def test_many_parameters_share_launches(name, options, monkeypatch):
    monkeypatch.setattr(optimizer_default, "_MAX_GROUP_BYTES", 3000)

    def run(device):
        parameters = [nn.Parameter(noise((n + 1,), torch.float32, n).to(device)) for n in range(48)]
        optimizer = getattr(optim, name)(parameters, lr=0.1, **options)
        for step in range(3):
            for number, parameter in enumerate(parameters):  # so that their step counts differ
                parameter.grad = parameter.detach() / 2 if step or number % 3 else None
            with readback.track() as seen:
                optimizer.step()
        return parameters, seen.launches

    parameters, launches = run("custom")
    torch.testing.assert_close(parameters, run("cpu")[0], check_device=False)
    assert launches <= (12 if name in ("Adam", "SGD") else 2 * len(parameters))


def test_a_parameter_that_is_listed_twice_steps_twice():
    def run(x):
        torch._fused_sgd_(
            [x, x], [x + 1, x + 2], [], weight_decay=0.5, momentum=0, lr=0.1, dampening=0,
            nesterov=False, maximize=False, is_first_step=False,
        )  # fmt: skip

    agree(run, X, rtol=1e-6, atol=1e-6)


def test_a_default_step_holds_temporaries_for_few_parameters_at_a_time():
    parameters = [nn.Parameter(torch.ones(1 << 18, device="custom")) for _ in range(40)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = optim.Adagrad(parameters)
    torch.custom.reset_peak_memory_stats()
    before = torch.custom.memory_allocated()
    optimizer.step()
    assert torch.custom.max_memory_allocated() - before <= 12 << 20


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.kernels)])
def test_grad_scaler_skips_overflows_and_adapts(fused):
    def run(x):
        parameter = nn.Parameter(x.clone())
        optimizer = optim.SGD([parameter], lr=0.5, fused=fused)
        scaler, scales = torch.amp.GradScaler(x.device.type, init_scale=8, growth_interval=2), []
        for factor in (1, math.inf, 2, 3, math.nan, 4):
            optimizer.zero_grad()
            scaler.scale((parameter * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return parameter.detach(), scales

    assert agree(run, X, rtol=1e-6, atol=1e-6)[1] == [8, 4, 4, 8, 4, 4]
