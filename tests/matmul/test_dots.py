"""Each form of the dot instructions that this machine has, and the portable ones."""

import pytest
import torch
from torch.nn import functional

from agreement import agree, noise
from custom_backend.errors import DeviceError
from custom_backend.kernels.matmul import dots, grouped_mm
from custom_backend.runtime import devices, probe, processor, tuning
from dot_isas import OTHER_ISAS, only_isa, request_isas
from torch_custom.grouped import matmul_nt, matmul_nt_backward

EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(params=["", "portable"], ids=["best", "portable"])
def isa(request, monkeypatch):
    if request.param:
        request_isas(monkeypatch, request.param)


def small(*shape, seed=0):
    """Their sums are exact in float32, in any order."""
    return (noise(shape, torch.int8, seed) % 7 - 3).bfloat16()


def any_bytes(*shape, dtype=torch.int8):
    values = torch.randint(256, shape, generator=torch.Generator().manual_seed(len(shape)))
    values[0], values[:, 0] = 127, 128  # the largest products, which would saturate 16 bits
    return values.to(dtype)


def in_float32(function):
    return lambda *operands: function(*(operand.float() for operand in operands)).bfloat16()


@pytest.mark.kernels
def test_bfloat16_matmuls(isa):
    for m, k, n in [(1, 70, 5), (7, 101, 9), (13, 35, 18)]:
        agree(lambda x, w: x[:, 1:] @ w.T, small(m, k + 1), small(n, k, seed=1), **EXACT)


@pytest.mark.kernels
def test_byte_matmuls(isa):
    for m, k, n in [(2, 9, 5), (7, 23, 18)]:
        a, b = any_bytes(m, k), any_bytes(k, n)
        agree(torch._int_mm, a, b, oracle=lambda a, b: a.int() @ b.int())


@pytest.mark.parametrize("name", list(OTHER_ISAS)[1:])
def test_the_other_instructions_of_this_processor(name):
    with only_isa(name):
        test_byte_matmuls(None)
        if name == "avx2":  # with half as many lanes and registers
            test_bfloat16_matmuls(None)


@pytest.mark.parametrize("layout", ["rows", "columns", "spread"])
def test_words_come_from_any_layout_and_span_several_blocks(layout):
    def arranged(matrix):
        if layout == "spread":
            return torch.stack([matrix, matrix], -1)[..., 0]
        return matrix.T.contiguous().T if layout == "columns" else matrix

    m, k, n = 53, 3303, 300
    matmul = lambda a, b: arranged(a) @ arranged(b)  # noqa: E731
    agree(matmul, small(m, k), small(k, n, seed=1), oracle=in_float32(torch.mm), **EXACT)
    a = any_bytes(m, k, dtype=torch.uint8 if layout == "rows" else torch.int8)
    matmul = lambda a, b: torch._int_mm(arranged(a), arranged(b))  # noqa: E731
    agree(matmul, a, any_bytes(k, n), oracle=lambda a, b: a.int() @ b.int())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_count_of_few_rows(dtype):
    w = small(150, 131, seed=1)
    for m in range(1, 35):
        oracle = lambda x, w: (x.float() @ w.float().T).to(dtype)  # noqa: E731
        agree(functional.linear, small(m, 131).to(dtype), w.to(dtype), oracle=oracle, **EXACT)


def test_an_odd_end_takes_nothing_from_its_neighbour():
    """A pair's spare half must be a zero, and not the next element."""
    x, w = small(40, 68), small(40, 68, seed=1)
    x[:, -1] = w[:, -1] = torch.nan
    for rows in (3, 40):
        agree(lambda x, w: x[:, :-1] @ w[:, :-1].T, x[:rows], w, **EXACT)


def test_groups_that_start_at_odd_rows():
    def with_gradients(x, w, grad, ends):
        y = matmul_nt(x.requires_grad_(), w.requires_grad_(), ends)
        return y, *torch.autograd.grad(y, (x, w), grad)

    operands = small(50, 67), small(3, 21, 67, seed=1), small(50, 21, seed=2)
    agree(with_gradients, *operands, torch.tensor([3, 10, 47]).int(), **EXACT)


@pytest.mark.parametrize("width", [48, 45])
def test_a_gradient_that_bypasses_the_cache(monkeypatch, width):
    monkeypatch.setattr(grouped_mm, "_LARGER_THAN_CACHES", 0)
    operands = small(70, width), small(3, 21, width, seed=1), small(70, 21, seed=2)
    agree(matmul_nt_backward, *operands, torch.tensor([3, 3, 70]).int(), **EXACT)


@pytest.mark.kernels
def test_convolution_and_attention_in_pairs(isa):
    operands = small(1, 3, 5, 6), small(7, 3, 3, 3, seed=1)
    agree(functional.conv2d, *operands, oracle=in_float32(functional.conv2d), **EXACT)
    attend = functional.scaled_dot_product_attention
    operands = [small(1, 1, 7, 5, seed=seed) for seed in range(3)]
    agree(attend, *operands, oracle=in_float32(attend), rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize("n", [3, 9])
def test_unsigned_bytes_into_a_transposed_result(n):
    a, b = any_bytes(7, 23, dtype=torch.uint8), any_bytes(23, n)
    out = torch.empty(n, 7, dtype=torch.int32, device="custom").T
    assert torch._int_mm(a.custom(), b.custom(), out=out).cpu().equal(a.int() @ b.int())


def test_the_best_instructions_pass_their_probes():
    info = devices.describe(0)
    if info.runtime != "intel" or "avx512_bf16" not in processor.features().split():
        pytest.skip("needs Intel's runtime, on a processor with AVX-512 bfloat16")
    isas = dots.pair_isa(info, 16), dots.quad_isa(info, 16), dots.quad_isa(info, 1)
    assert isas == ("avx512_bf16", "avx512_vnni", "khr")


def test_an_isa_that_fails_its_probe_is_not_used(monkeypatch):
    info = devices.describe(0)
    monkeypatch.setattr(dots, "_works", dots._works.__wrapped__)
    monkeypatch.setattr(dots, "_is_claimed", lambda *_: True)
    for answer in (lambda *_: b"", lambda info, source, memory: memory):  # it crashed; it is wrong
        monkeypatch.setattr(probe, "result_of", answer)
        assert (dots.pair_isa(info, 16), dots.quad_isa(info, 16)) == (None, "portable")


@pytest.mark.runtime
def test_a_probe_outlives_a_crash_and_is_made_once(monkeypatch, tmp_path):
    info = devices.describe(0)
    monkeypatch.setattr(probe.programs, "configured_folder", lambda _: tmp_path)
    works = "kernel void probe(global uchar *memory) { memory[0] += 1; }"
    crashes = "kernel void probe(global uchar *memory) { __builtin_trap(); }"
    for _ in range(2):
        assert [probe.result_of(info, source, b"ab") for source in (works, crashes)] == [b"bb", b""]
        monkeypatch.setattr(probe, "subprocess", None)


def test_an_unknown_isa_is_refused(monkeypatch):
    request_isas(monkeypatch, "AVX2, sse")
    with pytest.raises(DeviceError, match="names 'sse'"):
        dots.quad_isa(devices.describe(0), 8)


@pytest.mark.parametrize("kilobytes", [256, 512, 1024, 1280, 2048])
def test_tiles_take_most_of_a_cache(kilobytes):
    rows, columns, depth = tuning.fitted_to(kilobytes << 10)
    assert 0.5 < 4 * columns * (rows + depth) / (kilobytes << 10) <= 0.75


def test_every_tile_of_many_groups_is_taken_once():
    operands = small(120, 32), small(37, 5, 32, seed=1), torch.arange(37).int() * 3
    agree(matmul_nt, *operands, **EXACT)
