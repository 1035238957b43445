import math
import operator

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from agreement import COMMON, FLOATS, INTEGERS, REALS, agree, noise, shapes, tensors

pytestmark = pytest.mark.kernels

ARITHMETIC = [torch.add, torch.sub, torch.mul, torch.div]
ORDERINGS = [torch.lt, torch.le, torch.gt, torch.ge, torch.maximum, torch.minimum]
LOGIC = [torch.eq, torch.ne, torch.logical_and, torch.logical_or, torch.logical_xor]
BITWISE = [torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor]


def broadcasting(data, shape, dtype):
    kept = shape[data.draw(st.integers(0, len(shape))) :] if data.draw(st.booleans()) else shape
    return data.draw(
        tensors(tuple(data.draw(st.sampled_from([size, size, 1])) for size in kept), dtype, True)
    )


@given(
    st.data(),
    shapes(),
    st.sampled_from(ARITHMETIC + ORDERINGS + LOGIC),
    st.sampled_from(REALS),
    st.sampled_from(REALS),
)
def test_binary_ops_promote_and_broadcast(data, shape, op, first, second):
    assume(op is not torch.sub or torch.bool not in (first, second))
    a, b = data.draw(tensors(shape, first)), broadcasting(data, shape, second)
    # Whether the CPU rounds a one-element operand to a narrow float depends on its layout.
    assume(
        op not in (torch.mul, torch.div)
        or first == second
        or (b.within(b.base).numel() > 1 and 0 not in b.strides)
    )
    agree(op, a, b)


@given(
    st.data(),
    shapes(),
    st.sampled_from([operator.add, operator.mul, operator.truediv, operator.lt, operator.eq]),
    st.sampled_from(REALS),
    st.sampled_from(
        [True, 3, -2, 0.1, -1e-3, torch.tensor(0.3, dtype=torch.float64), torch.tensor(5)]
    ),
)
def test_numbers_and_cpu_scalars(data, shape, op, dtype, number):
    agree(lambda x: op(x, number), data.draw(tensors(shape, dtype)))


@pytest.mark.parametrize("op", [*ARITHMETIC, *LOGIC])
def test_complex(op):
    a, b = (noise((5, 7), torch.complex64, seed) for seed in (1, 2))
    agree(op, a, b, **({"rtol": 1e-6, "atol": 1e-6} if op in (torch.mul, torch.div) else {}))


@pytest.mark.parametrize("op", BITWISE)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_bitwise(op, dtype):
    agree(lambda a, b: ~op(a, b), noise((9,), dtype, 1), noise((9,), dtype, 2))


@pytest.mark.parametrize("op", ARITHMETIC + ORDERINGS + LOGIC)
def test_special_values(op):
    values = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1e-42, -1.5, 3e38])
    agree(op, values[:, None], values)


def test_a_number_does_not_widen_a_zero_dim_tensor():
    agree(lambda x: (x == -1, torch.where(x > 0, x, 3)), torch.tensor(255, dtype=torch.uint8))
    agree(lambda x: x == 0.1, torch.tensor(0.1, dtype=torch.float16))


def test_alpha():
    agree(
        lambda a, b: a.add(b, alpha=3).sub(b, alpha=-7),
        noise((40,), torch.int8),
        noise((40,), torch.int8, 1),
    )
    agree(
        lambda a, b: a.add(b, alpha=0.3),
        noise((64,), torch.float32),
        noise((64,), torch.float32, 1),
        rtol=1e-6,
        atol=1e-6,
    )


@given(st.data(), shapes(), st.sampled_from(COMMON), st.sampled_from(COMMON))
def test_where(data, shape, first, second):
    agree(torch.where, *(broadcasting(data, shape, dtype) for dtype in (torch.bool, first, second)))


@given(st.data(), shapes(), st.sampled_from(FLOATS + INTEGERS), st.sampled_from(FLOATS))
def test_in_place_and_out(data, shape, dtype, out_dtype):
    a, b = data.draw(tensors(shape, dtype)), broadcasting(data, shape, dtype)
    agree(lambda a, b: a.mul_(b).add_(a), a, b)
    agree(lambda a, b, out: torch.add(a, b, out=out), a, b, data.draw(tensors(shape, out_dtype)))


def test_an_empty_out_is_resized_in_the_inputs_layout():
    x = noise((2, 3, 4, 5), torch.float32).contiguous(memory_format=torch.channels_last)
    agree(lambda x: torch.mul(x, 2, out=x.new_empty(0)).stride(), x)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: torch.add(x, 1, out=x.int()),
        lambda x: torch.add(x, x[:2], out=x.clone()),
        lambda x: torch.add(x[1:], 1, out=x[:-1]),
        lambda x: torch.add(x, 1, out=x[:1].expand(4)),
        lambda x: torch.add(x.int(), 1, alpha=0.5, out=x.int()),
        lambda x: torch.sub(x > 0, x > 1, out=x > 2),
        lambda x: torch.bitwise_and(x, x, out=x.clone()),
        lambda x: torch.where(x, x, x),
    ],
)
def test_a_users_out_is_checked(misuse):
    agree(misuse, noise((4,), torch.float32), raises=True)


def test_mixed_devices_are_refused():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device="custom") + torch.ones(3)


@pytest.mark.parametrize("width", [2, 7, 15])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, row: x[:, 1:] * row,
        lambda x, row: x[:, 1:].flip(1),
        lambda x, row: x[:, 1:].contiguous().add_(x[:, :1]),
        lambda x, row: x[:, 1:].tril(-500),
        lambda x, row: torch.fmod(x[:, 1:], row),
        lambda x, row: x.view(3, -1, x.shape[1])[:, 1:, 1:].to(torch.int16),
    ],
    ids=["broadcast", "reversed", "in place", "positions", "on vectors", "three dimensions"],
)
def test_many_short_rows(function, width):
    rows = 3 * (6001 // width + 2)
    agree(function, noise((rows, width + 1), torch.float32), noise((width,), torch.float32, 1))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_floats_wrap_into_narrow_integers(dtype):
    agree(
        lambda x: x.to(dtype),
        torch.tensor([-1.5, 255.9, 256, -129, 40000.5, -70000, 2.0**30 + 128] * 5),
    )
