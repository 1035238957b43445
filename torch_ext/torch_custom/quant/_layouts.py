"""Which tensors of a checkpoint are the parts of a ScaledTensor, in our layout and in others'."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from custom_backend.formats import FORMATS
from torch_custom.quant._activations import ACTIVATIONS
from torch_custom.quant._files import CheckpointError, Shard, parsed_json
from torch_custom.quant._gguf import GgufFile
from torch_custom.quant._layers import PREFIX
from torch_custom.quant._packing import unpacked_6_bit
from torch_custom.quant._rules import MX_BLOCKS, VALUE_DTYPES
from torch_custom.quant._tensor import ScaledTensor

VERSIONS = (1, 2)  # the second adds `activations`
QUANTIZATION_CONFIG = {"quant_method": "torch_custom"}  # in transformers' config.json
METADATA_KEY = "torch_custom.quant"
_PARTS = ("elements", "block_scales", "tensor_scale")
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in VALUE_DTYPES}
_F4, _E8M0 = torch.float4_e2m1fn_x2, (torch.uint8, torch.float8_e8m0fnu)

Stored = Tensor | ScaledTensor


class Entry(NamedTuple):
    """One tensor of the checkpoint, plain or scaled."""

    keys: tuple[str, ...]  # of its parts in the files
    build: Callable[..., Stored]
    # Compared with the model's own parameter. None: it lies as its layer holds it when packed.
    is_transposed: bool | None = False
    activations: str | None = None

    @property
    def is_packed(self) -> bool:
        return len(self.keys) > 1


def flattened(name: str, value: Stored) -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {name: value}
    parts = {f"{name}.{part}": getattr(value, part) for part in _PARTS}
    return {key: part for key, part in parts.items() if part is not None}


def metadata_for(
    values: dict[str, Stored], aliases: dict[str, str], activations: dict[str, str]
) -> dict[str, str]:
    tensors = {
        name: {
            "format": value.format,
            "shape": list(value.shape),
            "axis": value.axis,
            "block_size": value.block_size,
            "dtype": str(value.dtype).removeprefix("torch."),
            **({"activations": activations[name]} if name in activations else {}),
        }
        for name, value in values.items()
        if isinstance(value, ScaledTensor)
    }
    version = 2 if activations else 1  # the oldest that can say it all
    ours = {"version": version, "tensors": tensors, "aliases": aliases}
    return {"format": "pt", METADATA_KEY: json.dumps(ours)}


class Checkpoint:
    def __init__(self, path: Path, shards: Sequence[Shard | GgufFile]) -> None:
        self._path = path
        self._shards = {key: shard for shard in shards for key in shard.outlines}
        outlines = {key: shard.outlines[key] for key, shard in self._shards.items()}
        self.entries: dict[str, Entry] = {}
        self.aliases: dict[str, str] = {}
        # transformers repeats the whole description in every shard.
        for shard in {shard.metadata.get(METADATA_KEY): shard for shard in shards}.values():
            self._add_our_own(shard)
        for name, entry in _state_dict_entries(outlines):
            self._add(name, entry)
        for name, entry in _foreign_entries(outlines):
            self._add(name, entry)
        used = {key for entry in self.entries.values() for key in entry.keys}
        for key in outlines:
            if key not in used:
                self._add(key, Entry((key,), lambda tensor: tensor))
        for alias, name in self.aliases.items():
            if not isinstance(name, str) or name not in self.entries or alias in self.entries:
                raise CheckpointError(f"{alias!r} in {path} cannot be another name for {name!r}.")

    @property
    def names(self) -> dict[str, str]:
        """Every name, with that of its entry."""
        return {name: name for name in self.entries} | self.aliases

    def _add_our_own(self, shard: Shard | GgufFile) -> None:
        if METADATA_KEY not in shard.metadata:
            return
        ours = parsed_json(shard.metadata[METADATA_KEY], f"The metadata of {shard.path}")
        if ours.get("version") not in VERSIONS:
            raise CheckpointError(
                f"{shard.path} has format version {ours.get('version')!r}, and this release reads up to {VERSIONS[-1]}."
            )
        if not all(isinstance(ours.get(field), dict) for field in ("tensors", "aliases")):
            raise CheckpointError(f"The metadata of {shard.path} lacks its tensors or aliases.")
        self.aliases |= ours["aliases"]
        for name, fields in ours["tensors"].items():
            keys = tuple(f"{name}.{part}" for part in _PARTS)
            keys = keys if keys[2] in self._shards else keys[:2]
            activations = fields.get("activations") if isinstance(fields, dict) else None
            if activations not in (None, *ACTIVATIONS):
                raise CheckpointError(
                    f"{name!r} in {shard.path} has the unknown activations {activations!r}."
                )
            self._add(name, Entry(keys, partial(_our_own, fields), activations=activations))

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


def _state_dict_entries(outlines: dict[str, Tensor]) -> Iterator[tuple[str, Entry]]:
    """The buffers of each PackedWeight, as `state_dict` names them."""
    for key in outlines:
        owner, _, format = key.rpartition(".")
        layer, dot, attribute = owner.rpartition(".")
        if format in FORMATS and attribute.startswith(PREFIX):
            keys = (key, f"{owner}.block_scales", f"{owner}.tensor_scale_bits")
            entry = Entry(keys[: 2 + (format == "nvfp4")], partial(_from_buffers, format), None)
            yield layer + dot + attribute.removeprefix(PREFIX), entry


def _from_buffers(
    format: str, elements: Tensor, scales: Tensor, bits: Tensor | None = None
) -> ScaledTensor:
    """They do not record the size of a block, so only one may fit."""
    known, block = FORMATS[format], FORMATS[format].block
    length = elements.shape[-1] * (2 if known.bits == 4 else 1)
    if known.family == "mx" and -(-length // block) != scales.shape[-1]:
        fitting = [size for size in MX_BLOCKS if -(-length // size) == scales.shape[-1]]
        if len(fitting) > 1 and scales.shape[-1] > 1:
            raise ValueError(f"Its blocks could be of any size in {fitting}. Use load_state_dict.")
        block = (fitting or [block])[0]
    if bits is not None and bits.dtype != torch.int32:
        raise TypeError(f"Its tensor_scale_bits are {bits.dtype}.")
    whole = None if bits is None else bits.view(torch.float32)
    return ScaledTensor(elements, scales, format, tensor_scale=whole, block_size=block)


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
        elif outline.dtype == _F4 and scale is not None and scale.dtype in _E8M0:
            yield key, Entry((key, f"{key}_scale"), partial(ScaledTensor, format="mxfp4"))
        elif outline.dtype in (torch.uint8, _F4) and (
            scale is not None or f"{key}_scale_2" in outlines
        ):
            yield key, Entry((key, f"{key}_scale", f"{key}_scale_2"), _modelopt)
        elif outline.dtype == torch.float8_e4m3fn and scale is not None and scale.dtype in _E8M0:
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
