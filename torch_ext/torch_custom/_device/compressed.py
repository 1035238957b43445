"""How the parts of a compressed sparse tensor make its shape."""

from typing import NamedTuple

import torch
from torch import Tensor

BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
COMPRESSED_LAYOUTS = (torch.sparse_csr, torch.sparse_csc, *BLOCKED)


class Form(NamedTuple):
    """Of a compressed tensor. A line is a row if rows are compressed, and else a column. Both count blocks."""

    layout: torch.layout
    shape: tuple[int, ...]
    batch_dims: int = 0
    block: tuple[int, ...] = ()
    index_dtype: torch.dtype = torch.int64

    @property
    def batch(self) -> tuple[int, ...]:
        return self.shape[: self.batch_dims]

    @property
    def dense(self) -> tuple[int, ...]:
        return self.shape[self.batch_dims + 2 :]

    @property
    def order(self) -> slice:
        """Turns a row and a column into a line and a plain index, and back."""
        return slice(None, None, 1 if self.layout in BY_ROWS else -1)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of lines in one matrix, and the range of a plain index."""
        sides = zip(self.shape[self.batch_dims :], self.block or (1, 1), strict=False)
        return tuple(size // max(side, 1) for size, side in sides)[self.order]


def indices_of(tensor: Tensor) -> tuple[Tensor, Tensor]:
    if tensor.layout in BY_ROWS:
        return tensor.crow_indices(), tensor.col_indices()
    return tensor.ccol_indices(), tensor.row_indices()


def form_of(tensor: Tensor) -> Form:
    """Its parts must have the shapes that this says."""
    (starts, plain), values = indices_of(tensor), tensor.values()
    rank, count = starts.dim() - 1, plain.shape[-1] if plain.dim() else 0
    block = tuple(values.shape[rank + 1 : rank + 3]) if tensor.layout in BLOCKED else ()
    form = Form(tensor.layout, tuple(tensor.shape), rank, block, starts.dtype)
    batch, found = form.batch, [list(part.shape) for part in (starts, plain, values)]
    if found != [
        [*batch, form.sizes[0] + 1],
        [*batch, count],
        [*batch, count, *block, *form.dense],
    ]:
        raise RuntimeError(
            f"Indices and values of shapes {found} do not make a {tensor.layout} tensor of shape "
            f"{list(tensor.shape)}."
        )
    return form
