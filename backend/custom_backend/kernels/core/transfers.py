"""The points where the host waits for the device, and so where deferred errors surface."""

from custom_backend.kernels.core import bounds
from custom_backend.runtime.counters import Purpose
from custom_backend.runtime.device import Device
from custom_backend.view import View


def upload(target: View, host: memoryview) -> None:
    """Write `host` over the bytes that start at the view's first element."""
    target.device.upload(target.buffer, target.byte_range().start, host)


def download(host: memoryview, source: View, purpose: Purpose) -> None:
    """Fill `host` from the bytes that start at the view's first element."""
    bounds.raise_pending(source.device)
    source.device.download(host, source.buffer, source.byte_range().start, purpose)


def read_element(source: View, purpose: Purpose) -> bytes:
    """The view's first element, in exactly one download in either bounds-check mode."""
    data = bounds.read_element_or_raise(source, purpose)
    if data is None:
        host = bytearray(source.dtype.size)
        download(memoryview(host), source, purpose)
        data = bytes(host)
    return data


def synchronize(device: Device) -> None:
    device.finish()
    bounds.raise_pending(device)
