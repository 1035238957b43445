"""Launches masks.cl: everything that a boolean mask selects."""

from custom_backend.dtypes import INT64
from custom_backend.kernels.copy.copy import fill_zero
from custom_backend.kernels.core import bounds, transfers
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.scan import counts_to_starts
from custom_backend.kernels.core.walk import in_row_major_order
from custom_backend.runtime.buffer import Buffer
from custom_backend.view import Ints, View, scratch


class Selection:
    """A mask of one-byte elements, counted on the device. It must not change while in use."""

    def __init__(self, mask: View) -> None:
        self._mask, device = mask, mask.device
        if not mask.numel:
            self.total = scratch(device, [1], INT64)
            fill_zero(self.total)
            return
        walk = in_row_major_order(device, mask.sizes, mask.strides)
        self._starts = scratch(device, [walk.chunks + 1], INT64)
        self.total = self._starts.shaped([1], [1], walk.chunks)
        program = kernel(device, "indexing/masks.cl", "count_set", **walk.macros)
        items = walk.chunks * device.schedule.group
        device.launch(program, items, walk.at(mask.offset), mask.buffer, self._starts.buffer)
        counts_to_starts(self._starts)

    def read_total(self) -> int:
        """The number of set positions, at the cost of one download."""
        if not self._mask.numel:
            return 0
        return transfers.read_sizes(self.total)[0]

    def select(self, packed: View, data: View) -> None:
        """Fill the 1-D `packed` with the elements of `data` at the set positions."""
        self._compact("SELECT", packed.bits(), data, bounds.unguarded(packed.device))

    def addresses(self, packed: View, strides: Ints) -> None:
        """Fill the 1-D `packed` with each set position's coordinates, weighted by `strides`."""
        nowhere = View(packed.buffer, 0, self._mask.sizes, strides, packed.dtype)
        self._compact("ADDRESS", packed, nowhere, bounds.unguarded(packed.device))

    def spread(self, data: View, packed: View, status: Buffer) -> None:
        """The reverse of `select`. The status flag is raised if `packed` is too short."""
        self._compact("EXPAND", packed.bits(), data, status)

    def _compact(self, mode: str, packed: View, data: View, status: Buffer) -> None:
        mask, device = self._mask, packed.device
        if not (mask.numel and packed.numel):
            return
        walk = in_row_major_order(device, mask.sizes, mask.strides, data.strides)
        device.launch(
            kernel(
                device,
                "indexing/masks.cl",
                "compact",
                T=packed.dtype,
                MODE=mode,
                UNIT_STRIDE=packed.strides == (1,),
                **walk.macros,
            ),
            walk.chunks * device.schedule.group,
            walk.at(mask.offset, data.offset),
            mask.buffer,
            data.buffer,
            packed.buffer,
            *longs(packed.offset, packed.strides[0]),
            self._starts.buffer,
            status,
        )
