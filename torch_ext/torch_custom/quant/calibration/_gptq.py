"""Chooses a weight's scales and codes so that its layer's outputs change least.

Codes follow GPTQ (Frantar et al., arXiv 2210.17323): inputs are rounded one after another, and those
that remain make up for each error. Scales are fixed beforehand, which lets the strongest inputs go first.
"""

from functools import cache

import torch
from torch import Tensor

from custom_backend.formats import Format
from torch_custom.quant.tensors import _reference, _slicing
from torch_custom.quant.tensors._ops import Parts
from torch_custom.quant.tensors._packing import packed, padded
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor, quantize

_DAMPING = 0.01  # of the inputs' mean energy, added to each one's
_BATCH = 32  # inputs whose errors are passed on in one matmul
# A block's scale is tried as if its values were this many times as large.
_STRETCHES = {
    "mx": (1, 2, 0.5),
    "nvfp4": (1, 0.85, 0.92, 1.08, 1.17, 1.27, 1.38, 1.5),
    "hif4": (1, 0.8, 0.9, 1.12, 1.25),
}


@cache
def _levels_of(format: Format) -> tuple[tuple[float, ...], tuple[int, ...]]:
    """The finite values in order, and their codes."""
    values = enumerate(_reference.code_values(format)[: 1 << format.bits])
    codes = {value: code for code, value in reversed(list(values)) if abs(value) <= format.largest}
    return tuple(sorted(codes)), tuple(codes[value] for value in sorted(codes))


class _Grid:
    """The values that an element can take."""

    def __init__(self, format: Format, device: torch.device) -> None:
        values, codes = _levels_of(format)
        self.format = format
        self.values = torch.tensor(values, dtype=torch.float32, device=device)
        self.codes = torch.tensor(codes, dtype=torch.uint8, device=device)
        self.code_of_one = codes[values.index(1)]
        self.borders = (self.values[1:] + self.values[:-1]) / 2

    def nearest(self, weights: Tensor, factors: Tensor) -> Tensor:
        return self.values.take(torch.bucketize(weights / factors, self.borders)) * factors

    def elements(self, weights: Tensor, factors: Tensor) -> Tensor:
        codes = self.codes.take(torch.bucketize((weights / factors).contiguous(), self.borders))
        return packed(codes) if self.format.bits == 4 else codes

    def factors(self, like: Parts, scales: Tensor) -> Tensor:
        """What the scales multiply each element by."""
        byte = self.code_of_one * (0x11 if self.format.bits == 4 else 1)
        ones = like._replace(elements=torch.full_like(like.elements, byte), block_scales=scales)
        return ScaledTensor._of(ones).dequantize()


def refined(weight: Tensor, rounded: ScaledTensor, moments: Tensor | None) -> ScaledTensor:
    """In the layout of `rounded`. `moments` sums x x^T over the inputs x of each matrix of `weight`."""
    parts = rounded._parts
    if weight.dim() == 2:
        return ScaledTensor._of(_refined(weight.float(), parts, moments), rounded.dtype)
    experts = [
        _refined(matrix.float(), _slicing.sliced(parts, e), None if moments is None else moments[e])
        for e, matrix in enumerate(weight)
    ]
    elements = torch.stack([expert.elements for expert in experts])
    scales = torch.stack([expert.block_scales for expert in experts])
    return ScaledTensor._of(parts._replace(elements=elements, block_scales=scales), rounded.dtype)


def _refined(weight: Tensor, like: Parts, moments: Tensor | None) -> Parts:
    grid = _Grid(like.format, weight.device)
    if moments is None or not moments.any():
        moments, hessian_diagonal = None, weight.new_ones(weight.shape[1])
    else:
        moments = moments / moments.diagonal().mean()
        moments.diagonal().add_(_DAMPING)
        hessian_diagonal = moments.diagonal()
    scales = _best_scales(weight.contiguous(), like, grid, hessian_diagonal)
    factors = grid.factors(like, scales)
    if moments is not None:
        weight = _compensated(weight, factors, grid, moments)
    return like._replace(elements=grid.elements(weight, factors), block_scales=scales)


def _best_scales(weight: Tensor, like: Parts, grid: _Grid, hessian_diagonal: Tensor) -> Tensor:
    def loss_under(scales: Tensor) -> Tensor:
        lost = (
            grid.nearest(weight, grid.factors(like, scales)) - weight
        ).square_() * hessian_diagonal
        return padded(lost, -1, like.block).unflatten(-1, (-1, like.block)).sum(-1)

    best, least = like.block_scales, loss_under(like.block_scales)
    layout = {"block_size": like.block, "tensor_scale": like.tensor_scale}
    for stretch in _STRETCHES[like.format.family]:
        scales = quantize(weight * stretch, like.format.name, **layout).block_scales  # type: ignore[arg-type]
        if not torch.equal(scales, like.block_scales):
            loss = loss_under(scales)
            best, least = scales.where(loss < least, best), loss.fmin(least)
    return best


def _compensated(weight: Tensor, factors: Tensor, grid: _Grid, moments: Tensor) -> Tensor:
    """Each weight as it stands when its turn comes to be rounded."""
    order = moments.diagonal().argsort(descending=True, stable=True)
    backwards = order.flip(0)
    # This is the upper Cholesky factor of the inverse, without the inverse itself.
    factor = torch.linalg.cholesky(moments[backwards][:, backwards]).flip(0, 1)
    identity = torch.eye(len(order), dtype=torch.float32, device=order.device)
    updates = torch.linalg.solve_triangular(factor, identity, upper=True)
    updates = (updates / updates.diagonal()[:, None]).triu(1).contiguous()
    columns, factors = weight.T[order].contiguous(), factors.T[order].contiguous()
    for first in range(0, len(order), _BATCH):
        batch, rest = slice(first, first + _BATCH), slice(first + _BATCH, None)
        block, errors = columns[batch], []
        for column, step, update in zip(block, factors[batch], updates[batch, batch], strict=True):
            errors.append(column - grid.nearest(column, step))
            block.addcmul_(update[:, None], errors[-1], value=-1)
        columns[rest].addmm_(updates[batch, rest].T, torch.stack(errors), alpha=-1)
    return columns[order.argsort()].T
