"""Takes over the ops on jagged tensors of the device that work along the ragged dimension.

PyTorch serves those by padding, or has no gradient for them, and its attention needs strided nested tensors.
Functions are replaced above autograd, so that our ops' gradients apply. The table of aten ops serves the
calls that come from autograd's own formulas.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from math import prod
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.nn import functional

from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import INEXACT
from torch_custom.ops.jagged import attention, reductions
from torch_custom.ops.jagged.lengths import lengths_of, sizes_in

aten = torch.ops.aten
_Handler = Callable[..., Any]  # it returns NotImplemented to leave a call to PyTorch
_PACKAGE = "torch.nested._internal"


def _is_ours(tensor: Any) -> bool:
    return getattr(tensor, "_ragged_idx", 0) > 0 and tensor._values.device.type == "custom"


def _is_ragged(tensor: Any, dim: Any) -> bool:
    """Whether `dim` names that dimension alone, and the sequences have no holes between them."""
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    return (
        type(dim) is int
        and tensor._lengths is None
        and checks.wrap_dim(dim, tensor.dim()) == tensor._ragged_idx
    )


def _as_rows(tensor: Any) -> tuple[Tensor, tuple[int, ...]]:
    """Its values as a matrix, and the shape that a row stands for."""
    values = tensor.values().movedim(tensor._ragged_idx - 1, 0)
    rows, *inner = values.shape
    return values.reshape(rows, prod(inner)), tuple(inner)


def _like(tensor: Any, values: Tensor) -> Tensor:
    return import_module(f"{_PACKAGE}.nested_tensor").nested_view_from_values_offsets_lengths(
        values,
        tensor._offsets,
        tensor._lengths,
        tensor._ragged_idx,
        tensor._maybe_min_seqlen,
        tensor._maybe_max_seqlen,
    )


def _on_rows(tensor: Any, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    rows, inner = _as_rows(tensor)
    values = function(rows, tensor._offsets).view(rows.shape[0], *inner)
    return _like(tensor, values.movedim(0, tensor._ragged_idx - 1))


def _reduced(name: str, rows: Tensor, offsets: Tensor, dtype: torch.dtype | None) -> Any:
    if name in ("sum", "mean", "prod"):
        widened = torch.get_default_dtype() if name == "mean" else torch.int64
        rows = rows.to(dtype or (rows.dtype if rows.dtype in INEXACT else widened))
    if name in ("sum", "mean"):
        return reductions.jagged_sum(rows, offsets, name == "mean")
    if name in ("any", "all"):
        found = _reduced("amax" if name == "any" else "amin", rows != 0, offsets, None)
        return found.to(torch.uint8) if rows.dtype == torch.uint8 else found
    if name in ("prod", "amax", "amin"):
        return reductions.jagged_reduce(rows, offsets, name, False)[0]
    both = reductions.jagged_reduce(rows, offsets, f"a{name[-3:]}", True)
    return both[1] if name.startswith("arg") else both


def _reduce(
    name: str, input: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None, **others: Any
) -> Any:
    if others or not _is_ragged(input, dim):
        return NotImplemented
    rows, inner = _as_rows(input)

    def shaped(result: Tensor) -> Tensor:
        result = result.view(result.shape[0], *inner)
        return result.unsqueeze(input._ragged_idx) if keepdim else result

    found = _reduced(name, rows, input._offsets, dtype)
    if isinstance(found, Tensor):
        return shaped(found)
    return getattr(torch.return_types, name)([shaped(result) for result in found])


def _softmax(input: Any, dim: Any = None, dtype: Any = None, **others: Any) -> Any:
    """Along other dimensions too, since PyTorch's gradient takes `dim` for one of the values'."""
    if type(dim) is not int or others.keys() - {"_stacklevel"}:
        return NotImplemented
    if _is_ragged(input, dim):
        dtype = dtype or (torch.float32 if _is_autocast(input) else input.dtype)
        return _on_rows(
            input, lambda rows, offsets: reductions.jagged_softmax(rows.to(dtype), offsets)
        )
    return _on_values(torch.softmax, input, dim, dtype)


def _is_autocast(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled("custom") and tensor.dtype != torch.float64


def _on_values(function: Any, input: Any, dim: Any = None, dtype: Any = None, **others: Any) -> Any:
    if type(dim) is not int or others.keys() - {"_stacklevel"}:
        return NotImplemented
    if (dim := checks.wrap_dim(dim, input.dim())) in (0, input._ragged_idx):
        return NotImplemented
    return _like(input, function(input.values(), dim - 1, dtype=dtype))


def _layer_norm(
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Any:
    if weight is not None or bias is not None or not _is_ragged(input, 1):
        return NotImplemented
    if tuple(normalized_shape) != tuple(input.shape[1:]):
        return NotImplemented
    return _on_rows(input, partial(reductions.layer_norm, eps=eps))


def _attend(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    operands, rank = (query, key, value), query.dim()
    if attn_mask is not None or rank not in (3, 4):
        return NotImplemented
    if not all(_is_ours(each) and each.dim() == rank and _is_ragged(each, -2) for each in operands):
        return NotImplemented
    values = [each.values() for each in operands]
    if _is_autocast(query):
        values = [each.to(torch.get_autocast_dtype("custom")) for each in values]
    if len({(each.dtype, each.device) for each in values}) > 1:
        return NotImplemented
    if key._offsets is not value._offsets:
        differs = key._offsets.shape != value._offsets.shape or key._offsets != value._offsets
        is_same = ~torch.as_tensor(differs, device=key.device).any()
        torch._assert_async(is_same, "Keys and values must have the same offsets.")
    heads = [each if rank == 4 else each[None] for each in values]
    settings = dropout_p, is_causal, scale, enable_gqa
    out = attention.attend(heads, query._offsets, key._offsets, *settings)
    return _like(query, out if rank == 4 else out.squeeze(0))


def _unbind(input: Any, dim: int = 0) -> Any:
    """PyTorch's reads the lengths as if they were an operand."""
    values, along = input.values(), input._ragged_idx - 1
    if dim != 0 or type(values) is not Tensor:  # a tracer's is fake
        return NotImplemented
    if input._lengths is None:
        return values.split(lengths_of(input._offsets, values.shape[along]), along)
    spans = list(zip(sizes_in(input._offsets[:-1]), sizes_in(input._lengths), strict=True))
    if not all(0 <= start <= start + length <= values.shape[along] for start, length in spans):
        raise RuntimeError("The offsets and lengths of a jagged tensor are out of range.")
    return [values.narrow(along, *span) for span in spans]


_REDUCTIONS = [
    "sum",
    "mean",
    "prod",
    "amax",
    "amin",
    "max",
    "min",
    "argmax",
    "argmin",
    "any",
    "all",
]
_FUNCTIONS: dict[Any, _Handler] = {
    **{
        getattr(owner, name): partial(_reduce, name)
        for name in _REDUCTIONS
        for owner in (torch, Tensor)
    },
    **{owner.softmax: _softmax for owner in (torch, Tensor, functional)},
    **{
        owner.log_softmax: partial(_on_values, torch.log_softmax)
        for owner in (torch, Tensor, functional)
    },
    torch.layer_norm: _layer_norm,
    functional.layer_norm: _layer_norm,
    functional.scaled_dot_product_attention: _attend,
}
_ATEN_OPS: dict[Any, _Handler] = {
    aten.sum.dim_IntList: partial(_reduce, "sum"),
    aten.unbind.int: _unbind,
}


def _served(handler: _Handler | None, args: Any, kwargs: Any) -> Any:
    first = args[0] if args else kwargs.get("input", kwargs.get("query"))
    return handler(*args, **kwargs) if handler and _is_ours(first) else NotImplemented


def _with_function_handlers(usual: Any, _: None, args: Any, kwargs: Any) -> Any:
    result = _served(_FUNCTIONS.get(args[0]), args[1:], kwargs)
    return usual(*args, **kwargs) if result is NotImplemented else result


def _with_handler(handler: _Handler, usual: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = _served(handler, args, kwargs)
    return usual(*args, **kwargs) if result is NotImplemented else result


def _patch(ops: Any) -> None:
    wrapt.wrap_function_wrapper(ops, "jagged_torch_function", _with_function_handlers)
    for op, handler in _ATEN_OPS.items():
        ops.JAGGED_OPS_TABLE[op] = partial(_with_handler, handler, ops.JAGGED_OPS_TABLE[op])


def install() -> None:
    wrapt.register_post_import_hook(_patch, f"{_PACKAGE}.ops")
