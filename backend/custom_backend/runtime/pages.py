"""Huge pages behind a CPU runtime's buffers. Without them, TLB misses bound scattered access, and
slow the streaming of a model's weights by a third.
"""

import mmap
import threading
import weakref
from contextlib import suppress

SMALLEST = 32 << 10  # bytes. Smaller buffers are left to the runtime
_HUGE_PAGE = 2 << 20
_SHARED_BELOW, _ARENA = 2 * _HUGE_PAGE, 16 * _HUGE_PAGE
_ALIGNMENT = 256

_lock = threading.Lock()
_arena: mmap.mmap | None = None
_used = 0


def backing(nbytes: int) -> memoryview:
    """Middling buffers lie side by side in an arena. Each gives its own pages back when it goes."""
    global _arena, _used
    if nbytes >= _SHARED_BELOW:
        return memoryview(_mapped(nbytes + -nbytes % _HUGE_PAGE))
    with _lock:
        if _arena is None or _used + nbytes > _ARENA:
            _arena, _used = _mapped(_ARENA), 0
        # The gap keeps buffers of equal sizes from crowding into the same cache sets.
        arena, start, _used = _arena, _used, _used + nbytes + -nbytes % _ALIGNMENT + _ALIGNMENT
    part = memoryview(arena)[start : start + nbytes]
    weakref.finalize(part, _give_back, arena, start, start + nbytes).atexit = False
    return part


def _mapped(nbytes: int) -> mmap.mmap:
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(OSError, AttributeError):  # a system without transparent huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _give_back(arena: mmap.mmap, start: int, end: int) -> None:
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start >= end:
        return
    with suppress(OSError, AttributeError):  # or the system would fill the hole again
        arena.madvise(mmap.MADV_NOHUGEPAGE, start, end - start)
    arena.madvise(mmap.MADV_DONTNEED, start, end - start)
