"""Tables of constants that stay on the device, since an upload waits for the queue.

They are outside the allocator's cache and statistics. The least recently used go first.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import numpy

from custom_backend.dtypes import DType
from custom_backend.runtime import devices
from custom_backend.runtime.device import Device
from custom_backend.view import View, contiguous_strides

_Made = TypeVar("_Made")
_MAX_BYTES, _MAX_ENTRIES = 64 << 20, 1024
_lock = threading.Lock()
_entries: OrderedDict[tuple[object, ...], tuple[Any, int]] = OrderedDict()  # each with its bytes
devices.keep_in_forked_child(_entries)


def upload(device: Device, values: Any, dtype: DType) -> View:
    """A NumPy array, converted to `dtype`."""
    values = numpy.ascontiguousarray(values, dtype=dtype.name)
    buffer = device.table(values.reshape(-1).view(numpy.uint8).data)
    return View(buffer, 0, values.shape, contiguous_strides(values.shape), dtype)


def cached(make: Callable[..., _Made], *arguments: object) -> _Made:
    """`make(*arguments)`, which returns a view from `upload`, a tuple that holds some, or None."""
    key = (make, *arguments)
    with _lock:
        if key in _entries:
            _entries.move_to_end(key)
            return _entries[key][0]
    made = make(*arguments)
    with _lock:
        _entries[key] = made, _bytes_in(made)
        while len(_entries) > 1 and (
            len(_entries) > _MAX_ENTRIES
            or sum(nbytes for _, nbytes in _entries.values()) > _MAX_BYTES
        ):
            _entries.popitem(last=False)
    return made


def _bytes_in(made: object) -> int:
    if isinstance(made, View):
        return made.buffer.nbytes
    return sum(map(_bytes_in, made)) if isinstance(made, tuple) else 0
