"""Finds the line of the user's program behind an op."""

import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch

import custom_backend

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MACHINERY = (
    *(folder + os.sep for folder in (_PACKAGE, *torch.__path__, *custom_backend.__path__)),
    os.path.join(os.path.dirname(_PACKAGE), "_torch_custom_entry"),
    "<frozen",
)
_LIBRARIES = tuple(
    sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib", "scripts")
)


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def frames(innermost: FrameType | None) -> Iterator[FrameType]:
    while innermost is not None:
        yield innermost
        innermost = innermost.f_back


def current_line() -> Line:
    """The innermost line outside installed libraries, or failing that, outside PyTorch."""
    stack = _outside_machinery(sys._getframe())
    if not stack:  # one of autograd's threads, working for a `backward()` that waits elsewhere
        stack = _outside_machinery(sys._current_frames().get(threading.main_thread().ident or 0))
    own = [frame for frame in stack if not frame.f_code.co_filename.startswith(_LIBRARIES)]
    for frame in own or stack:
        return Line(frame.f_code.co_filename, frame.f_lineno)
    return Line("<unknown>", 0)


def _outside_machinery(innermost: FrameType | None) -> list[FrameType]:
    return [
        frame for frame in frames(innermost) if not frame.f_code.co_filename.startswith(_MACHINERY)
    ]
