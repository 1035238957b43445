"""Runs a function on the CPU and on the device, and insists on the same outcome."""

import os
import warnings
from typing import NamedTuple

import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map

from torch_custom import readback

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
HALVES = [torch.float16, torch.bfloat16]
_WIDE = "TEST_WITHOUT_FLOAT64" not in os.environ
WHOLE_FLOATS = [torch.float32, *[torch.float64] * _WIDE]
FLOATS = [*WHOLE_FLOATS, *HALVES]
COMPLEX = [torch.complex64, *[torch.complex128] * _WIDE]
REALS = [*FLOATS, *INTEGERS, torch.bool]
COMMON = [*REALS, *COMPLEX]
FLOAT8 = [
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
]
EVERY_DTYPE = [*COMMON, torch.uint16, torch.uint32, torch.uint64, torch.complex32, *FLOAT8]


class Guarded(NamedTuple):
    """A view in the middle of a storage whose other elements are sentinels."""

    base: torch.Tensor
    shape: tuple
    strides: tuple
    offset: int

    def within(self, base):
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


def noise(shape, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        with warnings.catch_warnings(action="ignore"):  # complex32 is experimental
            return (3 * torch.randn(shape, dtype=wide, generator=generator)).to(dtype)
    return torch.randint(-100, 100, shape, generator=generator).to(dtype)


seeds = st.integers(0, 2**20)
sizes = st.sampled_from([1, 2, 3, 4, 5, 2, 3, 0])


@st.composite
def shapes(draw, min_rank=0, max_rank=4, empty=True):
    shape = draw(
        st.lists(sizes if empty else sizes.filter(bool), min_size=min_rank, max_size=max_rank)
    )
    if shape and draw(st.booleans()):  # long enough for vector loops and their tails
        shape[draw(st.integers(0, len(shape) - 1))] = draw(st.sampled_from([17, 33, 70]))
    return tuple(shape)


@st.composite
def laid_out(draw, values, may_expand=False):
    """`values` with a random order of dimensions, gaps and offset."""
    plain = draw(st.booleans())
    order = range(values.dim()) if plain else draw(st.permutations(range(values.dim())))
    strides, extent = [0] * values.dim(), 1
    for dim in reversed(order):
        step = 1 if plain else draw(st.integers(0 if may_expand else 1, 2))
        strides[dim] = extent * step
        extent *= max(values.shape[dim] * step, 1)
    offset = draw(st.integers(1, 5))
    base = noise((offset + extent + 4,), values.dtype, draw(seeds))
    guarded = Guarded(base, tuple(values.shape), tuple(strides), offset)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    guarded.within(base)[once].copy_(values[once])
    return guarded


@st.composite
def tensors(draw, shape, dtype, may_expand=False):
    return draw(laid_out(noise(shape, dtype, draw(seeds)), may_expand))


@st.composite
def indices(draw, shape, size, wraps=False, dtypes=(torch.int64, torch.int32), may_expand=True):
    generator = torch.Generator().manual_seed(draw(seeds))
    values = torch.randint(-size if wraps else 0, max(size, 1), shape, generator=generator)
    return draw(laid_out(values.to(draw(st.sampled_from(dtypes))), may_expand))


def assert_same(actual, expected, **tolerance):
    """Bit for bit unless a tolerance is given, except that any NaN equals any other."""
    actual = actual.cpu()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if tolerance:
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
        return
    actual, expected = (
        tensor.detach().resolve_conj().resolve_neg().reshape(-1).clone()
        for tensor in (actual, expected)
    )
    if expected.is_complex():
        actual, expected = (torch.view_as_real(tensor).reshape(-1) for tensor in (actual, expected))
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[expected.element_size()]
    same = actual.view(bits) == expected.view(bits)
    if expected.is_floating_point():
        same |= actual.float().isnan() & expected.float().isnan()
    assert same.all(), f"got {actual[~same][:8]}, expected {expected[~same][:8]}"


def _run(function, arguments, device, shift=0):
    """`shift` moves each guarded view along its storage."""
    bases = []

    def place(argument):
        if isinstance(argument, Guarded):
            room = torch.empty(len(argument.base) + shift, dtype=argument.base.dtype, device=device)
            bases.append(room[shift:].copy_(argument.base))
            return argument.within(bases[-1])
        if isinstance(argument, torch.Tensor):
            bases.append(argument.to(device, copy=True))
            return bases[-1]
        return argument

    placed = tree_map(place, list(arguments), is_leaf=lambda leaf: isinstance(leaf, Guarded))
    before = [base.clone() for base in bases]
    try:
        with readback.strict(), warnings.catch_warnings(action="ignore"):
            return function(*placed), bases
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        return error, before if device == "cpu" else bases


def agree(function, *arguments, oracle=None, raises=False, **tolerance):
    """Same results and same memory afterwards, with no fallback. Returns the device's outcome.

    With `raises`, the CPU must raise, and the device must raise the same type and write nothing.
    """
    expected, expected_memory = _run(oracle or function, arguments, "cpu")
    # The second call repeats the plans of the first, at other offsets.
    for shift in (0, 2):
        actual, memory = _run(function, arguments, "custom", shift)
        _compare(actual, memory, expected, expected_memory, raises, tolerance)
    return actual


def _compare(actual, memory, expected, expected_memory, raises, tolerance):
    if raises:
        assert isinstance(expected, Exception), "the CPU accepts this"
        assert type(actual) is type(expected), f"got {actual!r}, expected {expected!r}"
        tolerance = {}
    else:
        for outcome in (expected, actual):
            if isinstance(outcome, Exception):
                raise outcome
        for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            if isinstance(wanted, torch.Tensor):
                assert got.device.type == "custom"
                assert_same(got, wanted, **tolerance)
            else:
                assert got == wanted
    for got, wanted in zip(memory, expected_memory, strict=True):
        assert_same(got, wanted, **tolerance)


def follows(function, *arguments):
    """For a call that only some versions of PyTorch accept."""
    agree(function, *arguments, raises=isinstance(_run(function, arguments, "cpu")[0], Exception))


def same_error(function, *arguments):
    """The CPU's exception type and text. Returns them, for an inline expectation."""
    error = agree(function, *arguments, raises=True)
    assert str(error) == str(_run(function, arguments, "cpu")[0])
    return f"{type(error).__name__}: {error}"
