"""The points where the host waits for the device, and so where deferred errors surface."""

from array import array

from custom_backend.kernels.core import bounds
from custom_backend.runtime import native, sizes
from custom_backend.runtime.counters import Purpose
from custom_backend.runtime.device import Device
from custom_backend.view import View


def upload(target: View, host: memoryview) -> None:
    """Write `host` over the span of the view."""
    target.device.upload(target.buffer, target.first_byte, host)
    sizes.note_register(target.nbytes)


def download(host: memoryview, source: View, purpose: Purpose) -> None:
    """Fill `host` from the bytes that start at the view's first element."""
    bounds.raise_pending(source.device)
    source.device.download(host, source.buffer, source.first_byte, purpose)


def download_result(host: memoryview, source: View) -> None:
    """As `download`, at the user's request. The op must not look at `host`, and so can have a plan."""
    device = source.device
    bounds.raise_pending(device)
    if not device.note_download(host, source.buffer, source.first_byte):
        device.download(host, source.buffer, source.first_byte, "explicit", keeps_plan=True)
    sizes.note_register(source.nbytes)


def read_element(source: View, purpose: Purpose) -> bytes:
    """The view's first element, in exactly one download in either bounds-check mode."""
    data = bounds.read_element_or_raise(source, purpose)
    if data is None:
        host = bytearray(source.dtype.size)
        download(memoryview(host), source, purpose)
        data = bytes(host)
    return data


def read_sizes(source: View) -> list[int]:
    """Contiguous int64s, in one download. An op that reads only such numbers can have a plan."""
    device, offset = source.device, source.first_byte
    values = array("q", bytes(8 * source.numel))
    host, address = memoryview(values).cast("B"), values.buffer_info()[0]
    if device.state.has_deferred_checks:
        if len(values) == 1:
            host[:] = read_element(source, "size")
        else:
            download(host, source, "size")
        return values.tolist()
    if not native.knows_sizes(len(values), address):
        device.download(host, source.buffer, offset, "size", keeps_plan=True)
    buffer = source.buffer.int_ptr
    native.note_size_read(device.queue, buffer, sizes.current(offset), len(values), address)
    sizes.note_register(offset)
    program = sizes.this_thread.program
    return [program.read(value) for value in values] if program else values.tolist()  # type: ignore[misc]


def synchronize(device: Device) -> None:
    device.finish()
    bounds.raise_pending(device)
