"""Sends transformers' `save_pretrained` and `from_pretrained` to our quantizer, for packed models.

It picks a quantizer by a name in config.json. A model that was packed in place has none, and nor have
older folders. Other libraries' folders name quantizers that would decode them, or that are absent.
"""

from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from torch_custom.quant import _files
from torch_custom.quant._layers import PREFIX, PackedWeight
from torch_custom.quant._layouts import QUANTIZATION_CONFIG

_PACKED_KEYS = (".block_scales", ".weight_scale_2")
_READ_WHOLE = (QUANTIZATION_CONFIG["quant_method"], "modelopt", "mxfp4")
_COMPRESSED_TENSORS = {
    *(f"{name}-pack-quantized" for name in ("nvfp4", "mxfp4", "mxfp6")),
    "mxfp8-quantized",
}


def install() -> None:
    wrapt.register_post_import_hook(_patch, "transformers.modeling_utils")


def _patch(home: ModuleType) -> None:
    wrappers = {
        "get_hf_quantizer": _choose_quantizer,
        "PreTrainedModel.from_pretrained": _load,
        "PreTrainedModel.save_pretrained": _save,
        "PreTrainedModel.get_expanded_tied_weights_keys": _plain_ties,
    }
    model = getattr(home, "PreTrainedModel", None)
    if hasattr(model, "get_expanded_tied_weights_keys") and find_spec(
        "transformers.core_model_loading"
    ):
        for name, wrapper in wrappers.items():
            wrapt.wrap_function_wrapper(home, name, wrapper)


def _quantizer() -> ModuleType:
    return import_module("torch_custom.quant._transformers")


def _save(save: Any, model: Any, args: Any, kwargs: Any) -> Any:
    if not any(isinstance(layer, PackedWeight) for layer in model.modules()):
        return save(*args, **kwargs)
    with _quantizer().ready_to_save(model):
        return save(*args, **kwargs)


def _plain_ties(find: Any, model: Any, args: Any, kwargs: Any) -> dict[str, str]:
    """`tie_weights` wants parameters, and packed layers stay tied by themselves."""

    def is_packed(name: str) -> bool:
        owner, _, attribute = name.rpartition(".")
        with suppress(AttributeError):
            return hasattr(model.get_submodule(owner), PREFIX + attribute)
        return False

    return {name: other for name, other in find(*args, **kwargs).items() if not is_packed(name)}


def _load(load: Any, _: Any, args: Any, kwargs: Any) -> Any:
    source = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    folder = Path(str(source), kwargs.get("subfolder") or "")
    if kwargs.get("quantization_config") is None and _holds_packed_tensors(folder):
        kwargs = kwargs | {"quantization_config": _quantizer().PackedConfig()}
    return load(*args, **kwargs)


def _holds_packed_tensors(folder: Path) -> bool:
    with suppress(OSError, ValueError):  # which transformers goes on to report
        return folder.is_dir() and any(key.endswith(_PACKED_KEYS) for key in _files.keys_in(folder))
    return False


def _choose_quantizer(choose: Any, _: Any, args: Any, kwargs: Any) -> Any:
    config, given, *rest = args
    named = getattr(config, "quantization_config", None)
    named = named.to_dict() if hasattr(named, "to_dict") else named  # type: ignore[union-attr]
    if getattr(given, "quant_method", None) == QUANTIZATION_CONFIG["quant_method"]:
        given, named = None, named or QUANTIZATION_CONFIG
    if given is None and isinstance(named, dict) and _is_readable(named):
        config.quantization_config = _quantizer().PackedConfig().to_dict()
    return choose(config, given, *rest, **kwargs)


def _is_readable(named: dict[str, Any]) -> bool:
    if named.get("quant_method") != "compressed-tensors":
        return named.get("quant_method") in _READ_WHOLE and not named.get("dequantize")
    groups = (named.get("config_groups") or {}).values()
    formats = {
        group.get("format") or named.get("format") for group in groups if isinstance(group, dict)
    }
    has_more = any(named.get(name) for name in ("transform_config", "sparsity_config"))
    return (formats or {named.get("format")}) <= _COMPRESSED_TENSORS and not has_more
