"""`torch-custom quantize` with --calibrate or --tied, which need the model itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_custom.quant import _convert
from torch_custom.quant._convert import Report, Row
from torch_custom.quant._models import quantize_
from torch_custom.quant.checkpoints import _files
from torch_custom.quant.checkpoints._files import CheckpointError
from torch_custom.quant.layers._modules import PackedWeight
from torch_custom.quant.layers._slots import slots_of

_WINDOW = 512  # tokens in a batch


def convert_model(
    source: Path,
    target: Path,
    format: str,
    *,
    device: torch.device | str,
    only: Sequence[str],
    skip: Sequence[str],
    axis: int | None,
    calibrate: Path | None,
    calibration_tokens: int,
    **options: Any,
) -> Report:
    if axis is not None:
        raise ValueError(
            "--axis does not go with --calibrate or --tied: the layers tell their axes."
        )
    if not (source / "config.json").is_file():
        raise CheckpointError(
            f"--calibrate and --tied need a model's folder, and {source} has no config.json."
        )
    _convert.opened_for(source, target)
    try:
        import transformers
    except ImportError:
        raise RuntimeError(
            "--calibrate and --tied need transformers: pip install transformers"
        ) from None
    config = transformers.AutoConfig.from_pretrained(source)
    with _files.drafted(target) as draft:
        batches = None
        if calibrate is not None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(source)
            batches = _batches(calibrate, tokenizer, config, calibration_tokens)
        kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        model, loaded = kind.from_pretrained(source, output_loading_info=True)
        if loaded["missing_keys"]:
            raise CheckpointError(f"{source} lacks {min(loaded['missing_keys'])!r}.")
        rows = _pack(model.to(device), format, only, skip, calibrate=batches, **options)
        model.save_pretrained(draft)
        _convert.copy_companions(source, draft)
    return Report(rows, sum(parameter.nbytes for parameter in model.parameters()))


def _pack(
    model: nn.Module, format: str, only: Sequence[str], skip: Sequence[str], **options: Any
) -> list[Row]:
    plain = {slot: slot.plain() for slot in slots_of(model)}
    picked = {
        s.layer for s, weight in plain.items() if _convert.is_picked(s.name, weight, only, skip)
    }
    quantize_(model, format, filter=lambda layer, _: layer in picked, **options)
    rows: dict[PackedWeight, Row] = {}
    for slot, weight in plain.items():
        if isinstance(held := slot.held, PackedWeight) and held not in rows:
            rows[held] = _convert.row_for(slot.name, weight, held.scaled())
    if not rows:
        raise CheckpointError("No layer of the model is picked. Name some with --only.")
    return list(rows.values())


def _batches(path: Path, tokenizer: Any, config: Any, most: int) -> list[dict[str, Tensor]]:
    if most < 1:
        raise ValueError(f"--calibration-tokens must be at least 1, not {most}.")
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be UTF-8 text: {error}") from None
    if not text:
        raise ValueError(f"{path} holds no text to calibrate on.")
    tokens = tokenizer(text, truncation=True, max_length=most)["input_ids"]
    if not tokens:
        raise ValueError(f"The model's tokenizer makes no tokens of {path}. Are its files there?")
    window = min(_WINDOW, getattr(config, "max_position_embeddings", None) or _WINDOW)
    names = ["input_ids", *["decoder_input_ids"] * config.is_encoder_decoder]
    return [dict.fromkeys(names, part[None]) for part in torch.tensor(tokens).split(window)]
