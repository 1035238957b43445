"""Which tensors of a checkpoint are the parts of a ScaledTensor, in our layout and in others'."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_custom.quant._files import CheckpointError, Shard, parsed_json
from torch_custom.quant._packing import unpacked_6_bit
from torch_custom.quant._rules import VALUE_DTYPES
from torch_custom.quant._tensor import ScaledTensor

VERSION = 1
METADATA_KEY = "torch_custom.quant"
_PARTS = ("elements", "block_scales", "tensor_scale")
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in VALUE_DTYPES}

Stored = Tensor | ScaledTensor


class Entry(NamedTuple):
    """One tensor of the checkpoint, plain or scaled."""

    keys: tuple[str, ...]  # of its parts in the files
    build: Callable[..., Stored]
    is_transposed: bool = False  # compared with the model's own parameter


def flattened(name: str, value: Stored) -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {name: value}
    parts = {f"{name}.{part}": getattr(value, part) for part in _PARTS}
    return {key: part for key, part in parts.items() if part is not None}


def metadata_for(values: dict[str, Stored], aliases: dict[str, str]) -> dict[str, str]:
    tensors = {
        name: {
            "format": value.format,
            "shape": list(value.shape),
            "axis": value.axis,
            "block_size": value.block_size,
            "dtype": str(value.dtype).removeprefix("torch."),
        }
        for name, value in values.items()
        if isinstance(value, ScaledTensor)
    }
    ours = {"version": VERSION, "tensors": tensors, "aliases": aliases}
    return {"format": "pt", METADATA_KEY: json.dumps(ours)}


class Checkpoint:
    def __init__(self, path: Path, shards: list[Shard]) -> None:
        self._path = path
        self._shards = {key: shard for shard in shards for key in shard.outlines}
        outlines = {key: shard.outlines[key] for key, shard in self._shards.items()}
        self.entries: dict[str, Entry] = {}
        self.aliases: dict[str, str] = {}
        for shard in shards:
            self._add_our_own(shard)
        for name, entry in _foreign_entries(outlines):
            self._add(name, entry)
        used = {key for entry in self.entries.values() for key in entry.keys}
        for key in outlines:
            if key not in used:
                self._add(key, Entry((key,), lambda tensor: tensor))
        for alias, name in self.aliases.items():
            if not isinstance(name, str) or name not in self.entries or alias in self.entries:
                raise CheckpointError(f"{alias!r} in {path} cannot be another name for {name!r}.")

    def _add_our_own(self, shard: Shard) -> None:
        if METADATA_KEY not in shard.metadata:
            return
        ours = parsed_json(shard.metadata[METADATA_KEY], f"The metadata of {shard.path}")
        if ours.get("version") != VERSION:
            raise CheckpointError(
                f"{shard.path} has format version {ours.get('version')!r}, and this release reads {VERSION}."
            )
        if not all(isinstance(ours.get(field), dict) for field in ("tensors", "aliases")):
            raise CheckpointError(f"The metadata of {shard.path} lacks its tensors or aliases.")
        self.aliases |= ours["aliases"]
        for name, fields in ours["tensors"].items():
            keys = tuple(f"{name}.{part}" for part in _PARTS)
            keys = keys if keys[2] in self._shards else keys[:2]
            self._add(name, Entry(keys, partial(_our_own, fields)))

    def _add(self, name: str, entry: Entry) -> None:
        if name in self.entries:
            raise CheckpointError(f"{name!r} is in {self._path} twice.")
        for key in entry.keys:
            if key not in self._shards:
                raise CheckpointError(f"{name!r} in {self._path} lacks its part {key!r}.")
        self.entries[name] = entry

    def outline(self, name: str) -> Stored:
        """On the meta device."""
        return self._built(name, lambda key: self._shards[key].outlines[key])

    def read(self, name: str) -> Stored:
        """On the CPU, and checked."""
        return self._built(name, lambda key: self._shards[key].read(key))

    def _built(self, name: str, part: Callable[[str], Tensor]) -> Stored:
        entry = self.entries[name]
        parts = [part(key) for key in entry.keys]
        try:
            value = entry.build(*parts)
            whole = value.tensor_scale if isinstance(value, ScaledTensor) else None
            if whole is not None and not whole.is_meta and whole <= 0:
                raise ValueError(f"Its tensor scale is {whole.item()}.")
        except (ValueError, TypeError, IndexError, KeyError) as error:
            reason = f"Its description lacks {error}." if isinstance(error, KeyError) else error
            raise CheckpointError(f"{name!r} in {self._path} is inconsistent. {reason}") from None
        return value


def _our_own(
    fields: dict[str, Any], elements: Tensor, scales: Tensor, whole: Tensor | None = None
) -> ScaledTensor:
    layout = {field: fields[field] for field in ("shape", "axis", "block_size")}
    tensor = ScaledTensor(elements, scales, fields["format"], tensor_scale=whole, **layout)
    return ScaledTensor._of(tensor._parts, _DTYPES[fields["dtype"]])


def _foreign_entries(outlines: dict[str, Tensor]) -> Iterator[tuple[str, Entry]]:
    for key, outline in outlines.items():
        scale = outlines.get(f"{key}_scale")
        if key.endswith(("_blocks", ".blocks")) and outline.dtype == torch.uint8:
            name, scales = key[: -len("_blocks")], key.removesuffix("blocks") + "scales"
            yield name, Entry((key, scales), _gpt_oss, is_transposed=key.endswith("_blocks"))
        elif key.endswith("weight_packed"):
            name = key.removesuffix("_packed")
            keys: tuple[str, ...] = (key, f"{name}_scale")
            if f"{name}_global_scale" in outlines:
                keys += (f"{name}_global_scale",)
            yield name, Entry(keys, _compressed_tensors)
        elif not key.endswith("weight"):
            continue
        elif outline.dtype == torch.uint8 and (scale is not None or f"{key}_scale_2" in outlines):
            yield key, Entry((key, f"{key}_scale", f"{key}_scale_2"), _modelopt)
        elif (
            outline.dtype == torch.float8_e4m3fn
            and scale is not None
            and scale.dtype == torch.uint8
        ):
            yield key, Entry((key, f"{key}_scale"), partial(ScaledTensor, format="mxfp8_e4m3"))


def _gpt_oss(blocks: Tensor, scales: Tensor) -> ScaledTensor:
    if blocks.dim() < 2 or blocks.shape[-1] != 16:
        raise ValueError(f"Its blocks must be 16 bytes each, but have shape {list(blocks.shape)}.")
    return ScaledTensor(blocks.flatten(-2), scales, "mxfp4")


def _modelopt(weight: Tensor, scales: Tensor, whole: Tensor) -> ScaledTensor:
    return ScaledTensor(weight, scales, "nvfp4", tensor_scale=whole)


def _compressed_tensors(
    packed: Tensor, scales: Tensor, divisor: Tensor | None = None
) -> ScaledTensor:
    if packed.dtype != torch.uint8:
        raise TypeError(
            f"Of compressed-tensors, only the FP4 and FP6 packings are read, not {packed.dtype}."
        )
    if divisor is not None:
        if not divisor.is_floating_point():
            raise TypeError(f"Its global scale is {divisor.dtype}.")
        if not (divisor.is_meta or divisor.all()):
            raise ValueError("Its global scale is zero.")
        return ScaledTensor(packed, scales, "nvfp4", tensor_scale=1 / divisor.float())
    if scales.dtype == torch.float8_e4m3fn:
        raise ValueError("It has nvfp4's block scales, but no weight_global_scale.")
    if packed.shape[-1] == 24 * scales.shape[-1]:
        return ScaledTensor(unpacked_6_bit(packed), scales, "mxfp6_e2m3")
    return ScaledTensor(packed, scales, "mxfp4")
