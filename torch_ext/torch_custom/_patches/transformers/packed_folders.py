"""Sends transformers' `save_pretrained` and `from_pretrained` to our quantizer, for packed models.

It picks a quantizer by a name in config.json. A model that was packed in place has none, and nor have
older folders. Other libraries' folders name quantizers that would decode them, or that are absent.
"""

import inspect
import re
import struct
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
import wrapt

from torch_custom.quant.checkpoints import _config, _files, _gguf
from torch_custom.quant.checkpoints._save_pretrained import replacing
from torch_custom.quant.layers._modules import PREFIX, PackedWeight

_INDEX = f"model{_files.INDEX_SUFFIX}"
# The last part of a key that only a quantized checkpoint has.
_QUANTIZED = re.compile(
    r"block_scales|qweight|weight_(packed|scale(_2|_inv)?)|(gate_up|up|down)_proj_(blocks|weight_scale)"
)


class _Ours(NamedTuple):
    """As a `quantization_config`, it asks for our quantizer whatever config.json names."""

    weights: str | None = None  # to read in place of the single file


class _NeedsOurQuantizer(_files.CheckpointError):
    """The tensors are quantized, though config.json names no quantizer that transformers has."""


def install() -> None:
    wrapt.register_post_import_hook(_patch, "transformers.modeling_utils")
    for module in ("modeling_gguf_pytorch_utils", "integrations.gguf"):
        wrapt.register_post_import_hook(_patch_gguf_reader, f"transformers.{module}")


def _patch(home: ModuleType) -> None:
    wrappers = {
        "get_hf_quantizer": _choose_quantizer,
        "convert_and_load_state_dict_in_model": _load_plain_tensors,
        "PreTrainedModel.from_pretrained": _load,
        "PreTrainedModel.save_pretrained": _save,
        "PreTrainedModel.get_expanded_tied_weights_keys": _plain_ties,
    }
    model = getattr(home, "PreTrainedModel", None)
    load = getattr(home, "convert_and_load_state_dict_in_model", None)  # from transformers 5
    has_hooks = load and "load_config" in inspect.signature(load).parameters
    if has_hooks and hasattr(model, "get_expanded_tied_weights_keys"):
        for name, wrapper in wrappers.items():
            wrapt.wrap_function_wrapper(home, name, wrapper)


def _patch_gguf_reader(home: ModuleType) -> None:
    for name in vars(home).keys() & {"load_gguf_checkpoint", "read_gguf_metadata"}:
        wrapt.wrap_function_wrapper(home, name, _name_damage)


def _name_damage(read: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """The errors of the gguf package name neither the file nor a tensor."""
    try:
        return read(*args, **kwargs)
    except (ValueError, LookupError, struct.error):
        _gguf.GgufFile(Path(args[0]))
        raise


def _quantizer() -> ModuleType:
    return import_module("torch_custom.quant.checkpoints._transformers")


def _save(save: Any, model: Any, args: Any, kwargs: Any) -> Any:
    options = inspect.signature(save).bind(*args, **kwargs)
    folder = Path(options.arguments["save_directory"])
    is_packed = any(isinstance(layer, PackedWeight) for layer in model.modules())
    if folder.is_file() or not (is_packed or _files.holds_our_files(folder)):
        return save(*args, **kwargs)
    with (
        replacing(folder, options.arguments.get("variant")) as draft,
        _quantizer().ready_to_save(model) if is_packed else nullcontext(),
    ):
        options.arguments["save_directory"] = draft
        return save(*options.args, **options.kwargs)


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
    if not (kwargs.get("variant") or kwargs.get("gguf_file")) and _has_stale_file(folder):
        return load(*args, **kwargs | {"quantization_config": _Ours(_INDEX)})
    with suppress(_NeedsOurQuantizer):
        return load(*args, **kwargs)
    return load(*args, **kwargs | {"quantization_config": _Ours()})


def _has_stale_file(folder: Path) -> bool:
    """Our shards were saved over a single file, which transformers would read instead."""
    with suppress(OSError, _files.CheckpointError):  # which transformers goes on to report
        has_both = (folder / _INDEX).is_file() and (folder / "model.safetensors").is_file()
        is_ours = has_both and _config.is_ours(_config.described_in(folder))
        return is_ours and _files.main_file(folder).name == _INDEX
    return False


def _choose_quantizer(choose: Any, _: Any, args: Any, kwargs: Any) -> Any:
    config, given, device_map, *rest = args
    named = _described(config) or _described(config.get_text_config(decoder=True))
    places = _device_types(device_map)
    if isinstance(given, _Ours) or (given is None and _config.is_readable(named, places)):
        for part in _quantizer().configs_of(config):
            vars(part).pop("quantization_config", None)
        config.quantization_config = {"quant_method": _config.METHOD}
        if given and given.weights:
            config.transformers_weights = given.weights
        given = None
    quantizer, *others = choose(config, given, device_map, *rest, **kwargs)
    is_gguf = hasattr(quantizer, "read_header")
    if is_gguf and places == {"custom"} and not quantizer.quantization_config.dequantize:
        gguf = import_module("torch_custom.quant.checkpoints._transformers_gguf")
        quantizer = gguf.PackedGgufQuantizer(quantizer, device_map)
    return quantizer, *others


def _device_types(device_map: Any) -> set[str]:
    """Under `as_cuda`, "cuda" and plain numbers are the custom device."""
    places = set(device_map.values()) if isinstance(device_map, dict) else ()
    return {
        "disk" if place == "disk" else torch.empty(0, device=place).untyped_storage().device.type
        for place in places
    }


def _described(config: Any) -> dict[str, Any]:
    named: Any = getattr(config, "quantization_config", None)
    named = named.to_dict() if hasattr(named, "to_dict") else named
    return named if isinstance(named, dict) else {}


def _load_plain_tensors(load: Any, _: Any, args: Any, kwargs: Any) -> Any:
    call = inspect.signature(load).bind(*args, **kwargs)
    model, stored, options = (
        call.arguments[name] for name in ("model", "state_dict", "load_config")
    )
    quantizer = options.hf_quantizer
    if quantizer is None and (key := _quantized_key(model, stored)):
        raise _NeedsOurQuantizer(f"{key!r} is part of a quantized weight.")
    if hasattr(quantizer, "plain_part"):
        call.arguments["state_dict"] = quantizer.plain_part(model, stored, options.weight_mapping)
    return load(*call.args, **call.kwargs)


def _quantized_key(model: Any, stored: dict[str, Any]) -> str | None:
    """One that would be dropped, since the model has no tensor of its kind."""
    kinds = {name.rpartition(".")[2] for name in model.state_dict()}
    for key in stored:
        kind = key.rpartition(".")[2]
        if _QUANTIZED.fullmatch(kind) and kind not in kinds:
            weight = stored.get(key.removesuffix(kind) + "weight")
            if weight is None or not _holds_values(weight):
                return key
    return None


def _holds_values(weight: Any) -> bool:
    """`weight` is a tensor, or a safetensors slice."""
    if hasattr(weight, "get_dtype"):
        return weight.get_dtype() in ("F16", "BF16", "F32", "F64")
    return bool(weight.is_floating_point() and weight.element_size() > 1)
