"""ScaledTensor, and the functions that make one."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from custom_backend.formats import Format
from torch_custom.quant.tensors import _numkong, _ops, _packing, _rules, _slicing
from torch_custom.quant.tensors._ops import Parts

# The other dtypes in which libraries keep the same bytes.
_ELEMENT_DTYPES = {
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxint8": torch.int8,
    "q8_0": torch.int8,
    "int8": torch.int8,
    "mxfp4": torch.float4_e2m1fn_x2,
    "nvfp4": torch.float4_e2m1fn_x2,
}
_SCALE_DTYPES = {
    "mx": (torch.float8_e8m0fnu,),
    "nvfp4": (torch.float8_e4m3fn,),
    "hif4": (torch.uint32, torch.float32),
    "q_0": (torch.float16,),
    "grouped": (torch.float32,),
}
READ_ONLY = (
    "A packed weight cannot be changed in place, so an adapter cannot be merged into it. "
    "Call quant.dequantize_(model) first, and quantize the merged model again if you like."
)
torch_functions: dict[Callable[..., Any], Callable[..., Any]] = {}


class ScaledTensor:
    """Narrow elements that share a scale in each block along one axis."""

    __slots__ = ("_dtype", "_order", "_parts")
    _parts: Parts
    _order: Tensor | None
    _dtype: torch.dtype

    def __init__(
        self,
        elements: Tensor,
        block_scales: Tensor,
        format: str,
        *,
        tensor_scale: float | Tensor | None = None,
        shape: Sequence[int] | None = None,
        axis: int = -1,
        block_size: int | None = None,
        scale_layout: str = "plain",
        order: Tensor | None = None,
    ) -> None:
        """From existing parts, which are checked. `shape` is needed only for an odd 4-bit length."""
        known = _rules.format_named(format)
        elements, block_scales = elements.detach(), block_scales.detach()
        if elements.dtype == _ELEMENT_DTYPES.get(format):
            elements = elements.view(torch.uint8)
        if block_scales.dtype in _SCALE_DTYPES.get(known.family, ()):
            block_scales = block_scales.view(_rules.scale_dtype(known))
        if shape is None:
            shape = list(elements.shape)
            if known.bits == 4 and shape:
                shape[-1] = shape[-1] * 8 // (known.bits + known.high_bits)
        shape, axis = [operator.index(size) for size in shape], operator.index(axis)
        axis, block = _rules.checked_axis(axis, len(shape)), _rules.checked_block(known, block_size)
        plain = known.scale_sizes(tuple(shape), axis, block)
        block_scales = _packing.plain_scales(scale_layout, block_scales, plain, axis)
        checked_scale: Tensor | None
        if isinstance(tensor_scale, Tensor) and tensor_scale.numel() != 1:
            checked_scale = _rules.row_scales_on(elements.device, tensor_scale, shape, axis)
        else:
            checked_scale = _rules.tensor_scale_on(elements.device, tensor_scale)
        self._parts = _ops.checked_parts(
            elements.contiguous(),
            block_scales.contiguous(),
            checked_scale,
            format,
            shape,
            axis,
            block,
        )
        self._dtype = torch.float32
        self._order = _rules.checked_order(order, shape[axis], elements.device)
        if not elements.is_meta:
            _check_unused_bits(self._parts)

    @classmethod
    def _of(
        cls, parts: Parts, dtype: torch.dtype = torch.float32, order: Tensor | None = None
    ) -> "ScaledTensor":
        tensor = object.__new__(cls)
        tensor._parts, tensor._dtype, tensor._order = parts, dtype, order
        return tensor

    def _with(self, parts: Parts | None = None, dtype: torch.dtype | None = None) -> "ScaledTensor":
        parts = parts or self._parts
        order = None if self._order is None else self._order.to(parts.elements.device)
        return self._of(parts, dtype or self._dtype, order)

    @property
    def elements(self) -> Tensor:
        """uint8. 4-bit codes pair up along the last dimension, the first in the low nibble."""
        return self._parts.elements.detach()

    @property
    def block_scales(self) -> Tensor:
        """Along the axis, a byte for each block, or the words of hif4 or a float-scaled format."""
        return self._parts.block_scales.detach()

    @property
    def tensor_scale(self) -> Tensor | None:
        """For nvfp4, a float32: 0-dim, or of the tensor's shape with 1 along the axis."""
        tensor_scale = self._parts.tensor_scale
        return None if tensor_scale is None else tensor_scale.detach()

    @property
    def order(self) -> Tensor | None:
        """int32: the index along the axis of each stored element, if they were sorted into blocks."""
        return self._order

    @property
    def block_size(self) -> int:
        return self._parts.block

    @property
    def axis(self) -> int:
        """Never negative."""
        return self._parts.axis

    @property
    def format(self) -> str:
        return self._parts.format.name

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._parts.shape)

    @property
    def dtype(self) -> torch.dtype:
        """That of the tensor it was made from, or else float32. Model code asks weights for it."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._parts.elements.device

    @property
    def nbytes(self) -> int:
        return sum(
            part.nbytes for part in (*self._parts[:3], self._order) if isinstance(part, Tensor)
        )

    @property
    def data(self) -> NoReturn:
        """Libraries such as peft change a weight through this."""
        raise AttributeError(READ_ONLY)

    @data.setter
    def data(self, value: Tensor) -> NoReturn:
        raise AttributeError(READ_ONLY)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Decoded in float32, then rounded to `dtype`."""
        parts = self._parts
        values = _ops.dequantize(*parts[:3], parts.format.name, *parts[4:], dtype)
        return in_true_order(values, self._order, self.axis)

    def astype(self, format: str, **options: Any) -> "ScaledTensor":
        """Decoded to float32 and encoded again, along the same axis unless `options` name one."""
        options.setdefault("axis", self.axis)
        return self._of(quantize(self.dequantize(), format, **options)._parts, self._dtype)

    def scales_as(self, layout: str) -> Tensor:
        """The scales for "ascend" or "cublas". The constructor's `scale_layout` is the way back."""
        return _packing.scales_in(layout, self._parts.block_scales, self.axis)

    def to(self, device: torch.device | str) -> "ScaledTensor":
        if isinstance(device, torch.dtype):
            raise TypeError(
                "ScaledTensor.to takes a device. Use dequantize(dtype) or astype(format)."
            )
        elements, scales, tensor_scale = self._parts[:3]
        tensor_scale = None if tensor_scale is None else tensor_scale.to(device)
        moved = Parts(elements.to(device), scales.to(device), tensor_scale, *self._parts[3:])
        return self._with(moved)

    def cpu(self) -> "ScaledTensor":
        return self.to("cpu")

    def cuda(self, device: int | None = None) -> "ScaledTensor":
        """Under `as_cuda`, the custom device."""
        return self.to(torch.empty(0).cuda(device).device)

    def to_numkong(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Elements, block scales and tensor scale, in NumKong's conventions."""
        if self._order is not None:
            raise ValueError("NumKong's elements have no order of their own.")
        return _numkong.exported(self._parts)

    @classmethod
    def from_numkong(
        cls,
        elements: Tensor,
        block_scales: Tensor,
        format: str,
        *,
        tensor_scale: float | Tensor | None = None,
        shape: Sequence[int] | None = None,
    ) -> "ScaledTensor":
        elements = _numkong.in_other_order(elements.view(torch.uint8), _rules.format_named(format))
        theirs = cls(elements, block_scales, format, tensor_scale=tensor_scale, shape=shape)
        return cls._of(_numkong.imported(theirs._parts))

    def __getitem__(self, index: Any) -> "ScaledTensor":
        parts = _slicing.sliced(self._parts, index)
        if self._order is not None and parts.shape[parts.axis] != len(self._order):
            raise ValueError(
                f"Its blocks are not runs of axis {self.axis}, which so cannot be cut."
            )
        return self._with(parts)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return (
            f"ScaledTensor({self.format}, shape={list(self.shape)}, axis={self.axis}, "
            f"block_size={self.block_size}, device='{self.device}')"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        parts, order = self._parts, () if self._order is None else (self._order,)
        return _restored, (self._dtype, *parts[:3], self.format, *parts[4:], *order)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function not in torch_functions:
            name = getattr(function, "__name__", function)
            raise TypeError(f"{name} does not take a ScaledTensor. Call dequantize() first.")
        return torch_functions[function](*args, **(kwargs or {}))


def _restored(dtype: torch.dtype, *parts: Any) -> ScaledTensor:
    return ScaledTensor._of(_ops.checked_parts(*parts[:7]), dtype, *parts[7:])


def in_stored_order(x: Tensor, order: Tensor | None) -> Tensor:
    """The input of a weight that has this `order`."""
    if order is not None and x.shape[-1:] != order.shape:
        raise RuntimeError(
            f"An input of shape {list(x.shape)} cannot be multiplied by a packed weight whose rows "
            f"have {len(order)} elements."
        )
    return x if order is None else x.index_select(-1, order)


def in_true_order(values: Tensor, order: Tensor | None, axis: int = -1) -> Tensor:
    return values if order is None else values.index_select(axis, order.argsort())


def _check_unused_bits(parts: Parts) -> None:
    """Set bits there mean that the parts follow some other convention."""
    format: Format = parts.format
    if format.bits == 6 and (parts.elements > 63).any():
        raise ValueError(f"The elements of {format.name} must have their two top bits clear.")
    length = parts.shape[-1]
    if format.bits == 4 and length % 2 and (parts.elements[..., length // 2] > 15).any():
        raise ValueError("The spare nibble at the end of an odd row of elements must be zero.")
    if format.family == "nvfp4" and (parts.block_scales > 127).any():
        raise ValueError("The block_scales of nvfp4 must not be negative.")


def quantize(
    x: Tensor,
    format: str,
    *,
    axis: int = -1,
    block_size: int | None = None,
    scale: str = "floor",
    rounding: str = "rint",
    lower_bound: float | None = None,
    target_max: float | None = None,
    tensor_scale: float | Tensor | None = None,
) -> ScaledTensor:
    """Encode a float32, float16 or bfloat16 tensor in blocks along `axis`.

    `scale` and `rounding` choose among the MX rules; nvfp4 and hif4 define their own.
    `lower_bound` goes with "rceil", `target_max` with "dynamic_range", and `tensor_scale` with
    nvfp4, where it is computed if absent.
    """
    known = _rules.encoded_format(format)
    if not isinstance(x, Tensor):
        raise TypeError(f"Only a tensor can be quantized, not {type(x).__name__}.")
    x = x.detach()
    axis, block = _rules.checked_axis(axis, x.dim()), _rules.checked_block(known, block_size)
    checked_scale = _rules.tensor_scale_on(x.device, tensor_scale)
    if checked_scale is not None:
        checked_scale = checked_scale.clone()  # the caller's may go on being calibrated
    elif known.family == "nvfp4":
        checked_scale = _ops.find_tensor_scale(x)
    elements, scales = _ops.quantize(
        x, format, axis, block, scale, rounding, lower_bound, target_max, checked_scale
    )
    return ScaledTensor._of(
        Parts(elements, scales, checked_scale, known, tuple(x.shape), axis, block), x.dtype
    )


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, format: str, options: dict[str, Any]) -> Tensor:
        return quantize(x, format, **options).dequantize(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


def fake_quantize(x: Tensor, format: str, **options: Any) -> Tensor:
    """`x` quantized and decoded again. Its gradient passes straight through."""
    return _StraightThrough.apply(x, format, options)
