"""Launches spgemm.cl. Every array is contiguous, and the results are fresh."""

from typing import NamedTuple

from custom_backend.dtypes import INT64, UINT64
from custom_backend.kernels.copy.copy import fill_zero
from custom_backend.kernels.core import bounds
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.lines import items_for
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.scan import counts_to_starts
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.device import Device
from custom_backend.runtime.sizes import maximum, minimum
from custom_backend.view import View, scratch

_FILE = "sparse/spgemm.cl"
_CSR = block(_FILE, "Csr")
_SPARE = 2  # places in a list that are written at once, whether or not they are needed
_ENTRY_COST = 16  # in elements read


class Csr(NamedTuple):
    starts: View
    columns: View
    values: View


def _scratch_budget(entries: int) -> int:
    """In columns, over all work-items."""
    return maximum(4 * entries, 1 << 20)


def suits(device: Device, entries: int, width: int) -> bool:
    """For operands with that many entries in all."""
    return device.schedule.is_cpu and width <= _scratch_budget(entries)


class RowByRow:
    """Making this fills `starts`, whose last element is then the number of entries."""

    def __init__(self, starts: View, a: Csr, b: Csr, width: int, adds: bool) -> None:
        device, rows, entries = starts.device, starts.numel - 1, a.values.numel + b.values.numel
        items = items_for(device.schedule, rows, _ENTRY_COST * entries // rows)
        self._items = minimum(
            minimum(items, device.schedule.units), _scratch_budget(entries) // width
        )
        self._starts, self._width, self._dtype, self._adds = starts, width, a.values.dtype, adds
        self._operands: list[Argument] = []
        for matrix in (a, b):
            offsets = {name: view.offset for name, view in matrix._asdict().items()}
            self._operands += [_CSR.pack(**offsets), *(view.buffer for view in matrix)]
        self._operands += [*longs(rows, width), bounds.flag_of(device)]
        last_rows = scratch(device, [self._items, width], INT64)
        self._launch("count_entries", starts.buffer, last_rows.buffer)
        counts_to_starts(starts)

    def fill(self, columns: View, values: View) -> None:
        words = self._width // 32 + 16  # three levels, and a cache line between work-items
        sums = scratch(columns.device, [self._items, self._width], self._dtype)
        bitmaps = scratch(columns.device, [self._items, words], UINT64)
        lists = scratch(columns.device, [self._items, 2, self._width + _SPARE], INT64)
        fill_zero(sums)
        fill_zero(bitmaps)
        views = (self._starts, columns, values, sums, bitmaps)
        self._launch(
            "compute_entries", *(view.buffer for view in views), *longs(words), lists.buffer
        )

    def _launch(self, name: str, *more: Argument) -> None:
        device = self._starts.device
        device.launch(
            kernel(device, _FILE, name, T=self._dtype, ADDS=self._adds, SPARE=_SPARE),
            self._items,
            *self._operands,
            *more,
        )
