"""Matches the tensors of a checkpoint with those of a model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torch_custom.quant.checkpoints._files import CheckpointError, Source
from torch_custom.quant.checkpoints._layouts import Checkpoint, Found

# Tensors that leave a weight's meaning alone: what other libraries need to quantize activations and
# the KV cache, which stay floats here, and tables that models now compute.
_HARMLESS = re.compile(
    r"(^|[._])(input|output|activation)_(quantizer\._?)?(scale|global_scale|zero_point|amax)$"
    r"|(^|\.)(q|k|v|kv|prob)_(scale|global_scale|zero_point|bmm_quantizer\._amax)$"
    r"|(^|\.)(k_proj\.k_bias|v_proj\.v_bias|weight_shape|rotary_emb\.inv_freq|position_ids)$"
)


class Matching:
    """Names are the model's own, with or without its `base_model_prefix`."""

    def __init__(
        self, model: nn.Module, state: Mapping[str, Any], path: Path, shards: Sequence[Source]
    ) -> None:
        self.model, self.state, self.path = model, state, path
        self.checkpoint = Checkpoint(path, shards, self.has_place)
        # By the model's names, the checkpoint's that make up each tensor.
        self.sources: dict[str, list[str]] = defaultdict(list)
        self.harmless: list[str] = []
        self.extra: list[str] = []
        for name in self._in_order(self.checkpoint.names):
            target = self.renamed(name)
            is_taken = target != name and target in self.checkpoint.names
            if target in state and not (is_taken and self.renamed(target) == target):
                self.sources[target].append(name)
            else:
                (self.harmless if self._is_harmless(name) else self.extra).append(name)

    def check_any_match(self) -> None:
        if self.state and not self.sources:
            raise CheckpointError(
                f"No name in {self.path} is one of the model's. It has "
                f"{listed(self.extra) or 'none'}, and the model has {listed(list(self.state))}."
            )

    def renamed(self, name: str) -> str:
        prefix = getattr(self.model, "base_model_prefix", None)
        others = (f"{prefix}.{name}", name.removeprefix(f"{prefix}.")) if prefix else ()
        return next((target for target in (name, *others) if target in self.state), name)

    def has_place(self, name: str) -> bool:
        return self.renamed(name) in self.state

    @property
    def filled(self) -> set[str]:
        return set(self.sources)

    def is_quantized(self, name: str) -> bool:
        return self.checkpoint.entry(name).is_quantized

    def values(self, targets: Iterable[str]) -> dict[str, Found]:
        """By the model's names. Tied names share one."""
        values: dict[str, Found] = {}
        read: dict[tuple[str, ...], dict[str, Found]] = {}
        for target in targets:
            stored = tuple(self.checkpoint.names[name] for name in self.sources[target])
            if stored in read and len(read[stored]) == 1:
                values[target] = next(iter(read[stored].values()))
            else:
                made = self._read(target).items()
                read[stored] = {name: self._narrowed(name, found) for name, found in made}
                values |= read[stored]
        return values

    def _read(self, target: str) -> dict[str, Found]:
        name, *others = self.sources[target]
        if others:
            raise CheckpointError(f"Both {name!r} and {others[0]!r} in {self.path} are {target!r}.")
        return {target: self.checkpoint.found(name)}

    def _narrowed(self, target: str, found: Found) -> Found:
        """At once, so that decoded weights are never all held in float32."""
        held = self.state.get(target)
        if isinstance(found.value, Tensor) and isinstance(held, Tensor):
            return found._replace(value=found.value.to(held.dtype))
        return found

    def _in_order(self, names: Iterable[str]) -> list[str]:
        return list(names)

    def _is_harmless(self, name: str) -> bool:
        if _HARMLESS.search(name):
            return True
        # AutoGPTQ gives every layer a bias.
        may_be_zeros = ("zero_point", ".bias") if self.checkpoint.is_foreign else "zero_point"
        value = self.checkpoint.found(name).value if name.endswith(may_be_zeros) else None
        return isinstance(value, Tensor) and not value.double().any()


def listed(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def refuse_names(missing: list[str], extra: list[str], path: Path) -> None:
    for names, problem in ((missing, f"{path} lacks"), (extra, "The model has no place for")):
        if names:
            raise CheckpointError(f"{problem} {listed(names)}.")
