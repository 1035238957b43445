"""Doubles that behave as GPU drivers do, and as CPU runtimes never will."""

import ctypes
import dataclasses
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pyopencl as cl
import pytest
import torch

from agreement import agree, assert_same, noise
from custom_backend.errors import DeviceError
from custom_backend.runtime import devices, discovery, native, programs, schedule
from doubles import as_gpu
from torch_custom import quant
from torch_custom._dispatch import restart

MIB = 2**20
NVIDIA, AMD, INTEL = 0x10DE, 0x1002, 0x8086


def gpu(name, vendor, units, is_discrete=True, version="OpenCL C 1.2 "):
    return SimpleNamespace(
        name=name, vendor_id=vendor, max_compute_units=units, host_unified_memory=not is_discrete,
        opencl_c_version=version, available=True, type=cl.device_type.GPU, max_clock_frequency=1500,
        global_mem_size=2000 * MIB, max_mem_alloc_size=500 * MIB, driver_version="1", extensions="",
        single_fp_config=cl.device_fp_config.INF_NAN,
    )  # fmt: skip


def listed(monkeypatch, platforms, request=""):
    doubles = [SimpleNamespace(name=name, get_devices=cards.copy) for name, cards in platforms]
    monkeypatch.setattr(cl, "get_platforms", lambda: doubles)
    return [
        (info.runtime, info.name) for info in discovery.select([*discovery._enumerate()], request)
    ]


def test_two_platforms_of_one_name_both_count_and_the_fastest_card_leads(monkeypatch):
    platforms = [
        ("Intel(R) OpenCL Graphics", [gpu("Iris", INTEL, 96, is_discrete=False)]),
        ("NVIDIA CUDA", [gpu("small", NVIDIA, 20), gpu("small", NVIDIA, 20)]),
        ("Intel(R) OpenCL Graphics", [gpu("Arc", INTEL, 512)]),
    ]
    assert [name for _, name in listed(monkeypatch, platforms)] == ["Arc", "small", "small", "Iris"]


def test_one_card_under_three_runtimes_is_one_device(monkeypatch):
    platforms = [
        ("Clover", [gpu("Radeon (navi)", AMD, 60, version="OpenCL C 1.1 ")]),
        ("rusticl", [gpu("Radeon (radeonsi)", AMD, 60), gpu("UHD", INTEL, 24, is_discrete=False)]),
        ("AMD Accelerated Parallel Processing", [gpu("gfx1030", AMD, 30)]),
    ]
    assert listed(monkeypatch, platforms) == [("amd", "gfx1030"), ("rusticl", "UHD")]
    assert listed(monkeypatch, platforms, "radeon") == [("rusticl", "Radeon (radeonsi)")]


class Full(cl.Error):
    code = cl.status_code.OUT_OF_RESOURCES


def test_a_driver_that_finds_itself_full_at_first_use_gets_the_cache_back(monkeypatch):
    device, fill = devices.get(0), cl.enqueue_fill_buffer
    torch.custom.empty_cache()
    room = torch.custom.memory_reserved() + 100 * MIB

    def first_use(*arguments):
        if torch.custom.memory_reserved() > room:  # which counts the new block
            raise Full("clEnqueueFillBuffer failed: OUT_OF_RESOURCES")
        return fill(*arguments)

    monkeypatch.setattr(device, "info", dataclasses.replace(device.info, kind="gpu"))
    monkeypatch.setattr(cl, "enqueue_fill_buffer", first_use)
    torch.empty(72 * MIB, dtype=torch.uint8, device="custom")
    kept = torch.empty(40 * MIB, dtype=torch.uint8, device="custom")
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        torch.empty(72 * MIB, dtype=torch.uint8, device="custom")
    assert kept[:5].fill_(3).sum().item() == 15


@contextmanager
def replaced(name, arguments, double):
    """One of the queue's OpenCL functions. The double gets the real one, then its arguments."""
    kind = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * arguments)
    real = getattr(native.opencl, name)
    stand_in = kind(lambda *given: double(kind(real), *given))
    setattr(native.opencl, name, ctypes.cast(stand_in, ctypes.c_void_p).value)
    try:
        yield
    finally:
        setattr(native.opencl, name, real)


@pytest.mark.parametrize("wait", [lambda _: torch.custom.synchronize(), lambda x: x.cpu()])
def test_a_killed_kernel_is_an_exception(wait, queued):
    def killed(real, event, name, size, value, length):
        code = real(event, name, size, value, length)
        status = ctypes.c_int.from_address(value)
        status.value = status.value or cl.status_code.OUT_OF_RESOURCES
        return code

    x = torch.ones(500_000, device="custom")
    torch.custom.synchronize()
    with replaced("GetEventInfo", 5, killed), pytest.raises(DeviceError, match="watchdog"):
        wait(x + 1)


@pytest.mark.parametrize("status", [-5, -36])
@pytest.mark.parametrize("function, arguments", [("Finish", 1), ("EnqueueNDRangeKernel", 9)])
def test_nvidias_statuses_after_a_launch_are_explained(status, function, arguments, queued):
    x = torch.ones(500_000, device="custom")
    explained = pytest.raises(DeviceError, match=r"ended a kernel.*watchdog")
    with replaced(function, arguments, lambda *_: status), explained:
        x.add_(1)
        torch.custom.synchronize()


def test_no_launch_waits_for_a_flush(queued):
    x, flushes = torch.ones(500_000, device="custom"), []
    with replaced("Flush", 1, lambda real, queue: flushes.append(queue) or real(queue)):
        x + 1, x + 1
    assert len(flushes) == 2


def test_a_gpu_says_what_its_arithmetic_lacks(monkeypatch):
    platform = SimpleNamespace(name="rusticl", get_devices=lambda: [gpu("Radeon", AMD, 60)])
    monkeypatch.setattr(cl, "get_platforms", lambda: [platform])
    (info,) = discovery._enumerate()
    assert not (info.rounds_division or info.has_fma or info.keeps_subnormals)


@contextmanager
def dividing_roughly(monkeypatch, **claims):
    """Relaxed mathematics makes a CPU runtime multiply by an estimate of the reciprocal."""
    monkeypatch.setattr(programs, "options_for", lambda _: ["-cl-fast-relaxed-math"])
    with as_gpu(**claims):
        yield


def test_rough_division_is_corrected(monkeypatch):
    divisors = torch.arange(1.0, 4097)

    def truncated():
        return torch.div(divisors.custom() * 7, divisors.custom(), rounding_mode="trunc")

    with dividing_roughly(monkeypatch):
        assert (truncated() == 6).any(), "the double divides exactly"
    bits = torch.randint(-(2**31), 2**31, (2, 200_000), generator=torch.Generator().manual_seed(0))
    edges = torch.tensor([0, -0.0, 1, 2, 3, 1e-45, 4e-45, 1.2e-38, 3.4e38, -torch.inf, torch.nan])
    pairs = torch.cat([bits.int().view(torch.float32), torch.cartesian_prod(edges, edges).t()], 1)
    with dividing_roughly(monkeypatch, rounds_division=False):
        assert (truncated() == 7).all()
        assert_same(pairs[0].custom() / pairs[1].custom(), pairs[0] / pairs[1])
        agree(lambda x: x.histc(41, 0, 41), torch.arange(42.0))


def test_corrected_division_gives_the_same_quantized_bytes():
    x = noise((8, 256), torch.float32)
    with as_gpu(rounds_division=False, has_fma=False):
        assert_same(*(quant.quantize(tensor, "nvfp4").dequantize() for tensor in (x.custom(), x)))
        agree(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.041, 3, -128, 127), x)


def test_without_fma_products_take_two_steps_and_functions_stay_accurate():
    near_one = torch.tensor([1 + 2.0**-12])
    with as_gpu(has_fma=False):
        assert torch.add(-near_one.square().custom(), near_one.custom(), alpha=near_one.item()) == 0
        x = torch.linspace(-80, 80, 999)
        agree(lambda x: (x.exp(), (x / 20).tanh()), x, rtol=3e-7, atol=0)
    with as_gpu():
        assert torch.add(-near_one.square().custom(), near_one.custom(), alpha=near_one.item()) > 0


@pytest.mark.parametrize("has_float64", [False, True])
def test_float32_ops_need_no_float64(has_float64, monkeypatch):
    sources, build = [], programs.build
    monkeypatch.setattr(programs, "build", lambda *given: sources.append(given[2]) or build(*given))
    beyond = torch.tensor([3e38, 3e38, -3e38, -3e38, 1e-30, 1e-30, torch.inf, 1, -torch.inf])
    with as_gpu(has_float64=has_float64):
        agree(lambda x: x.cumsum(0), torch.full((300_000,), 0.1))
        agree(lambda x: x.cumsum(0), beyond)
        agree(lambda x: x.cumsum(0), noise((2000, 2), torch.complex64))
        for ends in [(0.1, 2e6, 0.7), (-(2.0**127), 2.0**127, 2.0**124), (5, -5, -0.3)]:
            exact = torch.arange(*ends, dtype=torch.float64)
            assert_same(torch.arange(*ends, device="custom"), exact.float())
        for ends in [(0.125, 7, 1001), (-(2.0**127), 2.0**127, 2), (3, 4, 1)]:
            exact = torch.linspace(*ends, dtype=torch.float64)
            assert_same(torch.linspace(*ends, device="custom"), exact.float())
        agree(torch.digamma, torch.linspace(2, 50, 99), rtol=1e-6, atol=0)
    assert sources and all("#define USES_FLOAT64 0" in source for source in sources)


def test_a_grad_scaler_needs_no_float64():
    with as_gpu(has_float64=False):
        weight, scaler = (
            torch.ones(3, device="custom").requires_grad_(),
            torch.amp.GradScaler("custom"),
        )
        optimizer = torch.optim.SGD([weight], lr=0.25)
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert weight.tolist() == [0.75] * 3 and type(scaler._scale) is torch.Tensor
    assert scaler.get_scale() == 65536


@pytest.fixture
def small_groups(monkeypatch, tmp_path):
    """Gives the kernels of some names room for 40 items."""
    names, ask = set(), cl.Kernel.get_work_group_info

    def allowed(kernel, *what):
        return 40 if kernel.function_name in names else ask(kernel, *what)

    monkeypatch.setattr(cl.Kernel, "get_work_group_info", allowed)
    monkeypatch.setenv("TORCH_CUSTOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCH_CUSTOM_SCHEDULE", "gpu")
    monkeypatch.setattr(restart, "_largest_groups", {})
    with as_gpu() as device:
        yield device, names


def test_a_kernel_with_a_smaller_group_shrinks_no_other_ops(small_groups, monkeypatch):
    device, names = small_groups
    names.add("matmul")
    groups, launch = set(), device.launch_grid

    def noting(kernel, items, group, *rest):
        groups.add((kernel.function_name, *group))
        launch(kernel, items, group, *rest)

    monkeypatch.setattr(device, "launch_grid", noting)
    agree(lambda a: ((a * 2) @ (a[:40] + 1) - 1, a @ a.T), noise((70, 40), torch.int32))
    assert groups == {("matmul", 32), ("pointwise", 128)}
    assert device.schedule.group == schedule.choose(device.info).group == 128
    agree(lambda a: a.addmm_(a * 2, a[:40] + 1), noise((70, 40), torch.int32))


def test_an_op_that_may_have_written_its_input_is_not_started_again(small_groups):
    _, names = small_groups
    x, rows = torch.zeros(5, device="custom"), torch.tensor([1, 1], device="custom")
    ones = torch.ones(2, device="custom")
    names.add("reduce_segments")
    with pytest.raises(DeviceError, match=r"work-groups of 40.*Call again"):
        x.index_add_(0, rows, ones)
    assert x.index_add_(0, rows, ones).tolist() == [0, 2, 0, 0, 0]


def test_sixteen_dimensions_fit_the_least_room_for_arguments(monkeypatch):
    x = (
        noise((3,) * 2 + (2,) * 14, torch.int32)
        .float()
        .permute(*range(15, -1, -2), *range(0, 16, 2))
    )
    monkeypatch.setattr(devices.get(0), "max_argument_bytes", 1024)
    agree(lambda x: (x.argmax(), x.max(3), x.sum((0, 9)), x.where(x > 0, x + 1), x.cumsum(2)), x)
    agree(lambda x: (x.var(), x.var(1), x.softmax(5)), x, rtol=1e-5, atol=1e-6)


def test_another_system_is_refused_by_name():
    code = "import os, sys, torch, pyopencl; sys.platform = 'darwin'; del os.sched_getaffinity; import torch_custom"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: torch-custom supports Linux only, not darwin" in child.stderr
