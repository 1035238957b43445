"""The formats in plain PyTorch. It serves CPU tensors, and is what the kernels are checked against.

Every float operation here is one float32 rounding, so their order is part of the definition.
"""

import math
from functools import cache

import torch
from torch import Tensor

from custom_backend.formats import FORMATS, Format, Recipe
from torch_custom.quant.tensors._packing import codes_of, elements_of, padded

_E4M3 = FORMATS["mxfp8_e4m3"]
_HIF4_OUTER_BITS, _HIF4_INNER_BITS = range(8, 16), range(16, 32)


def quantize(
    x: Tensor, format: Format, axis: int, block: int, recipe: Recipe, tensor_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The elements and the block scales."""
    blocks = _in_blocks(x.float(), axis, block)
    if tensor_scale is not None:
        codes, scales = _nvfp4(blocks, format, tensor_scale)
    elif format.family == "hif4":
        codes, scales = _hif4(blocks, format)
    else:
        codes, scales = _mx(blocks, format, recipe)
    codes = _out_of_blocks(codes.to(torch.uint8), axis, x.shape[axis])
    return _dense(elements_of(codes, format)), _dense(scales.squeeze(-1).movedim(-1, axis))


def dequantize(
    elements: Tensor,
    block_scales: Tensor,
    tensor_scale: Tensor | None,
    format: Format,
    shape: tuple[int, ...],
    axis: int,
    block: int,
) -> Tensor:
    codes = codes_of(elements, format, shape[-1])
    if format.is_float_scaled:
        steps = codes.view(torch.int8).float() - format.zero
        words = block_scales.movedim(axis, -1).contiguous()
        words = words.unflatten(-1, (words.shape[-1] // format.scale_words, format.scale_words))
        values = _float_scaled(_in_blocks(steps, axis, block), words, format)
        return _dense(_out_of_blocks(values, axis, shape[axis]))
    values = _in_blocks(_values(format, codes), axis, block)
    scales = block_scales.movedim(axis, -1).unsqueeze(-1).int()
    if tensor_scale is not None:
        if tensor_scale.dim():
            tensor_scale = tensor_scale.movedim(axis, -1).unsqueeze(-1)
        factor = _values(_E4M3, scales) * tensor_scale
    elif format.family == "hif4":
        base = scales & 0xFF
        doublings = _bits_at(scales, _HIF4_OUTER_BITS).repeat_interleave(8, -1)
        doublings += _bits_at(scales, _HIF4_INNER_BITS).repeat_interleave(4, -1)
        factor = _power_of_two((base >> 2) - 48 + doublings) * (1 + (base & 3).float() / 4)
        factor = factor.masked_fill(base == 0xFF, math.nan)
    else:
        factor = _power_of_two(scales - 127).masked_fill(scales == 0xFF, math.nan)
    return _dense(_out_of_blocks(values * factor, axis, shape[axis]))


def _float_scaled(steps: Tensor, words: Tensor, format: Format) -> Tensor:
    """See Note [Float-scaled formats]."""
    if format.family == "grouped":
        scale, offset = words.view(torch.float32).chunk(2, -1)
        return steps * scale + offset
    halves = words.view(torch.float16).float()
    if format.family == "q_0":
        return steps * halves
    small = _dense(words[..., 2:] if format.family == "q_k" else words[..., :8]).view(torch.uint8)
    if format.family == "q6_k":
        return steps * (halves[..., 8:] * small.view(torch.int8)).repeat_interleave(16, -1)
    scales, minimums = halves[..., :1] * small[..., :8], halves[..., 1:2] * small[..., 8:]
    return steps * scales.repeat_interleave(32, -1) - minimums.repeat_interleave(32, -1)


def find_tensor_scale(x: Tensor) -> Tensor:
    largest = x.abs().max().float() if x.numel() else x.new_zeros((), dtype=torch.float32)
    scale = largest / torch.full_like(largest, 6 * 448)
    return scale.masked_fill(scale == 0, 1)


def through_integers(x: Tensor, most: int) -> Tensor:
    """Each block of 32 is rounded to steps of its largest magnitude over `most`."""
    blocks = _in_blocks(x.float(), -1, 32)
    largest = _largest(blocks)
    step = largest / torch.full_like(largest, most)
    codes = (blocks / step.masked_fill(step == 0, 1)).round().clamp(-most, most)
    return _dense(_out_of_blocks(codes * step, -1, x.shape[-1]))


def _dense(tensor: Tensor) -> Tensor:
    """With the strides of a fresh tensor, in dimensions of size 1 too."""
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _in_blocks(tensor: Tensor, axis: int, block: int) -> Tensor:
    rows = padded(tensor.movedim(axis, -1), -1, block)
    return rows.unflatten(-1, (rows.shape[-1] // block, block))


def _out_of_blocks(blocks: Tensor, axis: int, length: int) -> Tensor:
    return blocks.flatten(-2)[..., :length].movedim(-1, axis)


def _largest(blocks: Tensor, group: int | None = None) -> Tensor:
    """Of each block, or of each group within it. NaN wins."""
    if group is None:
        return blocks.abs().amax(-1, keepdim=True)
    return blocks.abs().unflatten(-1, (blocks.shape[-1] // group, group)).amax(-1)


def _power_of_two(exponent: Tensor) -> Tensor:
    """For exponents from -127."""
    return ((exponent + 127) << 23).clamp_min(0x400000).view(torch.float32)


def _bits_at(words: Tensor, places: range) -> Tensor:
    return words >> words.new_tensor(places) & 1


@cache
def code_values(format: Format) -> tuple[float, ...]:
    """The value of every byte."""
    if format.is_integer:
        return tuple((code - 256 * (code > 127)) / 64 for code in range(256))
    values = []
    for code in range(1 << format.bits - 1):
        exponent, steps = divmod(code, 1 << format.mantissa)
        steps += bool(exponent) << format.mantissa
        value = math.ldexp(steps, max(exponent, 1) - format.bias - format.mantissa)
        if value > format.largest:
            value = math.inf if (format.name, code) == ("mxfp8_e5m2", 0x7C) else math.nan
        values.append(value)
    return (*values, *(-value for value in values)) * (256 >> format.bits)


def _values(format: Format, codes: Tensor) -> Tensor:
    return torch.tensor(code_values(format), dtype=torch.float32, device=codes.device)[codes.int()]


def _rounded(values: Tensor, rounding: str) -> Tensor:
    if rounding == "round":
        integral = values.trunc()
        return integral + values.sign() * ((values - integral).abs() >= 0.5)
    return {"rint": torch.round, "floor": torch.floor, "truncate": torch.trunc}[rounding](values)


def _codes(format: Format, values: Tensor, negative: Tensor, rounding: str = "rint") -> Tensor:
    """Saturating. NaN gives code 0."""
    is_nan = values.isnan()
    values = values.masked_fill(is_nan, 0)
    if format.is_integer:
        return _rounded((values * 64).clamp(-128, 127), rounding).int() & 0xFF
    values = values.clamp(-format.largest, format.largest)
    exponent = ((values.abs().view(torch.int32) >> 23) - 127).clamp_min(1 - format.bias)
    steps = _rounded(values * _power_of_two(format.mantissa - exponent), rounding).abs().int()
    codes = ((exponent + format.bias - 1) << format.mantissa) + steps
    return codes | (negative & ~is_nan).int() << format.bits - 1


def _mx(blocks: Tensor, format: Format, recipe: Recipe) -> tuple[Tensor, Tensor]:
    largest = _largest(blocks)
    not_finite = ~largest.isfinite()
    scales = _mx_scales(largest.masked_fill(not_finite, 0), format, recipe).clamp(0, 254)
    scaled = blocks * _power_of_two(127 - scales).masked_fill(not_finite, math.nan)
    codes = _codes(format, scaled, scaled.signbit(), recipe.rounding)
    return codes, scales.masked_fill(not_finite, 0xFF).to(torch.uint8)


def _mx_scales(largest: Tensor, format: Format, recipe: Recipe) -> Tensor:
    if recipe.scale == "rceil":
        bounded = largest.clamp_min(recipe.lower_bound).masked_fill(largest == 0, 0)
        return _exponent_up(bounded * largest.new_tensor(1 / format.largest), from_subnormal=True)
    if recipe.scale == "dynamic_range" and recipe.target_max not in (6, 7):
        product = largest * largest.new_tensor(1 / recipe.target_max)
        return _exponent_up(product, from_subnormal=False)
    carry = {
        "floor": 0,
        "ceil": 0x7FFFFF,
        "even": 1 << 22 - format.mantissa,
        "dynamic_range": 0x3FFFFF if recipe.target_max == 6 else 0x1FFFFF,
    }[recipe.scale]
    return ((largest.view(torch.int32) + carry) >> 23) - format.emax


def _exponent_up(values: Tensor, from_subnormal: bool) -> Tensor:
    bits = values.view(torch.int32)
    exponent, fraction = bits >> 23, bits & 0x7FFFFF
    up = (exponent > 0) & (exponent < 254) & (fraction > 0)
    if from_subnormal:
        up |= (exponent == 0) & (fraction > 0x400000)
    return exponent + up


def _nvfp4(blocks: Tensor, format: Format, tensor_scale: Tensor) -> tuple[Tensor, Tensor]:
    """In NVIDIA ModelOpt's order."""
    wanted = _largest(blocks) / (6 * tensor_scale).expand(*blocks.shape[:-1], 1)
    wanted = wanted.masked_fill(wanted == 0, 1).abs().clamp_min(2**-9)
    scales = _codes(_E4M3, wanted, wanted < 0).masked_fill(wanted.isnan(), 0x7F)
    scaled = blocks / (_values(_E4M3, scales) * tensor_scale)
    return _codes(format, scaled, scaled < 0), scales.to(torch.uint8)


def _hif4(blocks: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    blocks = blocks.bfloat16().float()
    largest = _largest(blocks)
    not_finite = ~largest.isfinite()
    blocks, largest = blocks.masked_fill(not_finite, 0), largest.masked_fill(not_finite, 0)
    seventh = (largest * 0.142578125).bfloat16().clamp(2**-48, 49152).view(torch.int16).int()
    base = ((seventh + 0x0F + (seventh >> 5 & 1)) >> 5) - 316
    reciprocal = (1 / (1 + (base & 3).float() / 4)).bfloat16().float()
    reciprocal = reciprocal * _power_of_two(48 - (base >> 2))

    outer = (_largest(blocks, 8) * reciprocal >= 4).int()
    halvings = outer.repeat_interleave(2, -1)
    inner = (_largest(blocks, 4) * reciprocal * _power_of_two(-halvings) >= 2).int()
    scaled = blocks * reciprocal * _power_of_two(-halvings - inner).repeat_interleave(4, -1)
    flags = torch.cat([outer, inner], -1) << base.new_tensor([*_HIF4_OUTER_BITS, *_HIF4_INNER_BITS])
    words = base | flags.sum(-1, keepdim=True, dtype=torch.int32)
    return _codes(format, scaled, blocks < 0, "round"), words.masked_fill(not_finite, 0xFF)
