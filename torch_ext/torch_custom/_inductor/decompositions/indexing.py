"""Each index is marked with its op's bounds check, and then used unchecked."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_custom._inductor.decompositions.registry import register_decomposition
from torch_custom.ops.fusion.indices import checked

aten = torch.ops.aten


def _marked(op: str, table: Tensor, picks: Sequence[Tensor | None], dim: int | None = None) -> Any:
    """None if the eager kernel must do it. An error names `dim`, or else the index's own number."""
    given = [(n, index) for n, index in enumerate(picks) if index is not None]
    if table.is_cpu or len(picks) > table.dim() or not given:
        return None
    for n, index in given:
        if index.dtype not in (torch.int32, torch.int64) or not statically_known_true(
            table.shape[n] > 0
        ):
            return None
    marked = list(picks)
    for number, (n, index) in enumerate(given):
        marked[n] = checked(
            index.to(table.device), table.shape[n], op, number if dim is None else dim
        )
    return marked


def _read(op: str, table: Tensor, picks: Sequence[Tensor | None], dim: int | None = None) -> Any:
    marked = _marked(op, table, picks, dim)
    return NotImplemented if marked is None else aten._unsafe_index(table, marked)


@register_decomposition(aten.index.Tensor)
def _index(self: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return _read("aten::index", self, indices)


@register_decomposition(aten.embedding.default)
def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Any:
    return (
        _read("aten::embedding", weight, [indices])
        if weight.device == indices.device
        else NotImplemented
    )


@register_decomposition(aten.index_select.default)
def _index_select(self: Tensor, dim: int, index: Tensor) -> Any:
    if not self.dim() or index.dim() > 1 or self.device != index.device:
        return NotImplemented
    dim %= self.dim()
    picked = _read("aten::index_select", self, [*[None] * dim, index.reshape(-1)], dim)
    return picked if picked is NotImplemented else picked.contiguous()


def gathered(op: str, self: Tensor, dim: int, index: Tensor) -> Any:
    if not self.dim() or self.dim() != index.dim() or self.device != index.device:
        return NotImplemented
    dim %= self.dim()
    shape = index.shape
    for d in range(index.dim()):  # what an expanded index repeats is checked once
        if statically_known_true(index.stride(d) == 0) and statically_known_true(shape[d] > 0):
            index = index.narrow(d, 0, 1)
    marked = _marked(op, self, [*[None] * dim, index], dim)
    if marked is None:
        return NotImplemented
    picks = [
        along(torch.arange(size, device=self.device), d, self.dim()) for d, size in enumerate(shape)
    ]
    picks[dim] = marked[dim].expand(shape)
    return aten._unsafe_index(self, picks).contiguous()


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    return vector.view(-1, *[1] * (rank - dim - 1))


@register_decomposition(aten.gather.default)
def _gather(self: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    return gathered("aten::gather", self, dim, index)


def _is_one_position(picks: Sequence[Tensor | None]) -> bool:
    """Then nothing is written twice, and the write can be generated."""
    return all(index is None or statically_known_true(index.numel() == 1) for index in picks)


@register_decomposition(aten.index_put.default)
def _index_put(
    self: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    is_simple = (
        _is_one_position(indices)
        and not accumulate
        and (self.device, self.dtype) == (values.device, values.dtype)
    )
    marked = _marked("aten::index_put", self, indices) if is_simple else None
    return NotImplemented if marked is None else aten._unsafe_index_put(self, marked, values)


@register_decomposition(aten.index_copy.default)
def _index_copy(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    """As a put, since Inductor does only those in place."""
    if not (self.dim() == source.dim() > 0 and index.dim() == 1 and index.dtype == torch.int64):
        return NotImplemented
    dim %= self.dim()
    fitting = (
        *self.shape[:dim],
        len(index) if type(index.shape[0]) is int else index.shape[0],
        *self.shape[dim + 1 :],
    )
    is_sound = (
        source.shape == fitting
        and self.dtype == source.dtype
        and self.device == index.device == source.device
    )
    marked = _marked("aten::index_copy", self, [*[None] * dim, index], dim) if is_sound else None
    if marked is None:
        return NotImplemented
    return (aten._unsafe_index_put if _is_one_position(marked) else aten.index_put)(
        self, marked, source
    )
