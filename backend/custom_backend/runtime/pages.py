"""Huge pages behind a CPU runtime's buffers. Without them, TLB misses bound scattered access, and
slow the streaming of a model's weights by a third.
"""

import mmap
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import cycle, starmap

SMALLEST = 32 << 10  # bytes. Smaller buffers are left to the runtime
_HUGE_PAGE = 2 << 20
_SHARED_BELOW, _ARENA = 2 * _HUGE_PAGE, 16 * _HUGE_PAGE
_ALIGNMENT = 256
_STAGGER = 4096 + 3 * _ALIGNMENT
_staggers = cycle(range(16))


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
            )  # or the kernel would map them again

    def part(self, start: int, end: int) -> memoryview:
        part = memoryview(self)[start:end]
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            self._release_callbacks.append(weakref.ref(part, self._releaser(start, end - start)))
        return part

    def _releaser(self, start: int, length: int) -> Callable[[object], object]:
        """A weakref callback that gives these pages back to the system.

        It is built from C callables alone, since Python swallows a Ctrl-C that arrives in a callback.
        """
        arguments = [(advice, start, length) for advice in self._release_advice]
        pending_calls = starmap(self.madvise, arguments)
        makes_all_calls = map(list, [pending_calls])  # when it is advanced once
        return partial(next, makes_all_calls)  # the dead reference arrives as next's default


_lock = threading.Lock()
_arena: _Pages | None = None
_used = 0


def backing(nbytes: int) -> memoryview:
    """Buffers under 4 MiB share an arena. Each gives its own pages back when it is freed."""
    global _arena, _used
    if nbytes >= _SHARED_BELOW:
        # Operands that all start on a huge page would meet in the same cache sets and memory banks.
        start = next(_staggers) * _STAGGER
        return memoryview(_Pages(nbytes + start + -(nbytes + start) % _HUGE_PAGE))[start:]
    with _lock:
        if _arena is None or _used + nbytes > _ARENA:
            _arena, _used = _Pages(_ARENA), 0
        # The gap keeps buffers of equal sizes from crowding into the same cache sets.
        arena, start, _used = _arena, _used, _used + nbytes + -nbytes % _ALIGNMENT + _ALIGNMENT
    return arena.part(start, start + nbytes)
