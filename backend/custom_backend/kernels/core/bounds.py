"""Bounds checks: kernels raise a flag on the device, and the host turns it into an exception.

Note [The status record]

Each device has one status record (status.cl) in device memory. A checked op uses it in four steps:

    check kernel    meets a bad index, and sets `raised`
    first_error.cl  if `raised`, stores the first bad index and its op, and sets `recorded`
    write kernel    does nothing if `raised`, so a failed op changes no tensor
    host            downloads the record, raises the exception, and clears the record

In immediate mode the host reads the flag right after the check kernel, and launches first_error.cl
only if it is set. In deferred mode, and in compiled or captured graphs, first_error.cl is always
launched, and the host reads the record at its next download. The record is sticky: the first error
stays in it until it is raised, and later errors do not replace it.

Ctrl-C can skip any clean-up code, so none is relied on. Two flags in `Queue::State`, which plans
also read, say what the record may hold:

    has_deferred_checks   Checks have run whose result nobody has read. The next download raises it.
    may_hold_stale_error  Set before a check kernel is launched, and unset when the check concludes.
                          If the next checked op finds it set, an op was interrupted, or its error has
                          been raised already. So that op clears the record first.

While deferred checks are unread, an optimizer's kernel is a write kernel too: see `guard_step`.

All of this happens under the device's lock: see Note [The device lock] in runtime/csrc/queue.h.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from custom_backend.kernels.core import first_error, origins
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.parameters import block
from custom_backend.runtime import devices, native
from custom_backend.runtime.buffer import Buffer
from custom_backend.runtime.counters import Purpose
from custom_backend.runtime.device import Device
from custom_backend.view import View

MODES = ("immediate", "deferred")
# What an error says about where it was found, by how its check ran.
_SETTINGS = {
    "immediate": "",
    "deferred": ', which ran under bounds_check("deferred")',
    "captured": ", in the replay of a graph",
    "compiled": ", in a compiled graph",
}
_MAX_GUARDED_STEPS = 1024  # between two reads of the record
_RECORD = block("core/status.cl", "Status")


class ErrorSpec(NamedTuple):
    """What a failed check raises. The text may use {value}, {position}, {size} and {largest}."""

    exception: type[Exception]
    text: str
    subject: str = "index"  # what a note calls the value. Empty for a flag


class BoundsCheck(NamedTuple):
    """Every element of `values` lies in [low, size)."""

    values: View
    low: int
    size: int
    error_spec: ErrorSpec
    index_dims: slice = slice(None)  # the others only repeat the user's tensor


class _Site(NamedTuple):
    op: str
    error_spec: ErrorSpec
    setting: str  # of _SETTINGS


class ReplayError(IndexError, RuntimeError):
    """From a graph, for an op that raises RuntimeError when it is called by itself."""


class _Status:
    """One device's status record."""

    def __init__(self, device: Device) -> None:
        self.device, self.state = device, device.state
        self.record = self._cleared()
        self.never_raised = self._cleared()
        self.undo_steps: list[Callable[[], None]] = []  # for those that `guard_step` has let by
        self.state.status, self.state.status_bytes = self.record.int_ptr, _RECORD.size
        self.state.flag_offset = _RECORD.spans["raised"].start

    def _cleared(self) -> Buffer:
        record = self.device.allocate(_RECORD.size)
        _clear(record, keeps_recorded=False)
        return record

    def clean(self) -> None:
        if self.state.may_hold_stale_error:
            _clear(self.record, keeps_recorded=self.state.has_deferred_checks)
            self.state.may_hold_stale_error = False

    def read(self, purpose: Purpose, ends_check: bool = False) -> dict[str, Any]:
        host = bytearray(_RECORD.size)
        self.device.download(memoryview(host), self.record, 0, purpose, ends_check)
        return _RECORD.unpack(host)

    def raise_pending(self, purpose: Purpose = "status") -> bytes:
        """Raise the recorded error, if there is one. Otherwise return the record's `scalar`."""
        self.clean()
        found = self.read(purpose)
        if not found["raised"]:
            self.undo_steps.clear()
            self.state.has_deferred_checks = False
            return found["scalar"]
        self.raise_error(found)

    def raise_error(self, found: dict[str, Any]) -> NoReturn:
        op, (exception, text, subject), setting = _sites[found["site"]]
        if setting == "captured" and exception is RuntimeError:
            exception = ReplayError
        error = exception(text.format(**found, largest=found["size"] - 1))
        for note in first_error.describe(subject, found):
            error.add_note(note)
        error.add_note(f"Found in {op}{_SETTINGS[setting]}{origins.describe(found)}.")
        steps, self.undo_steps = self.undo_steps, []
        for undo in steps[::-1][: found["skipped_steps"]]:
            undo()
        self.state.may_hold_stale_error, self.state.has_deferred_checks = True, False
        try:
            raise error
        finally:
            del error  # or it would keep this frame, and its callers' tensors, in a cycle
            self.clean()


def _clear(record: Buffer, keeps_recorded: bool) -> None:
    native.mark_uncacheable("it cleared the status record")
    clear = kernel(record.device, "core/bounds.cl", "clear")
    record.device.launch(clear, 1, record, *longs(keeps_recorded))


_lock = threading.Lock()
_statuses: dict[Device, _Status] = {}
_sites: list[_Site] = []  # the record names its op and error by position here
_site_numbers: dict[_Site, int] = {}
_modes = [(object(), "immediate")]  # the newest wins, whichever thread ends first
devices.keep_in_forked_child(_statuses)


def _status(device: Device) -> _Status:
    if device not in _statuses:
        with device.lock:
            if device not in _statuses:
                _statuses[device] = _Status(device)
    return _statuses[device]


def _number_of(site: _Site) -> int:
    with _lock:
        if site not in _site_numbers:
            _sites.append(site)
            _site_numbers[site] = len(_sites) - 1
        return _site_numbers[site]


class CheckedOp:
    """One checked op: `require` its checks, launch kernels that test them, `conclude`, then write.

    Write `with device.lock, CheckedOp(device, op) as check`. This class cannot take the lock itself:
    see Note [The device lock] in runtime/csrc/queue.h.
    Between `require` and `conclude`, call no other checked op and download nothing.
    """

    def __init__(self, device: Device, op: str) -> None:
        self.device = device
        self._op = op
        self._status = _status(device)
        self._stages: list[tuple[BoundsCheck, ...]] = []
        self._is_compiled = device.state.deferring > 0
        self._is_deferred = self._is_compiled or native.shared.is_deferred
        self.flag: Buffer = self._status.record

    def __enter__(self) -> "CheckedOp":
        assert native.owns_lock(self.device.queue)
        self._status.clean()
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        if exception_type is None:
            self.conclude()

    def require(self, *checks: BoundsCheck) -> None:
        """An error in an earlier call's checks is reported first. Within a call, the earliest position is."""
        if not self._stages and self.device.state.has_deferred_checks and not self._is_deferred:
            self._status.raise_pending()
        self.device.state.may_hold_stale_error = True
        self._stages.append(checks)

    def conclude(self) -> None:
        """Raise now in immediate mode. In deferred mode, leave any error for a later download."""
        if not self._stages:
            return
        known = native.note_check(self.device.queue)
        if known == native.FLAG_CAPTURED or self._is_deferred:
            later = "compiled" if self._is_compiled else "deferred"
            self._record_first_error("captured" if known == native.FLAG_CAPTURED else later)
            native.note_error_recorded(self.device.queue)
            self.device.state.has_deferred_checks |= known != native.FLAG_CAPTURED
        elif self._is_raised(known):
            self._record_first_error("immediate")
            self._status.raise_error(self._status.read("status"))
        self.device.state.may_hold_stale_error = False
        self._stages = []

    def _is_raised(self, known: int) -> bool:
        """`known` saves a download where a plan has read this flag, failed, and handed over to Python."""
        if known == native.FLAG_UNREAD:
            return bool(self._status.read("status", True)["raised"])
        return known == native.FLAG_RAISED

    def _record_first_error(self, setting: str) -> None:
        checks = [(stage, check) for stage, group in enumerate(self._stages) for check in group]
        origin = origins.argument(setting == "captured" or native.shared.is_deferred)
        for count, (stage, check) in enumerate(checks, 1):
            site = _number_of(_Site(self._op, check.error_spec, setting))
            first_error.find(
                self.flag,
                check.values,
                check.index_dims,
                (check.low, check.size),
                stage,
                site,
                origin,
                is_last=count == len(checks),
            )


def unguarded(device: Device) -> Buffer:
    """A flag that is never raised, for kernels whose indices cannot be out of range."""
    return _status(device).never_raised


def flag_of(device: Device) -> Buffer:
    """For a kernel that checks nothing itself, but must not write once an earlier check has failed."""
    return _status(device).record


def defers_checks(device: Device) -> bool:
    """Then an op should download nothing that it can do without."""
    return bool(
        native.shared.is_deferred or (native.owns_lock(device.queue) and device.state.deferring)
    )


def has_unread_checks(device: Device) -> bool:
    return bool(device.state.has_deferred_checks)


def guard_step(device: Device, undo: Callable[[], None]) -> None:
    """Follows an optimizer's kernels that were given `flag_of`, under one hold of the device's lock.

    Only the device knows yet whether they did anything. If not, `undo` is called before the error is raised.
    """
    status = _status(device)
    device.launch(kernel(device, "core/bounds.cl", "count_skipped_step"), 1, status.record)
    status.undo_steps.append(undo)
    if len(status.undo_steps) >= _MAX_GUARDED_STEPS:
        status.raise_pending()


def end_deferring(device: Device) -> None:
    """The last step under the device's `deferring_lock`."""
    if device.state.deferring == 1 and not native.shared.is_deferred:
        raise_pending(device)


def raise_pending(device: Device) -> None:
    """Raise the error that a deferred check has found, if any."""
    status = _statuses.get(device)
    if status and status.state.has_deferred_checks:
        with device.lock:
            if status.state.has_deferred_checks:
                status.raise_pending()


def raise_all_pending(remaining: list[Device]) -> None:
    """Every device is cleared, even when the first one raises."""
    if remaining:
        try:
            raise_pending(remaining[0])
        finally:
            raise_all_pending(remaining[1:])


def make_ready(device: Device) -> None:
    """Do now what the first check of a graph would otherwise have to."""
    with device.lock:
        _status(device).clean()


def read_element_or_raise(element: View, purpose: Purpose) -> bytes | None:
    """Read the status record and one element in a single download. None if no check is pending."""
    status, size = _statuses.get(element.device), element.dtype.size
    if not (status and status.state.has_deferred_checks):
        return None
    with element.device.lock:
        copy_scalar = kernel(element.device, "core/bounds.cl", "copy_scalar")
        element.device.launch(
            copy_scalar, 1, status.record, element.buffer, *longs(element.first_byte, size)
        )
        return status.raise_pending(purpose)[:size]


@contextmanager
def mode(name: str) -> Iterator[None]:
    if name not in MODES:
        raise ValueError(f'The bounds_check mode must be "immediate" or "deferred", not {name!r}.')
    entry = object(), name
    try:
        _modes.append(entry)
        native.shared.is_deferred = name == "deferred"
        if name == "immediate":
            raise_all_pending(devices.opened())
        yield
    finally:
        _modes.remove(entry)
        native.shared.is_deferred = _modes[-1][1] == "deferred"
        raise_all_pending(devices.opened())
