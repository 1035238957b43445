"""The conversions as torch.library ops: the reference on the CPU, kernels on the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from custom_backend.formats import Format, Recipe
from custom_backend.kernels.quantization import scaled as kernels
from custom_backend.view import Ints
from torch_custom._device.memory import view_of
from torch_custom._dispatch import registration
from torch_custom._dispatch.gradients import differentiate, no_gradient
from torch_custom._dispatch.placement import same_device
from torch_custom.quant.tensors import _reference, _rules
from torch_custom.quant.tensors._packing import codes_of, elements_of

library = registration.library("torch_custom")
PARTS_SCHEMA = "Tensor elements, Tensor block_scales, Tensor? tensor_scale, str format"
PART_NAMES = ("elements", "block_scales", "tensor_scale")


class Parts(NamedTuple):
    """A block-scaled tensor whose parts are known to fit together."""

    elements: Tensor
    block_scales: Tensor
    tensor_scale: Tensor | None
    format: Format
    shape: Ints
    axis: int
    block: int

    @property
    def row_scales(self) -> Tensor | None:
        """The tensor scale, if each row has its own."""
        tensor_scale = self.tensor_scale
        return tensor_scale if tensor_scale is not None and tensor_scale.dim() else None

    def along_rows(self) -> tuple[Any, ...]:
        """As the ops take a weight whose blocks run along its last axis."""
        return *self[:3], self.format.name, self.shape, self.block

    def transposed(self, dim: int = -2) -> "Parts":
        """With `dim` and the last dimension swapped."""
        shape, last = list(self.shape), len(self.shape) - 1
        codes = codes_of(self.elements, self.format, shape[-1])
        shape[dim], shape[last] = shape[last], shape[dim]
        rows = self.row_scales
        return self._replace(
            elements=elements_of(codes.transpose(dim, last), self.format),
            block_scales=self.block_scales.transpose(dim, last).contiguous(),
            tensor_scale=self.tensor_scale
            if rows is None
            else rows.transpose(dim, last).contiguous(),
            shape=tuple(shape),
            axis={dim % len(shape): last, last: dim % len(shape)}.get(self.axis, self.axis),
        )

    def on_device(self) -> kernels.Scaled:
        elements, scales = (view_of(part.contiguous()) for part in self[:2])
        tensor_scale = (
            None if self.tensor_scale is None else view_of(self.tensor_scale.contiguous())
        )
        return kernels.Scaled(*self[3:], elements, scales, tensor_scale)


def checked_parts(
    elements: Tensor,
    block_scales: Tensor,
    tensor_scale: Tensor | None,
    format_name: str,
    shape: Sequence[int],
    axis: int,
    block: int,
) -> Parts:
    format, shape = _rules.format_named(format_name), tuple(shape)
    axis = _rules.checked_axis(axis, len(shape))
    _rules.check_parts(format, shape, axis, block, elements, block_scales, tensor_scale)
    return Parts(elements, block_scales, tensor_scale, format, shape, axis, block)


def define(
    schema: str,
    check: Callable[..., tuple[Any, ...]],
    *,
    fake: Callable[..., Any],
    cpu: Callable[..., Any],
    device: Callable[..., Any],
) -> Any:
    """An op. `check` turns its arguments into those of the three implementations."""
    op = registration.define(f"torch_custom::{schema}")
    registration.kernel(op.name())(lambda *args: device(*check(*args)))
    registration.implement(op.name(), "CPU", lambda *args: cpu(*check(*args)))
    torch.library.register_fake(op, lambda *args: fake(*check(*args)), lib=library)
    return op


def _check_quantize(
    x: Tensor,
    format_name: str,
    axis: int,
    block: int,
    scale: str,
    rounding: str,
    lower_bound: float | None,
    target_max: float | None,
    tensor_scale: Tensor | None,
) -> tuple[Tensor, Format, int, int, Recipe, Tensor | None]:
    format = _rules.encoded_format(format_name)
    _rules.check_value_dtype(x.dtype, "The tensor to quantize")
    _rules.checked_block(format, block)
    recipe = _rules.checked_recipe(format, block, scale, rounding, lower_bound, target_max)
    _rules.check_tensor_scale(format, tensor_scale, ())
    same_device(x, tensor_scale)
    return x, format, _rules.checked_axis(axis, x.dim()), block, recipe, tensor_scale


def _empty_parts(
    x: Tensor, format: Format, axis: int, block: int, *_: Any
) -> tuple[Tensor, Tensor]:
    shape = tuple(x.shape)
    return (
        x.new_empty(format.element_sizes(shape), dtype=torch.uint8),
        x.new_empty(format.scale_sizes(shape, axis, block), dtype=_rules.scale_dtype(format)),
    )


def _quantize(
    x: Tensor, format: Format, axis: int, block: int, recipe: Recipe, tensor_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    elements, scales = _empty_parts(x, format, axis, block)
    out = Parts(elements, scales, tensor_scale, format, tuple(x.shape), axis, block)
    kernels.encode(out.on_device(), view_of(x), recipe)
    return elements, scales


quantize = define(
    "quantize(Tensor x, str format, int axis, int block_size, str scale, str rounding, "
    "float? lower_bound, float? target_max, Tensor? tensor_scale) -> (Tensor, Tensor)",
    _check_quantize,
    fake=_empty_parts,
    cpu=_reference.quantize,
    device=_quantize,
)


def _check_values(x: Tensor) -> tuple[Tensor]:
    _rules.check_value_dtype(x.dtype, "The tensor to quantize")
    return (x,)


def _find_tensor_scale(x: Tensor) -> Tensor:
    out = x.new_empty((), dtype=torch.float32)
    kernels.find_tensor_scale(view_of(out), view_of(x))
    return out


find_tensor_scale = define(
    "nvfp4_tensor_scale(Tensor x) -> Tensor",
    _check_values,
    fake=lambda x: x.new_empty((), dtype=torch.float32),
    cpu=_reference.find_tensor_scale,
    device=_find_tensor_scale,
)


def _check_dequantize(*args: Any) -> tuple[Parts, torch.dtype]:
    *parts, dtype = args
    _rules.check_value_dtype(dtype, "The dtype to dequantize to")
    return checked_parts(*parts), dtype


def _empty_values(parts: Parts, dtype: torch.dtype) -> Tensor:
    return parts.elements.new_empty(parts.shape, dtype=dtype)


def _dequantize(parts: Parts, dtype: torch.dtype) -> Tensor:
    out = _empty_values(parts, dtype)
    if parts.row_scales is not None:
        # The kernel takes one tensor scale, so it decodes the bare elements.
        factors = parts.block_scales.view(torch.float8_e4m3fn).float() * parts.row_scales
        ones = torch.ones_like(parts.block_scales, dtype=torch.float8_e4m3fn).view(torch.uint8)
        bare = parts._replace(block_scales=ones, tensor_scale=factors.new_ones(()))
        factors = factors.repeat_interleave(parts.block, parts.axis)
        factors = factors.narrow(parts.axis, 0, parts.shape[parts.axis])
        return out.copy_(_dequantize(bare, torch.float32).mul_(factors))
    if parts.format.is_float_scaled and parts.axis != len(parts.shape) - 1:
        rows = _dequantize(
            parts.transposed(parts.axis), dtype
        )  # the kernel's blocks run along rows
        return out.copy_(rows.transpose(parts.axis, -1))
    kernels.decode(view_of(out), parts.on_device())
    return out


dequantize = define(
    f"dequantize({PARTS_SCHEMA}, SymInt[] shape, int axis, int block_size, ScalarType dtype) -> Tensor",
    _check_dequantize,
    fake=_empty_values,
    cpu=lambda parts, dtype: _reference.dequantize(*parts).to(dtype),
    device=_dequantize,
)


for _op in (quantize, find_tensor_scale, dequantize):  # codes and scales are steps
    differentiate(_op.name(), no_gradient)
