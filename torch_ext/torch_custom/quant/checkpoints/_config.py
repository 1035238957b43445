"""The `quantization_config` in the config.json of a transformers folder: ours and other libraries'."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_custom.quant.checkpoints._files import CheckpointError, parsed_json

METHOD = "torch_custom"
# Version 1 was {"quant_method": METHOD}. transformers skips a method that it does not know, and then
# makes up the weights that it cannot read. Without any `quant_method` it raises.
MARKER = {"packed_by": METHOD, "version": 2, "note": "Import torch_custom before from_pretrained."}
_BLOCK_SCALED = {
    *(f"{name}-pack-quantized" for name in ("nvfp4", "mxfp4", "mxfp6")),
    "mxfp8-quantized",
}
_INTEGERS = {"pack-quantized", "int-quantized"}
_LAYOUTS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}  # each method's default comes first


def is_ours(described: Any) -> bool:
    if not isinstance(described, dict):
        return False
    if described.get("packed_by") == METHOD and described.get("version") != MARKER["version"]:
        raise CheckpointError(
            f"The quantization_config has version {described.get('version')!r}, "
            f"and this release reads up to {MARKER['version']}."
        )
    return METHOD in (described.get("packed_by"), described.get("quant_method"))


def is_readable(described: dict[str, Any], device_types: set[str]) -> bool:
    """Whether our quantizer takes the folder, in place of the one that it names."""
    method = described.get("quant_method")
    # Their own libraries keep integers on a real CUDA device. On ours, we name what we cannot decode.
    takes_integers = "cuda" not in device_types and (
        "custom" in device_types or not unknown_integers(described)
    )
    if method in _LAYOUTS:
        return takes_integers
    if method != "compressed-tensors":
        is_known = is_ours(described) or method in ("modelopt", "mxfp4")
        return is_known and not described.get("dequantize")
    groups = _parts(described, "config_groups")
    formats = {str(part.get("format") or described.get("format")) for part in groups or [described]}
    has_more = any(described.get(name) for name in ("transform_config", "sparsity_config"))
    # transformers' own quantizer keeps the folders that are FP8 throughout.
    others = formats - _BLOCK_SCALED - (_INTEGERS if takes_integers else set())
    return others < formats and others <= {"float-quantized"} and not has_more


def layout_of(described: dict[str, Any]) -> str:
    """Of GPTQ or AWQ, whose writers have had several words for it."""
    method = described["quant_method"]
    keys = ("checkpoint_format", "format") if method == "gptq" else ("version", "format")
    named = next(filter(None, map(described.get, keys)), _LAYOUTS[method][0])
    return "marlin" if described.get("is_marlin_format") else str(named).lower()


def unknown_integers(described: dict[str, Any]) -> str | None:
    """What config.json says of integer weights that we cannot decode, if anything."""
    method = described.get("quant_method")
    if method in _LAYOUTS and layout_of(described) not in _LAYOUTS[method]:
        return (
            f"its {method} layout is {layout_of(described)!r}, not {' or '.join(_LAYOUTS[method])}"
        )
    if method == "awq" and str(described.get("backend")).lower() == "llm-awq":
        return "its awq backend is 'llm-awq'"
    for part in [described] if method in _LAYOUTS else _integer_weights(described):
        bits, known = part.get("bits", part.get("num_bits", 4)), (4,) if method == "awq" else (4, 8)
        if bits not in known:
            return f"its codes have {bits!r} bits, not {' or '.join(map(str, known))}"
        if part.get("strategy") not in (None, "tensor", "channel", "group"):
            return f"its scales follow the strategy {part['strategy']!r}"
    return next(
        (f"it asks for {key}" for key in ("rotation", "adapter") if described.get(key)), None
    )


def group_sizes(described: dict[str, Any]) -> list[int]:
    sizes = _values_under(described, "group_size")
    return [size for size in sizes if isinstance(size, int) and size > 0]


def is_asymmetric(described: dict[str, Any]) -> bool:
    """Whether all of compressed-tensors' integer weights are."""
    return {part.get("symmetric") for part in _integer_weights(described)} == {False}


def _integer_weights(described: dict[str, Any]) -> list[dict[str, Any]]:
    weights = (group.get("weights") for group in _parts(described, "config_groups"))
    return [part for part in weights if isinstance(part, dict) and part.get("type", "int") == "int"]


def unmark(model: Any) -> None:
    """Makes a model of transformers, which has no packed layers left, train and save as a plain one."""
    quantizer = vars(model).get("hf_quantizer")
    if hasattr(quantizer, "plain_part"):
        quantizer.remove_quantization_config(model)


def write_marked(config: dict[str, Any], folder: Path) -> None:
    """Sub-configs are marked too, since a text or vision model can be opened on its own."""

    def marked(part: dict[str, Any]) -> dict[str, Any]:
        inner = {
            name: marked(value)
            for name, value in part.items()
            if isinstance(value, dict) and "model_type" in value
        }
        return part | inner | {"quantization_config": MARKER}

    (folder / "config.json").write_text(json.dumps(marked(config), indent=2) + "\n")


def described_in(folder: Path) -> dict[str, Any]:
    """Empty if there is none."""
    path = folder / "config.json"
    config = parsed_json(path.read_bytes(), str(path)) if path.is_file() else {}
    for part in (config, config.get("text_config")):
        if isinstance(part, dict) and isinstance(part.get("quantization_config"), dict):
            return dict(part["quantization_config"])
    return {}


def fp8_blocks(described: dict[str, Any]) -> list[tuple[int, int]]:
    """The rows and columns that share a scale, for each kind of layer that has such blocks."""
    blocks = []
    for key in ("weight_block_size", "block_structure"):
        for block in filter(None, _values_under(described, key)):
            # compressed-tensors once wrote "128x128".
            text = "x".join(map(str, block)) if isinstance(block, list) else str(block)
            if not (sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
                raise CheckpointError(
                    f"{key} in config.json must be two positive integers, not {block!r}."
                )
            blocks.append((int(sizes[1]), int(sizes[2])))
    return blocks


def rotates_activations(described: dict[str, Any]) -> bool:
    """compressed-tensors makes such rotations anew when it loads, so no tensor need show them."""
    places = _values_under(described.get("transform_config"), "location")
    return any(place not in ("weight_input", "weight_output") for place in places)


def _parts(described: dict[str, Any], key: str) -> list[dict[str, Any]]:
    parts = described.get(key)
    values = parts.values() if isinstance(parts, dict) else ()
    return [part for part in values if isinstance(part, dict)]


def _values_under(document: Any, key: str) -> Iterator[Any]:
    """At any depth."""
    if isinstance(document, dict):
        if key in document:
            yield document[key]
        document = list(document.values())
    for part in document if isinstance(document, list) else ():
        yield from _values_under(part, key)
