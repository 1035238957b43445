"""Random shapes, layouts and indices against the one-thread CPU, bit for bit."""

import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from agreement import (
    COMMON,
    COMPLEX,
    FLOAT8,
    HALVES,
    REALS,
    agree,
    indices,
    laid_out,
    noise,
    shapes,
    tensors,
)

pytestmark = pytest.mark.kernels
dtypes = st.sampled_from(COMMON)
forms = st.sampled_from(["functional", "in place", "out", "empty out"])
LONG = (torch.int64,)


def packed(argument):
    """The CPU's order for repeated indices follows memory, and is row-major when that is."""
    if isinstance(argument, list):
        return [packed(item) for item in argument]
    return argument.contiguous() if isinstance(argument, torch.Tensor) else argument


def agree_in_form(data, form, name, x, *arguments, result_shape=None, tolerance=None, **options):
    """Call `name` in one of its forms. The oracle gets contiguous indices and values."""

    def call(prepare, x, out, *arguments):
        arguments = [prepare(argument) for argument in arguments]
        if form == "in place":
            return getattr(x, f"{name}_")(*arguments, **options)
        extra = {"functional": {}, "out": {"out": out}, "empty out": {"out": x.new_empty(0)}}[form]
        return getattr(torch, name)(x, *arguments, **options, **extra)

    out = data.draw(tensors(x.shape if result_shape is None else result_shape, x.base.dtype))
    on_device, oracle = (lambda *a: call(lambda tensor: tensor, *a)), (lambda *a: call(packed, *a))
    agree(on_device, x, out, *arguments, oracle=oracle, **(tolerance or {}))


@st.composite
def index_lists(draw, shape):
    """Integer indices that broadcast together, gaps between them, and masks of any rank."""
    picked = draw(shapes(max_rank=2))
    result, dim, has_mask = [], 0, False
    while dim < len(shape):
        kind = draw(st.sampled_from(["index", "index", "all", "mask", "stop"]))
        if kind == "mask" and all(item is None for item in result):
            rank = draw(st.integers(1, len(shape) - dim))
            result.append(draw(tensors(shape[dim : dim + rank], torch.bool)))
            picked, has_mask, dim = draw(st.sampled_from([(), (2, 1)])), True, dim + rank
        elif kind == "stop":
            break
        else:
            own = picked if has_mask else tuple(draw(st.sampled_from([size, 1])) for size in picked)
            use = kind == "index" and shape[dim] > 0
            result.append(draw(indices(own, shape[dim], wraps=True)) if use else None)
            dim += 1
    assume(any(item is not None for item in result))
    return result


@given(st.data(), shapes(min_rank=1), st.sampled_from(COMMON + FLOAT8[:2]), st.booleans())
def test_index(data, shape, dtype, has_out):
    x, index = data.draw(tensors(shape, dtype, True)), data.draw(index_lists(shape))
    if has_out:
        agree(
            lambda x, index: torch.ops.aten.index.Tensor_out(x, index, out=x.new_empty(0)), x, index
        )
    else:
        agree(torch.ops.aten.index.Tensor, x, index)


@given(st.data(), shapes(min_rank=1), dtypes, st.booleans())
def test_index_put(data, shape, dtype, accumulate):
    x, index = data.draw(tensors(shape, dtype)), data.draw(index_lists(shape))
    target = torch.ops.aten.index(
        x.within(x.base), [entry and entry.within(entry.base) for entry in index]
    ).shape
    value_shape = tuple(data.draw(st.sampled_from([size, size, 1])) for size in target)
    values = data.draw(tensors(value_shape[data.draw(st.integers(0, len(target))) :], dtype, True))

    def in_row_major_order(x, index, values):
        positions = torch.ops.aten.index(torch.arange(x.numel()).view(shape), index).flatten()
        flat = (
            x.flatten()
            .clone()
            .index_put_((positions,), values.expand(target).flatten(), accumulate)
        )
        return x.copy_(flat.view(shape))

    put = torch.ops.aten.index_put_
    agree(lambda *a: put(*a, accumulate), x, index, values, oracle=in_row_major_order)


@given(st.data(), shapes(), dtypes, forms.filter("in place".__ne__))
def test_gather(data, shape, dtype, form):
    dim = data.draw(st.integers(0, max(len(shape) - 1, 0)))
    assume(0 not in shape)
    picked = tuple(
        data.draw(st.integers(0, 20) if d == dim else st.integers(1, size))
        for d, size in enumerate(shape)
    )
    index = data.draw(indices(picked, shape[dim] if shape else 1))
    agree_in_form(
        data,
        form,
        "gather",
        data.draw(tensors(shape, dtype, True)),
        dim,
        index,
        result_shape=picked,
    )


def scatter_operands(data, shape, dtype):
    dim = data.draw(st.integers(0, max(len(shape) - 1, 0)))
    picked = tuple(
        data.draw(st.integers(1, 20 if d == dim else size)) for d, size in enumerate(shape)
    )
    source = data.draw(
        tensors(tuple(size + data.draw(st.integers(0, 1)) for size in picked), dtype, True)
    )
    return (
        data.draw(tensors(shape, dtype)),
        dim,
        data.draw(indices(picked, shape[dim] if shape else 1)),
        source,
    )


@given(
    st.data(),
    shapes(empty=False),
    dtypes,
    forms,
    st.sampled_from([None, "add", "multiply"]),
    st.booleans(),
)
def test_scatter(data, shape, dtype, form, reduce, is_scalar):
    x, dim, index, source = scatter_operands(data, shape, dtype)
    options = {"reduce": reduce} if reduce else {}
    agree_in_form(data, form, "scatter", x, dim, index, 1.1 if is_scalar else source, **options)


@given(st.data(), shapes(empty=False), dtypes, forms)
def test_scatter_add(data, shape, dtype, form):
    agree_in_form(data, form, "scatter_add", *scatter_operands(data, shape, dtype))


def assume_reducible(dtype, reduce):
    assume(not (dtype in COMPLEX and reduce in ("amax", "amin")))
    assume((dtype, reduce) != (torch.bool, "mean"))


@given(
    st.data(),
    shapes(empty=False),
    dtypes,
    forms,
    st.sampled_from(["sum", "prod", "mean", "amax", "amin"]),
    st.booleans(),
)
def test_scatter_reduce(data, shape, dtype, form, reduce, include_self):
    assume_reducible(dtype, reduce)
    operands = scatter_operands(data, shape, dtype)
    agree_in_form(data, form, "scatter_reduce", *operands, reduce, include_self=include_self)


def slice_operands(data, shape, dtype, **index_options):
    dim = data.draw(st.integers(0, max(len(shape) - 1, 0)))
    assume(not shape or shape[dim])
    count = data.draw(st.integers(0, 12)) if shape else 1
    index_shape = () if count == 1 and data.draw(st.booleans()) else (count,)
    index = data.draw(indices(index_shape, shape[dim] if shape else 1, **index_options))
    picked = (*shape[:dim], count, *shape[dim + 1 :]) if shape else ()
    return data.draw(tensors(shape, dtype)), dim, index, data.draw(tensors(picked, dtype, True))


@given(st.data(), shapes(), st.sampled_from(COMMON + FLOAT8[:2]), forms.filter("in place".__ne__))
def test_index_select(data, shape, dtype, form):
    x, dim, index, source = slice_operands(data, shape, dtype)
    agree_in_form(data, form, "index_select", x, dim, index, result_shape=source.shape)


@given(
    st.data(),
    shapes(),
    st.sampled_from([dtype for dtype in COMMON if dtype not in HALVES]),
    forms,
    st.sampled_from([1, 1, 3]),
)
def test_index_add(data, shape, dtype, form, alpha):
    assume(alpha == 1 or dtype != torch.bool)
    is_rounded = alpha != 1 and (dtype.is_floating_point or dtype.is_complex)
    tolerance = {"rtol": 1e-5, "atol": 1e-4} if is_rounded else None
    agree_in_form(
        data,
        form,
        "index_add",
        *slice_operands(data, shape, dtype),
        alpha=alpha,
        tolerance=tolerance,
    )


@given(st.data(), shapes(), st.sampled_from(HALVES))
def test_index_add_rounds_narrow_floats_once(data, shape, dtype):
    def in_float32(x, dim, index, source):
        return x.float().index_add(dim, index, source.float()).to(dtype)

    agree(torch.index_add, *slice_operands(data, shape, dtype), oracle=in_float32)


@given(st.data(), shapes(), dtypes, forms)
def test_index_copy(data, shape, dtype, form):
    agree_in_form(data, form, "index_copy", *slice_operands(data, shape, dtype, dtypes=LONG))


@given(st.data(), shapes(), dtypes, st.booleans())
def test_index_fill(data, shape, dtype, is_tensor):
    x, dim, index, _ = slice_operands(data, shape, dtype, dtypes=LONG, wraps=True)
    agree(
        torch.Tensor.index_fill_, x, dim, index, data.draw(tensors((), dtype)) if is_tensor else 1
    )


@given(
    st.data(),
    shapes(),
    st.sampled_from(REALS),
    forms,
    st.sampled_from(["prod", "mean", "amax", "amin"]),
    st.booleans(),
)
def test_index_reduce(data, shape, dtype, form, reduce, include_self):
    assume(dtype != torch.bool and not (dtype in HALVES and reduce == "mean"))
    operands = slice_operands(data, shape, dtype)
    agree_in_form(data, form, "index_reduce", *operands, reduce, include_self=include_self)


@given(st.data(), shapes(empty=False), shapes(max_rank=2), dtypes, forms.filter("in place".__ne__))
def test_take(data, shape, picked, dtype, form):
    index = data.draw(indices(picked, math.prod(shape), wraps=True, dtypes=LONG))
    agree_in_form(
        data, form, "take", data.draw(tensors(shape, dtype, True)), index, result_shape=picked
    )


@given(st.data(), shapes(empty=False), shapes(max_rank=2), dtypes, st.booleans())
def test_put(data, shape, picked, dtype, accumulate):
    index = data.draw(indices(picked, math.prod(shape), wraps=True, dtypes=LONG))
    source = data.draw(tensors(picked[::-1], dtype, True))
    agree_in_form(
        data, "in place", "put", data.draw(tensors(shape, dtype)), index, source, accumulate
    )


@given(st.data(), shapes(), dtypes, st.booleans())
def test_nonzero(data, shape, dtype, has_out):
    x = data.draw(laid_out(noise(shape, dtype) * noise(shape, torch.bool, 1), True))
    agree(lambda x: torch.nonzero(x, out=x.new_empty(0, dtype=torch.int64) if has_out else None), x)


def mask_for(data, shape):
    return data.draw(
        tensors(
            tuple(data.draw(st.sampled_from([size, size, 1])) for size in shape), torch.bool, True
        )
    )


@given(st.data(), shapes(), dtypes, st.sampled_from(["functional", "empty out"]))
def test_masked_select(data, shape, dtype, form):
    agree_in_form(
        data, form, "masked_select", data.draw(tensors(shape, dtype, True)), mask_for(data, shape)
    )


@given(st.data(), shapes(), dtypes, st.booleans())
def test_masked_fill(data, shape, dtype, is_tensor):
    value = data.draw(tensors((), dtype)) if is_tensor else 1
    agree(
        torch.Tensor.masked_fill_,
        data.draw(tensors(shape, dtype, True)),
        mask_for(data, shape),
        value,
    )


@given(st.data(), shapes(), dtypes)
def test_masked_scatter(data, shape, dtype):
    source = data.draw(tensors(shape[::-1], dtype, True))
    agree(
        torch.Tensor.masked_scatter_,
        data.draw(tensors(shape, dtype)),
        mask_for(data, shape),
        source,
    )
