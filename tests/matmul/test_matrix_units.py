"""Each vendor's form of the tile, with its instruction emulated. tests/gpus compiles the real ones."""

import dataclasses
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch.nn import functional

import rdna3
from agreement import agree, noise
from custom_backend.dtypes import BFLOAT16, FLOAT16, FLOAT32
from custom_backend.kernels.core import library
from custom_backend.kernels.matmul import dots
from custom_backend.runtime import devices, probe
from dot_isas import request_isas
from emulated_units import UNITS, emulating, probed_here
from schedules import gpu_schedule
from torch_custom import quant
from torch_custom._device.memory import view_of
from torch_custom.grouped import matmul_nt

EXACT = {"rtol": 0, "atol": 0}
FAULTS = {
    "mma": ("upper[0], lower[0], upper[4], lower[4]", "upper[0], upper[4], lower[0], lower[4]"),
    "mfma": ("#define LANE_ROW (LANE / 16 * 4)", "#define LANE_ROW (12 - LANE / 16 * 4)"),
    "wmma": ("#define LANE_ROW (LANE / 16)", "#define LANE_ROW (1 - LANE / 16)"),
    "xmx8": ("EIGHT(lines + LANE, pitch)", "EIGHT(lines + LANE * pitch, 1)"),
    "xmx16": ("(uint)LANE % 2 * 16", "(uint)(LANE + 1) % 2 * 16"),
}


def small(dtype, *shape, seed=0):
    """Their sums are exact in float32, in any order."""
    return (noise(shape, torch.int8, seed) % 7 - 3).to(dtype)


def with_gradients(function, count=2):
    def run(*operands):
        inputs = [operand.requires_grad_() for operand in operands[:count]]
        out = function(*inputs, *operands[count:])
        grad = small(out.dtype, *out.shape, seed=9).to(out.device)
        return out, *torch.autograd.grad(out, inputs, grad)

    return run


def used_matrix_units(kernel):
    """Whether every build of it was for matrix units."""
    builds = [dict(key[4:]) for key in library._kernels if key[3] == kernel]
    return bool(builds) and all("UNIT_ISA" in macros for macros in builds)


def test_every_isa_is_emulated():
    assert set(UNITS) == set(FAULTS) == set(dots.UNIT_ISAS)


@pytest.mark.kernels
@pytest.mark.parametrize("isa", UNITS)
def test_an_isa_passes_its_self_test(isa):
    with emulating(isa, prober=probed_here) as device:
        assert dots.unit_isa(device.info, FLOAT16, 64) == isa


@pytest.mark.parametrize("isa", UNITS)
def test_a_wrong_layout_fails_it_and_is_not_used(isa):
    operands = small(torch.half, 9, 20), small(torch.half, 20, 7, seed=1)
    with emulating(isa, FAULTS[isa], prober=probed_here) as device:
        assert dots.unit_isa(device.info, FLOAT16, 64) is None
        if isa == "mma":
            agree(torch.mm, *operands, **EXACT)
            assert not used_matrix_units("matmul")


def flushing_subnormals(a, b, least):
    return numpy.where(abs(a) < 2.0**least, 0, a) @ b.T


def with_16_bit_accumulator(a, b, _):
    return torch.from_numpy(a @ b.T).bfloat16().float().numpy()


@pytest.mark.parametrize("group", [64, 256])
@pytest.mark.parametrize(
    "dtype, arithmetic, passes",
    [
        (FLOAT16, rdna3.matmul, True),
        (BFLOAT16, rdna3.matmul, True),
        (FLOAT16, flushing_subnormals, False),
        (BFLOAT16, with_16_bit_accumulator, False),
        (BFLOAT16, lambda a, b, _: a[:, :-1] @ b[:, :-1].T, False),
        (BFLOAT16, lambda a, b, _: a @ b.T * numpy.nan, False),
    ],
)
def test_the_self_test_allows_for_rounding_alone(monkeypatch, group, dtype, arithmetic, passes):
    def result_of(info, source, memory, group):
        operands = memory[group // 2 * 64 * 4 :]
        stored = torch.frombuffer(bytearray(operands), dtype=getattr(torch, str(dtype)))
        a, b = numpy.split(stored.double().view(group // 2 + 64, -1).numpy(), [group // 2])
        exact, found = a @ b.T, arithmetic(a, b, -14 if dtype is FLOAT16 else -126)
        assert (found != exact).any()
        return (found if "#define UNIT_ISA " in source else exact).astype("f").tobytes() + operands

    monkeypatch.setattr(probe, "result_of", result_of)
    assert dots._unit_works.__wrapped__(devices.describe(0), "wmma", dtype, group) == passes


@pytest.mark.kernels
def test_the_self_test_compares_with_a_true_matmul():
    lines = small(torch.half, 12, 5).custom()
    memory = torch.cat([torch.zeros(64, dtype=torch.half, device="custom"), lines.flatten()])
    with gpu_schedule(group=8, units=1) as device:
        sizes = {"TILE_ROWS": 4, "TILE_COLUMNS": 8, "DEPTH": 16, "LENGTH": 5, "PACK": 1}
        sizes |= {"LANES": 1, "VECTORS": 1}
        program = library.kernel(device, "matmul/unit_probe.cl", "probe", T=FLOAT16, **sizes)
        device.launch(program, 8, view_of(memory).buffer)
    lines = lines.cpu().float()
    assert memory[:64].cpu().view(torch.float32).view(4, 8).equal(lines[:4] @ lines[4:].T)


@pytest.mark.parametrize("isa", UNITS)
def test_dense_matmuls(isa):
    with emulating(isa, group=128):
        operands = small(torch.bfloat16, 70, 37), small(torch.bfloat16, 37, 67, seed=1)
        agree(torch.mm, *operands, **EXACT)
        assert used_matrix_units("matmul")


def test_both_gradients_of_a_dense_matmul():
    operands = small(torch.bfloat16, 20, 37), small(torch.bfloat16, 37, 17, seed=1)
    with emulating("mma", group=128):
        agree(with_gradients(torch.mm), *operands, **EXACT)
        assert used_matrix_units("matmul")


def test_grouped_matmuls_and_their_gradients():
    operands = small(torch.half, 50, 35), small(torch.half, 3, 21, 35, seed=1)
    with emulating("mfma"):
        agree(with_gradients(matmul_nt), *operands, torch.tensor([3, 10, 47]).int(), **EXACT)
        assert used_matrix_units("grouped_matmul")


def test_convolution_and_packed_weights():
    dtype = torch.bfloat16
    with emulating("mma"):
        agree(functional.conv2d, small(dtype, 1, 3, 5, 6), small(dtype, 7, 3, 3, 3), **EXACT)
        x, w = small(dtype, 11, 64), small(dtype, 5, 64, seed=1)
        packed = quant.quantize(w.custom(), "mxfp4")
        assert functional.linear(x.custom(), packed).cpu().equal(x @ w.T)
        assert used_matrix_units("correlate") and used_matrix_units("scaled_matmul")


@pytest.mark.parametrize("isa", ["mma", "mfma"])  # an item's totals lie differently in each
def test_attention(isa):
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    run = with_gradients(attend, 3) if isa == "mfma" else lambda *all: [attend(*all)]
    shapes = [(1, 1, 70, 19), (1, 1, 69, 19), (1, 1, 69, 35)]
    operands = [noise(shape, torch.half, seed) / 3 for seed, shape in enumerate(shapes)]

    def oracle(*operands):
        return [result.half() for result in run(*(operand.float() for operand in operands))]

    with emulating(isa):
        agree(run, *operands, oracle=oracle, rtol=2**-9, atol=2**-8)
        assert used_matrix_units("forward") and used_matrix_units("key_gradient") == (isa == "mfma")


@pytest.mark.runtime
def test_self_tests_run_in_a_child_where_a_missing_instruction_does_no_harm(monkeypatch):
    info = devices.describe(0)
    monkeypatch.setattr(dots, "_is_claimed", lambda *_: False)
    with emulating("mfma", prober=probe.result_of):
        assert dots.unit_isa(info, FLOAT16, 64) == "mfma"
    monkeypatch.setattr(dots, "_unit_works", dots._unit_works.__wrapped__)
    monkeypatch.setattr(dots, "_claimed_unit", lambda _: "mfma")
    assert dots.self_tests(info, 64) == {"mfma float16": False, "mfma bfloat16": False}


def test_an_isa_steps_aside(monkeypatch):
    info = devices.describe(0)
    monkeypatch.setattr(dots, "_claimed_unit", lambda _: "wmma")
    monkeypatch.setattr(dots, "_unit_works", lambda *_: True)
    assert dots.unit_isa(info, BFLOAT16, 64) == "wmma"
    assert dots.unit_isa(info, FLOAT32, 64) is dots.unit_isa(info, BFLOAT16, 32) is None
    request_isas(monkeypatch, "portable")
    assert dots.unit_isa(info, BFLOAT16, 64) is None


@pytest.mark.parametrize(
    "name, answers, isa",
    [
        ("NVIDIA H100", {"compute_capability_major_nv": 9}, "mma"),
        ("NVIDIA T4", {"compute_capability_major_nv": 7}, None),
        ("Intel Arc A770", {"sub_group_sizes_intel": [8, 16, 32]}, "xmx8"),
        ("Intel Arc B580", {"sub_group_sizes_intel": [16, 32]}, "xmx16"),
        ("gfx942:sramecc+:xnack-", {}, "mfma"),
        ("gfx1151", {}, "wmma"),
        *((name, {}, None) for name in ("gfx906", "gfx90c", "gfx1030", "gfx1201", "Intel Iris Xe")),
    ],
)
def test_what_devices_claim(name, answers, isa):
    extensions = {
        "compute_capability_major_nv": "cl_nv_device_attribute_query",
        "sub_group_sizes_intel": "cl_intel_subgroup_matrix_multiply_accumulate",
    }
    handle = SimpleNamespace(extensions=" ".join(map(extensions.get, answers)), **answers)
    info = dataclasses.replace(devices.describe(0), name=name, handle=handle)
    assert dots._claimed_unit(info) == isa
