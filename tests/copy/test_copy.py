import math
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from agreement import (
    COMMON,
    EVERY_DTYPE,
    FLOAT8,
    HALVES,
    INTEGERS,
    agree,
    assert_same,
    noise,
    shapes,
    tensors,
)
from torch_custom import readback

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.filterwarnings("ignore:Casting complex", "ignore:ComplexHalf"),
]
dtypes = st.sampled_from(EVERY_DTYPE)


def castable(data, shape, source, target):
    """Converting a float outside an integer type's range is undefined, on the CPU too."""
    values = data.draw(tensors(shape, source, may_expand=True))
    if (source.is_floating_point or source.is_complex) and not target.is_signed:
        values.base.copy_(values.base.to(torch.complex128).abs())
    return values


@given(st.data(), shapes(), dtypes)
def test_copy_broadcasts_between_any_layouts(data, shape, dtype):
    source_shape = tuple(data.draw(st.sampled_from([size, 1])) for size in shape)
    source = data.draw(tensors(source_shape, dtype, may_expand=True))
    agree(torch.Tensor.copy_, data.draw(tensors(shape, dtype)), source)


@given(st.data(), shapes(), dtypes, dtypes)
def test_cast(data, shape, source, target):
    agree(
        torch.Tensor.copy_, data.draw(tensors(shape, target)), castable(data, shape, source, target)
    )


@given(st.data(), shapes(), dtypes, dtypes, st.booleans())
def test_transfers_with_any_layout_and_cast(data, shape, source, target, uploads):
    to, origin = data.draw(tensors(shape, target)), castable(data, shape, source, target)
    expected = to.base.clone()
    to.within(expected).copy_(origin.within(origin.base))
    memory = to.base.to("custom" if uploads else "cpu", copy=True)
    with readback.strict():
        to.within(memory).copy_(origin.within(origin.base.to("cpu" if uploads else "custom")))
    assert_same(memory, expected)


@pytest.mark.large
@pytest.mark.parametrize("dtype", FLOAT8 + HALVES)
def test_narrow_floats_at_every_boundary(dtype):
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    coarse = every_half.to(torch.int32) << 16
    beside_ties = [(coarse + step).view(torch.float32) for step in (-1, 0, 1, 0x1000, 0x8000)]
    agree(lambda x: x.to(dtype), torch.cat([*beside_ties, every_half.view(torch.float16).float()]))
    agree(lambda x: x.view(dtype).float(), every_half)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_floats_truncate_and_wrap_into_integers(dtype):
    agree(lambda x: x.to(dtype), torch.tensor([-300.7, -1.9, -0.5, 0.9, 127.9, 200.2, 70000.5]))


@given(st.data(), shapes(), dtypes, st.sampled_from([0, 1, 7, 2.5, True]))
def test_fill(data, shape, dtype, value):
    agree(lambda x: x.fill_(value), data.draw(tensors(shape, dtype, may_expand=True)))


def test_fill_keeps_signed_zeros_apart_and_refuses_overflow():
    for value in (0.0, -0.0, math.nan, -math.inf):
        agree(lambda x, value=value: x.fill_(value), torch.ones(3))
    agree(lambda x: x.fill_(300), torch.ones(3, dtype=torch.int8), raises=True)
    agree(lambda x: x.fill_(x[1, 1]), noise((3, 3), torch.float32))
    agree(lambda x: x[:, 1].zero_(), noise((3, 3), torch.complex128))


def test_conjugate_and_negative_views():
    z = noise((3, 4), torch.complex64)
    agree(lambda x: (x.conj().clone(), x.conj().imag.clone(), x.conj().to(torch.complex128)), z)
    agree(lambda x, y: x.conj().copy_(y), z, z + 1)
    agree(lambda x: x.copy_(x.conj()), z)
    assert_same(z.conj().to("custom"), z.conj())
    assert_same(z.to("custom").conj().imag, z.conj().imag)


def test_overlapping_copies():
    x = noise((6, 4), torch.float32)
    agree(lambda x: x[:5].copy_(x[1:]), x, raises=True)
    agree(lambda x: x[:1].expand(6, 4).copy_(x + 1), x, raises=True)
    shift = lambda x: x[:, 1:].copy_(x[:, :-1])  # noqa: E731
    agree(shift, x, oracle=lambda x: x[:, 1:].copy_(x[:, :-1].clone()))


def test_many_dimensions_that_do_not_merge():
    agree(lambda x: x.permute(*reversed(range(10))).contiguous(), noise((2,) * 10, torch.int16))


@given(st.data(), shapes(min_rank=1), st.sampled_from(COMMON), st.sampled_from(COMMON))
def test_cat(data, shape, first, second):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    other = list(shape)
    other[dim] = data.draw(st.integers(0, 3))
    parts = data.draw(tensors(shape, first)), data.draw(tensors(tuple(other), second))
    agree(lambda a, b: torch.cat([a, b, a], dim), *parts)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.complex64])
def test_small_parts_of_a_cat_share_a_launch(dtype):
    parts = noise((3, 2, 5), dtype), noise((5, 4, 3), dtype, 1).permute(2, 1, 0)
    agree(lambda a, b: torch.cat([a, b, b[:, :0], b, a, b], 1), *parts)
    one = parts[0].to("custom")
    with readback.track() as seen:
        torch.stack([one] * 6)
        torch.stack([one] * 6, 1)
    assert seen.launches == 1 + 3


@pytest.mark.parametrize("bounds", [(0, 70, 1), (9, -9, -4), (3, 3, 2), (2**53, 2**53 + 5, 2)])
def test_arange(bounds):
    count = len(range(*bounds))
    agree(lambda x: torch.arange(*bounds, device=x.device), torch.zeros(1))
    agree(lambda x: torch.arange(*bounds, out=x[1:-1, 1]), noise((count + 2, 3), torch.int64))
    agree(lambda x: torch.arange(5, 0, device=x.device), torch.zeros(1), raises=True)


@pytest.mark.parametrize("dtype", COMMON)
def test_item(dtype):
    with warnings.catch_warnings(action="error"):
        agree(lambda x: x[2].item(), noise((4,), dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_large_transpositions_go_by_tiles(dtype):
    x = noise((2, 131, 3, 70), dtype)
    agree(lambda x: (x[:, 1:, 1:, 3:].permute(3, 2, 0, 1).contiguous(), x.flip(1).mT.clone()), x)


@pytest.mark.parametrize("number", [2, 2.5, True])
def test_copy_from_a_number(number):
    agree(lambda x: x.copy_(number), torch.zeros(2, 3))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_many_rows_are_joined_from_parts_of_any_width(dtype):
    parts = [noise((5, 27, width), dtype, width) for width in (1, 3, 17, 0, 2, 40, 1, 5, 4, 9)]
    agree(lambda *parts: torch.cat([*parts, parts[2][..., 2:9]], -1), *parts)
    agree(lambda x, y: torch.stack([x, y[..., :3], x[:1, :1].expand_as(x)], 2), *parts[1:3])
    agree(lambda x: torch.cat([x[None].movedim(-1, 1)] * 2, 1), parts[2])


@pytest.mark.kernels
@pytest.mark.parametrize("count", [9, 33, pytest.param(300, marks=pytest.mark.large)])
def test_cat_of_many_parts_with_some_empty(count):
    lengths = [n * 7 % 11 for n in range(count)]
    rows = noise((sum(lengths), 3 if count < 99 else 70), torch.int16)
    agree(lambda x: torch.cat(x.split(lengths)[::-1]), rows)
    agree(
        lambda x, out: torch.cat(x.split(lengths)[::-1], out=out[1:]),
        rows,
        torch.cat([rows[:1], rows]),
    )


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_short_runs_of_every_length_are_copied_whole(dtype):
    for width in (2, 3, 4, 7, 8, 15, 16, 31, 32, 33, 64, 65, 130):
        x = noise((17_000 // width, width + 1), dtype)
        agree(
            lambda x: (x[:, 1:].clone(), x[:, 1:] * x[0, 1:], x[:, 1:].copy_(x.flip(0)[:, :-1])), x
        )


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_transposed_operands_whose_sides_are_not_whole_tiles(dtype):
    for shape in ((16, 1031), (1024, 19), (67, 259), (3, 79, 81)):
        x, y = noise(shape, dtype), noise(shape, dtype, 1).mT.contiguous().mT
        agree(
            lambda x, y: (
                y.contiguous(),
                x + y,
                x - y * x,
                y > x,
                x.add_(y),
                x.int().copy_(y.abs()),
            ),
            x,
            y,
        )
