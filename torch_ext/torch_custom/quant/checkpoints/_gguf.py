"""GGUF files, through the gguf package. The types that we have formats for stay packed, and others are decoded."""

import re
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from custom_backend.formats import FORMATS
from torch_custom.quant.checkpoints._files import CheckpointError
from torch_custom.quant.checkpoints._foreign import INTEGER_ACTIVATIONS, Stored
from torch_custom.quant.checkpoints._ggml_blocks import BLOCKS
from torch_custom.quant.checkpoints._layouts import flattened, metadata_for
from torch_custom.quant.tensors._packing import elements_of
from torch_custom.quant.tensors._rules import scale_dtype
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor

_MAGIC = b"GGUF"
_SPLIT = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")
_BYTES_AT_ONCE = 1 << 20  # of blocks that are taken apart, so that temporaries stay in the caches


def is_gguf(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


class GgufFile:
    """A file, or all the files of a split one, in the layout of our own files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        reader = _reader_of(path)
        named = reader.get_field("general.architecture")
        self.architecture = str(named.contents()) if named else ""
        self._tensors = _tensors_of(path, reader)
        self._tensor_scales: dict[str, Tensor] = {}
        for name, tensor in list(self._tensors.items()):
            if tensor.tensor_type.name == "NVFP4":
                self._tensor_scales[name] = self._take_tensor_scale(name, _shape_of(tensor))
        values = {name: self._outline(name) for name in self._tensors}
        self.metadata = described(values)
        self.outlines = {
            key: part for pair in values.items() for key, part in flattened(*pair).items()
        }

    def decoded_types(self) -> list[str]:
        """The quantized ones that do not stay packed."""
        quantized = (
            tensor for tensor in self._tensors.values() if tensor.data.dtype == numpy.uint8
        )
        return sorted({tensor.tensor_type.name for tensor in quantized} - {"BF16", *BLOCKS})

    def _take_tensor_scale(self, name: str, shape: list[int]) -> Tensor:
        """`X.weight` has `X.scale`, with one value or one for each expert, unless all are 1."""
        key = name.removesuffix("weight").removesuffix(".") + ".scale"
        key = key.removeprefix(".")
        if key not in self._tensors:
            return torch.ones((), device="cpu")
        scale = self.read(key).flatten()
        del self._tensors[key]
        if not scale.is_floating_point() or len(scale) not in (1, *shape[:-2][:1]):
            raise CheckpointError(
                f"{name!r} in {self.path} has shape {shape}, which the {len(scale)} "
                f"{scale.dtype} values of {key!r} do not fit."
            )
        return scale.view(-1, *[1] * (len(shape) - 1))

    def _outline(self, name: str) -> Stored:
        tensor = self._tensors[name]
        kind = tensor.tensor_type.name
        plain = torch.empty(_shape_of(tensor), dtype=_dtype_of(tensor), device="meta")
        if kind not in BLOCKS:
            return plain
        format, shape = FORMATS[kind.lower()], tuple(plain.shape)
        return ScaledTensor(
            plain.new_empty(format.element_sizes(shape), dtype=torch.uint8),
            plain.new_empty(
                format.scale_sizes(shape, len(shape) - 1, format.block), dtype=scale_dtype(format)
            ),
            format.name,
            tensor_scale=1.0 if kind == "NVFP4" else None,
            shape=shape,
        )

    def read(self, name: str) -> Tensor:
        if name in self._tensors:
            return self._plain(self._tensors[name])
        owner, _, part = name.rpartition(".")
        if part == "tensor_scale":
            return self._tensor_scales[owner]
        tensor, outline = self._tensors[owner], self.outlines[name]
        kind = tensor.tensor_type.name
        blocks, format = BLOCKS[kind], FORMATS[kind.lower()]
        stored = tensor.data.reshape(-1, tensor.data.shape[-1])
        made = torch.empty_like(outline, device="cpu")
        rows, step = made.view(len(stored), -1), _BYTES_AT_ONCE // stored.shape[1] + 1
        for start in range(0, len(stored), step):
            some = torch.from_numpy(numpy.array(stored[start : start + step]))
            count, some = len(some), some.view(-1, blocks.nbytes)
            if part == "block_scales":
                values = blocks.scales(some).reshape(count, -1)
            else:
                values = elements_of(blocks.codes(some).reshape(count, -1), format)
            rows[start : start + step].view(torch.uint8).copy_(values)
        return made

    def _plain(self, tensor: Any) -> Tensor:
        import gguf

        stored, dtype = torch.from_numpy(numpy.array(tensor.data)), _dtype_of(tensor)
        if stored.dtype != torch.uint8 or dtype == torch.bfloat16:
            return stored.view(dtype).view(_shape_of(tensor))
        try:
            decoded = gguf.dequantize(stored.numpy(), tensor.tensor_type)
        except NotImplementedError as error:
            problem = f"{tensor.name!r} in {self.path} cannot be decoded: {error}"
            raise CheckpointError(problem) from None
        return torch.from_numpy(decoded).view(_shape_of(tensor))


def _shape_of(tensor: Any) -> list[int]:
    return [int(size) for size in reversed(tensor.shape)]


def _dtype_of(tensor: Any) -> torch.dtype:
    if tensor.data.dtype != numpy.uint8:
        return torch.from_numpy(numpy.empty(0, tensor.data.dtype)).dtype
    return torch.bfloat16 if tensor.tensor_type.name == "BF16" else torch.float32


def _tensors_of(path: Path, given: Any) -> dict[str, Any]:
    count = _number(given, "split.count")
    if not count or count == 1:
        return {tensor.name: tensor for tensor in given.tensors}
    named = _SPLIT.fullmatch(path.name)
    if not named:
        raise CheckpointError(
            f"{path} is one of {count} files, but is not named like NAME-00001-of-{count:05}.gguf."
        )
    tensors = {}
    for number in range(count):
        file = path.with_name(f"{named[1]}-{number + 1:05}-of-{count:05}.gguf")
        if not file.is_file():
            raise CheckpointError(f"{path} is one of {count} files, and {file.name} is missing.")
        reader = given if file == path else _reader_of(file)
        if (_number(reader, "split.no"), _number(reader, "split.count")) != (number, count):
            raise CheckpointError(f"{file} is not file {number + 1} of {count}, as its name says.")
        for tensor in reader.tensors:
            if tensor.name in tensors:
                raise CheckpointError(f"{tensor.name!r} is in {file} and in an earlier file.")
            tensors[tensor.name] = tensor
    if (total := _number(given, "split.tensors.count")) not in (None, len(tensors)):
        raise CheckpointError(f"The files of {path} have {len(tensors)} tensors, not {total}.")
    return tensors


def _number(reader: Any, key: str) -> int | None:
    field = reader.get_field(key)
    value = field and field.contents()
    return value if isinstance(value, int) else None


def _reader_of(path: Path) -> Any:
    try:
        import gguf
    except ImportError:
        raise ImportError(f"Reading {path} needs the gguf package: pip install gguf") from None

    class Reader(gguf.GGUFReader):
        def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
            """One at a time, since the library's own errors name no tensor."""
            tensors = []
            for field in fields:
                try:
                    super()._build_tensors(start_offs, [field])
                except (ValueError, KeyError) as error:
                    problem = f"{field.name!r} in {path} is truncated or damaged: {error}"
                    raise CheckpointError(problem) from None
                tensors += self.tensors
            self.tensors = tensors

    try:
        reader = Reader(path)
    except CheckpointError:
        raise
    except (ValueError, KeyError, IndexError) as error:
        raise CheckpointError(f"The header of {path} is truncated or damaged: {error}") from None
    if reader.byte_order != "I":
        raise CheckpointError(f"{path} is for a machine of the other byte order.")
    return reader


def described(values: dict[str, Stored]) -> dict[str, str]:
    """The metadata that a checkpoint of ours would have."""
    packed = {name: value for name, value in values.items() if isinstance(value, ScaledTensor)}
    names = [name for name, value in packed.items() if FORMATS[value.format].is_float_scaled]
    return metadata_for(values, {}, dict.fromkeys(names, INTEGER_ACTIVATIONS))
