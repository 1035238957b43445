"""Matmuls straight from block-scaled weights, against the CPU's matmuls of the decoded ones."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from custom_gate.suite import Case, Unit

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def units() -> Iterator[Unit]:
    if "torch_custom" not in sys.modules:  # no other device has these ops
        return
    for format in sys.modules["torch_custom"].quant.FORMATS:
        for dtype in _DTYPES if format == "mxfp4" else _DTYPES[:1]:
            for name, cases in (("linear", _linear), ("matmul_nt", _grouped)):
                in_ci = (name, format, dtype) == ("linear", "hif4", torch.float32)
                made = partial(cases, format, dtype)
                yield Unit(f"{name}.{format}", dtype, "quantization", made, in_ci=in_ci)


def _weights(format: str, *shape: int, **options: Any) -> Any:
    uneven = torch.randn(shape) * torch.randint(-8, -3, shape).float().exp2()
    return sys.modules["torch_custom"].quant.quantize(uneven, format, **options)


def _with_gradient(
    product: Any, w: Any, x: Tensor, other: Tensor, gradient: Tensor
) -> list[Tensor]:
    if x.is_cpu:
        wide = torch.promote_types(x.dtype, torch.float32)
        other = other.to(wide) if other.is_floating_point() else other
        y = product(x.to(wide), w.dequantize().to(wide), other).to(x.dtype)
    else:
        y = product(x, w.to(x.device), other)
    return [y, *torch.autograd.grad(y, x, gradient)]


def _linear(format: str, dtype: torch.dtype) -> Iterator[Case]:
    weights = [_weights(format, n, k) for n, k in ((1, 1), (70, 33), (301, 835))]
    if format == "mxfp4":
        weights.append(_weights(format, 21, 500, block_size=96))
    for w in weights:
        n, k = w.shape
        for m in (1, 7, 53):
            x, bias, gradient = (torch.randn(shape).to(dtype) for shape in ((m, k), (n,), (m, n)))
            function = partial(_with_gradient, functional.linear, w)
            yield Case(function, (x.requires_grad_(), bias, gradient))


def _matmul_nt(x: Tensor, w: Any, ends: Tensor) -> Tensor:
    if not x.is_cpu:
        product: Tensor = sys.modules["torch_custom"].grouped.matmul_nt(x, w, ends)
        return product
    *groups, rest = x.tensor_split(ends.tolist())
    products = [rows @ matrix.T for rows, matrix in zip(groups, w, strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), w.shape[1])])


def _grouped(format: str, dtype: torch.dtype) -> Iterator[Case]:
    for n, k in ((3, 5), (270, 419)):
        function = partial(_with_gradient, _matmul_nt, _weights(format, 4, n, k))
        for ends in ([0, 0, 0, 0], [1, 1, 60, 67], [0, 0, 0, 70]):
            x, gradient = (torch.randn(70, width).to(dtype) for width in (k, n))
            yield Case(function, (x.requires_grad_(), torch.tensor(ends).int(), gradient))
