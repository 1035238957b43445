"""GGUF files, through the gguf package. MXFP4 tensors stay packed, and other types are decoded."""

from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from torch_custom.quant._files import CheckpointError
from torch_custom.quant._packing import packed

_MAGIC = b"GGUF"
_BLOCK_BYTES = 17  # a scale, and 32 codes


def is_gguf(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


class GgufFile:
    """Like a Shard, with each MXFP4 tensor as `NAME.blocks` and `NAME.scales`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, str] = {}
        self.outlines: dict[str, Tensor] = {}
        self._tensors: dict[str, Any] = {}
        for tensor in _tensors_of(path):
            shape = [int(size) for size in reversed(tensor.shape)]
            if tensor.tensor_type.name == "MXFP4":
                scales = (*shape[:-1], shape[-1] // 32)
                self._add(f"{tensor.name}.blocks", tensor, (*scales, 16), torch.uint8)
                self._add(f"{tensor.name}.scales", tensor, scales, torch.uint8)
            else:
                self._add(tensor.name, tensor, tuple(shape), _dtype_of(tensor))

    def _add(self, key: str, tensor: Any, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.outlines[key] = torch.empty(shape, dtype=dtype, device="meta")
        self._tensors[key] = tensor

    def read(self, name: str) -> Tensor:
        import gguf

        tensor, outline = self._tensors[name], self.outlines[name]
        stored = torch.from_numpy(numpy.array(tensor.data))
        if tensor.tensor_type.name == "MXFP4":
            blocks = stored.view(-1, _BLOCK_BYTES)
            if name.endswith(".scales"):
                return blocks[:, 0].reshape(outline.shape).contiguous()
            # A block's first 16 codes are in the low nibbles, and the rest in the high ones.
            codes = torch.cat([blocks[:, 1:] & 15, blocks[:, 1:] >> 4], -1)
            return packed(codes).view(outline.shape)
        if stored.dtype != torch.uint8 or outline.dtype == torch.bfloat16:
            return stored.view(outline.dtype).view(outline.shape)
        try:
            decoded = gguf.dequantize(stored.numpy(), tensor.tensor_type)
        except NotImplementedError as error:
            raise CheckpointError(f"{name!r} in {self.path} cannot be decoded: {error}") from None
        return torch.from_numpy(decoded).view(outline.shape)


def _dtype_of(tensor: Any) -> torch.dtype:
    if tensor.data.dtype != numpy.uint8:
        return torch.from_numpy(numpy.empty(0, tensor.data.dtype)).dtype
    return torch.bfloat16 if tensor.tensor_type.name == "BF16" else torch.float32


def _tensors_of(path: Path) -> list[Any]:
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
    return reader.tensors
