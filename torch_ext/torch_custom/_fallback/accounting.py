"""Decides which downloads are fallbacks, applies the policy, and tells the trackers."""

import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import TypeVar

from custom_backend.runtime import counters, native
from torch_custom._compat import private
from torch_custom._device.callbacks import callback
from torch_custom._fallback import user_code
from torch_custom._fallback.tracker import Tracker
from torch_custom._shim import library as shim

_T = TypeVar("_T")
_POLICIES = ("warn", "allow", "error")
# Inside only these, a download is what the user asked for.
_TRANSFER_OPS = frozenset(
    f"aten::{name}"
    for name in (
        *("to", "_to_copy", "_to_cpu", "type_as"),
        *("copy_", "_foreach_copy_", "_copy_from", "_copy_from_and_resize"),
    )
)

trackers: list[Tracker] = []
strict_scopes: list[object] = []
_warned: set[str] = set()


class FallbackError(NotImplementedError):
    """An op would have run on the host where that is forbidden."""

    __module__ = "torch_custom.readback"


class FallbackWarning(UserWarning):
    """An op ran on the host. Given once for each op."""

    __module__ = "torch_custom.readback"


Origin = tuple[str, user_code.Line]  # an op, and the line that called it


class _ThisThread(threading.local):
    collective: Origin | None = None
    hosted_op: str | None = None
    last_counted_call: shim.Call | None = None


_thread = _ThisThread()


def install() -> None:
    counters.download_observers.append(_on_download)


def on_host(op: str, action: Callable[[], _T]) -> _T:
    """Count `op` as a fallback, or refuse it. What `action` downloads are its operands.

    Not a context manager, whose exit an interrupt can skip.
    """
    _count_fallback(op)
    outer, _thread.hosted_op = _thread.hosted_op, op
    try:
        return action()
    finally:
        _thread.hosted_op = outer


def origin_of(op: str) -> Origin:
    _note_host_work(op, "passes through the host")
    return op, user_code.current_line()


def communicating(origin: Origin, action: Callable[[], _T]) -> _T:
    """Charge what `action` stages to a collective, which another thread may have called."""
    outer, _thread.collective = _thread.collective, origin
    try:
        return action()
    finally:
        _thread.collective = outer


def _policy() -> str:
    policy = os.environ.get("TORCH_CUSTOM_FALLBACK", "").strip().lower() or "warn"
    if policy not in _POLICIES:
        raise ValueError(f"TORCH_CUSTOM_FALLBACK must be warn, allow or error, not {policy!r}.")
    return policy


def _note_host_work(op: str, how: str) -> None:
    """Neither a graph nor a plan could repeat it."""
    _refuse_capture(f"{op} {how}")
    native.mark_uncacheable(f"it {how}")


def _refuse_capture(what: str) -> None:
    if shim.break_capture():
        raise RuntimeError(
            f"{user_code.current_line()}: {what}, which is not possible while a graph is being "
            "captured. Move it out of the capture."
        )


@callback("(str op, str reason) -> ()")
def count_miss(op: str, reason: str) -> None:
    with counters.lock:
        for tracker in trackers:
            tracker.miss_reasons[op, reason] += 1


def _count_fallback(op: str) -> None:
    _note_host_work(op, "falls back to the host")
    policy = _policy()
    if strict_scopes or policy == "error":
        cause = "readback.strict()" if strict_scopes else "TORCH_CUSTOM_FALLBACK=error"
        raise FallbackError(f"{op} would read its operands on the host, which {cause} forbids.")
    if policy == "warn" and op not in _warned:
        text = (
            f"{op} has no route on the custom device, so it runs on the CPU. "
            "TORCH_CUSTOM_FALLBACK=allow silences this, and =error forbids it."
        )
        warnings.warn_explicit(text, FallbackWarning, *user_code.current_line())
        _warned.add(op)
    if trackers:
        shim.note_fallback(op)
        line = user_code.current_line()
        with counters.lock:
            for tracker in trackers:
                tracker._add_fallback(op, line)


def _on_download(purpose: counters.Purpose, nbytes: int) -> None:
    _refuse_capture(f"this needs a download ({purpose}) from the device")
    if purpose == "communication" and _thread.collective:
        with counters.lock:
            for tracker in trackers:
                tracker._add_download(*_thread.collective, purpose, nbytes)
        return
    op = _thread.hosted_op
    carries_data = purpose in ("explicit", "operand")
    if op is not None:
        purpose = "operand" if carries_data else purpose
    elif carries_data or trackers:
        stack = shim.op_stack()
        inside = [call for call in stack if call.op.partition(".")[0] not in _TRANSFER_OPS]
        if carries_data and inside:  # a plan would not ask again whether it is a fallback
            native.mark_uncacheable("it reads from the device")
        if carries_data and inside and not (_in_saved_tensor_hook() or _is_generator_state()):
            call, purpose = inside[-1], "operand"
            op = call.op
            if call != _thread.last_counted_call:  # once a call, however many operands it reads
                _count_fallback(op)
                _thread.last_counted_call = call
        else:
            op = stack[0].op if stack else "(outside any op)"
    if trackers and op is not None:
        line = user_code.current_line()
        with counters.lock:
            for tracker in trackers:
                tracker._add_download(op, line, purpose, nbytes)


def _in_saved_tensor_hook() -> bool:
    """Such a hook (`save_on_cpu`, for one) is the user's own code, although an op calls it."""
    code = getattr(private.saved_tensor_pack_hook(), "__code__", None)
    return (
        any(frame.f_code is code for frame in user_code.frames(sys._getframe())) if code else False
    )


def _is_generator_state() -> bool:
    """Inside each random op, DTensor passes the generator's state through the device and back."""
    callers = (frame.f_globals.get("__name__", "") for frame in user_code.frames(sys._getframe()))
    ours = ("torch_custom.", "custom_backend.")
    return (
        next((caller for caller in callers if not caller.startswith(ours)), "")
        == private.DTENSOR_RANDOM_MODULE
    )
