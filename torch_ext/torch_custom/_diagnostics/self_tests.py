"""Small computations whose results show whether a device and its compiler can be trusted."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_custom import quant, readback
from torch_custom.grouped import matmul_nt

_EPSILON = 2.0**-23


class SelfTest(NamedTuple):
    """`function` takes a 96 x 160 matrix of float32, and runs on the CPU too."""

    function: Callable[[Tensor], Tensor]
    tolerance: float = 0  # relative to each element of the result
    spread: float = 0  # relative to its largest
    needs: str = ""  # a property of the device, without which the test says nothing

    def run(self, device: torch.device) -> None:
        x = 3 * torch.randn(96, 160, generator=torch.Generator().manual_seed(0))
        with readback.strict():
            result = self.function(x.to(device))
        expected = self.function(x)
        spread = self.spread and self.spread * expected.abs().max().item()
        torch.testing.assert_close(
            result.cpu(), expected, rtol=self.tolerance, atol=spread, equal_nan=True
        )


def _integers(x: Tensor) -> Tensor:
    return x.view(torch.int32).long()


def _rows(x: Tensor) -> Tensor:
    return _integers(x[:, 0]) % 20


def _special_values(x: Tensor) -> Tensor:
    a = x.new_tensor([0, -0.0, 1, -2, 3e38, torch.inf, -torch.inf, torch.nan])
    return torch.stack([join(a, a[:, None]) for join in (torch.add, torch.div, torch.maximum)])


def _refused_write(x: Tensor) -> Tensor:
    table = x.clone()
    try:
        table[_rows(x) + 80] = 0
    except IndexError:
        return x if x.is_cpu else table  # the CPU writes up to the bad index
    raise AssertionError("an index that is out of range raised nothing")


def _attention_and_gradient(x: Tensor) -> Tensor:
    heads = (x / 3).view(1, 3, 80, 64).requires_grad_()
    result = functional.scaled_dot_product_attention(heads, heads.flip(1), heads, is_causal=True)
    return torch.cat([result.detach(), *torch.autograd.grad(result, heads, heads.detach())])


def _product(dtype: torch.dtype) -> SelfTest:
    return SelfTest(lambda x: x.to(dtype) @ x.to(dtype).t(), spread=4 * torch.finfo(dtype).eps)


def _grouped(x: Tensor) -> Tensor:
    ends = torch.tensor([50, 50, 96], dtype=torch.int32, device=x.device)
    return matmul_nt(x, x.view(3, 32, 160), ends)


SELF_TESTS = {
    "transfers": SelfTest(lambda x: x.cpu().pin_memory().to(x.device, non_blocking=True).t()),
    "sums and products round once each": SelfTest(lambda x: x * x.flip(0) + x),
    "division": SelfTest(lambda x: x / x.flip(0)),
    "truncating division": SelfTest(lambda x: (x.ceil() * 287).div(41, rounding_mode="trunc")),
    "square root": SelfTest(lambda x: x.abs().sqrt(), 4 * _EPSILON),
    "subnormals": SelfTest(lambda x: x * 2.0**-70 * 2.0**-70, needs="keeps_subnormals"),
    "infinities and NaN": SelfTest(_special_values),
    "exp, log, sin, tanh and erf": SelfTest(
        lambda x: torch.stack([x.exp(), x.abs().log(), (x * 100).sin(), x.tanh(), x.erf()]),
        17 * _EPSILON,  # OpenCL allows erf 16 places
    ),
    "casts to float16": SelfTest(lambda x: (x * x * x * x * x * x).half()),
    "casts to bfloat16": SelfTest(lambda x: x.bfloat16()),
    "64-bit integers": SelfTest(lambda x: _integers(x) * _integers(x).flip(0) // 1_000_003),
    "float64": SelfTest(lambda x: x.double() / x.double().flip(0), needs="has_float64"),
    "sum": SelfTest(lambda x: x.abs().sum(), 8 * _EPSILON),
    "running total": SelfTest(lambda x: x.abs().flatten().cumsum(0), 2 * _EPSILON),
    "sort": SelfTest(lambda x: x.flatten().sort(stable=True).indices),
    "gather": SelfTest(lambda x: x[_rows(x)]),
    "scatter with repeated indices": SelfTest(lambda x: x.round().index_add(0, _rows(x), x.ceil())),
    "a bad index writes nothing": SelfTest(_refused_write),
    "float32 product": _product(torch.float32),
    "bfloat16 product": _product(torch.bfloat16),
    "float16 product": _product(torch.float16),
    "grouped product": SelfTest(_grouped, spread=8 * _EPSILON),
    "attention and its gradient": SelfTest(_attention_and_gradient, spread=1e-5),
    "QR factorisation": SelfTest(lambda x: torch.linalg.qr(x[:, :40]).R, spread=1e-5),
    "mxfp4": SelfTest(lambda x: quant.quantize(x, "mxfp4").dequantize()),
    "nvfp4": SelfTest(lambda x: quant.quantize(x, "nvfp4").dequantize()),
}
