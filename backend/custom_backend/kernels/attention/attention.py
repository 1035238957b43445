"""Launches attention.cl, attention_decode.cl and attention_few_queries.cl."""

from collections.abc import Callable
from typing import NamedTuple

import pyopencl as cl

from custom_backend.kernels.core.library import Macros, kernel
from custom_backend.kernels.core.numbers import real_argument
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.matmul.tiles import dot_tiling, tiling
from custom_backend.kernels.random.philox import threshold
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.variables import Packed
from custom_backend.view import View, scratch

WIDEST_HEAD = 512
_FEW_QUERIES = 2
_FEW_QUERIES_IN_VECTORS, _QUERIES_AT_ONCE = 8, 4  # of attention_few_queries.cl
_SMALLEST_TASK = 1 << 16  # fewer elements of keys are not worth waking another core for
_GPU_STAGE_BYTES = 4096  # of each of at most two staged blocks
_PLAN = block("attention/attention_operands.cl", "Plan")
_ROWS = block("attention/attention_operands.cl", "Rows")

Build = Callable[[Macros], cl.Kernel]


class Attention(NamedTuple):
    """Views are [batch, head, row, column] and not empty. All but the mask have contiguous rows.

    Keys and values may have fewer heads than the queries, which then share them in turn.
    """

    query: View
    key: View
    value: View
    mask: View | None
    out: View
    norms: View  # contiguous [batch, head, query, 2], in the widened dtype
    scale: float
    is_causal: bool
    dropout: float
    stream: View | None  # dropout's Philox stream, which the backward pass reads again


def forward(problem: Attention) -> None:
    (batch, heads, queries, width), value = problem.query.sizes, problem.value
    lanes, (_, key_heads, keys, value_width) = tiling(value.device, value.dtype).lanes, value.sizes
    if lanes > 1 and queries <= _FEW_QUERIES_IN_VECTORS and not width % lanes + value_width % lanes:
        sets = batch * key_heads * ceil_div(heads // key_heads * queries, _QUERIES_AT_ONCE)
        tasks = min(sets, ceil_div(sets * keys * width, _SMALLEST_TASK))
        build = _built(problem, "attention/attention_few_queries.cl", "few_queries")
        _launch(build, problem, tasks, [], [])
    elif queries <= _FEW_QUERIES:
        build = _built(problem, "attention/attention_decode.cl", "decode")
        _launch(build, problem, batch * heads * queries, [], [])
    else:
        forward_with(_built(problem, "attention/attention.cl", "forward"), problem, [])


def forward_with(build: Build, problem: Attention, more: list[Argument]) -> None:
    """For any build of attention.cl's forward kernel. `more` is for its MORE_PARAMETERS."""
    _launch(build, problem, _blocks(problem.query), [], more)


def backward(problem: Attention, grad: View, to_query: View, to_key: View, to_value: View) -> None:
    slopes = scratch(grad.device, problem.norms.sizes[:3], problem.norms.dtype)
    grads = [grad, to_query, to_key, to_value]
    for name, own, results in (
        ("query_gradient", problem.query, [to_query]),
        ("key_gradient", problem.key, [to_key, to_value]),
    ):
        more: list[Argument] = [one.buffer for one in (grad, slopes, *results)]
        _launch(_built(problem, "attention/attention.cl", name), problem, _blocks(own), grads, more)


def _built(problem: Attention, file: str, name: str) -> Build:
    return lambda macros: kernel(problem.query.device, file, name, **macros)


def _blocks(own: View) -> int:
    tiles, (batch, heads, rows, _) = tiling(own.device, own.dtype), own.sizes
    return batch * heads * ceil_div(rows, tiles.lanes * tiles.vectors * tiles.schedule.group)


def _rows(view: View) -> Packed:
    batch, head, row, _ = view.strides
    return _ROWS.pack(offset=view.offset, batch=batch, head=head, row=row)


def _launch(
    build: Build, problem: Attention, tasks: int, grads: list[View], more: list[Argument]
) -> None:
    query, key, value, mask, out, norms, scale, is_causal, dropout, stream = problem
    device, dtype = query.device, query.dtype
    tiles = dot_tiling(device, dtype)
    (batch, heads, queries, width), (_, key_heads, keys, value_width) = query.sizes, value.sizes
    widest = max(1 << (max(width, value_width) - 1).bit_length(), 64)  # a class of sizes
    staged = min(_GPU_STAGE_BYTES // (widest * dtype.widened.size), 16)
    macros: Macros = {
        "T": dtype,
        "MASK": (mask or query).dtype,
        "HAS_MASK": mask is not None,
        "HAS_DROPOUT": dropout > 0,
        "WIDTH": widest,
        "STAGE": tiles.schedule.sizes.attention_stage if tiles.schedule.is_cpu else staged,
        **tiles.macros,
    }
    grad, grad_query, grad_key, grad_value = map(_rows, grads) if grads else [_rows(query)] * 4
    plan = _PLAN.pack(
        query=_rows(query), key=_rows(key), value=_rows(value), out=_rows(out),
        mask=_rows(mask or query), mask_column=(mask or query).strides[3],
        grad=grad, grad_query=grad_query, grad_key=grad_key, grad_value=grad_value,
        batch=batch, heads=heads, heads_per_key=heads // key_heads, queries=queries, keys=keys,
        width=width, value_width=value_width,
        is_causal=is_causal, drop_below=threshold(dropout),
    )  # fmt: skip
    device.launch(
        build(macros),
        tiles.items(tasks),
        plan,
        real_argument(scale, dtype),
        real_argument(1 / (1 - dropout) if dropout < 1 else 0, dtype),
        *(view.buffer for view in (query, key, value, mask or query, out, norms)),
        stream.buffer if stream else device.placeholder,
        *more,
    )
