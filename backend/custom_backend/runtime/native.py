"""Loads csrc/, the owner of each device's queue and lock and of the counters. It knows no ops."""

import ctypes
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p, py_object
from functools import partial
from pathlib import Path
from typing import Any

from pyopencl import _cl

from custom_backend import compiled
from custom_backend.runtime.layouts import Layouts

SOURCES = Path(__file__).with_name("csrc")
COUNTS = ("launches", "builds", "uploads", "upload_bytes", "downloads", "download_bytes", "hits")

_PATH = str(compiled.library_path(compiled.Library("queue", "its queue", SOURCES)))
_waiting = ctypes.CDLL(_PATH, ctypes.RTLD_GLOBAL)  # a binding's own C++ links to it
_quick = ctypes.PyDLL(_PATH)  # keeps the GIL


def _bound(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    function = library[f"custom_{name}"]
    function.restype, function.argtypes = result, arguments
    return function


layouts = Layouts(_bound(_quick, "layouts", c_char_p)().decode())
_NOTES = layouts.enums["Note"]
FLAG_RAISED, FLAG_UNREAD, FLAG_CAPTURED = map(
    layouts.enums["Flag"].__getitem__, ("kRaised", "kUnread", "kCaptured")
)
opencl = layouts.structure("OpenCL").in_dll(_waiting, "custom_opencl")
shared = layouts.structure("Shared").in_dll(_waiting, "custom_shared")


def _share_the_loader() -> None:
    """Looking a name up in PyOpenCL's extension finds it in the loader that this links to."""
    extension = ctypes.CDLL(_cl.__file__)
    for field in layouts.fields["OpenCL"]:
        setattr(opencl, field.name, ctypes.cast(extension[f"cl{field.name}"], c_void_p).value)


_share_the_loader()
_ARRAY = (c_char_p, c_size_t)
_TRANSFER = (c_void_p, c_void_p, c_size_t, c_size_t, c_void_p)
open_queue = _bound(_quick, "open", c_void_p, c_int, c_void_p, c_char_p, c_size_t)
state_of = _bound(_quick, "state", ctypes.POINTER(layouts.structure("State")), c_void_p)
abandon = _bound(_quick, "abandon", None, c_void_p)
owns_lock = _bound(_quick, "owns_lock", c_int, c_void_p)
has_large_stack = _bound(_quick, "has_large_stack", c_int)
count_build = _bound(_quick, "count_build", None)
set_const_arguments = _bound(_quick, "set_const_arguments", None, c_void_p, c_void_p, c_uint64)
set_packer = _bound(_quick, "set_packer", None, c_void_p, c_void_p, c_void_p, c_size_t)
note_sharing = _bound(_quick, "note_sharing", None, c_void_p, c_void_p)
launch = _bound(_waiting, "launch", c_int, c_void_p, c_void_p, c_char_p, *_ARRAY * 3)
upload = _bound(_waiting, "upload", c_int, *_TRANSFER)
download = _bound(_waiting, "download", c_int, *_TRANSFER)
finish = _bound(_waiting, "finish", c_int, c_void_p)
is_idle = _bound(_waiting, "is_idle", c_int, c_void_p)
note_download = _bound(_quick, "note_download", c_int, *_TRANSFER)  # true in a trace
knows_sizes = _bound(_quick, "knows_sizes", c_int, c_size_t, c_void_p)
note_size_read = _bound(_quick, "note_size_read", None, *_TRANSFER)
_note = _bound(_quick, "note", c_int, c_void_p, c_int, c_int64, c_char_p)


def lock_of(queue: int, name: str = "lock") -> Any:
    """A context manager that runs no Python code. See Note [The device lock] in csrc/queue.h."""
    enter = _bound(_quick, name, None, c_void_p)
    leave = _bound(_quick, f"un{name}", None, c_void_p, py_object, py_object, py_object)
    methods = {"__enter__": partial(enter, queue), "__exit__": partial(leave, queue)}
    return type("Lock", (), {name: staticmethod(method) for name, method in methods.items()})()


def mark_uncacheable(reason: str) -> None:
    """Keep no plan for the ops that this thread is inside: it would leave out what they just did."""
    _note(None, _NOTES["kUncacheable"], 0, reason.encode())


def specialize_offset(address: int) -> None:
    """Make the running ops' plans valid only for the present offset of the operand at `address`."""
    _note(None, _NOTES["kSpecialize"], address, None)


def note_size_register(register: int) -> None:
    """In a trace, it holds the bytes of the last allocation or transfer, or the offset of the last size read."""
    _note(None, _NOTES["kSizeRegister"], register, None)


def needs_guard(queue: int, buffer: int) -> bool:
    """Whether a graph would read the status before this buffer is written. See Note [Checks in a graph]."""
    return bool(_note(queue, _NOTES["kWrite"], buffer, None) == FLAG_CAPTURED)


def note_check(queue: int) -> int:
    """The kernels of a bounds check have been launched. Returns a `Flag` of csrc/queue.h."""
    return _note(queue, _NOTES["kCheck"], 0, None)


def note_error_recorded(queue: int) -> None:
    """The kernels that record the check's first bad index have been launched too."""
    _note(queue, _NOTES["kErrorRecorded"], 0, None)


def note_loop_start(count_register: int) -> None:
    """In a trace, the launches up to `note_loop_end` are repeated."""
    _note(None, _NOTES["kLoopStart"], count_register, None)


def note_loop_end() -> None:
    _note(None, _NOTES["kLoopEnd"], 0, None)
