"""Loads csrc/, the owner of each device's queue and lock and of the counters. It knows no ops."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p, py_object
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any

from pyopencl import _cl

from custom_backend import compiled

SOURCES = Path(__file__).with_name("csrc")
_OPENCL = """SetKernelArg EnqueueNDRangeKernel EnqueueReadBuffer EnqueueWriteBuffer Flush Finish
    GetEventInfo GetEventProfilingInfo GetKernelInfo GetMemObjectInfo RetainEvent ReleaseEvent
    RetainMemObject ReleaseMemObject WaitForEvents"""
COUNTS = ("launches", "builds", "uploads", "upload_bytes", "downloads", "download_bytes", "hits")
_UNCACHEABLE, _SPECIALIZE, _CHECK, _ERROR_RECORDED = range(4)


class Flag(IntEnum):
    """What is known of the status record's flag, where a check ends."""

    CLEAR = 0
    RAISED = 1
    UNREAD = 2
    CAPTURED = 3  # nothing has run: a graph will read it


class _Shared(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in COUNTS),
        ("is_deferred", c_bool),
        ("is_tracked", c_bool),
    )


class _State(ctypes.Structure):
    _fields_ = (
        ("status", c_void_p),
        *(
            (name, c_int64)
            for name in ("status_bytes", "queued_launches", "schedule", "buffers_made", "deferring")
        ),
        *(
            (name, c_bool)
            for name in (
                "may_hold_stale_error",
                "has_deferred_checks",
                "is_forked",
                "has_one_core",
                "is_shared",
            )
        ),
    )


_PATH = str(compiled.library_path(compiled.Library("queue", "its queue", SOURCES)))
_waiting = ctypes.CDLL(_PATH, ctypes.RTLD_GLOBAL)  # a binding's own C++ links to it
_quick = ctypes.PyDLL(_PATH)  # keeps the GIL


def _bound(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    function = library[f"custom_{name}"]
    function.restype, function.argtypes = result, arguments
    return function


def _share_the_loader() -> None:
    """Looking a name up in PyOpenCL's extension finds it in the loader that this links to."""
    names, extension = _OPENCL.split(), ctypes.CDLL(_cl.__file__)
    table = (c_void_p * len(names)).in_dll(_waiting, "custom_opencl")
    table[:] = [ctypes.cast(extension[f"cl{name}"], c_void_p) for name in names]


_share_the_loader()
shared = _Shared.in_dll(_waiting, "custom_shared")
_ARRAY = (c_char_p, c_size_t)
_TRANSFER = (c_void_p, c_void_p, c_size_t, c_size_t, c_void_p)
open_queue = _bound(_quick, "open", c_void_p, c_int, c_void_p, c_void_p)
state_of = _bound(_quick, "state", ctypes.POINTER(_State), c_void_p)
abandon = _bound(_quick, "abandon", None, c_void_p)
owns_lock = _bound(_quick, "owns_lock", c_int, c_void_p)
has_large_stack = _bound(_quick, "has_large_stack", c_int)
count_build = _bound(_quick, "count_build", None)
launch = _bound(_waiting, "launch", c_int, c_void_p, c_void_p, c_char_p, *_ARRAY * 3)
upload = _bound(_waiting, "upload", c_int, *_TRANSFER)
download = _bound(_waiting, "download", c_int, *_TRANSFER)
finish = _bound(_waiting, "finish", c_int, c_void_p)
is_idle = _bound(_waiting, "is_idle", c_int, c_void_p)
_note = _bound(_quick, "note", c_int, c_void_p, c_int, c_int64, c_char_p)


def lock_of(queue: int, name: str = "lock") -> Any:
    """A context manager that runs no Python code, so no interrupt can leave the lock held."""
    enter = _bound(_quick, name, None, c_void_p)
    leave = _bound(_quick, f"un{name}", None, c_void_p, py_object, py_object, py_object)
    methods = {"__enter__": partial(enter, queue), "__exit__": partial(leave, queue)}
    return type("Lock", (), {name: staticmethod(method) for name, method in methods.items()})()


def mark_uncacheable(reason: str) -> None:
    """The ops that this thread is inside did something that a plan of them would leave out."""
    _note(None, _UNCACHEABLE, 0, reason.encode())


def specialize_offset(address: int) -> None:
    """Their plans hold only while the operand at this address keeps its offset."""
    _note(None, _SPECIALIZE, address, None)


def note_check(queue: int) -> int:
    """The kernels of a check have been launched. Returns a `Flag`."""
    return _note(queue, _CHECK, 0, None)


def note_error_recorded(queue: int) -> None:
    """So have those that find its offender, for a later read."""
    _note(queue, _ERROR_RECORDED, 0, None)
