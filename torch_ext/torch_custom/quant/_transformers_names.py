"""Follows transformers' rules from the tensors of a checkpoint to the parameters of a model."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import core_model_loading as loading

from torch_custom.quant._checkpoints import Found, refuse_names
from torch_custom.quant._files import CheckpointError
from torch_custom.quant._layouts import Checkpoint
from torch_custom.quant._tensor import ScaledTensor

# These only put whole rows side by side, or cut them apart.
_KEEP_ROWS = (loading.MergeModulelist, loading.Concatenate, loading.Chunk)


class Translation:
    def __init__(self, checkpoint: Checkpoint, model: Any, conversions: list[Any]) -> None:
        self._checkpoint, self._model, self._state = checkpoint, model, model.state_dict()
        self._renamings = [one for one in conversions if isinstance(one, loading.WeightRenaming)]
        self._converters = [one for one in conversions if isinstance(one, loading.WeightConverter)]
        self._sources: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self.targets: set[str] = set()
        for name, stored in sorted(checkpoint.names.items(), key=_in_natural_order):
            target, pattern = self._renamed(name)
            self._sources[target].append((stored, pattern))
            parts = self._converter(pattern).target_patterns if pattern else [target]
            self.targets.update(target.replace(parts[0], part) for part in parts)

    def _renamed(self, name: str) -> tuple[str, str | None]:
        rest = self._model.base_model_prefix, self._state
        target, pattern = loading.rename_source_key(name, self._renamings, self._converters, *rest)
        if target not in self._state and name in self._state:
            return name, None
        return target, pattern

    def _converter(self, pattern: str) -> Any:
        return next(one for one in self._converters if pattern in one.source_patterns)

    def _packed_targets(self) -> list[str]:
        entries = self._checkpoint.entries
        return [
            target
            for target, sources in self._sources.items()
            if any(entries[name].is_packed for name, _ in sources)
        ]

    def packed_keys(self) -> list[str]:
        """What transformers will call the parts that `packed_values` takes."""
        targets = (target for target in self._packed_targets() if target in self._state)
        names = (name for target in targets for name, _ in self._sources[target])
        return [
            self._renamed(key)[0] for one in names for key in self._checkpoint.entries[one].keys
        ]

    def check_complete(self, path: Path) -> None:
        """transformers would only warn, and make up the weights that it lacks."""
        model, present = self._model, set(self.targets)
        for pair in model.all_tied_weights_keys.items():
            present.update(pair if self.targets.intersection(pair) else ())
        present.update(model._keys_to_ignore_on_save or ())
        missing = _without(model._keys_to_ignore_on_load_missing, self._state.keys() - present)
        extra = set(self._packed_targets()) - self._state.keys()
        refuse_names(missing, _without(model._keys_to_ignore_on_load_unexpected, extra), path)

    def packed_values(self) -> dict[str, Found]:
        """By the model's names. Tied names share one."""
        values: dict[str, Found] = {}
        read: dict[str, Found] = {}
        for target in self._packed_targets():
            (name, pattern), *_ = self._sources[target]
            if target in self._state and pattern:
                values |= self._converted(target, self._converter(pattern))
            elif target in self._state:
                values[target] = read[name] = read.get(name) or Found.read(self._checkpoint, name)
        return values

    def _converted(self, target: str, converter: Any) -> dict[str, Found]:
        sources = self._sources[target]
        found = [Found.read(self._checkpoint, name) for name, _ in sources]

        def convert(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
            fresh = deepcopy(converter)
            for (name, pattern), tensor in zip(sources, tensors, strict=True):
                fresh.add_tensor(target, name, pattern, tensor)
            try:
                made = fresh.convert(target, model=self._model, config=self._model.config)
            except (RuntimeError, ValueError) as error:
                raise CheckpointError(f"The parts of {target!r} do not fit: {error}") from None
            return {name: one[0] if isinstance(one, list) else one for name, one in made.items()}

        values = [one.value for one in found]
        packed = [one for one in values if isinstance(one, ScaledTensor)]
        keeps_rows = all(isinstance(one, _KEEP_ROWS) for one in converter.operations)
        if keeps_rows and len(packed) == len(values) and _are_alike(packed):
            elements = convert(one.elements for one in packed)
            scales = convert(one.block_scales for one in packed)
            return {
                name: found[0]._replace(value=_like(packed[0], elements[name], scales[name]))
                for name in elements
            }
        warnings.warn(
            f"{target} is decoded, since the tensors that make it up cannot be joined while packed.",
            stacklevel=2,
        )
        plain = convert(
            one.dequantize() if isinstance(one, ScaledTensor) else one for one in values
        )
        return {name: Found(name, tensor) for name, tensor in plain.items()}


def _in_natural_order(pair: tuple[str, str]) -> Any:
    return loading.dot_natural_key(pair[0])


def _without(patterns: Iterable[str] | None, names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not any(re.search(one, name) for one in patterns or ()))


def _are_alike(tensors: list[ScaledTensor]) -> bool:
    def layout(one: ScaledTensor) -> tuple[Any, ...]:
        whole = None if one.tensor_scale is None else one.tensor_scale.item()
        return one.format, one.block_size, one.shape[-1], whole

    is_along_rows = all(one.axis == len(one.shape) - 1 for one in tensors)
    return is_along_rows and len(set(map(layout, tensors))) == 1


def _like(first: ScaledTensor, elements: Tensor, scales: Tensor) -> ScaledTensor:
    shape = (*elements.shape[:-1], first.shape[-1])
    layout: dict[str, Any] = {"tensor_scale": first.tensor_scale, "block_size": first.block_size}
    return ScaledTensor(elements, scales, first.format, shape=shape, **layout)
