"""Picks an attention kernel, and launches those of the cpu schedule."""

from collections.abc import Sequence
from functools import partial

from custom_backend.kernels.attention import tiled
from custom_backend.kernels.attention.operands import Attention, Build
from custom_backend.kernels.attention.split_kv import CPU_DECODE_SPLIT, in_splits
from custom_backend.kernels.core.library import Macros, longs
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.matmul.tiles import dot_tiling, tiling
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.sizes import maximum, minimum
from custom_backend.view import View, scratch

WIDEST_HEAD = 512
_FEW_QUERIES = 2
_FEW_QUERIES_IN_VECTORS, _QUERIES_AT_ONCE = 8, 4  # of attention_few_queries.cl
_MAX_SPAN, _MAX_SPAN_BYTES, _TASKS_PER_UNIT = 128, 64 << 10, 4  # the first as in attention.cl
_MIN_TASK_SIZE = 1 << 16  # fewer elements of keys are not worth waking another core for


def _suits_vectors(problem: Attention) -> bool:
    (_, _, queries, width), value = problem.query.sizes, problem.value
    lanes = tiling(value.device, value.dtype).lanes
    is_whole = not width % lanes + value.sizes[3] % lanes
    return lanes > 1 and queries <= _FEW_QUERIES_IN_VECTORS and is_whole


def _is_decoding(problem: Attention) -> bool:
    has_few_queries = _suits_vectors(problem) or problem.query.sizes[2] <= _FEW_QUERIES
    return has_few_queries and not problem.sequences


def forward(problem: Attention) -> None:
    if not _is_decoding(problem):
        forward_with(problem.build, problem, [])
    elif problem.value.device.schedule.is_cpu:
        in_splits(problem, CPU_DECODE_SPLIT, partial(_decode, problem))
    else:
        tiled.decode(problem)


def _decode(problem: Attention, splits: int, more: list[Argument]) -> None:
    (batch, heads, queries, width), key_heads = problem.query.sizes, problem.key.sizes[1]
    if _suits_vectors(problem):
        sets = batch * key_heads * ceil_div(heads // key_heads * queries, _QUERIES_AT_ONCE)
        tasks = minimum(sets * splits, ceil_div(sets * problem.most_keys * width, _MIN_TASK_SIZE))
        tasks = sets * splits if problem.pages else tasks  # of which any may have no keys
        _launch(problem.build, "attention_few_queries", "few_queries", problem, tasks, more)
    else:
        _launch(
            problem.build,
            "attention_decode",
            "decode",
            problem,
            batch * heads * queries * splits,
            more,
        )


def forward_with(build: Build, problem: Attention, more: Sequence[Argument]) -> None:
    """Launches any build of a `forward` kernel. `more` has the arguments for its MORE_PARAMETERS."""
    if problem.query.device.schedule.is_cpu:
        span = _span(problem)
        tasks = problem.blocks(problem.query, span)
        _launch(build, "attention", "forward", problem, tasks, [*longs(span), *more])
    else:
        tiled.forward(build, problem, more)


def backward(
    problem: Attention, grad: View, grad_query: View, grad_key: View, grad_value: View
) -> None:
    if _is_decoding(problem):
        # The decode kernels sum each score in another order, so the backward pass cannot use their
        # statistics.
        out, stats = (
            scratch(like.device, like.sizes, like.dtype) for like in (grad, problem.stats)
        )
        problem = problem._replace(out=out, stats=stats)
        forward_with(problem.build, problem, [])
    deltas = scratch(grad.device, problem.stats.sizes[:3], problem.stats.dtype)
    grads = [grad, grad_query, grad_key, grad_value]
    for name, results in (
        ("query_gradient", [grad_query]),
        ("key_gradient", [grad_key, grad_value]),
    ):
        more = [view.buffer for view in (grad, deltas, *results)]
        if grad.device.schedule.is_cpu:
            _launch(
                problem.build, "attention", name, problem, _blocks(problem, results[0]), more, grads
            )
        else:
            tiled.gradient(name, problem, results, more, grads)


def _span(problem: Attention) -> int:
    """The queries of a task of the forward kernel: as many as leave each core several tasks, and even."""
    query = problem.query
    tiles = tiling(query.device, query.dtype)
    block, queries = tiles.lanes * tiles.vectors, query.sizes[2]
    if not query.device.info.is_native_cpu:
        return block
    fitting = _MAX_SPAN_BYTES // (problem.width_class * query.dtype.widened.size * block)
    shared = _blocks(problem, query) // (_TASKS_PER_UNIT * tiles.schedule.units)
    most = maximum(minimum(shared, min(_MAX_SPAN // block, fitting)), 1) * block
    return ceil_div(queries, ceil_div(queries, most) * block) * block


def _blocks(problem: Attention, operand: View) -> int:
    tiles = tiling(operand.device, operand.dtype)
    return problem.blocks(operand, tiles.lanes * tiles.vectors)


def _launch(
    build: Build, file: str, name: str, problem: Attention, tasks: int,
    more: Sequence[Argument] = (), grads: Sequence[View] = (),
) -> None:  # fmt: skip
    device = problem.query.device
    tiles = dot_tiling(device, problem.query.dtype)
    sizes: Macros = {"WIDTH": problem.width_class, "STAGE": device.schedule.sizes.attention_stage}
    program = build(f"attention/{file}.cl", name, problem.macros | sizes | tiles.macros)
    device.launch(program, tiles.items(tasks), *problem.arguments(grads), *more)
