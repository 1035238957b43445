"""Kinds of work that `check` times beside other devices, and that `tune` times with other sizes."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_Operands = list[Tensor]
_SAMPLE_SECONDS = 0.02


class Workload(NamedTuple):
    function: Callable[..., Tensor]
    operands: Callable[[int], _Operands]  # on the CPU, for a scale of 1 or 2
    flops: Callable[..., int] | None = (
        None  # without it, the operands' and the result's bytes count
    )

    def inputs(self, is_gpu: bool) -> _Operands:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return self.operands(2 if is_gpu else 1)

    def expected(self, operands: _Operands) -> Tensor:
        """In float32, which every CPU is quick in."""
        return self.function(
            *(operand.float() if operand.is_floating_point() else operand for operand in operands)
        )


def _product(m: int, k: int, n: int, dtype: torch.dtype = torch.float32) -> Workload:
    """As in a linear layer."""
    return Workload(
        functional.linear,
        lambda s: [torch.randn(m * s, k * s).to(dtype), torch.randn(n * s, k * s).to(dtype)],
        lambda a, b: 2 * a.numel() * len(b),
    )


def _table_and_rows(scale: int) -> _Operands:
    return [torch.randn(50_000 * scale, 64), torch.randint(50_000 * scale, (100_000 * scale,))]


WORKLOADS = {
    "add, large": Workload(torch.add, lambda s: list(torch.randn(2, 2048 * s, 4096))),
    "gelu, middling": Workload(functional.gelu, lambda s: [torch.randn(256 * s, 1024)]),
    "add a row": Workload(torch.add, lambda s: [torch.randn(1024 * s, 768), torch.randn(768)]),
    "sum of rows": Workload(lambda x: x.sum(1), lambda s: [torch.randn(2048 * s, 2048)]),
    "softmax": Workload(lambda x: x.softmax(1), lambda s: [torch.randn(2048 * s, 1000)]),
    "product, square": _product(1024, 1024, 1024),
    "product, wide": _product(400, 768, 3072),
    "product, tall": _product(4000, 384, 320),
    "product, bfloat16": _product(1024, 1024, 1024, torch.bfloat16),
    "product, one row": Workload(
        functional.linear, lambda s: [torch.randn(1, 2048 * s), torch.randn(4096, 2048 * s)]
    ),
    "weight's gradient": Workload(
        lambda a, b: a.t() @ b,
        lambda s: [torch.randn(2000 * s, 768), torch.randn(2000 * s, 768)],
        lambda a, b: 2 * a.numel() * b.shape[1],
    ),
    "convolution": Workload(
        lambda x, weight: functional.conv2d(x, weight, padding=1),
        lambda s: [torch.randn(8 * s, 128, 28, 28), torch.randn(128, 128, 3, 3)],
        lambda x, weight: 2 * x.numel() * weight[0].numel(),
    ),
    "attention": Workload(
        functional.scaled_dot_product_attention,
        lambda s: list(torch.randn(3, s, 8, 700 * s, 64)),
        lambda query, key, _: 4 * query.numel() * key.shape[2],
    ),
    "gather rows": Workload(lambda table, rows: table[rows], _table_and_rows),
    "add to rows": Workload(
        lambda table, rows, values: table.index_add(0, rows, values),
        lambda s: [*_table_and_rows(s), torch.randn(100_000 * s, 64)],
    ),
}


def disagreement(result: Tensor, expected: Tensor) -> str:
    """Empty if the difference is no more than rounding explains."""
    limit = max(2 * torch.finfo(result.dtype).eps, 1e-4) * expected.abs().max().item()
    error = (result.cpu().float() - expected).abs().max().item()
    return (
        ""
        if error <= limit
        else f"differs from the CPU by {error:.3g}, where {limit:.3g} is allowed"
    )


def seconds_for(call: Callable[[], object], device: torch.device, samples: int) -> float:
    """The best of several samples, each of enough calls that waiting for the device does not count."""
    synchronize = torch.get_device_module(device).synchronize

    def sample(calls: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize(device)
        return (time.perf_counter() - start) / calls

    first = sample(1)
    if first > samples * _SAMPLE_SECONDS * 10:
        return first
    calls = max(int(_SAMPLE_SECONDS / sample(1)), 1)
    return min(sample(calls) for _ in range(samples))
