"""What the factorisations share: their argument rules, their layouts, and their `out=` forms."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from custom_backend.view import View, is_dense
from torch_custom._compat.installed_cpu import dtype_refusal
from torch_custom._device.memory import view_of
from torch_custom._dispatch.outputs import deliver, deliver_checked, output
from torch_custom._dispatch.placement import same_device, writable
from torch_custom._dispatch.registration import kernel, op_named
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import COMPLEX, require_dtype

_Function = TypeVar("_Function", bound=Callable[..., Any])
FACTORISED = (torch.float32, torch.float64, *COMPLEX)
_LONGEST_SIDE = 2**31 - 1024  # kernels count rows and columns in 32 bits


def serves(
    name: str, out_form: str = "out", outs: str = "out", casts: bool = False, checked: bool = False
) -> Callable[[_Function], _Function]:
    """Register a function of fresh results for an op, and for its overload with the arguments `outs`.

    An op that this version of PyTorch lacks is passed over.
    """

    def register(function: _Function) -> _Function:
        if _exists(name):
            kernel(name)(function)
            kernel(f"{name}.{out_form}")(out_form_of(function, outs, casts, checked))
        return function

    return register


def out_form_of(
    function: Callable[..., Any], outs: str, casts: bool, checked: bool
) -> Callable[..., Any]:
    """An `out=` that must be resized takes the result's layout. If it `casts`, it may be wider."""

    def into(*args: Any, **kwargs: Any) -> Any:
        targets = [kwargs.pop(name) for name in outs.split()]
        results = function(*args, **kwargs)
        pairs = list(zip([results] if len(targets) == 1 else results, targets, strict=True))
        for result, out in pairs:
            _check_out(result, out, casts)
        for result, out in pairs:
            strides = result.stride() if is_dense(tuple(result.shape), result.stride()) else None
            output(out, tuple(result.shape), out.dtype, out.device, strides)
            (deliver_checked if checked else deliver)(result.to(out.dtype), out)
        return targets[0] if len(targets) == 1 else tuple(targets)

    return into


def _exists(name: str) -> bool:
    try:
        return bool(op_named(name))
    except AttributeError:
        return False


def _check_out(result: Tensor, out: Tensor, casts: bool) -> None:
    same_device(result, out)
    writable(out)
    if out.dtype != result.dtype and not (casts and torch.can_cast(result.dtype, out.dtype)):
        raise RuntimeError(
            f"Expected out tensor to have dtype {result.dtype}, but got {out.dtype} instead"
        )


def check_matrices(name: str, a: Tensor, label: str = "A", square: bool = False) -> None:
    if a.dim() < 2:
        raise RuntimeError(f"{name}: The input tensor {label} must have at least 2 dimensions.")
    rows, columns = a.shape[-2:]
    if square and rows != columns:
        raise RuntimeError(
            f"{name}: {label} must be batches of square matrices, but they are {rows} by {columns} matrices"
        )
    if max(rows, columns) > _LONGEST_SIDE:
        raise NotImplementedError(f"{name} takes up to {_LONGEST_SIDE} rows and columns.")


def _invert_on_cpu(element: Tensor) -> Tensor:
    return torch.linalg.inv(element[None])


def check_dtype(name: str, a: Tensor, floats_first: bool = True, halves_too: bool = False) -> None:
    """Some of the CPU's ops refuse integers, or narrow floats too, before they look for a kernel."""
    kind = checks.type_name(a.dtype)
    if floats_first and not (a.is_floating_point() or a.is_complex()):
        text = f"{name}: Expected a floating point or complex tensor as input. Got {kind}"
        raise dtype_refusal(text, _invert_on_cpu, a.dtype)
    if halves_too and a.dtype not in FACTORISED:
        text = f"{name}: Low precision dtypes not supported. Got {kind}"
        raise dtype_refusal(text, _invert_on_cpu, a.dtype)
    require_dtype(name, a.dtype, FACTORISED)


def check_system(name: str, a: Tensor, b: Tensor, left: bool = True) -> None:
    same_device(a, b)
    check_matrices(name, a, square=True)
    check_matrices(name, b, "B")
    if a.shape[-1] != b.shape[-2 if left else -1]:
        raise RuntimeError(
            f"{name}: Incompatible shapes of A and B for the equation {'AX' if left else 'XA'} = B "
            f"({a.shape[-2]}x{a.shape[-1]} and {b.shape[-2]}x{b.shape[-1]})"
        )


def check_same_dtype(name: str, first: Tensor, *others: Tensor) -> None:
    same_device(first, *others)
    for other in others:
        if other.dtype != first.dtype:
            raise RuntimeError(
                f"{name}: Expected the operands to have the same dtype, but found "
                f"{checks.type_name(first.dtype)} and {checks.type_name(other.dtype)}"
            )


def empty_column_major(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Fresh matrices, laid out as LAPACK's."""
    return like.new_empty((*shape[:-2], shape[-1], shape[-2]), dtype=dtype).mT


def integers(like: Tensor, *lengths: int) -> Tensor:
    """For each matrix, an `info` or its pivots. They are zero if no kernel will write them."""
    make = like.new_empty if like.numel() else like.new_zeros
    return make((*like.shape[:-2], *lengths), dtype=torch.int32)


def right_sides(a: Tensor, b: Tensor) -> Tensor:
    """A copy of `b` for each system, by columns, to be solved in place."""
    batch = checks.broadcast_shapes(tuple(a.shape[:-2]), tuple(b.shape[:-2]))
    return empty_column_major(a, *batch, *b.shape[-2:]).copy_(b)


def is_vector(a: Tensor, b: Tensor) -> bool:
    return b.dim() == 1 or b.shape == a.shape[:-1]


def batched(tensor: Tensor, kept: int = 2, over: Sequence[int] | None = None) -> View:
    """With one dimension before the last `kept`, after a broadcast `over` other batch sizes.

    It is a view of any fresh result, and may be a copy of an operand.
    """
    batch, own = tensor.shape[: tensor.dim() - kept], tensor.shape[tensor.dim() - kept :]
    plain = tensor.resolve_conj().resolve_neg()
    if over is not None:
        batch, plain = torch.Size(over), plain.expand(*over, *own)
    return view_of(plain.reshape(math.prod(batch), *own))


def listed(tensor: Tensor, over: Sequence[int] | None = None) -> View:
    """Pivots or taus, which kernels take to be contiguous."""
    return batched(tensor.contiguous(), 1, over)
