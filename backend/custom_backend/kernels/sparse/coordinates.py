"""Launches coordinates.cl. Keys are int64 and fresh."""

from typing import NamedTuple

from custom_backend.dtypes import INT64
from custom_backend.kernels.copy.copy import fill_zero
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.transfers import read_sizes
from custom_backend.kernels.core.walk import in_row_major_order
from custom_backend.view import Ints, View, scratch

_FILE = "sparse/coordinates.cl"


class Findings(NamedTuple):
    is_out_of_range: bool
    has_unsorted_keys: bool  # or repeated ones. Known only if keys were made
    has_unsorted_rows: bool


def survey(keys: View | None, indices: View, sizes: Ints) -> Findings:
    """`indices` is dimensions x entries, and not empty. It takes one download."""
    device, entries = indices.device, indices.sizes[1]
    found, walk = scratch(device, [3], INT64), in_row_major_order(device, (entries,), (1,))
    fill_zero(found)
    dim_stride, entry_stride = indices.strides
    given = block(_FILE, "Coordinates", DIMS=len(sizes)).pack(
        offset=indices.offset, dim_stride=dim_stride, entry_stride=entry_stride, sizes=sizes
    )
    macros = {
        "DIMS": len(sizes),
        "MAKES_KEYS": keys is not None,
        "IS_CONTIGUOUS": entry_stride == 1,
    }
    device.launch(
        kernel(device, _FILE, "survey", **macros, **walk.macros),
        walk.items,
        walk.at(0),
        given,
        *(view.buffer for view in (indices, keys or found, found)),
    )
    return Findings(*(flag != 0 for flag in read_sizes(found)))


def match_keys(places: View, wanted: View, keys: View) -> None:
    """Neither is empty."""
    device, walk = places.device, in_row_major_order(places.device, places.sizes, (1,))
    device.launch(
        kernel(device, _FILE, "match_keys", **walk.macros),
        walk.items,
        walk.at(0),
        *(view.buffer for view in (places, wanted, keys)),
        *longs(keys.numel),
    )
