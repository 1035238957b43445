"""Saves and loads quantized models. A file has the names and shapes of the unquantized model."""

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torch_custom.quant.checkpoints import _files
from torch_custom.quant.checkpoints._files import CheckpointError, Source
from torch_custom.quant.checkpoints._foreign import Stored
from torch_custom.quant.checkpoints._gguf import GgufFile, is_gguf
from torch_custom.quant.checkpoints._layouts import Checkpoint, Found, flattened, metadata_for
from torch_custom.quant.checkpoints._matching import Matching, listed, refuse_names
from torch_custom.quant.checkpoints._unknown_codes import refuse_unknown_codes
from torch_custom.quant.layers._modules import PREFIX, PackedWeight, transposed
from torch_custom.quant.layers._slots import Slot, install, slots_of, untied_groups
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor

PathLike = str | os.PathLike[str]


def state_of(model: nn.Module) -> dict[str, Tensor | PackedWeight]:
    """The state_dict, with each PackedWeight under the name of the parameter that it replaced."""
    packed = {
        name: layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, PackedWeight)
    }
    state: dict[str, Tensor | PackedWeight] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        owner = key.rpartition(".")[0]
        if owner in packed:
            state["".join(owner.rsplit(PREFIX, 1))] = packed[owner]
        else:
            state[key] = tensor
    return state


def parts_of(values: Mapping[str, Stored]) -> dict[str, Tensor]:
    parts: dict[str, Tensor] = {}
    for name, value in values.items():
        for key, part in flattened(name, value).items():
            if key in parts or key == "__metadata__":
                raise ValueError(f"The name {key!r} is already taken in the file.")
            parts[key] = part
    return parts


def write(
    path: Path,
    outlines: dict[str, Stored],
    aliases: dict[str, str],
    activations: dict[str, str],
    value_of: Callable[[str], Stored],
) -> dict[str, int]:
    """Each value is asked for when its turn comes. Gives the bytes under each key of the file."""
    parts = parts_of(outlines)
    values = (pair for name in outlines for pair in flattened(name, value_of(name)).items())
    _files.write(path, parts, metadata_for(outlines, aliases, activations), values)
    return {key: part.nbytes for key, part in parts.items()}


def to_store(
    state: Mapping[str, Stored | PackedWeight],
) -> tuple[dict[str, Stored], dict[str, str], dict[str, str]]:
    """Each value once, the other names of tied ones, and the formats of activations."""
    values: dict[str, Stored] = {}
    first_names: dict[int, str] = {}
    aliases, activations = {}, {}
    for name, value in state.items():
        if not isinstance(value, Tensor | ScaledTensor | PackedWeight):
            raise TypeError(f"{name!r} is a {type(value).__name__}, and only tensors can be saved.")
        if first_names.setdefault(id(value), name) != name:
            aliases[name] = first_names[id(value)]
        elif isinstance(value, PackedWeight):
            values[name] = value.as_parameter()
            if value.activations:
                activations[name] = value.activations
        else:
            values[name] = value
    return values, aliases, activations


def save(source: nn.Module | Mapping[str, Tensor | ScaledTensor], path: PathLike) -> None:
    """Write a model, or named tensors, as one safetensors file. It is replaced whole or not at all."""
    values, aliases, activations = to_store(
        state_of(source) if isinstance(source, nn.Module) else source
    )
    with _files.drafted(Path(path)) as draft:
        write(draft, values, aliases, activations, values.__getitem__)


def _shards_of(path: PathLike) -> Sequence[Source]:
    main = _files.main_file(Path(path))
    return [GgufFile(main)] if is_gguf(main) else _files.shards_of(main)


def load(path: PathLike, device: torch.device | str = "cpu") -> dict[str, Tensor | ScaledTensor]:
    """Read a GGUF file, or a safetensors file, index or folder: ours or another library's."""
    checkpoint = Checkpoint(Path(path), _shards_of(path))
    values = {name: checkpoint.read(name).to(device) for name in checkpoint.entries}
    return values | {alias: values[name] for alias, name in checkpoint.aliases.items()}


def load_(model: nn.Module, path: PathLike, *, strict: bool = True) -> nn.Module:
    """Fill `model` from a checkpoint, and pack the layers whose weights are packed there.

    Tensors stay on their devices, except that those on "meta" come to the CPU. Everything is read
    and checked first, so a bad checkpoint changes nothing.
    """
    state = state_of(model)
    matching = _matching_for(model)(model, state, Path(path), _shards_of(path))
    refuse_unknown_codes(matching)
    filled = {id(state[name]) for name in matching.filled if name in state}
    missing = [name for name, target in state.items() if id(target) not in filled]
    if strict:
        refuse_names(missing, sorted(matching.extra), Path(path))
    matching.check_any_match()
    changes = changes_for(model, matching.values(matching.sources), path)
    if missing:
        warnings.warn(f"{path} lacks {listed(missing, 20)}, which stay as they are.", stacklevel=2)
    changes.apply()
    return model


def _matching_for(model: nn.Module) -> type[Matching]:
    has_rules = "transformers.core_model_loading" in sys.modules  # transformers 5
    home = sys.modules.get("transformers.modeling_utils")
    if not (has_rules and home and isinstance(model, home.PreTrainedModel)):
        return Matching
    from torch_custom.quant.checkpoints._transformers_names import Translation

    return Translation


class Changes(NamedTuple):
    packings: list[tuple[list[Slot], ScaledTensor, str | None]]
    copies: list[tuple[Tensor, Stored]]

    def apply(self) -> None:
        for packing in self.packings:
            install(*packing)
        for target, value in self.copies:
            _fill(target, value.dequantize() if isinstance(value, ScaledTensor) else value)


def changes_for(model: nn.Module, values: Mapping[str, Found], path: PathLike) -> Changes:
    """Checks that each value fits the model's tensor of its name."""
    state, changes = state_of(model), Changes([], [])
    groups = {id(group[0].held): group for group in untied_groups(model, list(slots_of(model)))}
    by_target = {id(state[name]): (state[name], found) for name, found in values.items()}
    for target, found in by_target.values():
        name, value, is_transposed, activations = found
        group = groups.get(id(target))
        if group and isinstance(value, ScaledTensor) and _stays_packed(group, value):
            if is_transposed is None:  # a state_dict leaves the layer's options as they are
                activations = getattr(target, "activations", activations)
            changes.packings.append(
                (group, _fitted(name, value, is_transposed, group[0]), activations)
            )
        elif isinstance(target, PackedWeight):
            raise CheckpointError(f"{name!r} is packed in the model, but not in {path}.")
        else:
            if is_transposed and isinstance(value, ScaledTensor):
                value = transposed(value)
            _check_shape(name, value.shape, target.shape)
            changes.copies.append((target, value))
    return changes


def _stays_packed(group: list[Slot], value: ScaledTensor) -> bool:
    """An embedding of its own is packed only in the formats that `quantize_` could not give it."""
    if all(slot.is_embedding for slot in group) and not value._parts.format.is_float_scaled:
        return False
    return value.axis != 0 or not any(slot.is_embedding for slot in group)


def _check_shape(name: str, stored: torch.Size, wanted: torch.Size) -> None:
    if stored != wanted:
        raise CheckpointError(
            f"{name!r} has shape {list(stored)}, but the model needs {list(wanted)}."
        )


def _fitted(name: str, value: ScaledTensor, is_transposed: bool | None, slot: Slot) -> ScaledTensor:
    """With its input dimension last, where the slot's weight is."""
    held = slot.held
    like = held.scaled() if isinstance(held, PackedWeight) else slot.plain()
    flips = is_transposed not in (None, slot.is_transposed)
    *outer, rows, columns = like.shape
    sizes = value._parts.format.element_sizes
    if is_transposed is None and sizes((columns,)) == sizes(value.shape[-1:]):
        # A state_dict does not say how many codes at the end of each row are spare.
        value = value._with(value._parts._replace(shape=(*value.shape[:-1], columns)))
    _check_shape(name, value.shape, torch.Size([*outer, columns, rows]) if flips else like.shape)
    if value.axis != len(outer) + (not flips):
        raise CheckpointError(
            f"{name!r} has its blocks along axis {value.axis}, which is not its layer's input dimension."
        )
    value = transposed(value) if flips else value
    device = "cpu" if like.device.type == "meta" else like.device
    return value.to(device)._with(dtype=like.dtype)


@torch.no_grad()
def _fill(target: Tensor, value: Tensor) -> None:
    if not target.is_meta:
        target.copy_(value)
        return
    value = value.to(target.dtype)
    if isinstance(target, nn.Parameter):
        value = nn.Parameter(value, target.requires_grad)
    torch.utils.swap_tensors(target, value)  # the object stays, and so do its ties
