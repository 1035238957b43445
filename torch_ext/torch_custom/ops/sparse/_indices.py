"""Checking, sorting and compressing stored indices. These are ops on dense tensors, so they have plans."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from custom_backend.dtypes import INT64, UINT32
from custom_backend.kernels.copy.copy import contiguous_copy, copy, fill_positions
from custom_backend.kernels.core import bounds
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.indexing.indices import run_bounds_check
from custom_backend.kernels.indexing.offsets import OffsetRules, checked_bounds
from custom_backend.kernels.indexing.segment_ids import segment_ids
from custom_backend.kernels.pointwise.pointwise import Position
from custom_backend.kernels.sorting.radix_pairs import sort_pairs
from custom_backend.kernels.sparse import coordinates
from custom_backend.kernels.sparse.compress import line_starts
from custom_backend.view import View, scratch
from torch_custom._device.memory import view_of
from torch_custom._dispatch.registration import internal_op
from torch_custom._shim import library as shim
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import require_dtype

BAD_INDEX = ErrorSpec(
    RuntimeError, "The stored index {value} of a sparse tensor is out of bounds for size {size}."
)
_BAD_OFFSETS = "The compressed indices of a sparse tensor are out of range or out of order: "
_OFFSETS = OffsetRules(
    ErrorSpec(RuntimeError, _BAD_OFFSETS + "they start at {value}.", "offset"),
    ErrorSpec(
        RuntimeError, _BAD_OFFSETS + "they end at {value}, with {largest} entries.", "last offset"
    ),
    ErrorSpec(RuntimeError, _BAD_OFFSETS + "line {position} has {value} entries.", "length"),
)
_UNSORTED = ErrorSpec(
    RuntimeError,
    "Indices that are compressed must be sorted, as those of a coalesced tensor are.",
    "",
)
_USE = "the use of a sparse tensor"
_FEW_KEYS = 4096  # are sorted faster in one launch than by radix passes


class Survey(NamedTuple):
    keys: Tensor  # each entry's position in row-major order, if that was asked for
    is_coalesced: bool  # whatever the tensor claims. Known only with keys
    has_sorted_rows: bool


def row_of(indices: Tensor, dim: int) -> View:
    """Unlike `indices[dim]`, a trace can follow this."""
    view = view_of(indices)
    return view.shaped(view.sizes[1:], view.strides[1:], dim * view.strides[0])


@internal_op("check_coordinates(Tensor indices, int[] sizes) -> ()", sizes=["sizes"])
def check_coordinates(indices: Tensor, sizes: list[int]) -> None:
    device = view_of(indices).device
    with device.lock, CheckedOp(device, _USE) as check:
        for dim, size in enumerate(sizes):
            run_bounds_check(check, BoundsCheck(row_of(indices, dim), 0, size, BAD_INDEX))


@internal_op(
    "survey(Tensor indices, int[] sizes, bool makes_keys) -> (Tensor, bool, bool)", sizes=["sizes"]
)
def _survey(indices: Tensor, sizes: list[int], makes_keys: bool) -> tuple[Tensor, bool, bool]:
    keys = indices.new_empty(indices.shape[1] if makes_keys else 0)
    if not indices.numel():
        return keys.zero_(), indices.shape[1] < 2, True
    found = coordinates.survey(
        view_of(keys) if makes_keys else None, view_of(indices), tuple(sizes)
    )
    if found.is_out_of_range:
        check_coordinates(indices, sizes)
        bounds.raise_pending(view_of(indices).device)
    return keys, not found.has_unsorted_keys, not found.has_unsorted_rows


def survey(indices: Tensor, sizes: Sequence[int], makes_keys: bool = True) -> Survey:
    """Checks the indices in one download, which a plan counts as a size."""
    return Survey(*_survey(indices, list(sizes), makes_keys))


@internal_op("match_keys(Tensor keys, Tensor wanted) -> Tensor")
def match_keys(keys: Tensor, wanted: Tensor) -> Tensor:
    """The place of each wanted key among the increasing `keys`, or -1. Both come from a survey."""
    places = wanted.new_empty(wanted.shape)
    if keys.numel() and wanted.numel():
        coordinates.match_keys(*map(view_of, (places, wanted, keys)))
        return places
    return places.fill_(-1)


def checked_offsets(check: CheckedOp, starts: Tensor, plain: Tensor) -> View:
    """For 1-D indices of at least one line. Returns the bounds of the lines."""
    for indices in (starts, plain):
        require_dtype("sparse indices", indices.dtype, checks.INDEX_DTYPES)
    return checked_bounds(check, _OFFSETS, view_of(starts), starts.numel() - 1, plain.numel())


def check_compressed(check: CheckedOp, starts: Tensor, plain: Tensor, size: int) -> View:
    ends = checked_offsets(check, starts, plain)
    run_bounds_check(check, BoundsCheck(view_of(plain), 0, size, BAD_INDEX))
    return ends


@internal_op(
    "decompress(Tensor starts, Tensor plain, int size, int rows) -> Tensor", sizes=["size"]
)
def decompress(starts: Tensor, plain: Tensor, size: int, rows: int) -> Tensor:
    """Checks both. Of the result's `rows`, a first has each entry's line, and a second its plain index."""
    pairs, count = plain.new_empty(rows, plain.numel(), dtype=torch.int64), starts.numel() - 1
    if count < 1 and plain.numel():
        raise RuntimeError(_BAD_OFFSETS + "there are entries, but no line for them.")
    if count > 0:
        device = view_of(starts).device
        with device.lock, CheckedOp(device, _USE) as check:
            ends = check_compressed(check, starts, plain, size).shaped([count - 1], [1], 1)
            if rows > 0:
                segment_ids(row_of(pairs, 0), ends)
    if rows > 1:
        copy(row_of(pairs, 1), view_of(plain))
    return pairs


@internal_op(
    "compress(Tensor lines, int count, bool is_trusted, bool out_int32) -> Tensor", sizes=["count"]
)
def compress(lines: Tensor, count: int, is_trusted: bool, out_int32: bool) -> Tensor:
    starts = lines.new_empty(count + 1, dtype=torch.int32 if out_int32 else torch.int64)
    given = view_of(lines.contiguous())
    falls = None
    if not is_trusted:
        later = lines[1:]
        falls = view_of(
            torch.lt(later, lines[:-1], out=later.new_empty(later.shape, dtype=torch.bool))
        )
    with given.device.lock, CheckedOp(given.device, _USE) as check:
        if falls is not None:
            run_bounds_check(check, BoundsCheck(given, 0, count, BAD_INDEX))
            run_bounds_check(check, BoundsCheck(falls.bits(), 0, 1, _UNSORTED))
            check.conclude()
        line_starts(view_of(starts), given, check.flag)
    return starts


@internal_op("sort_keys(Tensor keys, int limit) -> (Tensor, Tensor)", sizes=["limit"])
def sort_keys(keys: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Stably, for keys in [0, limit). The second result says where each came from."""
    ordered, order = (keys.new_empty(keys.shape, dtype=torch.int64) for _ in range(2))
    if keys.numel() < _FEW_KEYS:
        torch.sort(keys.to(torch.int64), stable=True, out=(ordered, order))
        return ordered, order
    bits = next(bits for bits in range(8, 65, 8) if bits == 64 or limit <= 1 << bits)
    dtype = UINT32 if bits <= 32 and keys.numel() < 2**32 else INT64
    positions = scratch(view_of(keys).device, [keys.numel()], dtype)
    fill_positions(positions, Position(0, (1,)))
    found = sort_pairs(contiguous_copy(view_of(keys), dtype), positions, bits)
    for result, view in zip((ordered, order), found, strict=True):
        copy(view_of(result), view)
    return ordered, order


def by_rows(
    indices: Tensor, values: Tensor, shape: Sequence[int], transposes: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The CSR parts of a COO matrix of that shape, or of its transpose. Repeated entries stay apart."""
    # A claim to be coalesced may be false. Sorting costs less than a wait where checks are deferred.
    may_wait = not (bounds.defers_checks(view_of(indices).device) or shim.is_capturing())
    if may_wait and not transposes:
        is_sorted = survey(indices, shape, False).has_sorted_rows
    else:
        is_sorted = False
        check_coordinates(indices, list(shape))
    rows, columns = indices[0], indices.new_empty(indices.shape[1])
    copy(view_of(columns), row_of(indices, 1))
    rows, columns = (columns, rows) if transposes else (rows, columns)
    if not is_sorted:
        rows, order = sort_keys(rows, shape[transposes])
        columns, values = (part.index_select(0, order) for part in (columns, values))
    return compress(rows, shape[transposes], True, False), columns, values


@internal_op("distinct_keys(Tensor keys, int limit) -> (Tensor, Tensor)", sizes=["limit"])
def distinct_keys(keys: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """In order, and for each of `keys` its place among them."""
    ordered, order = sort_keys(keys, limit)
    distinct, runs, _ = torch.ops.aten.unique_consecutive.default(ordered, True)
    return distinct, torch.empty_like(runs).index_copy_(0, order, runs)


def slots_for(keys: Tensor, limit: int) -> tuple[Tensor, int]:
    """A slot for each key that equal ones share, and the number of slots. Some may stay empty."""
    if limit <= 2 * keys.numel():
        return keys, limit
    distinct, slots = distinct_keys(keys, limit)
    return slots, distinct.numel()
