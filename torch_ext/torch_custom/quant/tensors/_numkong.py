"""NumKong's conventions. Conversion keeps every value, or refuses.

NumKong puts the first 4-bit code in the high nibble, reads the MX scale byte 0 as zero, and takes
an MXINT8 code as a plain integer, which makes its scale byte 6 lower.
"""

import torch
from torch import Tensor

from custom_backend.formats import Format
from torch_custom.quant.tensors._ops import Parts

_NAN_SCALE = 0xFF
_INT8_SHIFT = 6


def in_other_order(elements: Tensor, format: Format) -> Tensor:
    if format.name in ("mxfp4_e1m2", "hif4") or format.is_float_scaled:
        raise ValueError(f"NumKong has no {format.name}.")
    return elements << 4 | elements >> 4 if format.bits == 4 else elements.clone()


def exported(parts: Parts) -> tuple[Tensor, Tensor, Tensor | None]:
    format = parts.format
    elements, scales = in_other_order(parts.elements, format), parts.block_scales.clone()
    if (parts.axis, parts.block) != (len(parts.shape) - 1, format.block):
        raise ValueError(f"NumKong's blocks are {format.block} elements along the last axis.")
    if parts.row_scales is not None:
        raise ValueError("NumKong has one tensor scale, not one for each row.")
    if parts.tensor_scale is not None:
        return elements, scales, parts.tensor_scale.clone()
    shift = _INT8_SHIFT if format.is_integer else 0
    too_small = scales <= shift
    magnitude_bits = 0xFF if format.is_integer else {4: 0x77, 6: 0x1F, 8: 0x7F}[format.bits]
    if (_for_each_byte(too_small, parts) & (elements & magnitude_bits != 0)).any():
        raise ValueError(
            f"NumKong would read a nonzero {format.name} block whose scale byte is {shift} or less "
            "as zero."
        )
    shifted = torch.where(scales == _NAN_SCALE, scales, scales - shift)
    return elements, shifted.masked_fill(too_small, 0), None


def imported(parts: Parts) -> Parts:
    """`parts` has our order of nibbles, but still NumKong's scales."""
    if parts.format.family != "mx":
        return parts
    scales = parts.block_scales
    is_zero = scales == 0
    if parts.format.is_integer:
        is_number = ~is_zero & (scales != _NAN_SCALE)
        if (is_number & (scales >= _NAN_SCALE - _INT8_SHIFT)).any():
            raise ValueError("A NumKong mxint8 scale byte above 248 is too large for mxint8.")
        scales = torch.where(is_number, scales + _INT8_SHIFT, scales)
    elements = parts.elements.masked_fill(_for_each_byte(is_zero, parts), 0)
    return parts._replace(elements=elements, block_scales=scales)


def _for_each_byte(of_blocks: Tensor, parts: Parts) -> Tensor:
    block_bytes = parts.block // 2 if parts.format.bits == 4 else parts.block
    spread = of_blocks.unsqueeze(-1).expand(*of_blocks.shape, block_bytes).flatten(-2)
    return spread[..., : parts.elements.shape[-1]]
