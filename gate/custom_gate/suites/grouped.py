"""Grouped matmuls against float64, forward and backward."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from custom_gate.suite import Case, Unit

# The most by which a value may differ, relative to max(1, |reference|), by the result's dtype.
LIMITS = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 4e-2}
_FAMILY = "matrix products"
_ANY_SHAPES = [  # the rows of each expert, K and N
    ([1], 1, 1),
    ([0, 0, 0], 5, 3),
    ([3, 0, 1, 0], 7, 13),
    ([0, 2], 0, 4),
    ([1, 401, 0, 6], 33, 67),
    ([17] * 8, 400, 270),
]
_ALIGNED_SHAPES = [([8, 0, 24, 0], 16, 8), ([8, 400, 16], 72, 136)]  # the CPU's op takes no others


def units() -> Iterator[Unit]:
    for dtype in LIMITS:
        yield Unit("_grouped_mm", dtype, _FAMILY, partial(_aten_cases, dtype))
        if grouped := sys.modules.get("torch_custom.grouped"):  # other backends lack it
            for strategy in ("simple", "tiled"):
                both_passes = partial(_matmul_nt, grouped.matmul_nt, grouped.matmul_nt_backward)
                cases = partial(_cases, partial(both_passes, strategy), _ANY_SHAPES, dtype)
                yield Unit(f"matmul_nt.{strategy}", dtype, _FAMILY, cases)


def _aten_cases(dtype: torch.dtype) -> Iterator[Case]:
    for function in (_by_rows, _by_columns):
        yield from _cases(function, _ALIGNED_SHAPES, dtype)


def _matmul_nt(
    forward: Callable[..., Tensor],
    backward: Callable[..., tuple[Tensor, Tensor]],
    strategy: str,
    *operands: Tensor,
) -> tuple[Tensor, ...]:
    x, w, _, ends = operands
    return forward(x, w, ends, strategy=strategy), *backward(*operands, strategy=strategy)


def _by_rows(x: Tensor, w: Tensor, grad: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    """2-D by 3-D. Its gradients take the forms 2-D by 3-D and 2-D by 2-D."""
    out = torch._grouped_mm(x.requires_grad_(), w.requires_grad_().mT, ends)
    return out, *torch.autograd.grad(out, (x, w), grad)


def _by_columns(x: Tensor, w: Tensor, grad: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    """The same product transposed, so 3-D by 2-D."""
    out = torch._grouped_mm(w.requires_grad_(), x.requires_grad_().T, ends).T
    return out, *torch.autograd.grad(out, (x, w), grad)


def _cases(
    function: Callable[..., tuple[Tensor, ...]],
    shapes: list[tuple[list[int], int, int]],
    dtype: torch.dtype,
) -> Iterator[Case]:
    for rows, k, n in shapes:
        x, grad = torch.randn(sum(rows), k).to(dtype), (torch.randn(sum(rows), n) / 4).to(dtype)
        w = (torch.randn(len(rows), n, k) / max(k, 1) ** 0.5).to(dtype)
        ends = torch.tensor(rows).cumsum(0).int()
        checked = partial(_checked, function, _references(x, w, grad, ends))
        yield Case(checked, (x, w, grad, ends), transfers=True)
        if shapes is _ANY_SHAPES:
            spread = (torch.stack([tensor, tensor], -1)[..., 0] for tensor in (x, w, grad, ends))
            yield Case(checked, tuple(spread), transfers=True)


def _references(x: Tensor, w: Tensor, grad: Tensor, ends: Tensor) -> dict[str, Tensor]:
    x, w, grad = x.double(), w.double(), grad.double()
    groups = list(enumerate(slice(*bounds) for bounds in pairwise([0, *ends.tolist()])))
    return {
        "the result": torch.cat([x[rows] @ w[expert].T for expert, rows in groups]),
        "dx": torch.cat([grad[rows] @ w[expert] for expert, rows in groups]),
        "dw": torch.stack([grad[rows].T @ x[rows] for _, rows in groups]),
    }


def _checked(
    function: Callable[..., tuple[Tensor, ...]], references: dict[str, Tensor], *operands: Tensor
) -> list[torch.dtype]:
    """Raises if a result is off. The dtypes that it returns must then be the CPU's."""
    torch.full_like(operands[1], torch.nan, dtype=torch.float32)  # dirty memory, to be reused
    results = [
        output.detach().cpu() for output in function(*(operand.detach() for operand in operands))
    ]
    for (name, reference), result in zip(references.items(), results, strict=True):
        if result.shape != reference.shape:
            raise AssertionError(f"{name} has shape {list(result.shape)}")
        errors = (result.double() - reference).abs() / reference.abs().clamp(min=1)
        if not (errors <= LIMITS[result.dtype]).all():
            raise AssertionError(
                f"{name} is off by {errors.max():.3g}, over {LIMITS[result.dtype]}"
            )
    return [result.dtype for result in results]
