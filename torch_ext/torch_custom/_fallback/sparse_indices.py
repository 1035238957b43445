"""Checks a sparse tensor's indices before a CPU kernel, which would trust them, reads or writes there.

PyTorch's own check also wants each row's indices sorted and distinct. Its kernels do not, and some of
them make tensors that are not.
"""

import torch
from torch import Tensor


def check(host: Tensor) -> None:
    """`host` is a copy that nobody else holds."""
    if host.is_sparse:
        _check_coo(host)
    else:
        _check_compressed(host)


def _check_coo(host: Tensor) -> None:
    indices = host._indices()
    for along, size in zip(indices, host.shape, strict=False):
        _check_range(along, size)
    if len(indices) and (indices[0].diff() < 0).any():
        host._coalesced_(False)  # whatever it claims: kernels would search its rows as if sorted


def _check_compressed(host: Tensor) -> None:
    by_rows = host.layout in (torch.sparse_csr, torch.sparse_bsr)
    starts = host.crow_indices() if by_rows else host.ccol_indices()
    plain = host.col_indices() if by_rows else host.row_indices()
    rank, values = starts.dim() - 1, host.values()
    batch, matrix, dense = host.shape[:rank], host.shape[rank : rank + 2], host.shape[rank + 2 :]
    is_blocked = host.layout in (torch.sparse_bsr, torch.sparse_bsc)
    block = values.shape[rank + 1 : rank + 3] if is_blocked else ()
    count = plain.shape[-1] if plain.dim() else 0
    sizes = [size // max(side, 1) for size, side in zip(matrix, block or (1, 1), strict=False)]
    lines, width = sizes if by_rows else reversed(sizes)
    found = [list(part.shape) for part in (starts, plain, values)]
    if found != [[*batch, lines + 1], [*batch, count], [*batch, count, *block, *dense]]:
        raise RuntimeError(
            f"Indices and values of shapes {found} do not make a {host.layout} tensor of shape "
            f"{list(host.shape)}."
        )
    falls = starts[..., 1:] < starts[..., :-1]
    if starts[..., 0].any() or (starts[..., -1] != count).any() or falls.any():
        raise RuntimeError(
            f"The compressed indices of a {host.layout} tensor are out of range or out of order: "
            f"they must rise from 0 to its {count} entries."
        )
    _check_range(plain, width)


def _check_range(indices: Tensor, size: int) -> None:
    wrong = indices[(indices < 0) | (indices >= size)]
    if len(wrong):
        raise RuntimeError(
            f"The stored index {wrong[0].item()} of a sparse tensor is out of bounds for size {size}."
        )
