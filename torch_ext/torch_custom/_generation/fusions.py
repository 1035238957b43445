"""Replaces runs of ops in a traced step by kernels that round as those do, so no result changes by a bit."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from custom_backend.dtypes import FLOAT32
from custom_backend.kernels.core.casts import rounded
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.kernels.reductions.reduce import ReductionSpec, run_reduction
from torch_custom._device.memory import DTYPES, view_of
from torch_custom._dispatch.registration import define, kernel
from torch_custom.ops.attention.paged import append_to_pages, attend_to_pages

aten = torch.ops.aten
_rms_norm = define("_torch_custom::stepwise_rms_norm(Tensor x, Tensor weight, float eps) -> Tensor")


@kernel(_rms_norm.name())
def _normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """weight * (x * rsqrt(mean(x ** 2) + eps)).to(weight.dtype), of a float32 x."""
    factors, out = x.new_empty(*x.shape[:-1], 1), torch.empty_like(x, dtype=weight.dtype)
    spec = ReductionSpec("sum", FLOAT32, (FLOAT32,), "a * a", "1 / sqrt(acc / q + p)")
    run_reduction(spec, view_of(factors), [view_of(x)], (x.dim() - 1,), eps, x.shape[-1])
    narrow = DTYPES[weight.dtype]
    normalized = rounded("a * b", FLOAT32, narrow)
    formula = Formula(f"c * ({normalized})", (FLOAT32,) * 3, FLOAT32, narrow)
    apply(formula, view_of(out), [view_of(tensor) for tensor in (x, factors, weight)])
    return out


def fuse(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        _fuse_rms_norm(node)
    for node in graph.find_nodes(op="call_function", target=append_to_pages):
        _fuse_rotary(node)
    graph.eliminate_dead_code()


def _arguments(node: Any, op: Any, count: int, beside: Node) -> Any:
    """Nones unless it is such a call, with no in-place op between it and `beside`."""
    is_call = isinstance(node, Node) and node.target is op and len(node.args) == count
    if (
        is_call
        and node.meta["writes"] == beside.meta["writes"]
        and (not node.kwargs or op is aten._to_copy.default)
    ):
        return node.args
    return (None,) * count


def _meta(node: Any) -> Any:
    return node.meta["tensor"] if isinstance(node, Node) else None


def _fuse_rms_norm(node: Node) -> None:
    for weight, narrowed in (node.args, node.args[::-1]):
        normalized = _arguments(narrowed, aten._to_copy.default, 1, node)[0] or narrowed
        x, factor = _arguments(normalized, aten.mul.Tensor, 2, node)
        mean, eps = _arguments(
            _arguments(factor, aten.rsqrt.default, 1, node)[0], aten.add.Tensor, 2, node
        )
        squares, *dims = _arguments(mean, aten.mean.dim, 3, node)
        if x is None or _arguments(squares, aten.pow.Tensor_Scalar, 2, node) != (x, 2):
            continue
        source, result = _meta(x), _meta(node)
        if (
            dims == [[-1], True]
            and isinstance(eps, float)
            and isinstance(weight, Node)
            and source.dtype == torch.float32
            and _meta(weight).shape == source.shape[-1:]
            and _meta(weight).dtype == _meta(narrowed).dtype == result.dtype
            and result.dtype.itemsize <= 4
            and _steps(source) == _steps(_meta(squares)) == _steps(result)  # the order of the sum
        ):
            node.target, node.args = _rms_norm, (x, weight, eps)
            return


def _steps(meta: Any) -> list[int]:
    return [stride for size, stride in zip(meta.shape, meta.strides, strict=True) if size > 1]


def _rotation(selected: Any, beside: Node) -> tuple[Node, ...] | None:
    """x, cos and sin, if it is the one row of x * cos + rotate_half(x) * sin."""
    rotated = _arguments(selected, aten.select.int, 3, beside)[0]
    first, second = _arguments(rotated, aten.add.Tensor, 2, beside)
    x, cos = _arguments(first, aten.mul.Tensor, 2, beside)
    swapped, sin = _arguments(second, aten.mul.Tensor, 2, beside)
    halves, dim = _arguments(swapped, aten.cat.default, 2, beside)
    if not all(map(_meta, (x, cos, sin))) or dim not in (-1, 3) or len(halves) != 2:
        return None
    batch, *_, width = _meta(rotated).shape
    low = _arguments(halves[1], aten.slice.Tensor, 4, beside)
    high = _arguments(
        _arguments(halves[0], aten.neg.default, 1, beside)[0], aten.slice.Tensor, 4, beside
    )
    fits = (
        width % 2 == 0
        and low == (x, 3, 0, width // 2)
        and high[:3] == (x, 3, width // 2)
        and high[3] >= width
        and _meta(x).shape == _meta(rotated).shape
        and _meta(cos).shape == _meta(sin).shape == (batch, 1, 1, width)
        and _meta(x).dtype == _meta(cos).dtype == _meta(sin).dtype
    )
    return (x, cos, sin) if fits else None


def _fuse_rotary(append: Node) -> None:
    pages: Any = append.args[2]
    attention = next((user for user in pages.users if user.target is attend_to_pages), None)
    of_key = _rotation(append.args[0], append)
    of_query = attention and _rotation(attention.args[0], append)
    if not (
        attention and of_key and of_query and of_key[1:] == of_query[1:] and of_query[0] < append
    ):
        return
    with append.graph.inserting_before(append):
        key, *rotary = [
            append.graph.call_function(aten.select.int, (x, 2, 0)) for x in (of_key[0], *of_query)
        ]
    append.args = (key, *append.args[1:-1], rotary)
    attention.update_arg(0, append)
