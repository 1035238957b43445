"""The host-readback registry: what leaves the device, counted, and forbidden if you wish."""

from collections.abc import Iterator
from contextlib import contextmanager

from custom_backend.runtime import counters, native
from torch_custom._compat import private
from torch_custom._fallback import accounting
from torch_custom._fallback.accounting import FallbackError, FallbackWarning
from torch_custom._fallback.tracker import Tracker

__all__ = ["FallbackError", "FallbackWarning", "Tracker", "host_ops", "strict", "track"]

_DEVICE_ROUTES = (
    "PrivateUse1",
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)


@contextmanager
def strict() -> Iterator[None]:
    """Make every fallback raise FallbackError, on all threads. `.cpu()` and `.item()` stay allowed."""
    scope = object()
    try:
        accounting.strict_scopes.append(scope)
        yield
    finally:
        accounting.strict_scopes.remove(scope)


@contextmanager
def track() -> Iterator[Tracker]:
    """Count fallbacks, transfers, launches and repeated calls, on all threads and devices."""
    with counters.lock:
        tracker = Tracker()
        accounting.trackers.append(tracker)
        native.shared.is_tracked = True
    try:
        yield tracker
    finally:
        with counters.lock:
            accounting.trackers.remove(tracker)
            native.shared.is_tracked = bool(accounting.trackers)
            tracker._stop()


def host_ops() -> list[str]:
    """The aten ops that run on the CPU, named as in `Tracker.fallbacks`.

    An op that is not listed may still be composed of one that is: `sparse.spdiags` of `aten::_spdiags`.
    """
    without_route = {
        op
        for op in private.all_op_names()
        if op.startswith("aten::")
        and private.has_kernel(op, "CPU")
        and not any(private.has_kernel(op, key) for key in _DEVICE_ROUTES)
    }
    return sorted(without_route)
