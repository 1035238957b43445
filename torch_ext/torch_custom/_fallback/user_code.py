"""Finds the line of the user's program behind an op."""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

import torch

import custom_backend
from torch_custom._compat import private

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MACHINERY = (
    *(folder + os.sep for folder in (_PACKAGE, *torch.__path__, *custom_backend.__path__)),
    os.path.join(os.path.dirname(_PACKAGE), "_torch_custom_entry"),
    "<frozen",
    "<eval_with_key>",
)
_GENERATED = "torch._inductor."  # the names of Inductor's modules, whose files lie in its cache
_LIBRARIES = tuple(
    sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib", "scripts")
)


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


UNKNOWN = Line("<unknown>", 0)


def frames(innermost: FrameType | None) -> Iterator[FrameType]:
    while innermost is not None:
        yield innermost
        innermost = innermost.f_back


def current_stack() -> list[FrameType]:
    """Innermost first. One of autograd's threads goes on with that of the `backward()` that it works for."""
    # Without the caller's frame: by holding the list it would make a cycle, and keep every frame's tensors.
    stack = list(frames(sys._getframe(1).f_back))
    if private.is_in_backward_pass() and not any(map(_runs_backward, stack)):
        stack += frames(next(filter(_runs_backward, sys._current_frames().values()), None))
    return stack


def _runs_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def lines_of(stack: Iterable[FrameType]) -> Iterator[Line]:
    """Without those of PyTorch, of this package and of generated code."""
    for frame in stack:
        file = frame.f_code.co_filename
        if not is_machinery(file) and not frame.f_globals.get("__name__", "").startswith(
            _GENERATED
        ):
            yield Line(file, frame.f_lineno)


def is_machinery(file: str) -> bool:
    return file.startswith(_MACHINERY)


def best_line(lines: Iterable[Line]) -> Line:
    """The first one outside installed libraries, or failing that, the first."""
    in_library = None
    for line in lines:
        if not line.file.startswith(_LIBRARIES):
            return line
        in_library = in_library or line
    return in_library or UNKNOWN


def current_line() -> Line:
    return best_line(lines_of(current_stack()))
