"""On the gpu schedule, long work is cut into launches and small results are cut into parts."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from agreement import agree, noise
from custom_backend.kernels.matmul import partition
from schedules import gpu_schedule
from torch_custom import quant, readback
from torch_custom._shim import library as shim
from torch_custom.grouped import matmul_nt, matmul_nt_backward

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
attend = functional.scaled_dot_product_attention


def numbers(*shapes):
    return [noise(shape, torch.float32, seed) / 3 for seed, shape in enumerate(shapes)]


def with_gradients(function):
    def run(*operands):
        inputs = [operand.detach().requires_grad_() for operand in operands]
        out = function(*inputs)
        return out, *torch.autograd.grad(out, inputs, out.detach())

    return run


def experts(strategy, x, w, grad):
    ends = torch.tensor([1, 1, 80, 141], dtype=torch.int32, device=x.device)
    out = matmul_nt(x, w, ends, strategy=strategy)
    return out, *matmul_nt_backward(x, w, grad, ends, strategy=strategy)


def packed(x, w, **options):
    layer = torch.nn.Linear(*w.shape[::-1], bias=False, device=w.device)
    layer.weight.data = w
    return [quant.quantize_(torch.nn.Sequential(layer), "mxint8", **options)(x).detach()]


EXPERTS = (150, 9), (4, 70, 9), (150, 70)
LONG = {
    "dense": (lambda a, b: [a @ b], (2, 70, 9), (2, 9, 130)),
    "grouped": (partial(experts, "tiled"), *EXPERTS),
    "grouped, simple": (partial(experts, "simple"), *EXPERTS),
    "packed": (packed, (70, 64), (130, 64)),
    "packed, int8 activations": (partial(packed, activations="int8"), (20, 64), (30, 64)),
    "convolution": (with_gradients(functional.conv2d), (1, 9, 12, 11), (5, 9, 3, 3)),
    "depthwise": (
        with_gradients(partial(functional.conv2d, groups=3)),
        (2, 3, 20, 20),
        (3, 1, 3, 3),
    ),
    "attention": (with_gradients(attend), *[(1, 2, 70, 8)] * 3),
}


@pytest.mark.parametrize("name", LONG)
def test_more_launches_give_the_same_bits(name, monkeypatch):
    function, *shapes = LONG[name]
    operands = [tensor.custom() for tensor in numbers(*shapes)]

    def run(longest):
        shim.reset_plans()
        monkeypatch.setattr(partition, "_LONGEST_LAUNCH", longest)
        with readback.track() as seen:
            results = function(*operands)
        # They are kept, so that the next call's results do not start out right.
        return results, seen.launches

    with gpu_schedule(units=1):
        (whole, few), (cut, many) = run(1 << 40), run(1)
    assert many >= few + 2
    assert all(map(torch.equal, whole, cut))


def launches(function, *operands):
    operands = [operand.custom() for operand in operands]
    with readback.track() as seen:
        function(*operands)
    return seen.launches


def test_matmuls_in_splits_add_their_bias_once():
    x, w, bias = numbers((9, 576), (7, 576), (7,))
    weight = quant.quantize(w.custom(), "mxfp8_e4m3")
    with gpu_schedule(units=128):
        for rows in (1, 9):
            agree(lambda x, w, bias: bias.addmm(x, w), x[:rows], w.T.contiguous(), bias, **CLOSE)
        assert launches(torch.mm, x, w.T) == 2
        found = functional.linear(x.custom(), weight, bias.custom()).cpu()
        assert launches(partial(functional.linear, weight=weight), x) == 2
    torch.testing.assert_close(
        found, functional.linear(x, weight.dequantize().cpu(), bias), **CLOSE
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_in_splits(layout):
    def transposed(x, w, bias):
        return functional.conv_transpose2d(x.to(memory_format=layout), w, bias, 2, groups=2)

    operands = numbers((2, 70, 4, 3), (70, 3, 4, 4), (6,))
    with gpu_schedule(units=1):
        whole = launches(transposed, *operands)
    with gpu_schedule(units=128):
        agree(transposed, *operands, **CLOSE)
        assert launches(transposed, *operands) == whole + 4  # one for each phase


@pytest.mark.kernels
@pytest.mark.parametrize("queries", [2, 3])
def test_attention_with_its_keys_in_splits(queries):
    operands = numbers((1, 1, queries, 3), (1, 1, 140, 3), (1, 1, 140, 2))
    mask = noise((queries, 140), torch.bool)
    mask[0], mask[1, :128] = False, False  # no key at all, and none before the last part
    with gpu_schedule(units=128):
        agree(attend, *operands, mask, **CLOSE)
        assert launches(attend, *operands, mask) == 2


def test_splits_leave_what_the_gradients_need():
    with gpu_schedule(units=128):
        for queries, is_causal in ((1, False), (150, True)):
            operands = numbers((1, 1, queries, 8), *[(1, 1, 300, 8)] * 2)
            agree(with_gradients(partial(attend, is_causal=is_causal)), *operands, **CLOSE)


def test_a_wide_head_is_taken_in_slices():
    with gpu_schedule():
        operands = numbers((1, 2, 35, 300), (1, 1, 40, 300), (1, 1, 40, 140))
        agree(with_gradients(partial(attend, enable_gqa=True)), *operands, **CLOSE)
