"""Memory that is shared through DLPack and with PyOpenCL."""

import ctypes
import gc
import weakref

import numpy
import pyopencl as cl
import pyopencl.array
import pytest
import torch
from torch.utils import dlpack

from custom_backend.runtime import devices
from torch_custom import quant, readback
from torch_custom._patches.pytorch.dlpack import _contents, _Described, _described

pytestmark = [pytest.mark.runtime, pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")]


@pytest.fixture
def queue():
    yield torch.custom.opencl_queue()
    torch.custom.synchronize()
    devices.get(0).state.is_shared = False


def numbers():
    return torch.arange(24.0, device="custom").view(4, 6)


@pytest.mark.parametrize("export", [lambda x: x, dlpack.to_dlpack, lambda x: x.__dlpack__()])
def test_a_round_trip_shares_memory_and_keeps_it_alive(export):
    gc.collect()
    before, x = torch.custom.memory_allocated(), numbers()
    with readback.track() as seen:
        view = torch.from_dlpack(export(x[1:, ::2].T))
        view.neg_()
    assert not seen.downloads and view.device == x.device and view.stride() == (2, 6)
    assert x[1].tolist() == [-6, 7, -8, 9, -10, 11]
    del x
    torch.zeros(24, device="custom")
    assert view[0].tolist() == [-6, -12, -18]
    del view
    gc.collect()
    assert torch.custom.memory_allocated() == before


def test_a_capsule_names_a_buffer_that_is_ready_on_any_queue(queue):
    x = (numbers() + 1)[2:]
    assert x.__dlpack_device__() == (dlpack.DLDeviceType.kDLOpenCL, 0)
    capsule, found = x.__dlpack__(max_version=(1, 0)), numpy.empty(2, "float32")
    described = _described(capsule)
    buffer = cl.Buffer.from_int_ptr(described.data)
    cl.enqueue_copy(cl.CommandQueue(queue.context), found, buffer, src_offset=described.byte_offset)
    assert (described.device_type, found.tolist()) == (4, [13, 14])


def test_copies_empty_tensors_and_packed_parts():
    x = numbers()
    assert torch.from_dlpack(x, copy=True).data_ptr() != x.data_ptr()
    assert torch.equal(torch.from_dlpack(x, device="cpu"), x.cpu())
    assert torch.from_dlpack(x[:0]).shape == (0, 6)
    packed = quant.quantize(torch.randn(2, 32, device="custom"), "mxfp4")
    for part in (packed.elements, packed.block_scales):
        shared = torch.from_dlpack(part)
        assert (shared.data_ptr(), shared.dtype) == (part.data_ptr(), part.dtype)


def test_a_tensor_and_an_array_see_each_other_in_order(queue):
    x = numbers()
    row = torch.custom.to_pyopencl(x)[1]
    for _ in range(20):
        row *= 2
        x.sub_(6)
    del x
    torch.zeros(24, device="custom")
    assert row.get()[:2].tolist() == [6, 6 + 2**20]


def test_a_tensor_keeps_an_array_until_it_goes(queue):
    array = pyopencl.array.arange(cl.CommandQueue(queue.context), 10, dtype="int32")
    tensor, twin, alive = (
        torch.custom.from_pyopencl(array[2::3]),
        torch.custom.from_pyopencl(array),
        weakref.ref(array),
    )
    del array
    assert (tensor.mul_(10) + 1).tolist() == [21, 51, 81] and twin[5] == 50 and alive() is not None
    with pytest.raises(RuntimeError, match="not resizable"):
        twin.resize_(100)
    del twin
    gc.collect()
    assert alive() is None and tensor.sum() == 150


def test_another_context_is_refused(queue):
    other = cl.Context([queue.device])
    array = pyopencl.array.empty(cl.CommandQueue(other), 24, "float32")
    with pytest.raises(BufferError, match="another context"):
        torch.custom.from_pyopencl(array)
    capsule = numbers().__dlpack__()
    _described(capsule).data = ctypes.c_void_p(array.data.int_ptr)
    with pytest.raises(BufferError, match="another context"):
        torch.from_dlpack(capsule)


def test_asarray_takes_our_capsule():
    x = torch.arange(6.0, device="custom")[2:]
    shared = torch.asarray(torch.utils.dlpack.to_dlpack(x))
    copied = torch.asarray(x.__dlpack__(), dtype=torch.int32, device="cpu")
    assert shared.data_ptr() == x.data_ptr() and copied.tolist() == [2, 3, 4, 5]
    with torch.device("custom"):
        assert torch.asarray([1]).device == x.device


def test_a_cpu_tensor_can_be_exported_to_the_device():
    capsule = torch.arange(3.0).__dlpack__(dl_device=(4, 0), max_version=(1, 0))
    moved = torch.from_dlpack(capsule)
    assert moved.device.type == "custom" and moved.tolist() == [0, 1, 2]


class ExchangeApi:
    """Calls the table as a consumer in C would."""

    def __init__(self):
        pointer = ctypes.c_void_p
        table = _contents(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
        functions = (pointer * 4).from_address(table + 16)
        self._allocate = ctypes.PYFUNCTYPE(ctypes.c_int, *[pointer] * 4)(functions[0])
        self._export = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, pointer)(functions[1])
        self._import = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, pointer)(functions[2])
        self._borrow = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, pointer)(functions[3])

    def borrowed(self, tensor):
        described = _Described()
        assert self._borrow(tensor, ctypes.byref(described)) == 0
        return described

    def round_trip(self, tensor):
        managed = ctypes.c_void_p()
        assert self._export(tensor, ctypes.byref(managed)) == 0
        return self._imported(managed)

    def allocated_like(self, tensor):
        managed = ctypes.c_void_p()
        assert (
            self._allocate(ctypes.byref(self.borrowed(tensor)), ctypes.byref(managed), None, None)
            == 0
        )
        return self._imported(managed)

    def _imported(self, managed):
        result = ctypes.py_object()
        assert self._import(managed, ctypes.byref(result)) == 0
        tensor = result.value
        ctypes.pythonapi.Py_DecRef(result)
        return tensor


def test_the_c_exchange_api_gives_the_buffer_and_takes_it_back():
    api, x = ExchangeApi(), torch.arange(6.0, device="custom")[2:]
    described = api.borrowed(x)
    buffer = torch.custom.to_pyopencl(x).base_data
    assert (described.device_type, described.data, described.byte_offset) == (4, buffer.int_ptr, 8)
    for tensor in (x, x.cpu()):
        back, fresh = api.round_trip(tensor), api.allocated_like(tensor)
        assert back.data_ptr() == tensor.data_ptr() != fresh.data_ptr()
        assert back.device == fresh.device == tensor.device
        assert fresh.copy_(back).tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize("route", ["capsule", "C"])
def test_an_export_waits_for_a_download(route):
    slow = torch.ones(700, 700, device="custom")
    for turn in range(1, 4):
        host = (slow @ slow @ slow * 0 + turn).to("cpu", non_blocking=True)
        if route == "C":
            seen = ctypes.c_float.from_address(ExchangeApi().borrowed(host).data).value
        else:
            seen = numpy.from_dlpack(host)[-1, -1]
        assert seen == turn and host.__dlpack_device__() == (1, 0)
