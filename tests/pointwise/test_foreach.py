"""The foreach ops, which take many tensors in a launch."""

import pytest
import torch

from agreement import FLOATS, agree, noise
from torch_custom import readback

# More than one launch holds, with empty and 0-dim tensors among them.
SHAPES = [(3,), (), (0,), (2, 5), (70,), (1, 1), (4, 1, 3)] * 3
CLOSE = {"rtol": 1e-5, "atol": 1e-5}
UNARY = """abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 neg
    reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc"""


def lists(count, dtype=torch.float32, shapes=SHAPES):
    return [
        [noise(shape, dtype, seed + 100 * n) for seed, shape in enumerate(shapes)]
        for n in range(count)
    ]


def both_forms(name, *rest, **options):
    def run(*tensors):
        fresh = getattr(torch, f"_foreach_{name}")(*tensors, *rest, **options)
        getattr(torch, f"_foreach_{name}_")(*tensors, *rest, **options)
        return fresh

    return run


@pytest.mark.parametrize("name", UNARY.split())
def test_unary(name):
    agree(both_forms(name), *lists(1), **CLOSE)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "div", "pow", "clamp_min", "clamp_max", "maximum", "minimum"]
)
def test_binary(name):
    agree(both_forms(name), *lists(2), **CLOSE)
    agree(both_forms(name, 2), *lists(1), **CLOSE)
    agree(both_forms(name, [n / 4 + 1 for n in range(len(SHAPES))]), *lists(1), **CLOSE)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", FLOATS)
def test_factors_of_every_kind(dtype):
    close = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 40 * torch.finfo(dtype).eps}
    agree(both_forms("addcmul", [n / 8 for n in range(len(SHAPES))]), *lists(3, dtype), **close)
    agree(both_forms("mul"), *lists(1, dtype), torch.tensor(1.5, dtype=dtype), **close)


def test_the_other_ops_of_optimizers():
    agree(both_forms("add", alpha=-0.5), *lists(2), **CLOSE)
    agree(both_forms("addcdiv", 0.25), *lists(3), **CLOSE)
    agree(both_forms("addcdiv", torch.arange(len(SHAPES)) / 4), *lists(3), **CLOSE)
    agree(both_forms("lerp", 0.1), *lists(2), **CLOSE)
    agree(both_forms("lerp"), *lists(3), **CLOSE)
    agree(lambda exponents: torch._foreach_pow(0.9, exponents), *lists(1), **CLOSE)
    agree(torch._foreach_norm, *lists(1), **CLOSE)
    agree(torch._foreach_zero_, *lists(1))
    agree(torch._foreach_copy_, *lists(1), *lists(1, torch.bfloat16))


@pytest.mark.kernels
@pytest.mark.large
def test_chunks_that_cross_tensors():
    agree(both_forms("sub"), *lists(2, shapes=[(40_001,), (5,), (16_384,), (129, 300), (7,)]))


def test_mixed_dtypes_layouts_and_shapes():
    def run(x, counts):
        targets = [x.T.clone(), x.clone()[:, ::2], x.double(), x.clone(), x.bfloat16(), x.T.clone()]
        torch._foreach_mul_(targets, [x.T, x[:, 1::2], x, x[0], x, x.T.contiguous()])
        return targets, torch._foreach_add([x, counts, torch.complex(x, x)], 2)

    results = agree(run, noise((4, 6), torch.float32), noise((3,), torch.int64))
    assert results[0][0].stride() == (1, 6)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: torch._foreach_add_([x[0], x[1], x[0]], 1),
        lambda x: torch._foreach_add_([x[0], x[1], x[2]], [x[1], x[0], x[1]]),
        lambda x: torch._foreach_mul_([x[0], x[1]], x[0, 0].clone()),
        lambda x: torch._foreach_copy_([x[1], x[2], x[0]], [x[0], x[1], x[2]]),
        lambda x: torch._foreach_mul_([x[:2], x[1:]], 3),
    ],
)
def test_tensors_that_share_memory_are_taken_in_order(change):
    agree(change, noise((3, 8), torch.float32))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: torch._foreach_add_([x, x + 1], [x]),
        lambda x: torch._foreach_add_([x + 1, x + 2], [x, x[:2]]),
        lambda x: torch._foreach_mul_([x + 1, x + 2], [1.0]),
        lambda x: torch._foreach_mul([x, x], x),
        lambda x: torch._foreach_add_([x[:1].expand(3), x + 1], 1),
        lambda x: torch._foreach_add_([x + 1, x + 2], 1j),
        lambda x: torch._foreach_sub([x, x], True),
    ],
)
def test_misuse_is_refused(misuse):
    agree(misuse, noise((3,), torch.float32), raises=True)


def test_a_hundred_tensors_take_few_launches_and_one_plan(replaying):
    tensors = [torch.ones(n + 1, device="custom") for n in range(100)]
    for step in range(3):
        with readback.track() as seen:
            torch._foreach_addcdiv_(
                tensors, tensors, tensors, [step + n / 8 + 2 for n in range(100)]
            )
    assert (seen.hits, seen.misses) == (1, 0) and seen.launches <= 13
    assert [tensor[-1].item() for tensor in tensors] == [10 + 3 * n / 8 for n in range(100)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_every_call_bumps_the_versions(dtype):
    tensors = [torch.ones(3, dtype=dtype, device="custom") for _ in range(2)]
    for calls in range(1, 4):
        torch._foreach_mul_(tensors, 2)
        assert [tensor._version for tensor in tensors] == [calls] * 2


def test_gradients():
    def run(first, second):
        leaves = [tensor.requires_grad_() for tensor in (*first, *second)]
        results = torch._foreach_mul(first, second)
        torch._foreach_sigmoid_(results)
        return torch.autograd.grad(sum(result.sum() for result in results), leaves)

    agree(run, *lists(2, shapes=SHAPES[:5]), **CLOSE)
