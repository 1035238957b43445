"""Our layout of a ScaledTensor in a file, and the tensors that a checkpoint's keys make up."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_custom.quant.checkpoints import _config, _foreign, _grouped_integers
from torch_custom.quant.checkpoints._files import METADATA_KEY, CheckpointError, Source, parsed_json
from torch_custom.quant.checkpoints._foreign import Entry, Stored
from torch_custom.quant.layers._modules import PREFIX
from torch_custom.quant.tensors._activations import ACTIVATIONS
from torch_custom.quant.tensors._rules import VALUE_DTYPES
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor

# 2 adds `activations`, 3 a tensor scale for each row, and 4 float-scaled formats and int16 activations.
VERSIONS = (1, 2, 3, 4)
_PARTS = ("elements", "block_scales", "tensor_scale", "order")
_SHAPING_PARTS = ("g_idx", "weight_shape")  # whose values tell the other parts' shapes
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in VALUE_DTYPES}


class Found(NamedTuple):
    """A tensor that has been read, with what its Entry says of it."""

    name: str
    value: Stored
    is_transposed: bool | None = False
    activations: str | None = None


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
    scaled = [value._parts for value in values.values() if isinstance(value, ScaledTensor)]
    needed = {
        1: True,
        2: bool(activations),
        3: any(parts.row_scales is not None for parts in scaled),
        4: any(parts.format.is_float_scaled for parts in scaled)
        or any(getattr(value, "order", None) is not None for value in values.values())
        or "int16" in activations.values(),
    }
    version = max(filter(needed.get, needed))  # the oldest that can say it all
    ours = {"version": version, "tensors": tensors, "aliases": aliases}
    return {"format": "pt", METADATA_KEY: json.dumps(ours)}


class Checkpoint:
    """`has_place` tells whether the model that is being filled has a tensor for a name."""

    def __init__(
        self, path: Path, shards: Sequence[Source], has_place: Callable[[str], bool] | None = None
    ) -> None:
        self._path = path
        self._shards = {key: shard for shard in shards for key in shard.outlines}
        outlines = {key: shard.outlines[key] for key, shard in self._shards.items()}
        self.entries: dict[str, Entry] = {}
        self.aliases: dict[str, str] = {}
        # transformers repeats the whole description in every shard.
        for shard in {shard.metadata.get(METADATA_KEY): shard for shard in shards}.values():
            self._add_our_own(shard)
        self._described = set(self.entries)
        is_ours = any(METADATA_KEY in shard.metadata for shard in shards)
        # A plain checkpoint can lie beside a config.json of any kind, which is no concern of ours.
        has_codes = any(part.dtype in _foreign.CODE_DTYPES for part in outlines.values())
        has_integers = _grouped_integers.may_hold(outlines)
        needs_config = ((has_codes and has_place) or has_integers) and not is_ours
        self.config = _config.described_in(shards[0].path.parent) if needs_config else {}
        self._add_by_name(outlines, is_ours, has_place)
        # Another library has quantized it, so a tensor that we do not know may be part of a weight.
        self.is_foreign = not is_ours and any(
            PREFIX not in entry.keys[0] for entry in self.entries.values()
        )
        used = {key for entry in self.entries.values() for key in entry.keys}
        for key in outlines:
            if key not in used:
                self._add(key, Entry((key,), lambda tensor: tensor))
        for alias, name in self.aliases.items():
            if not isinstance(name, str) or name not in self.entries or alias in self.entries:
                raise CheckpointError(f"{alias!r} in {path} cannot be another name for {name!r}.")
        # Every name, with that of its entry.
        self.names = {name: name for name in self.entries} | self.aliases

    def _add_by_name(
        self, outlines: dict[str, Tensor], is_ours: bool, has_place: Callable[[str], bool] | None
    ) -> None:
        """Our metadata leaves nothing to guess, except which parts a model wants put together."""
        guesses = [*_foreign.state_dict_entries(outlines), *_foreign.block_scaled_entries(outlines)]
        guesses += _grouped_integers.entries(outlines, self.config)
        if has_place:  # `load` leaves FP8 as it is stored, in a quarter of the memory
            packed = {name for name, _ in guesses}
            fp8 = _foreign.fp8_entries(outlines, _config.fp8_blocks(self.config))
            guesses += [(name, entry) for name, entry in fp8 if name not in packed]
        for name, entry in guesses:
            if has_place is None:
                is_wanted = not is_ours
            else:
                takes_parts = all(has_place(key) for key in entry.keys if key in outlines)
                is_wanted = not takes_parts and (not is_ours or has_place(name))
            if is_wanted:
                self._add(name, entry)

    def _add_our_own(self, shard: Source) -> None:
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
            parts = [
                *_PARTS[:2],
                *(part for part in _PARTS[2:] if f"{name}.{part}" in self._shards),
            ]
            keys = tuple(f"{name}.{part}" for part in parts)
            activations = fields.get("activations") if isinstance(fields, dict) else None
            if activations not in (None, *ACTIVATIONS):
                raise CheckpointError(
                    f"{name!r} in {shard.path} has the unknown activations {activations!r}."
                )
            self._add(name, Entry(keys, partial(_our_own, fields, parts), activations=activations))

    def _add(self, name: str, entry: Entry) -> None:
        if name in self.entries:
            raise CheckpointError(f"{name!r} is in {self._path} twice.")
        for key in entry.keys:
            if key not in self._shards:
                raise CheckpointError(f"{name!r} in {self._path} lacks its part {key!r}.")
        self.entries[name] = entry

    def entry(self, name: str) -> Entry:
        """`name` may be an alias."""
        return self.entries[self.names[name]]

    def found(self, name: str) -> Found:
        entry = self.entry(name)
        return Found(name, self.read(name), entry.is_transposed, entry.activations)

    def outline(self, name: str) -> Stored:
        """On the meta device."""

        def part(key: str) -> Tensor:
            is_read = key.endswith(_SHAPING_PARTS) and self.entry(name).is_quantized
            return self._shards[key].read(key) if is_read else self._shards[key].outlines[key]

        return self._built(name, part)

    def read(self, name: str) -> Stored:
        """On the CPU, and checked."""
        return self._built(name, lambda key: self._shards[key].read(key))

    def _built(self, name: str, part: Callable[[str], Tensor]) -> Stored:
        entry = self.entry(name)
        parts = [part(key) for key in entry.keys]
        try:
            value = entry.build(*parts)
            if isinstance(value, ScaledTensor):
                is_ours = self.names[name] in self._described or entry.is_transposed is None
                _check_tensor_scale(value, is_ours)
                _check_float_scales(value)
        except (ValueError, TypeError, IndexError, KeyError) as error:
            reason = f"Its description lacks {error}." if isinstance(error, KeyError) else error
            raise CheckpointError(f"{name!r} in {self._path} is inconsistent. {reason}") from None
        return value


def _our_own(fields: dict[str, Any], names: list[str], *parts: Tensor) -> ScaledTensor:
    layout = {field: fields[field] for field in ("format", "shape", "axis", "block_size")}
    layout.update(zip(names, parts, strict=True))
    return ScaledTensor(**layout)._with(dtype=_DTYPES[fields["dtype"]])


def _check_tensor_scale(value: ScaledTensor, is_ours: bool) -> None:
    tensor_scale = value.tensor_scale
    if tensor_scale is None or tensor_scale.is_meta:
        return
    # `quantize` gives a tensor with a NaN or an infinity such a scale, and codes that are all zero.
    may_be_nan = is_ours and not tensor_scale.isfinite().all() and not (value.elements & 0x77).any()
    wrong = tensor_scale[(tensor_scale <= 0) | ~(tensor_scale.isfinite() | may_be_nan)]
    if len(wrong):
        raise ValueError(f"Its tensor scale is {wrong[0].item()}.")


def _check_float_scales(value: ScaledTensor) -> None:
    format, words = value._parts.format, value.block_scales.movedim(value.axis, -1)
    if not format.is_float_scaled or words.is_meta:
        return
    floats = words.contiguous().view(torch.float32 if format.family == "grouped" else torch.float16)
    places = {"q_k": slice(2), "q6_k": slice(8, 9)}.get(format.family, slice(None))
    if not floats.view(-1, format.scale_words)[:, places].isfinite().all():
        raise ValueError("One of its scales is infinite or NaN.")
