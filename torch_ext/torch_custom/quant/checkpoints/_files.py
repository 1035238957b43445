"""safetensors files, whole or in shards: read lazily, and written a tensor at a time."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

METADATA_KEY = "torch_custom.quant"
INDEX_SUFFIX = ".safetensors.index.json"
_LONGEST_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,  # a header counts its elements, and PyTorch their pairs
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class CheckpointError(ValueError):
    """A checkpoint is damaged, inconsistent, or does not fit the model."""


class Source(Protocol):
    """Named tensors, each of which is read when it is asked for."""

    path: Path
    outlines: dict[str, Tensor]  # on the meta device
    metadata: dict[str, str]

    def read(self, name: str) -> Tensor: ...


class StateDict:
    """Tensors that were unpickled, or handed over."""

    def __init__(
        self, path: Path, tensors: Mapping[str, Any], metadata: dict[str, str] | None = None
    ) -> None:
        self.path, self.metadata = path, metadata or {}
        self._tensors = {key: value for key, value in tensors.items() if isinstance(value, Tensor)}
        self.outlines = {key: tensor.to("meta") for key, tensor in self._tensors.items()}

    def read(self, name: str) -> Tensor:
        """A copy, unless we made the tensors ourselves."""
        return self._tensors[name].detach().to("cpu", copy=not self.metadata)


class Shard:
    """One file, whose header has been checked against its length."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.outlines, self.metadata = _checked_header(path)
        with self._opened():
            pass

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with safe_open(self.path, framework="pt") as file:
                yield file
        except SafetensorError as error:
            raise CheckpointError(f"{self.path}: {error}") from None

    def read(self, name: str) -> Tensor:
        """A copy: a mapping would keep the file's pages, and change if the file did."""
        with self._opened() as file:
            tensor: Tensor = file.get_tensor(name).clone()
        return tensor


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """And the bytes that follow it."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        data_bytes = os.fstat(file.fileno()).st_size - 8 - length
        if data_bytes < 0 or length > _LONGEST_HEADER:
            raise CheckpointError(f"{path} is not a safetensors file, or ends within its header.")
        return parsed_json(file.read(length), f"The header of {path}"), data_bytes


def _checked_header(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor as a meta tensor, and the metadata. The library's own errors name no tensor."""
    header, data_bytes = _header(path)
    metadata = header.pop("__metadata__", None) or {}
    outlines, cut_off = {}, []
    for name, entry in header.items():
        try:
            dtype, shape, (start, end) = (
                _DTYPES[entry["dtype"]],
                entry["shape"],
                entry["data_offsets"],
            )
            if entry["dtype"] == "F4":
                shape = _in_pairs(shape)
            outlines[name] = torch.empty(shape, dtype=dtype, device="meta")
            fits = end - start == prod(shape) * dtype.itemsize
        except (KeyError, TypeError, ValueError, RuntimeError):
            raise CheckpointError(f"{name!r} in {path} has the unusable entry {entry}.") from None
        if not fits:
            raise CheckpointError(
                f"{name!r} in {path} has {end - start} bytes, which is wrong for {dtype} of shape {shape}."
            )
        if end > data_bytes:
            cut_off.append((start, name))
    if cut_off:
        raise CheckpointError(f"{path} is truncated: it ends within {min(cut_off)[1]!r}.")
    return outlines, metadata


def _in_pairs(shape: list[int]) -> list[int]:
    *outer, length = shape
    if length % 2:
        raise ValueError("PyTorch has no half pairs.")
    return [*outer, length // 2]


def parsed_json(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{what} is not a JSON object.")
    return parsed


def main_file(path: Path) -> Path:
    """The file itself, or a folder's index or only checkpoint."""
    if not path.is_dir():
        return path
    found = sorted(path.glob(f"*{INDEX_SUFFIX}")) or sorted(path.glob("*.safetensors"))
    if len(found) != 1:
        names = ", ".join(file.name for file in found) or "none"
        raise CheckpointError(f"{path} must hold one safetensors file or index, but has {names}.")
    single = found[0].with_name(found[0].name.removesuffix(".index.json"))
    return max(found[0], single, key=_precedence) if single != found[0] else single


def _precedence(path: Path) -> tuple[bool, bool, int]:
    """Among an index and a single file of the same name, one of which was saved over the other."""
    with suppress(OSError, CheckpointError):
        is_ours = any(METADATA_KEY in shard.metadata for shard in shards_of(path))
        return True, is_ours, path.stat().st_mtime_ns if is_ours else 0
    return path.suffix != ".json" and path.exists(), False, -1


def holds_our_files(folder: Path) -> bool:
    with suppress(OSError, CheckpointError):
        metadata = (_header(file)[0].get("__metadata__") for file in folder.glob("*.safetensors"))
        return any(METADATA_KEY in (found or ()) for found in metadata)
    return False


def shards_of(path: Path) -> list[Shard]:
    """Of a file, an index or a folder."""
    path = main_file(path)
    if path.suffix != ".json":
        return [Shard(path)]
    places = parsed_json(path.read_bytes(), str(path)).get("weight_map")
    if not isinstance(places, dict):
        raise CheckpointError(f"{path} has no weight_map.")
    shards: dict[str, Shard] = {}
    for name, file in places.items():
        if (
            not isinstance(file, str)
            or Path(file).name != file
            or not (path.parent / file).is_file()
        ):
            raise CheckpointError(
                f"{name!r} should be in {file!r}, which is not a file beside {path}."
            )
        if file not in shards:
            shards[file] = Shard(path.parent / file)
        if name not in shards[file].outlines:
            raise CheckpointError(f"{name!r} is not in {file}, where {path} says that it is.")
    for file, shard in shards.items():
        for name in shard.outlines:
            if places.setdefault(name, file) != file:
                raise CheckpointError(f"{name!r} is in both {file} and {places[name]}.")
    return list(shards.values())


def write(
    path: Path,
    outlines: dict[str, Tensor],
    metadata: dict[str, str],
    tensors: Iterable[tuple[str, Tensor]],
) -> None:
    """`tensors` come in any order. The library's own writer needs all of them in memory at once."""
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in sorted(outlines, key=lambda name: -outlines[name].element_size()):  # for alignment
        outline = outlines[name]
        if outline.dtype not in _DTYPE_NAMES:
            raise TypeError(f"{name!r} is {outline.dtype}, which cannot be saved.")
        start, end = end, end + outline.nbytes
        entry: dict[str, Any] = {"dtype": _DTYPE_NAMES[outline.dtype], "shape": list(outline.shape)}
        if entry["dtype"] == "F4":
            entry["shape"][-1] *= 2
        header[name] = entry | {"data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors:
            host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(
                tensor.detach()
            )
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(host.view(-1).view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A place for a file or folder, which becomes `path` only if the block finishes."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to write {path.name} in.")
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        os.replace(draft, path)
