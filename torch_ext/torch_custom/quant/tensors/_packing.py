"""Rearranges codes and scales without changing them, on any device."""

from functools import reduce
from math import prod
from operator import or_

import torch
from torch import Tensor

from custom_backend.formats import Format
from custom_backend.view import Ints

SCALE_LAYOUTS = ("plain", "ascend", "cublas")


def padded(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    """With zeros, to a length that is a multiple."""
    shape = list(tensor.shape)
    shape[dim] = -shape[dim] % multiple
    return torch.cat([tensor, tensor.new_zeros(shape)], dim) if shape[dim] else tensor


def packed(codes: Tensor) -> Tensor:
    """4-bit codes, two to a byte along the last dimension, the first in the low nibble."""
    codes = padded(codes, -1, 2)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def unpacked(elements: Tensor, length: int) -> Tensor:
    return torch.stack([elements & 15, elements >> 4], -1).flatten(-2)[..., :length]


def elements_of(codes: Tensor, format: Format) -> Tensor:
    """From a byte for each code. See Note [Float-scaled formats] for where high bits go."""
    if not format.high_bits:
        return packed(codes) if format.bits == 4 else codes.contiguous()
    codes = padded(codes, -1, 32)
    words = 4 // format.high_bits  # of nibbles, that share a word of high bits
    high = (codes >> 4).unflatten(-1, (codes.shape[-1] // (8 * words), words, 8)).unbind(-2)
    nibbles = reduce(or_, (bits << place * format.high_bits for place, bits in enumerate(high)))
    return torch.cat([packed(codes & 15), packed(nibbles.flatten(-2))], -1)


def codes_of(elements: Tensor, format: Format, length: int) -> Tensor:
    if not format.high_bits:
        return unpacked(elements, length) if format.bits == 4 else elements
    whole = -(-length // 32) * 32
    nibbles = unpacked(elements, 2 * elements.shape[-1])
    shared = nibbles[..., whole:].unflatten(-1, (whole * format.high_bits // 32, 8))
    high = torch.stack([shared >> shift for shift in range(0, 4, format.high_bits)], -2).flatten(-3)
    return (nibbles[..., :whole] | (high & (1 << format.high_bits) - 1) << 4)[..., :length]


def unpacked_6_bit(dense: Tensor) -> Tensor:
    """Four codes from every three little-endian bytes."""
    low, middle, high = dense.unflatten(-1, (dense.shape[-1] // 3, 3)).unbind(-1)
    codes = [low, low >> 6 | middle << 2, middle >> 4 | high << 4, high >> 2]
    return torch.stack(codes, -1).flatten(-2) & 63


def check_layout(layout: str, scales: Tensor) -> None:
    if layout not in SCALE_LAYOUTS:
        raise ValueError(
            f"There is no scale layout {layout!r}. Choose from {', '.join(SCALE_LAYOUTS)}."
        )
    if layout != "plain" and scales.element_size() != 1:
        raise ValueError(f"The {layout} layout is for one-byte scales, which this format lacks.")


def scales_in(layout: str, plain: Tensor, axis: int) -> Tensor:
    """cuBLAS's matrix has a column for each block along the axis, and a row for all else."""
    check_layout(layout, plain)
    if layout == "plain":
        return plain.clone()
    if layout == "ascend":
        even = padded(plain, axis, 2)
        pairs = even.unflatten(axis, (even.shape[axis] // 2, 2)).movedim(axis + 1, -1)
        return pairs.clone(memory_format=torch.contiguous_format)
    rows = plain.movedim(axis, -1)
    matrix = padded(padded(rows.reshape(prod(rows.shape[:-1]), rows.shape[-1]), 0, 128), 1, 4)
    down, across = matrix.shape[0] // 128, matrix.shape[1] // 4
    tiles = matrix.reshape(down, 4, 32, across, 4).permute(0, 3, 2, 1, 4)
    return tiles.reshape(32 * down, 16 * across)


def plain_scales(layout: str, scales: Tensor, shape: Ints, axis: int) -> Tensor:
    """The way back, to scales of the plain `shape`."""
    check_layout(layout, scales)
    if layout == "plain":
        return scales
    blocks, others = shape[axis], (*shape[:axis], *shape[axis + 1 :])
    if layout == "ascend":
        wanted = (*shape[:axis], (blocks + 1) // 2, *shape[axis + 1 :], 2)
        if scales.shape != wanted:
            raise ValueError(
                f"block_scales in the ascend layout must have shape {list(wanted)}, "
                f"not {list(scales.shape)}."
            )
        return scales.movedim(-1, axis + 1).flatten(axis, axis + 1).narrow(axis, 0, blocks)
    down, across = -(-prod(others) // 128), -(-blocks // 4)
    if scales.numel() != down * across * 512:
        raise ValueError(
            f"block_scales in the cublas layout must have {down * across * 512} bytes, "
            f"not {scales.numel()}."
        )
    tiles = scales.reshape(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
    matrix = tiles.reshape(128 * down, 4 * across)[: prod(others), :blocks]
    return matrix.reshape(*others, blocks).movedim(-1, axis)
