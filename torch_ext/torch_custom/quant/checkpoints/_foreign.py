"""Tells from names and dtypes which tensors of a checkpoint are a weight's codes and scales."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from custom_backend.formats import FORMATS
from torch_custom.quant.checkpoints import _fp8
from torch_custom.quant.layers._modules import PREFIX
from torch_custom.quant.tensors._packing import unpacked_6_bit
from torch_custom.quant.tensors._rules import MX_BLOCKS
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor

_F4, _E8M0 = torch.float4_e2m1fn_x2, (torch.uint8, torch.float8_e8m0fnu)
CODE_DTYPES = (torch.uint8, _F4, *_fp8.DTYPES)
_NVFP4_SCALES = (torch.uint8, torch.float8_e4m3fn)
_MXFP8 = {torch.float8_e4m3fn: "mxfp8_e4m3", torch.float8_e5m2: "mxfp8_e5m2"}

Stored = Tensor | ScaledTensor


# For integer weights from other libraries: integer dot products, with far less error than the weights have.
INTEGER_ACTIVATIONS = "int16"


class Entry(NamedTuple):
    """One tensor of the checkpoint, plain or quantized."""

    keys: tuple[str, ...]  # of its parts in the files
    build: Callable[..., Stored]
    # Compared with the model's own parameter. None: it lies as its layer holds it when packed.
    is_transposed: bool | None = False
    activations: str | None = None

    @property
    def is_quantized(self) -> bool:
        return len(self.keys) > 1


def state_dict_entries(outlines: dict[str, Tensor]) -> Iterator[tuple[str, Entry]]:
    """The buffers of each PackedWeight, as `state_dict` names them."""
    for key in outlines:
        owner, _, format = key.rpartition(".")
        layer, dot, attribute = owner.rpartition(".")
        if format in FORMATS and attribute.startswith(PREFIX):
            keys = [key, f"{owner}.block_scales"]
            keys += [f"{owner}.tensor_scale_bits"] * (format == "nvfp4")
            keys += outlines.keys() & {f"{owner}.stored_order"}
            entry = Entry(tuple(keys), partial(_from_buffers, format), None)
            yield layer + dot + attribute.removeprefix(PREFIX), entry


def block_scaled_entries(outlines: dict[str, Tensor]) -> Iterator[tuple[str, Entry]]:
    """An entry may name a part that is absent, so that the error says which."""
    for key, outline in outlines.items():
        is_blocks = key.endswith(("_blocks", ".blocks"))
        if is_blocks and outline.dtype == torch.uint8:
            name, scales = key[: -len("_blocks")], key.removesuffix("blocks") + "scales"
            yield name, Entry((key, scales), _gpt_oss, is_transposed=key.endswith("_blocks"))
        elif key.endswith(("weight", "weight_packed")):
            name = key.removesuffix("_packed")
            if entry := _linear_entry(key, name, outlines):
                yield name, entry


def fp8_entries(
    outlines: dict[str, Tensor], blocks: Sequence[tuple[int, int]]
) -> Iterator[tuple[str, Entry]]:
    """`_scale_inv` multiplies too. `_weight_scale` is ModelOpt's, for a stack of experts."""
    for key, outline in outlines.items():
        if outline.dtype in _fp8.DTYPES and outline.dim() >= 2:
            scales = (key + ending for ending in ("_scale", "_scale_inv", "_weight_scale"))
            if scale := next((name for name in scales if name in outlines), None):
                yield key, Entry((key, scale), partial(_fp8.decoded, known_blocks=blocks))


def _linear_entry(key: str, name: str, outlines: dict[str, Tensor]) -> Entry | None:
    """None for integer codes with float scales, which come under the same names."""
    keys, codes = (key, f"{name}_scale"), outlines[key].dtype
    scales = outlines[keys[1]].dtype if keys[1] in outlines else None
    if scales not in (None, *_E8M0, *_NVFP4_SCALES):
        return None
    if key != name:
        divisor = [f"{name}_global_scale"] if f"{name}_global_scale" in outlines else []
        return Entry((*keys, *divisor), _compressed_tensors) if codes == torch.uint8 else None
    if codes in (torch.uint8, _F4):
        if f"{name}_scale_2" in outlines or scales == torch.float8_e4m3fn:
            return Entry((*keys, f"{name}_scale_2"), _modelopt)
        return Entry(keys, partial(ScaledTensor, format="mxfp4")) if scales else None
    if codes in _MXFP8 and scales in _E8M0:
        return Entry(keys, partial(ScaledTensor, format=_MXFP8[codes]))
    return None


def _from_buffers(format: str, elements: Tensor, scales: Tensor, *others: Tensor) -> ScaledTensor:
    """They do not record the size of a block, so only one may fit."""
    known, block = FORMATS[format], FORMATS[format].block
    length = elements.shape[-1] * 8 // (4 + known.high_bits if known.bits == 4 else 8)
    blocks = scales.shape[-1] // known.scale_words
    is_usual = known.family == "mx" and -(-length // block) == blocks
    if known.family in ("mx", "grouped") and not is_usual:
        sizes = MX_BLOCKS if known.family == "mx" else range(32, length + 32, 32)
        fitting = [size for size in sizes if -(-length // size) == blocks]
        if known.family == "grouped":  # other libraries' groups are powers of two, or whole rows
            fitting = [size for size in fitting if size.bit_count() == 1] or fitting
        if len(fitting) > 1 and blocks > 1:
            raise ValueError(f"Its blocks could be of any size in {fitting}. Use load_state_dict.")
        block = (fitting or [block])[0]
    rest, tensor_scale = iter(others), None
    if format == "nvfp4":
        if (bits := next(rest)).dtype != torch.int32:
            raise TypeError(f"Its tensor_scale_bits are {bits.dtype}.")
        tensor_scale = bits.view(torch.float32)
    return ScaledTensor(
        elements,
        scales,
        format,
        tensor_scale=tensor_scale,
        block_size=block,
        order=next(rest, None),
    )


def _gpt_oss(blocks: Tensor, scales: Tensor) -> ScaledTensor:
    if blocks.dim() < 2 or blocks.shape[-1] != 16:
        raise ValueError(f"Its blocks must be 16 bytes each, but have shape {list(blocks.shape)}.")
    return ScaledTensor(blocks.flatten(-2), scales, "mxfp4")


def _modelopt(weight: Tensor, scales: Tensor, tensor_scale: Tensor) -> ScaledTensor:
    return ScaledTensor(weight, scales, "nvfp4", tensor_scale=tensor_scale)


def _compressed_tensors(
    packed: Tensor, scales: Tensor, divisor: Tensor | None = None
) -> ScaledTensor:
    if divisor is not None:
        if not divisor.is_floating_point():
            raise TypeError(f"Its global scale is {divisor.dtype}.")
        if not (divisor.is_meta or divisor.float().all()):
            raise ValueError("Its global scale is zero.")
        return ScaledTensor(packed, scales, "nvfp4", tensor_scale=1 / divisor.float())
    if scales.dtype == torch.float8_e4m3fn:
        raise ValueError("It has nvfp4's block scales, but no weight_global_scale.")
    if packed.shape[-1] == 24 * scales.shape[-1]:
        return ScaledTensor(unpacked_6_bit(packed), scales, "mxfp6_e2m3")
    return ScaledTensor(packed, scales, "mxfp4")
