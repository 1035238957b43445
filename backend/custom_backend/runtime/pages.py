"""Huge pages behind a CPU runtime's buffers. Without them, TLB misses bound scattered access, and
slow the streaming of a model's weights by a third.
"""

import mmap
import threading
import weakref
from contextlib import suppress
from functools import partial
from itertools import starmap

SMALLEST = 32 << 10  # bytes. Smaller buffers are left to the runtime
_HUGE_PAGE = 2 << 20
_SHARED_BELOW, _ARENA = 2 * _HUGE_PAGE, 16 * _HUGE_PAGE
_ALIGNMENT = 256


class _Pages(mmap.mmap):
    def __new__(cls, nbytes: int) -> "_Pages":
        return super().__new__(cls, -1, nbytes, flags=mmap.MAP_PRIVATE)

    def __init__(self, nbytes: int) -> None:
        self._release_callbacks: list[weakref.ref[memoryview]] = []
        self._release_advice = [mmap.MADV_DONTNEED]
        with suppress(OSError, AttributeError):  # a system without transparent huge pages
            self.madvise(mmap.MADV_HUGEPAGE)
            self._release_advice.insert(
                0, mmap.MADV_NOHUGEPAGE
            )  # or the hole would be filled again

    def part(self, start: int, end: int) -> memoryview:
        part = memoryview(self)[start:end]
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            calls = [(advice, start, end - start) for advice in self._release_advice]
            # The callback runs no Python code, in which an interrupt would be lost.
            self._release_callbacks.append(
                weakref.ref(part, partial(next, map(list, [starmap(self.madvise, calls)])))
            )
        return part


_lock = threading.Lock()
_arena: _Pages | None = None
_used = 0


def backing(nbytes: int) -> memoryview:
    """Middling buffers lie side by side in an arena. Each gives its own pages back when it goes."""
    global _arena, _used
    if nbytes >= _SHARED_BELOW:
        return memoryview(_Pages(nbytes + -nbytes % _HUGE_PAGE))
    with _lock:
        if _arena is None or _used + nbytes > _ARENA:
            _arena, _used = _Pages(_ARENA), 0
        # The gap keeps buffers of equal sizes from crowding into the same cache sets.
        arena, start, _used = _arena, _used, _used + nbytes + -nbytes % _ALIGNMENT + _ALIGNMENT
    return arena.part(start, start + nbytes)
