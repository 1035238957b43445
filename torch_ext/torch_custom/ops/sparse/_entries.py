"""The entries of a sparse tensor in any layout, with their indices checked, and what is done with them."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from torch_custom._device.compressed import Form, form_of, indices_of
from torch_custom.ops.core.assertions import require_none
from torch_custom.ops.core.sparse_tensors import coo
from torch_custom.ops.sparse._indices import (
    check_coordinates,
    compress,
    decompress,
    match_keys,
    survey,
)


class Stored(NamedTuple):
    """A compressed tensor's entries. The matrices of a batch follow each other, so a line counts through them all."""

    lines: Tensor
    plain: Tensor
    values: Tensor


def stored_in(tensor: Tensor, form: Form) -> Stored:
    return decompressed(*indices_of(tensor), tensor.values(), form)


def decompressed(starts: Tensor, plain: Tensor, values: Tensor, form: Form) -> Stored:
    if form.batch:
        matrices, count = prod(form.batch), plain.shape[-1]
        starts = starts.reshape(matrices, form.sizes[0] + 1).long()
        text = "The compressed indices of a sparse tensor are out of range at the start or the end of a matrix."
        require_none("a batch", (starts[:, 0] != 0) | (starts[:, -1] != count), RuntimeError, text)
        shifts = count * torch.arange(matrices + 1, device=starts.device)
        starts = torch.cat([(starts[:, :-1] + shifts[:-1, None]).flatten(), shifts[-1:]])
        plain, values = plain.flatten(), values.flatten(0, form.batch_dims)
    return Stored(decompress(starts, plain, form.sizes[1], 1)[0], plain.to(torch.int64), values)


def compressed(stored: Stored, form: Form) -> Tensor:
    """Over the very tensors of `stored`, whose lines are sorted."""
    lines, plain, values = stored
    matrices, size = prod(form.batch), form.sizes[0]
    starts = compress(lines, matrices * size, True, form.index_dtype == torch.int32)
    if form.batch:
        count = len(lines) // max(matrices, 1)
        shifts = count * torch.arange(matrices + 1, device=starts.device, dtype=starts.dtype)
        text = "Expect the same number of specified elements per batch."
        require_none("a batch", starts[:: size or 1] != shifts[: len(starts)], RuntimeError, text)
        starts = starts.as_strided((matrices, size + 1), (size, 1)) - shifts[:-1, None]
        starts, plain = starts.view(*form.batch, size + 1), plain.view(*form.batch, count)
        values = values.reshape(*form.batch, count, *values.shape[1:])
    return over_parts(starts, plain.to(form.index_dtype), values, form)


def over_parts(starts: Tensor, plain: Tensor, values: Tensor, form: Form) -> Tensor:
    return torch.sparse_compressed_tensor(
        starts,
        plain,
        values,
        form.shape,
        layout=form.layout,
        device=values.device,
        check_invariants=False,
    )


def with_values(pattern: Tensor, values: Tensor) -> Tensor:
    """A compressed tensor with a copy of the pattern's indices. `values` may add batch dimensions."""
    form = form_of(pattern)
    batch = values.shape[: values.dim() - len(form.block) - len(form.dense) - 1]
    starts, plain = (
        indices.expand(*batch, -1).clone(memory_format=torch.contiguous_format)
        for indices in indices_of(pattern)
    )
    return over_parts(
        starts, plain, values, form._replace(shape=(*batch, *form.shape[form.batch_dims :]))
    )


def rows_of(indices: Tensor) -> list[Tensor]:
    return [indices[dim] for dim in range(indices.shape[0])]


def checked_indices(tensor: Tensor) -> Tensor:
    """Of a COO tensor."""
    indices = tensor._indices()
    check_coordinates(indices, list(tensor.shape[: tensor.sparse_dim()]))
    return indices


def coordinates(tensor: Tensor) -> tuple[list[Tensor], Tensor]:
    """An index for each dimension but the dense ones, and the values. Blocks are taken apart."""
    if tensor.is_sparse:
        return rows_of(checked_indices(tensor)), tensor._values()
    form = form_of(tensor)
    lines, plain, values = stored_in(tensor, form)
    *batch, lines = unravelled(lines, (*form.batch, form.sizes[0]))
    indices = [*batch, *(lines, plain)[form.order]]
    if not form.block:
        return indices, values
    indices = [index[:, None, None] for index in indices]
    down, across = (torch.arange(side, device=values.device) for side in form.block)
    indices[-2:] = indices[-2] * len(down) + down[:, None], indices[-1] * len(across) + across
    return [index.expand(values.shape[:3]).flatten() for index in indices], values.flatten(0, 2)


def pairs_of(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """As `coordinates`, with the indices in one tensor. A COO tensor's are left unchecked."""
    if matrix.is_sparse:
        return matrix._indices(), matrix._values()
    form = form_of(matrix)
    if matrix.layout == torch.sparse_csr and not form.batch:
        return decompress(*indices_of(matrix), form.sizes[1], 2), matrix.values()
    indices, values = coordinates(matrix)
    return torch.stack(indices), values


def unravelled(keys: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    indices = []
    for size in reversed(sizes[1:]):
        keys, last = keys // max(size, 1), keys
        indices.append(torch.sub(last, keys, alpha=size))
    return [keys, *reversed(indices)]


def read_at(dense: Tensor, indices: list[Tensor], count: int) -> Tensor:
    if not indices:
        return dense.expand(count, *dense.shape).clone()
    return torch.ops.aten.index.Tensor(dense, indices)


def add_at(dense: Tensor, indices: list[Tensor], values: Tensor) -> Tensor:
    """In place. With no sparse dimension, each of the values is a whole tensor."""
    if not indices:
        dense[None].index_put_((values.new_zeros(len(values), dtype=torch.int64),), values, True)
        return dense
    return dense.index_put_(tuple(indices), values, accumulate=True)


def with_keys(tensor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The indices, the values and the keys of its entries, coalesced whatever it claims."""
    indices, values = pairs_of(tensor)
    sizes = tensor.shape[: len(indices)]
    keys, is_coalesced, _ = survey(indices, sizes)
    if is_coalesced:
        return indices, values, keys
    return with_keys(coo(indices, values, tensor.shape, False).coalesce())


def values_at(source: Tensor, indices: Tensor) -> Tensor:
    """Those of a sparse tensor, with zeros where it has no entry."""
    _, values, keys = with_keys(source)
    places = match_keys(keys, survey(indices, source.shape[: len(indices)]).keys)
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[places]
