"""Argument rules that many ops share, with the CPU's exception types."""

from collections.abc import Sequence

import torch
from torch import Tensor

from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.view import Ints

_SCALAR_TYPE_NAMES = {
    torch.bool: "Bool",
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float",
    torch.float64: "Double",
    torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble",
}
INDEX_DTYPES = (torch.int64, torch.int32)


def type_name(dtype: torch.dtype) -> str:
    """A dtype as PyTorch's C++ messages spell it."""
    return _SCALAR_TYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.").capitalize()


def unsupported(op: str, dtype: torch.dtype) -> NotImplementedError:
    return NotImplementedError(f"\"{op}\" not implemented for '{type_name(dtype)}'")


def wrap_dim(dim: int, rank: int) -> int:
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})"
        )
    return dim % rank


@cache_by_sizes(4096)
def broadcast_shapes(*shapes: Ints) -> Ints:
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for dim, size in enumerate(shape, rank - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                raise RuntimeError(
                    f"The size of tensor a ({result[dim]}) must match the size of tensor b "
                    f"({size}) at non-singleton dimension {dim}"
                )
    return tuple(result)


def expands_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def broadcasts_into(target: Tensor, source: Tensor) -> None:
    if source.shape != target.shape:
        shape = broadcast_shapes(tuple(target.shape), tuple(source.shape))
        if shape != target.shape:
            raise RuntimeError(
                f"output with shape {list(target.shape)} doesn't match the broadcast shape {list(shape)}"
            )
