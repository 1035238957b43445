"""Rounding, and the divisions that round."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core.assertions import require_none
from torch_custom.ops.pointwise._elementwise import (
    INTEGER_KINDS,
    Operand,
    PointwiseSpec,
    compute,
    register,
)


def _check_divisor(operands: Sequence[Operand], dtype: torch.dtype) -> None:
    dividend, divisor = operands
    if dtype.is_floating_point or (isinstance(dividend, Tensor) and not dividend.numel()):
        return
    if isinstance(divisor, Tensor) and not divisor.is_cpu:
        require_none(
            "an integer division", divisor.to(dtype) == 0, RuntimeError, "ZeroDivisionError"
        )
    elif int(divisor.real) % 2 ** (8 * dtype.itemsize) == 0:
        raise RuntimeError("ZeroDivisionError")


def _division(
    integers: str, floats: str, inputs: str = "a b", on_vectors: bool = False
) -> PointwiseSpec:
    expressions = {INTEGER_KINDS: integers, "float": floats}
    return PointwiseSpec(expressions, inputs=inputs, check=_check_divisor, on_vectors=on_vectors)


def _rounding(function: str) -> PointwiseSpec:
    expressions = {INTEGER_KINDS: "a", "float": f"{function}(a)"}
    return PointwiseSpec(expressions, inputs="a", casts_out=False)


TABLE = [
    ("floor.out", _rounding("floor")),
    ("ceil.out", _rounding("ceil")),
    ("trunc.out", _rounding("trunc")),
    ("round.out", _rounding("rint")),
    (
        "frac.out",
        PointwiseSpec("a - trunc(a)", "float", inputs="a", casts_out=False),
    ),
    ("fmod.Tensor_out", _division("truncated_remainder(a, b)", "fmod(a, b)", on_vectors=True)),
    (
        "remainder.Tensor_out remainder.Scalar_Tensor",
        _division("floored_remainder(a, b)", "floored_remainder(a, b)", on_vectors=True),
    ),
    ("gcd.out", PointwiseSpec("common_divisor(a, b)", INTEGER_KINDS)),
    ("lcm.out", PointwiseSpec("common_multiple(a, b)", INTEGER_KINDS)),
]
for _names, _spec in TABLE:
    register(_names, _spec)

# By rounding mode, and by whether the divisor is one number, which the CPU does not round first.
QUOTIENTS = {
    ("floor", False): _division(
        "floored_quotient(a, b)", "floored_quotient(a, b)", on_vectors=True
    ),
    ("floor", True): _division(
        "floored_quotient(a, b)", "wide_floored_quotient(a, b)", "a b:wide", on_vectors=True
    ),
    ("trunc", False): _division("truncated_quotient(a, b)", "trunc(stored(divide(a, b)))"),
    ("trunc", True): _division("truncated_quotient(a, b)", "trunc(divide(a, b))", "a b:wide"),
}
_TO_DECIMALS = PointwiseSpec(
    "QUOTIENT(rint(a * b), b)", "float", inputs="a b:setting", casts_out=False
)
_TO_TENS = PointwiseSpec("rint(QUOTIENT(a, b)) * b", "float", inputs="a b:setting", casts_out=False)


@kernel("div.out_mode")
def div(self: Operand, other: Operand, *, rounding_mode: str | None, out: Tensor | None) -> Tensor:
    if rounding_mode is None:
        return torch.div(self, other, out=out)  # type: ignore[arg-type]
    if rounding_mode not in ("floor", "trunc"):
        raise RuntimeError(
            f"div expected rounding_mode to be one of None, 'trunc', or 'floor' but found {rounding_mode!r}"
        )
    is_number = not isinstance(other, Tensor) or other.numel() == 1
    return compute("div", QUOTIENTS[rounding_mode, is_number], [self, other], out)


@kernel("floor_divide", "floor_divide.out", in_place=("floor_divide_.Tensor",))
def floor_divide(self: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    return div(self, other, rounding_mode="floor", out=out)


@kernel("round.decimals_out")
def round_(self: Tensor, *, decimals: int, out: Tensor) -> Tensor:
    if decimals == 0:
        return torch.round(self, out=out)
    scale = float(f"1e{abs(decimals)}")
    return compute("round", _TO_DECIMALS if decimals > 0 else _TO_TENS, [self, scale], out)
