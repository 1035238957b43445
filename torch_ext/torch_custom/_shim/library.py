"""Loads the C++ shim, which registers itself with PyTorch, and wraps what it exports."""

import ctypes
import os
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_custom._compat import private
from torch_custom._shim.build import library_path

_holder = private.outside_backend_name()
if _holder != "privateuseone":
    raise ImportError(f"PyTorch has room for one outside backend, and {_holder!r} has taken it.")

_PATH = str(library_path())
_library = ctypes.CDLL(_PATH)
_quick = ctypes.PyDLL(_PATH)  # keeps the GIL
OFFSET_BITS: int = _library.custom_offset_bits()  # of an address, below its block's number
ITEM_STEP: int = _library.custom_item_step()  # between the positions of a list argument's items
_quick.custom_is_capturing.restype = ctypes.c_bool
_quick.custom_new_graph.restype = ctypes.c_void_p
set_number_range = _quick.custom_set_number_range
set_number_range.argtypes = ctypes.c_int, ctypes.c_double, ctypes.c_double
compiled_node, set_compiled_node = _quick.custom_compiled_node, _quick.custom_set_compiled_node
compiled_node.restype, set_compiled_node.argtypes = ctypes.c_int64, [ctypes.c_int64]
note_captured_step = _library.custom_note_captured_step
adopt, disown = _library.custom_adopt, _library.custom_disown
adopt.restype, adopt.argtypes, disown.argtypes = (
    ctypes.c_void_p,
    (ctypes.c_int, ctypes.c_void_p),
    (ctypes.c_void_p,),
)
_ADDRESS, _SIZE = ctypes.c_void_p, ctypes.c_size_t
is_pinned, bytes_being_copied = _library.custom_is_pinned, _library.custom_bytes_being_copied
is_pinned.restype, is_pinned.argtypes, bytes_being_copied.restype = ctypes.c_bool, [_ADDRESS], _SIZE
start_copy, wait_for_copies = _library.custom_start_copy, _library.custom_wait_for_copies
start_copy.argtypes = _ADDRESS, _ADDRESS, _SIZE, _SIZE, _ADDRESS, ctypes.c_bool
wait_for_copies.argtypes = _ADDRESS, _SIZE, ctypes.c_bool
wrap_dlpack_api = _library.custom_wrap_dlpack_api
wrap_dlpack_api.restype, wrap_dlpack_api.argtypes = _ADDRESS, [_ADDRESS]
draw = torch.ops._torch_custom.draw.default
trace_inputs = torch.ops._torch_custom.trace_inputs.default
trace_depth, abandon_trace = _quick.custom_trace_depth, _quick.custom_abandon_trace
_library.custom_op_stack.restype = ctypes.c_char_p


class Call(NamedTuple):
    serial: int  # tells one call of an op from the next on the same thread
    op: str


def watch_ops() -> None:
    _library.custom_watch_ops()


def op_stack() -> list[Call]:
    """The ops that this thread is inside, outermost first."""
    # Autograd nodes are recorded too, but not under a name of the form namespace::op.
    lines = (line.partition(" ") for line in _library.custom_op_stack().decode().splitlines())
    return [Call(int(serial), op) for serial, _, op in lines if op.count("::") == 1]


def serve(
    name: str, key: str, traits: Sequence[int], composite: bool, gradient: str | None = None
) -> None:
    """Put the native entry before an op's function. `traits` are the masks of signature.h's `Traits`."""
    masks = map(ctypes.c_uint64, traits)
    _library.custom_serve(
        name.encode(), key.encode(), *masks, composite, gradient and gradient.encode()
    )


def python_key(key: str) -> str:
    """Where the shim looks for the function behind its kernel for `key`."""
    _library.custom_python_key.restype = ctypes.c_char_p
    return _library.custom_python_key(key.encode()).decode()


def serve_under_transforms(name: str, key: str) -> None:
    _library.custom_serve_under_transforms(name.encode(), key.encode())


def autocast(name: str, rule: str) -> None:
    _library.custom_autocast(name.encode(), rule.encode())


def redispatch(name: str, key: str, cpu_key: str) -> None:
    _library.custom_redispatch(name.encode(), key.encode(), cpu_key.encode())


def differentiate(name: str, gradient: str, is_constant: bool) -> None:
    _library.custom_differentiate(name.encode(), gradient.encode(), is_constant)


def exchange_replay_mode(mode: str) -> str:
    _library.custom_exchange_replay_mode.restype = ctypes.c_char_p
    previous = _library.custom_exchange_replay_mode(os.fsencode(mode))
    if previous is None:
        raise ValueError(f"TORCH_CUSTOM_REPLAY must be 0, 1 or verify, not {mode!r}.")
    return previous.decode()


def _int64s(values: Sequence[int]) -> tuple[bytes, ctypes.c_size_t]:
    return array("q", values).tobytes(), _SIZE(len(values))


def set_size_program(words: Sequence[int]) -> None:
    _quick.custom_set_size_program(*_int64s(words))


def set_result_registers(result: torch.Tensor, part: int, registers: Sequence[int]) -> None:
    address = _ADDRESS(private.impl_address(result))
    _quick.custom_set_result_registers(address, part, *_int64s(registers))


def keyed_settings() -> frozenset[str]:
    _library.custom_keyed_settings.restype = ctypes.c_char_p
    return frozenset(_library.custom_keyed_settings().decode().split())


def plan_bytes(index: int) -> int:
    _library.custom_plan_bytes.restype = ctypes.c_size_t
    return _library.custom_plan_bytes(index)


def reset_plans(most_bytes: int = 0, fields_left_out: int = 0) -> None:
    """For tests: drop every plan, and set the cache's size and what keys leave out."""
    _library.custom_reset_plans(ctypes.c_size_t(most_bytes), fields_left_out)


def is_capturing() -> bool:
    return _quick.custom_is_capturing(False)


def break_capture() -> bool:
    """Whether this thread's work is being captured. That graph can then never be replayed."""
    return _quick.custom_is_capturing(True)


def new_graph() -> int:
    return _quick.custom_new_graph()


def delete_graph(handle: int) -> None:
    _quick.custom_delete_graph(ctypes.c_void_p(handle))


class OpCount(NamedTuple):
    op: str
    dtype: str
    layout: str  # dense or sparse
    calls: int
    host_ops: list[str]  # what fell back inside it


def start_census() -> None:
    _library.custom_start_census()


def note_fallback(op: str) -> None:
    _library.custom_census_fallback(op.encode())


def census() -> list[OpCount]:
    """The outermost ops that have used the device since `start_census`, on all threads."""
    _library.custom_census.restype = ctypes.c_char_p
    rows = (line.split("\t") for line in _library.custom_census().decode().splitlines())
    return [OpCount(op, dtype, layout, int(n), host) for op, dtype, layout, n, *host in rows]


def seed_all(seed: int) -> None:
    _library.custom_seed_all(ctypes.c_uint64(seed))


def set_memory_fraction(index: int, fraction: float) -> None:
    _library.custom_set_memory_fraction(index, ctypes.c_double(fraction))


def default_generator(index: int) -> torch.Generator:
    return torch.ops._torch_custom.default_generator(index)


def wrapped_number(number: complex) -> torch.Tensor:
    """A tensor that takes part in type promotion as the Python number does."""
    dtypes = {bool: torch.bool, float: torch.float64, complex: torch.complex128}
    integer = torch.uint64 if isinstance(number, int) and number >= 2**63 else torch.int64
    tensor = torch.tensor(number, dtype=dtypes.get(type(number), integer), device="cpu")
    torch.ops._torch_custom.mark_wrapped_number(tensor)
    return tensor
