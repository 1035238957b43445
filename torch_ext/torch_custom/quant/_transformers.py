"""Packed models in transformers' quantizer interface. `_patches/packed_folders.py` brings it in.

transformers loads the plain tensors. Meanwhile the parameters that are packed in the files are
hidden from it, so they never get memory.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_custom.quant import _checkpoints
from torch_custom.quant._files import Shard
from torch_custom.quant._layers import PackedWeight
from torch_custom.quant._layouts import QUANTIZATION_CONFIG, Checkpoint, metadata_for
from torch_custom.quant._transformers_names import Translation
from torch_custom.quant._unknown_codes import refuse_unknown_codes

_METHOD = QUANTIZATION_CONFIG["quant_method"]


@register_quantization_config(_METHOD)
class PackedConfig(QuantizationConfigMixin):
    """The files describe each tensor themselves."""

    def __init__(self, **_: Any) -> None:
        self.quant_method: Any = _METHOD


@register_quantizer(_METHOD)
class PackedQuantizer(HfQuantizer):
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: PackedConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._device_map: Any = None
        self._files: list[Path] = []
        self._changes = _checkpoints.Changes([], [])
        self._hidden: list[tuple[nn.Module, str, nn.Parameter]] = []

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: nn.Module) -> Any:
        """Plain tensors keep all their names, since transformers drops the tied ones itself."""
        state = _checkpoints.state_of(model)
        packed = {name: one for name, one in state.items() if isinstance(one, PackedWeight)}
        values, aliases, activations = _checkpoints.to_store(packed)
        plain = {name: one.detach() for name, one in state.items() if isinstance(one, Tensor)}
        return _checkpoints.parts_of(plain | values), metadata_for(values, aliases, activations)

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if not isinstance(device_map, dict):
            return
        places = set(map(str, device_map.values()))
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("A packed model cannot be offloaded to the CPU or to disk in part.")
        self._device_map = device_map

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._files = [Path(file) for file in kwargs.get("checkpoint_files") or ()]

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        """This is the first hook that knows how the files' names become the model's."""
        files, self._files = self._files, []
        if not files or files[0].suffix != ".safetensors":
            return weight_conversions
        folder = files[0].parent
        checkpoint = Checkpoint(folder, [Shard(file) for file in files])
        refuse_unknown_codes(checkpoint, model.state_dict(keep_vars=True), folder)
        translation = Translation(checkpoint, model, weight_conversions)
        if model.config.architectures == [type(model).__name__]:
            translation.check_complete(folder)
        found = translation.packed_values()
        _tie(model, found, translation.targets)
        self._changes = _checkpoints.changes_for(model, found, folder)
        self._hide(model, found)
        taken = "|".join(map(re.escape, translation.packed_keys()))
        ignored = {f"^({taken})$", *(f"{end}$" for end in _checkpoints.ACTIVATION_SCALES)}
        model._keys_to_ignore_on_load_unexpected = ignored.union(
            model._keys_to_ignore_on_load_unexpected or ()
        )
        return weight_conversions

    def _hide(self, model: nn.Module, found: dict[str, _checkpoints.Found]) -> None:
        state = model.state_dict(keep_vars=True)
        targets = {id(state[name]) for name in found}
        for layer in model.modules():
            for attribute, parameter in list(layer._parameters.items()):
                if parameter is not None and id(parameter) in targets:
                    self._hidden.append((layer, attribute, parameter))
                    # On the meta device it is still there for the model's initialisers to fill.
                    vars(layer)[attribute] = layer._parameters.pop(attribute)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        hidden, self._hidden = self._hidden, []
        for layer, attribute, parameter in hidden:
            del vars(layer)[attribute]
            layer._parameters[attribute] = parameter
        self._changes.apply()
        self._changes = _checkpoints.Changes([], [])
        layers = {layer for layer, _, _ in hidden}
        for name, layer in model.named_modules():
            if layer in layers and self._device_map:
                layer.to(get_device(self._device_map, f"{name}.weight"))
        return model


def _tie(model: Any, found: dict[str, _checkpoints.Found], stored: set[str]) -> None:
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


@contextmanager
def ready_to_save(model: Any) -> Iterator[None]:
    """However the model came to be packed. Its own names are kept, since parts cannot be converted."""
    config = PackedConfig()
    changes = [
        (vars(model), "hf_quantizer", PackedQuantizer(config)),
        (vars(model), "_weight_conversions", []),
        (vars(model.config), "quantization_config", config),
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
