"""Copies that do not block. A user event holds the queue, so nothing here depends on time."""

import io
import threading
from contextlib import contextmanager

import pyopencl as cl
import pytest
import torch

from custom_backend.runtime import devices
from torch_custom import readback
from torch_custom._device import pinned

pytestmark = pytest.mark.runtime
X = torch.arange(40_000.0).view(200, 200)


@contextmanager
def held(seconds=60.0):
    """Nothing that is queued runs until the block ends, or the time has passed. Gives whether it has."""
    device, opened = devices.get(0), threading.Event()
    gate = cl.UserEvent(device.context)

    def open_gate():
        opened.set()
        gate.set_status(cl.command_execution_status.COMPLETE)

    ballast = torch.empty(2**20, device="custom").zero_()
    cl.enqueue_marker(device._queue, [gate])
    was_shared, device.state.is_shared = device.state.is_shared, True
    ballast.zero_()  # so that the device knows that it is busy
    timer = threading.Timer(seconds, open_gate)
    timer.start()
    try:
        yield opened
    finally:
        timer.cancel()
        timer.join()
        if not opened.is_set():
            open_gate()
        torch.custom.synchronize()
        device.state.is_shared = was_shared


def test_pinned_memory_is_the_drivers_and_is_cached_until_the_cache_is_emptied():
    X.to("custom")
    torch.custom.empty_cache()
    host = X.pin_memory()
    address = host.data_ptr()
    assert isinstance(pinned._mappings[address].base, cl.MemoryMap)
    del host
    assert X.pin_memory().data_ptr() == address
    torch.custom.empty_cache()
    assert address not in pinned._mappings


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("layout", [lambda x: x, torch.t, lambda x: x[:1], lambda x: x[::2]])
def test_copies_return_at_once_and_keep_their_memory(dtype, layout):
    sources, expected = [layout(X.pin_memory()), layout(X.clone())], layout(X).to(dtype)
    sources[0].to("custom", dtype).cpu()  # builds the kernels
    with held() as opened, readback.track() as tracker:
        uploaded = [source.to("custom", dtype, non_blocking=True) for source in sources]
        sources.pop().zero_()
        del sources
        others = [torch.full_like(X, -1).pin_memory() for _ in range(3)]
        back = [tensor.to("cpu", non_blocking=True) for tensor in uploaded]
        again = back[0].view(back[0].shape).to("custom", non_blocking=True)
        uploaded[1].to("cpu", non_blocking=True)  # dropped while the device has yet to write it
        others += [torch.full_like(expected, -1).pin_memory() for _ in range(3)]
        assert not opened.is_set()
    assert all(torch.equal(tensor.cpu(), expected) for tensor in (*back, again))
    assert all((tensor == -1).all() for tensor in others)
    assert (tracker.uploads, tracker.downloads) == (3, 3)


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READERS = {
    "op": lambda x: x + 0,
    "list": lambda x: torch.cat([x]),
    "numpy": lambda x: torch.tensor(x.numpy().copy()),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "save": saved_and_loaded,
    "upload": lambda x: x.to("custom").cpu(),
}


@pytest.mark.parametrize("reader", READERS)
def test_reading_a_download_waits_for_it(reader):
    on_device, host = X.to("custom"), torch.zeros_like(X).pin_memory()
    with held(0.05):
        host.copy_(on_device, non_blocking=True)
        seen = READERS[reader](host)
    assert torch.equal(seen, X)


def test_only_writing_what_is_being_uploaded_waits():
    host = X.pin_memory()
    with held() as opened:
        host[:100].to("custom", non_blocking=True)
        assert host.sum() == X.sum()
        host[100:].zero_()
        assert not opened.is_set()
    with held(0.05):
        uploaded = host[:100].to("custom", non_blocking=True)
        host[99].zero_()
    assert torch.equal(uploaded.cpu(), X[:100])


def test_a_download_that_does_not_block_still_raises_a_deferred_error():
    x, bad = X.to("custom"), torch.tensor([200] * 200, device="custom")
    with torch.custom.bounds_check("deferred"), pytest.raises(IndexError, match="200"):
        x[bad].to("cpu", non_blocking=True)


def test_a_repeated_download_stays_out_of_python_and_is_still_counted(replaying):
    x = torch.arange(12.0, device="custom").view(4, 3)
    for row in (1, 2, 3):
        with readback.track() as seen:
            assert x[row].cpu().tolist() == [3 * row, 3 * row + 1, 3 * row + 2]
    assert (seen.misses, seen.downloads_by_purpose["explicit"]) == (0, 1)


def test_a_repeated_download_inside_an_op_is_still_a_fallback():
    @torch.library.custom_op("test_transfers::on_host", mutates_args=())
    def on_host(x: torch.Tensor) -> torch.Tensor:
        return x.cpu().sin().to(x.device)

    x = torch.ones(3, device="custom")
    for _ in range(3):
        x.cpu()
        with readback.strict(), pytest.raises(readback.FallbackError):
            on_host(x)


def test_a_repeated_download_raises_a_deferred_error():
    x, bad = torch.ones(3, device="custom"), torch.tensor([7], device="custom")
    with torch.custom.bounds_check("deferred"):
        x.cpu(), x.cpu()
        x[bad]
        with pytest.raises(IndexError):
            x.cpu()
