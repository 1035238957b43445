"""Takes part of a block-scaled tensor without decoding it."""

import operator
from typing import Any

from torch_custom.quant.tensors._ops import Parts
from torch_custom.quant.tensors._packing import codes_of, elements_of


def sliced(parts: Parts, index: Any) -> Parts:
    picks = _one_for_each_dimension(index, parts.shape)
    scale_picks = list(picks)
    scale_picks[parts.axis] = _blocks_of(picks[parts.axis], parts)
    format, last, length = parts.format, picks[-1], parts.shape[-1]
    if format.bits != 4:
        elements = parts.elements[_as_index(picks)]
    elif last == range(length):
        elements = parts.elements[_as_index(picks[:-1])]
    elif not format.high_bits and isinstance(last, range) and _is_whole_units(last, 2, length):
        elements = parts.elements[_as_index([*picks[:-1], _units_of(last, 2)])]
    else:
        elements = elements_of(codes_of(parts.elements, format, length)[_as_index(picks)], format)
    if parts.row_scales is not None:
        rows = _as_index([*picks[: parts.axis], range(1), *picks[parts.axis + 1 :]])
        parts = parts._replace(tensor_scale=parts.row_scales[rows].contiguous())
    return parts._replace(
        elements=elements.contiguous(),
        block_scales=parts.block_scales[_as_index(scale_picks)].contiguous(),
        shape=tuple(len(pick) for pick in picks if isinstance(pick, range)),
        axis=sum(isinstance(pick, range) for pick in picks[: parts.axis]),
    )


def _one_for_each_dimension(index: Any, shape: tuple[int, ...]) -> list[int | range]:
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [place for place, item in enumerate(items) if item is Ellipsis]
    missing = len(shape) - len(items) + len(gaps)
    if missing < 0 or len(gaps) > 1:
        raise IndexError(f"Too many indices for a ScaledTensor of {len(shape)} dimensions.")
    place = gaps[0] if gaps else len(items)
    items[place : place + 1] = [slice(None)] * missing
    return [_pick(item, size) for item, size in zip(items, shape, strict=True)]


def _pick(item: Any, size: int) -> int | range:
    if isinstance(item, slice):
        pick = range(size)[item]
        if pick.step < 0:
            raise ValueError("step must be greater than zero")
        return pick or range(0)
    if isinstance(item, bool) or not hasattr(item, "__index__") or getattr(item, "shape", None):
        raise TypeError(f"A ScaledTensor takes integers and slices, not {type(item).__name__}.")
    number = operator.index(item)
    if not -size <= number < size:
        raise IndexError(f"index {number} is out of bounds for a dimension of size {size}")
    return number


def _is_whole_units(pick: range, unit: int, length: int) -> bool:
    return (
        pick.step == 1 and pick.start % unit == 0 and (pick.stop % unit == 0 or pick.stop == length)
    )


def _units_of(pick: range, unit: int) -> range:
    return range(pick.start // unit, -(-pick.stop // unit))


def _blocks_of(pick: int | range, parts: Parts) -> range:
    if isinstance(pick, int) or not _is_whole_units(pick, parts.block, parts.shape[parts.axis]):
        spelled = pick if isinstance(pick, int) else f"{pick.start}:{pick.stop}:{pick.step}"
        raise ValueError(
            f"The index {spelled} would cut a block of {parts.block} along axis {parts.axis}."
        )
    blocks, words = _units_of(pick, parts.block), parts.format.scale_words
    return range(blocks.start * words, blocks.stop * words)


def _as_index(picks: list[int | range]) -> tuple[int | slice, ...]:
    return tuple(
        pick if isinstance(pick, int) else slice(pick.start, pick.stop, pick.step) for pick in picks
    )
