"""`torch-custom quantize`: converts a checkpoint a tensor at a time, without building its model."""

import json
import re
import shutil
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from torch_custom.quant.checkpoints import _config, _files
from torch_custom.quant.checkpoints._files import CheckpointError, Shard
from torch_custom.quant.checkpoints._foreign import Stored
from torch_custom.quant.checkpoints._layouts import Checkpoint
from torch_custom.quant.checkpoints._save_load import write
from torch_custom.quant.tensors._activations import check_activations
from torch_custom.quant.tensors._rules import VALUE_DTYPES
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor, quantize

# A checkpoint does not say which class of layer a tensor belongs to, so names must.
_MATRIX = re.compile(r"(^|\.)weight$")
_EXPERTS = re.compile(r"experts\.(gate_up|up|down)_proj$")
_KEPT = re.compile(r"emb|(^|\.)(wte|wpe|shared|lm_head|gate|router|relative_attention_bias)\.")
_CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)\.weight$")
_MODELS_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_MODELS_WITH_TRANSPOSED_EXPERTS = ("gpt_oss", "llama4", "llama4_text")
_COMPANIONS = (".json", ".txt", ".model", ".jinja", ".tiktoken")  # configuration and tokenizers


class Row(NamedTuple):
    name: str
    shape: torch.Size
    bytes_before: int
    bytes_after: int
    error: float  # the norm of the difference, over that of the tensor


class Report(NamedTuple):
    rows: list[Row]
    bytes_kept: int

    def table(self) -> str:
        before = self.bytes_kept + sum(row.bytes_before for row in self.rows)
        after = self.bytes_kept + sum(row.bytes_after for row in self.rows)
        lines = [
            ("Tensor", "Shape", "MB before", "MB after", "Error"),
            *(
                (name, " x ".join(map(str, shape)), _mb(old), _mb(new), f"{error:.2%}")
                for name, shape, old, new, error in self.rows
            ),
            ("(kept as they are)", "", _mb(self.bytes_kept), _mb(self.bytes_kept), ""),
            ("Total", "", _mb(before), _mb(after), ""),
        ]
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
            for name, *cells in lines
        )


def _mb(nbytes: int) -> str:
    return f"{nbytes / 1e6:.2f}"


def opened_for(source: Path, target: Path) -> tuple[Path, list[Shard], Checkpoint]:
    if target.exists() or target.is_symlink():
        raise FileExistsError(f"{target} already exists.")
    main = _files.main_file(source)
    shards = _files.shards_of(main)
    checkpoint = Checkpoint(source, shards)
    for name, entry in checkpoint.entries.items():
        if entry.is_quantized:
            raise CheckpointError(f"{name!r} in {source} is already quantized.")
    return main, shards, checkpoint


def convert(
    source: Path,
    target: Path,
    format: str,
    *,
    device: torch.device | str,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    axis: int | None = None,
    activations: str | None = None,
    **options: Any,
) -> Report:
    """A file becomes a file. A folder or an index becomes a folder, with its configuration."""
    check_activations(activations)
    main, shards, checkpoint = opened_for(source, target)
    config = _config_in(main.parent)
    model_type = config and config.get("model_type")
    axes = {
        name: _input_axis(name, model_type) if axis is None else axis
        for shard in shards
        for name, outline in shard.outlines.items()
        if is_picked(name, outline, only, skip)
    }
    if not axes:
        raise CheckpointError(f"No tensor in {source} is picked. Name some with --only.")

    def encoded(name: str, tensor: Tensor) -> ScaledTensor:
        try:
            return quantize(tensor, format, axis=axes[name], **options)
        except IndexError as error:
            raise ValueError(f"{name!r}: {error}") from None

    sizes = {name: outline.nbytes for shard in shards for name, outline in shard.outlines.items()}
    rows: list[Row] = []
    planned = [
        {
            name: encoded(name, outline) if name in axes else outline
            for name, outline in shard.outlines.items()
        }
        for shard in shards
    ]
    progress = tqdm(total=sum(sizes.values()), unit="B", unit_scale=True, desc=format)

    def converted(name: str) -> Stored:
        value = checkpoint.read(name)
        if name in axes and isinstance(value, Tensor):
            tensor = value.to(device)
            value = encoded(name, tensor)
            rows.append(row_for(name, tensor, value))
        progress.update(sizes[name])
        return value

    def write_shard(path: Path, outlines: dict[str, Stored]) -> dict[str, int]:
        aliases = {alias: name for alias, name in checkpoint.aliases.items() if name in outlines}
        inputs = dict.fromkeys(axes, activations) if activations else {}
        return write(path, outlines, aliases, inputs, converted)

    with progress, _files.drafted(target) as draft:
        if source == main and main.suffix != ".json":
            write_shard(draft, planned[0])
        else:
            draft.mkdir()
            written = {
                shard.path.name: write_shard(draft / shard.path.name, outlines)
                for shard, outlines in zip(shards, planned, strict=True)
            }
            _describe_folder(draft, main, written, config)
    return Report(rows, sum(size for name, size in sizes.items() if name not in axes))


def _describe_folder(
    folder: Path, main: Path, written: dict[str, dict[str, int]], config: dict[str, Any] | None
) -> None:
    """`written` has the bytes under each key of each shard."""
    if config is not None:
        _config.write_marked(config, folder)
    copy_companions(main.parent, folder)
    if main.suffix == ".json":
        total = sum(size for sizes in written.values() for size in sizes.values())
        places = {key: file for file, sizes in written.items() for key in sizes}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / main.name).write_text(json.dumps(index, indent=2))


def copy_companions(source: Path, folder: Path) -> None:
    for file in source.iterdir():
        is_wanted = file.suffix in _COMPANIONS and not file.name.endswith(".index.json")
        if is_wanted and file.is_file() and not (folder / file.name).exists():
            shutil.copyfile(file, folder / file.name)


def _config_in(folder: Path) -> dict[str, Any] | None:
    path = folder / "config.json"
    if not path.is_file():
        return None
    config = _files.parsed_json(path.read_bytes(), str(path))
    if (described := config.get("quantization_config")) and not _config.is_ours(described):
        raise CheckpointError(f"{path} says that the model is already quantized.")
    return config


def is_picked(name: str, outline: Tensor, only: Sequence[str], skip: Sequence[str]) -> bool:
    if outline.dtype not in VALUE_DTYPES or any(fnmatchcase(name, pattern) for pattern in skip):
        return False
    if only:
        return outline.dim() > 1 and any(fnmatchcase(name, pattern) for pattern in only)
    if outline.dim() == 3:
        return bool(_EXPERTS.search(name))
    return outline.dim() == 2 and bool(_MATRIX.search(name)) and not _KEPT.search(name)


def _input_axis(name: str, model_type: object) -> int:
    is_conv1d = model_type in _MODELS_WITH_CONV1D and _CONV1D.search(name)
    is_transposed = model_type in _MODELS_WITH_TRANSPOSED_EXPERTS and _EXPERTS.search(name)
    return -2 if is_conv1d or is_transposed else -1


def row_for(name: str, tensor: Tensor, scaled: ScaledTensor) -> Row:
    if not tensor.isfinite().all():
        raise CheckpointError(
            f"{name!r} holds infinities or NaNs, which would spoil whole blocks. Leave it out with --skip."
        )
    lost = scaled.dequantize().sub_(tensor).square_().sum().item()
    squared_norm = tensor.float().square().sum().item()
    error = float((lost / squared_norm) ** 0.5) if squared_norm else 0.0
    return Row(name, tensor.shape, tensor.nbytes, scaled.nbytes, error)
