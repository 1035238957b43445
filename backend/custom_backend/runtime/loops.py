"""Loops of launches whose length may be a `Size`. See Note [Plans for changing sizes] in the shim's size_program.h."""

from collections.abc import Iterator
from typing import Any

from custom_backend.runtime import native, sizes
from custom_backend.runtime.variables import PATCH_KINDS, PATCHABLE_TYPES, ArgumentPatch, Variable


class LoopOffset(Variable):
    """`first + step * i` in iteration i. It can only be shifted, scaled and given to a kernel."""

    __slots__ = ("first", "step")

    def __init__(self, first: int, step: int) -> None:
        self.value, self.first, self.step = sizes.current(first), first, step

    def specialized(self) -> int:
        raise RuntimeError("The body of a traced loop cannot depend on its iteration.")

    def patches_at(self, at: int, code: str) -> list[ArgumentPatch]:
        program = sizes.this_thread.program
        assert program and code == "q"
        first, step = map(program.register_of, (self.first, self.step))
        return [(at, PATCH_KINDS["kLoopOffset"], first, step)]

    def __add__(self, shift: int) -> "LoopOffset":
        return LoopOffset(self.first + shift, self.step)

    def __mul__(self, factor: int) -> "LoopOffset":
        return LoopOffset(self.first * factor, self.step * factor)

    __radd__, __rmul__ = __add__, __mul__


PATCHABLE_TYPES.add(LoopOffset)


def iterations(count: int, is_reversed: bool = False) -> Iterator[Any]:
    """As `range`. A trace runs the body once for all, so that may only launch kernels, and keep nothing."""
    if type(count) is not sizes.Size:
        yield from reversed(range(count)) if is_reversed else range(count)
        return
    size: Any = count
    native.note_loop_start(size.register)
    yield LoopOffset(size - 1, -1) if is_reversed else LoopOffset(0, 1)
    native.note_loop_end()
