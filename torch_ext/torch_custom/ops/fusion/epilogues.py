"""The ops through which compiled code runs a GEMM with generated ops in its epilogue. See Note [Epilogues].

Fake tensors have already checked their arguments. Each ends with EPILOGUE_SCHEMA.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from custom_backend.kernels.convolution.convolution import convolve
from custom_backend.kernels.matmul.epilogue import Epilogue, FusedOps
from custom_backend.kernels.matmul.matmul import linear
from custom_backend.kernels.normalization.rows import packed
from custom_backend.view import View
from torch_custom._compat.private import OpOverload
from torch_custom._device.memory import view_of
from torch_custom._dispatch import ambient
from torch_custom._dispatch.registration import define, implement, kernel
from torch_custom.ops.convolution.convolution import Sizes, geometry_of
from torch_custom.ops.matmul.matmul import as_batch

EPILOGUE_SCHEMA = "int epilogue, Tensor[] operands, ScalarType dtype"
NO_EPILOGUE = 0
# What an operand varies with, in a result of rows and columns. A convolution's columns are its channels.
Extent = Literal["scalar", "row", "column", "full"]


class GeneratedEpilogue(NamedTuple):
    source: str
    extents: Sequence[Extent]  # of its operands


_epilogues: dict[int, GeneratedEpilogue] = {}
# Each op that has a form with the same arguments, and then EPILOGUE_SCHEMA.
# The first argument is the input, and the result's columns are its last dimension.
fused_forms: dict[OpOverload, OpOverload] = {}


def define_epilogue(number: int, source: str, extents: Sequence[Extent]) -> None:
    """Generated code calls this as it loads. The number is a digest of the rest, and is what a plan's key holds."""
    _epilogues[number] = GeneratedEpilogue(source, extents)


def fused_ops(
    number: int, operands: Sequence[Tensor], width: int, has_channels: bool = False
) -> FusedOps | None:
    if number == NO_EPILOGUE:
        return None
    source, extents = _epilogues[number]
    matrices = []
    for operand, extent in zip(operands, extents, strict=True):
        view = view_of(operand)
        if has_channels and extent in ("row", "full"):
            order = (0, *range(2, operand.dim()), 1)
            view = view.shaped([view.sizes[d] for d in order], [view.strides[d] for d in order])
        row = {"full": width, "row": 1}.get(extent, 0)
        matrices.append(packed(view).shaped((1, 1), (row, 1)))
    return FusedOps(source, matrices)


def fused_op(
    schema: str, new_result: Callable[..., Tensor]
) -> Callable[[Callable[..., Tensor]], OpOverload]:
    def register(function: Callable[..., Tensor]) -> OpOverload:
        op = define(f"_torch_custom::{schema} -> Tensor")
        implement(op.name(), "Autograd", torch.library.fallthrough_kernel)
        implement(op.name(), "Meta", new_result)
        kernel(op.name())(function)
        return op

    return register


def _new_product(input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return input.new_empty((input.shape[0], weight.shape[1]), dtype=rest[-1])


@fused_op(
    f"fused_addmm(Tensor input, Tensor weight, Tensor? bias, {EPILOGUE_SCHEMA})", _new_product
)
def fused_addmm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    number: int,
    operands: list[Tensor],
    dtype: torch.dtype,
) -> Tensor:
    out = _new_product(input, weight, dtype)
    fused = fused_ops(number, operands, out.shape[1])
    _linear(out, as_batch(input), [weight], bias, fused)
    return out


def _new_products(input: Tensor, weights: Sequence[Tensor], *_: Any) -> Tensor:
    return input.new_empty((len(weights), input.shape[0], weights[0].shape[1]))


@fused_op("projections(Tensor input, Tensor[] weights, Tensor? biases)", _new_products)
def projections(input: Tensor, weights: list[Tensor], biases: Tensor | None) -> Tensor:
    """One input times each of up to three weights of one shape."""
    out = _new_products(input, weights)
    if len({weight.stride() for weight in weights}) > 1:
        weights = [weight.contiguous() for weight in weights]
    rows = as_batch(input)
    _linear(out, rows.expanded((len(weights), *rows.sizes[1:])), weights, biases, None)
    return out


def _linear(
    out: Tensor, rows: View, weights: Sequence[Tensor], bias: Tensor | None, fused: FusedOps | None
) -> None:
    target = as_batch(out)
    epilogue = Epilogue(
        None if bias is None else as_batch(bias).expanded(target.sizes), fused=fused
    )
    linear(target, rows, list(map(as_batch, weights)), epilogue, ambient.read("bfloat16_matmul"))


def _new_convolved(shape: Sequence[int], like: Tensor, dtype: torch.dtype) -> Tensor:
    strides = [1, shape[1]]
    for size in reversed(shape[2:]):
        strides.append(strides[-1] * size)
    return like.new_empty_strided(shape, (strides[-1], 1, *strides[-2:0:-1]), dtype=dtype)


def _fake_convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    stride, padding, dilation, groups, *_, dtype = rest
    like = torch.convolution(input, weight, bias, stride, padding, dilation, False, [0], groups)
    return _new_convolved(like.shape, input, dtype)


@fused_op(
    "fused_convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, "
    f"int groups, bool reuses_weights, {EPILOGUE_SCHEMA})",
    _fake_convolution,
)
def fused_convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes,
    groups: int, reuses_weights: bool, number: int, operands: list[Tensor], dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """Its result has its channels last, whatever its operands have."""
    conv_axes, shape = geometry_of(input, weight, stride, padding, dilation, False, [], groups)
    out = _new_convolved(shape, input, dtype)
    fused, offsets = (
        fused_ops(number, operands, shape[1], True),
        None if bias is None else view_of(bias),
    )
    convolve(
        view_of(out),
        view_of(input),
        view_of(weight),
        offsets,
        conv_axes,
        groups,
        True,
        fused,
        reuses_weights,
    )
    return out
