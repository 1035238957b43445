"""Follows transformers' rules from the tensors of a checkpoint to the parameters of a model."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from torch_custom.quant.checkpoints._files import CheckpointError, Source
from torch_custom.quant.checkpoints._layouts import Found
from torch_custom.quant.checkpoints._matching import Matching, refuse_names
from torch_custom.quant.tensors import _joining
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor

_BLOCK = re.compile(r".*?\.\d+\.")  # as in "model.layers.0."
_DRAFT_HEADS = r"(^|\.)mtp[._]"  # for speculative decoding, which transformers leaves out


class Translation(Matching):
    """With the `conversions` of `from_pretrained`. Without, the model's own names need none."""

    model: Any

    def __init__(
        self,
        model: Any,
        state: Mapping[str, Any],
        path: Path,
        shards: Sequence[Source],
        conversions: list[Any] | None = None,
    ) -> None:
        self._converts_own_names = conversions is not None
        rules = get_model_conversion_mapping(model) if conversions is None else conversions
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        super().__init__(model, state, path, shards)

    def renamed(self, name: str) -> str:
        return self._route(name)[0]

    @property
    def filled(self) -> set[str]:
        """A converter can cut one tensor into several."""
        filled = set(self.sources)
        for target, (name, *_) in self.sources.items():
            if converter := self._converter(name):
                first, *others = converter.target_patterns
                filled.update(target.replace(first, other) for other in others)
        return filled

    def check_complete(self) -> None:
        """transformers would only warn, and make up the weights that it lacks."""
        model, present = self.model, self.filled
        for pair in model.all_tied_weights_keys.items():
            present.update(pair if present.intersection(pair) else ())
        present.update(model._keys_to_ignore_on_save or ())
        missing = _without(model._keys_to_ignore_on_load_missing, self.state.keys() - present)
        is_foreign = self.checkpoint.is_foreign
        extra = (name for name in self.extra if is_foreign or self.is_quantized(name))
        refuse_names(missing, self._unexpected(extra), self.path)

    def check_blocks(self) -> None:
        """A model of another class may lack a head or whole blocks, but no weight within a block."""
        placed = (name for names in self.sources.values() for name in names)
        blocks = tuple({found[0] for name in placed if (found := _BLOCK.match(name))})
        extra = (name for name in self.extra if name.startswith(blocks) and self.is_quantized(name))
        refuse_names([], self._unexpected(extra), self.path)

    def _unexpected(self, names: Iterable[str]) -> list[str]:
        ignored = [_DRAFT_HEADS, *(self.model._keys_to_ignore_on_load_unexpected or ())]
        return _without(ignored, set(map(self.renamed, names)))

    def _in_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=loading.dot_natural_key)

    def _route(self, name: str) -> tuple[str, str | None]:
        """The model's name, and the pattern of the converter that leads there."""
        if self._converts_own_names or name not in self.state:
            rules: Any = self._renamings, self._converters, self.model.base_model_prefix, self.state
            target, pattern = loading.rename_source_key(name, *rules)
            if target in self.state or super().renamed(name) not in self.state:
                return target, pattern
        return super().renamed(name), None

    def _converter(self, name: str) -> Any:
        pattern = self._route(name)[1]
        return next((rule for rule in self._converters if pattern in rule.source_patterns), None)

    def _read(self, target: str) -> dict[str, Found]:
        names = self.sources[target]
        if not all(map(self._converter, names)):
            return super()._read(target)
        found = [self.checkpoint.found(name) for name in names]
        values = [part.value for part in found]
        if all(isinstance(value, ScaledTensor) for value in values):
            joined = self._joined(target, values)  # type: ignore[arg-type]
            if joined is not None:
                return {name: found[0]._replace(value=value) for name, value in joined.items()}
        if any(isinstance(value, ScaledTensor) for value in values):
            warnings.warn(
                f"{target} is decoded, since the tensors that make it up cannot be joined while packed.",
                stacklevel=2,
            )
        plain = [part.dequantize() if isinstance(part, ScaledTensor) else part for part in values]
        return {name: Found(name, value) for name, value in self._converted(target, plain).items()}

    def _joined(self, target: str, parts: list[ScaledTensor]) -> dict[str, ScaledTensor] | None:
        """None unless the converter moves only whole rows."""
        steps = self._converter(self.sources[target][0]).operations
        is_optional = all(getattr(step, "check_dims", False) for step in steps)
        if is_optional and [part.shape for part in parts] == [self.state[target].shape]:
            return {target: parts[0]}  # a Transpose that the shapes show to be needless
        try:
            return _joining.rearranged(parts, lambda rows: self._converted(target, rows))
        except CheckpointError:
            return None

    @torch.no_grad()
    def _converted(self, target: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        names = self.sources[target]
        converter = deepcopy(self._converter(names[0]))
        for name, tensor in zip(names, tensors, strict=True):
            converter.add_tensor(target, name, self._route(name)[1], tensor)
        try:
            made = converter.convert(target, model=self.model, config=self.model.config)
        except (RuntimeError, ValueError, IndexError, AttributeError) as error:
            raise CheckpointError(f"The parts of {target!r} do not fit: {error}") from None
        return {
            name: value[0] if isinstance(value, list) else value for name, value in made.items()
        }


def _without(patterns: Iterable[str] | None, names: Iterable[str]) -> list[str]:
    return sorted(
        name for name in names if not any(re.search(pattern, name) for pattern in patterns or ())
    )
