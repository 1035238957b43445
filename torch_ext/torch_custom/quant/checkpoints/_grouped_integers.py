"""GPTQ's, AWQ's and compressed-tensors' integer weights, as int4 and int8 ScaledTensors."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from custom_backend.formats import FORMATS
from torch_custom.quant.checkpoints import _config
from torch_custom.quant.checkpoints._foreign import INTEGER_ACTIVATIONS, Entry
from torch_custom.quant.tensors._packing import elements_of, unpacked
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight columns lies


def may_hold(outlines: dict[str, Tensor]) -> bool:
    return any(_is_codes(key, outlines) for key in outlines)


def _is_codes(key: str, outlines: dict[str, Tensor]) -> bool:
    kind = key.rpartition(".")[2], outlines[key].dtype
    has_scale = kind == ("weight", torch.int8) and f"{key}_scale" in outlines
    return has_scale or kind[0] == "qweight" or kind == ("weight_packed", torch.int32)


def entries(outlines: dict[str, Tensor], config: dict[str, Any]) -> Iterator[tuple[str, Entry]]:
    """None without `config`, since the tensors alone do not tell these libraries' conventions apart."""
    method = config.get("quant_method")
    for key in outlines:
        if not _is_codes(key, outlines):
            continue
        layer = key[: key.rfind(".") + 1]
        if key.endswith("qweight") and method in ("gptq", "awq"):
            needed, optional, build = ["qweight", "scales", "qzeros"], ["g_idx"], _gptq_or_awq
        elif not key.endswith("qweight") and method == "compressed-tensors":
            needed = [key.removeprefix(layer), "weight_scale"]
            needed += ["weight_shape"] * key.endswith("_packed")
            optional, build = ["weight_zero_point", "weight_g_idx"], _compressed_tensors
        else:
            continue
        names = needed + [name for name in optional if layer + name in outlines]
        keys = tuple(layer + name for name in names)
        yield (
            layer + "weight",
            Entry(keys, partial(_built, build, config, names), None, INTEGER_ACTIVATIONS),
        )


def _built(build: Any, config: dict[str, Any], names: list[str], *parts: Tensor) -> ScaledTensor:
    if problem := _config.unknown_integers(config):
        raise ValueError(f"It cannot be decoded: {problem}.")
    weight: ScaledTensor = build(config, dict(zip(names, parts, strict=True)))
    return weight


def _gptq_or_awq(config: dict[str, Any], parts: dict[str, Tensor]) -> ScaledTensor:
    scales = _matrix(parts, "scales").mT
    qweight, qzeros = _matrix(parts, "qweight"), _matrix(parts, "qzeros")
    # A config's `dynamic` can give each layer other bits.
    bits = qzeros.shape[1] * 32 // max(len(scales), 1)
    zeros = _codes(qzeros, bits)
    if config["quant_method"] == "awq":
        codes, zeros = (
            part.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).mT
            for part in (_codes(qweight, bits), zeros)
        )
    else:
        codes, zeros = _codes(qweight.mT, bits), zeros.mT
        if _config.layout_of(config) == "gptq":  # which stores each zero point less one
            zeros = (zeros + 1) & (1 << bits) - 1
    return _grouped(bits, codes, scales, zeros, parts.get("g_idx"), _config.group_sizes(config))


def _compressed_tensors(config: dict[str, Any], parts: dict[str, Tensor]) -> ScaledTensor:
    if "weight" in parts:
        bits, codes = 8, _matrix(parts, "weight").view(torch.uint8) ^ 128
    else:
        words, (rows, length) = _matrix(parts, "weight_packed"), parts["weight_shape"].tolist()
        bits = next((n for n in (4, 8) if words.shape == (rows, -(-length * n // 32))), 0)
        if not bits:
            raise ValueError(
                f"Its weight_packed of shape {list(words.shape)} holds neither 4 nor 8 bits "
                f"for each element of its weight_shape, {[rows, length]}."
            )
        codes = _codes(words, bits)[:, :length]
    scales, zeros = parts["weight_scale"], parts.get("weight_zero_point")
    if scales.numel() == 1:
        scales = scales.reshape(1, 1).expand(len(codes), 1)
    if zeros is None and _config.is_asymmetric(config):
        raise ValueError("config.json calls it asymmetric, but it has no weight_zero_point.")
    if zeros is None:
        zeros = scales.new_full(scales.shape, 1 << bits - 1)
    elif zeros.dtype == torch.int32 and "weight" not in parts:
        zeros = _codes(_matrix(parts, "weight_zero_point").mT, bits).mT[: len(codes)]
    else:
        zeros = zeros.int() + (1 << bits - 1)
        zeros = zeros.reshape(1, 1).expand_as(scales) if zeros.numel() == 1 else zeros
    groups = parts.get("weight_g_idx")
    return _grouped(bits, codes, scales, zeros, groups, _config.group_sizes(config))


def _matrix(parts: dict[str, Tensor], name: str) -> Tensor:
    if parts[name].dim() != 2:
        raise ValueError(f"Its {name} must be a matrix, not of shape {list(parts[name].shape)}.")
    return parts[name]


def _codes(words: Tensor, bits: int) -> Tensor:
    """A byte for each, from int32s that hold the first in their lowest bits."""
    if words.dtype != torch.int32:
        raise TypeError(f"Its codes are packed in {words.dtype}, not in int32.")
    if bits not in (4, 8):
        raise ValueError(f"Its codes have {bits} bits, and only 4 and 8 can be decoded.")
    stored = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return stored if bits == 8 else unpacked(stored, 2 * stored.shape[-1])


def _grouped(
    bits: int, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor | None, sizes: list[int]
) -> ScaledTensor:
    """Of the values (code - zero) scale. `groups` tells each column's, and `sizes` are config.json's."""
    rows, length = codes.shape
    fit = scales.dim() == 2 and len(scales) == rows and zeros.shape == scales.shape
    if not fit or not scales.is_floating_point() or not scales.shape[1]:
        raise ValueError(
            f"It has {rows} rows, {scales.dtype} scales of shape {list(scales.shape)} "
            f"and zero points of shape {list(zeros.shape)}."
        )
    count = scales.shape[1]
    size = next((size for size in sizes if -(-length // size) == count), length // count)
    size = -(-length // 32) * 32 if count == 1 else size
    if size <= 0 or size % 32 or -(-length // size) != count:
        raise ValueError(
            f"Its rows of {length} have {count} scales, but a group must be a multiple of 32 long."
        )
    order = None
    if groups is not None and not (groups == -1).all():  # as compressed-tensors leaves unused ones
        in_order = torch.arange(length, device=groups.device) // size
        if groups.shape != (length,) or not torch.equal(groups.long().sort().values, in_order):
            raise ValueError(f"Its g_idx does not put its {length} columns in groups of {size}.")
        if not torch.equal(groups.long(), in_order):
            order = groups.argsort(stable=True).int()
            codes = codes.index_select(1, order)
    scales = scales.float()
    offsets = ((1 << bits - 1) - zeros.float()) * scales
    format = FORMATS[f"int{bits}"]
    return ScaledTensor(
        elements_of(codes ^ 128 if bits == 8 else codes, format),
        torch.stack([scales, offsets], -1).flatten(1),
        format.name,
        shape=(rows, length),
        block_size=size,
        order=order,
    )
