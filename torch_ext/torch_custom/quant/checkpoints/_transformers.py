"""Packed models in transformers' quantizer interface. `_patches/transformers/packed_folders.py` brings it in.

transformers loads the plain tensors. It sees neither the quantized ones nor the parameters that they
fill, so it cannot part codes from their scales, and packed weights never get memory of full size.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.integrations.accelerate import get_device
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_custom.quant.checkpoints import _save_load
from torch_custom.quant.checkpoints._config import MARKER, METHOD
from torch_custom.quant.checkpoints._files import Shard, Source, StateDict
from torch_custom.quant.checkpoints._layouts import Found, metadata_for
from torch_custom.quant.checkpoints._transformers_names import Translation
from torch_custom.quant.checkpoints._unknown_codes import refuse_unknown_codes
from torch_custom.quant.layers._modules import PackedWeight


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    """The files describe each tensor themselves."""

    def __init__(self, **_: Any) -> None:
        self.quant_method: Any = METHOD

    def to_dict(self) -> dict[str, Any]:
        return dict(MARKER)


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: PackedConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._device_map: Any = None
        self._model: Any = None  # while it loads
        self._files: list[Path] = []
        self._changes = _save_load.Changes([], [])
        self._hidden: list[tuple[nn.Module, str, dict[str, Any]]] = []
        self._taken: set[str] | None = None  # the checkpoint's keys that we have read

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: nn.Module) -> Any:
        """Plain tensors keep all their names, since transformers drops the tied ones itself."""
        state = _save_load.state_of(model)
        packed = {name: value for name, value in state.items() if isinstance(value, PackedWeight)}
        values, aliases, activations = _save_load.to_store(packed)
        plain = {name: value.detach() for name, value in state.items() if isinstance(value, Tensor)}
        return _save_load.parts_of(plain | values), metadata_for(values, aliases, activations)

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if not isinstance(device_map, dict):
            return
        places = set(map(str, device_map.values()))
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("A packed model cannot be offloaded to the CPU or to disk in part.")
        self._device_map = device_map

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._model = model
        self._files = [Path(file) for file in kwargs.get("checkpoint_files") or ()]

    def update_weight_conversions(
        self, weight_conversions: list[Any], *_: Any, **__: Any
    ) -> list[Any]:
        """This is the first hook that knows how the files' names become the model's."""
        if self._files and self._taken is None:
            shards = [_opened(file) for file in self._files]
            self._take(self._model, self._files[0].parent, shards, weight_conversions)
        return weight_conversions

    def plain_part(
        self, model: Any, stored: dict[str, Any], conversions: list[Any]
    ) -> dict[str, Any]:
        """What is left of the checkpoint for transformers to load."""
        if self._taken is None:
            path = Path(model.config.name_or_path or "", "state_dict")
            self._take(model, path, [StateDict(path, stored)], conversions)
        return {key: value for key, value in stored.items() if key not in (self._taken or ())}

    def _take(
        self,
        model: Any,
        path: Path,
        shards: Sequence[Source],
        conversions: list[Any],
        is_whole: bool = False,
    ) -> None:
        matching = Translation(model, model.state_dict(keep_vars=True), path, shards, conversions)
        refuse_unknown_codes(matching)
        if is_whole or model.config.architectures == [type(model).__name__]:
            matching.check_complete()
        else:
            matching.check_blocks()
        matching.check_any_match()
        quantized = {
            target: names
            for target, names in matching.sources.items()
            if any(map(matching.is_quantized, names))
        }
        found = matching.values(quantized)
        _tie(model, found, matching.filled)
        self._changes = _save_load.changes_for(model, found, path)
        self._hide(model, found)
        taken = [*matching.harmless, *(name for names in quantized.values() for name in names)]
        self._taken = {key for name in taken for key in matching.checkpoint.entry(name).keys}

    def _hide(self, model: nn.Module, found: dict[str, Found]) -> None:
        state = model.state_dict(keep_vars=True)
        targets = {id(state[name]) for name in found}
        for layer in model.modules():
            for registry in (layer._parameters, layer._buffers):
                for attribute in [name for name, held in registry.items() if id(held) in targets]:
                    self._hidden.append((layer, attribute, registry))
                    # On the meta device it is still there for the model's initialisers to fill.
                    vars(layer)[attribute] = registry.pop(attribute)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        hidden, self._hidden = self._hidden, []
        for layer, attribute, registry in hidden:
            registry[attribute] = vars(layer).pop(attribute)
        self._changes.apply()
        if not self._changes.packings:  # all is decoded, so it trains and saves as a plain model
            self.remove_quantization_config(model)
        self._changes, self._taken, self._model = _save_load.Changes([], []), set(), None
        layers = {layer for layer, _, _ in hidden}
        for name, layer in model.named_modules():
            if layer in layers and self._device_map:
                layer.to(get_device(self._device_map, f"{name}.weight"))
        return model


def _opened(file: Path) -> Source:
    return Shard(file) if file.suffix == ".safetensors" else StateDict(file, load_state_dict(file))


def _tie(model: Any, found: dict[str, Found], stored: set[str]) -> None:
    """transformers ties weights only after loading, and only parameters."""
    for names in list(model.all_tied_weights_keys.items()):
        packed = [found[name] for name in names if name in found]
        if not packed:
            continue
        del model.all_tied_weights_keys[names[0]]
        are_apart = stored.issuperset(names) and (len(packed) == 1 or packed[0] is not packed[1])
        if not are_apart:
            owner, _, attribute = names[0].rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(names[1]))


def configs_of(config: Any) -> list[Any]:
    """With its sub-configs at any depth, each once."""
    parts = (getattr(config, name, None) for name in config.sub_configs)
    inner = (found for part in parts if hasattr(part, "sub_configs") for found in configs_of(part))
    return list({id(part): part for part in (config, *inner)}.values())


@contextmanager
def ready_to_save(model: Any) -> Iterator[None]:
    """However the model came to be packed. Its own names are kept, since parts cannot be converted."""
    config = PackedConfig()
    changes = [
        (vars(model), "hf_quantizer", PackedQuantizer(config)),
        (vars(model), "_weight_conversions", []),
        *((vars(part), "quantization_config", config) for part in configs_of(model.config)),
    ]
    before = [{name: place[name]} if name in place else {} for place, name, _ in changes]
    try:
        for place, name, value in changes:
            place[name] = value
        yield
    finally:
        for (place, name, _), old in zip(changes, before, strict=True):
            place.pop(name, None)
            place.update(old)
