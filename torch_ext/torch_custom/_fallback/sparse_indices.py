"""Checks a sparse tensor's indices before a CPU kernel, which would trust them, reads or writes there.

PyTorch's own check also wants each row's indices sorted and distinct. Its kernels do not, and some of
them make tensors that are not.
"""

from torch import Tensor

from torch_custom._device.compressed import form_of, indices_of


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
    width, (starts, plain) = form_of(host).sizes[1], indices_of(host)
    count = plain.shape[-1]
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
