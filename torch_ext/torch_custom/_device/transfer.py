"""Moves one tensor's values into another, across devices. Shapes and overlap are already checked."""

import torch

from custom_backend.kernels.copy.copy import apart_from, copy, fill_zero
from custom_backend.kernels.core import transfers
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.view import View, is_dense, scratch
from torch_custom._compat import private
from torch_custom._device import pinned
from torch_custom._device.memory import DTYPES, host_bytes, view_of
from torch_custom._shim import library as shim


def move(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
    """`source` broadcasts to `target`, and at least one of them is on a custom device."""
    if target.numel() == 0:
        return
    if private.is_zero_tensor(source):
        if target.is_cpu:
            target.zero_()
        else:
            fill_zero(view_of(target))
    elif target.device == source.device:
        to = view_of(target)
        _convert(to, apart_from(to, view_of(source), in_step=True), target, source)
    elif target.device.type != "custom":
        _download(target, source, non_blocking)
    elif source.is_cpu:
        _upload(target, source, non_blocking)
    else:
        _upload(target, source.cpu(), False)


def _convert(to: View, origin: View, target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy on the device, from the values that `source` stands for to those that `target` does."""
    conjugates = (
        origin.dtype.kind == to.dtype.kind == "complex" and target.is_conj() != source.is_conj()
    )
    negates = target.is_neg() != source.is_neg()
    if not (conjugates or negates):
        copy(to, origin)
        return
    value = "(Value)(a.x, -a.y)" if conjugates else "a"
    dtype = origin.dtype
    apply(Formula(f"negate({value})" if negates else value, (dtype,), dtype, dtype), to, [origin])


def _is_same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the bytes of one, gapless, are the bytes of the other."""
    return (
        first.dtype == second.dtype
        and first.shape == second.shape
        and (
            first.stride() == second.stride() or (first.is_contiguous() and second.is_contiguous())
        )
        and (first.is_conj(), first.is_neg()) == (second.is_conj(), second.is_neg())
        and _is_dense(first)
    )


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() or is_dense(tuple(tensor.shape), tensor.stride())


def _staging(like: View, host: torch.Tensor) -> View:
    """Scratch memory with the layout of a dense host tensor."""
    memory = scratch(like.device, [host.numel()], DTYPES[host.dtype])
    return memory.shaped(host.shape, host.stride())


def _device_can_hold(view: View, dtype: torch.dtype) -> bool:
    return view.device.info.has_float64 or not DTYPES[dtype].needs_float64


def _upload(target: torch.Tensor, host: torch.Tensor, non_blocking: bool) -> None:
    to = view_of(target)
    has_gaps, is_too_wide = not _is_dense(host), not _device_can_hold(to, host.dtype)
    if (has_gaps or is_too_wide) and shim.break_capture():
        raise RuntimeError(
            "A graph can upload only a dense CPU tensor of a dtype that the device has. "
            "It would miss later changes to any other."
        )
    if has_gaps:  # send each element once, and let the device broadcast
        sizes = [
            size if stride else 1 for size, stride in zip(host.shape, host.stride(), strict=True)
        ]
        host = host.as_strided(sizes, host.stride()).contiguous()
    if is_too_wide:
        host = host.to(target.dtype)
    first_stop = to if _is_same_layout(target, host) else _staging(to, host)
    if not (non_blocking and pinned.start_upload(first_stop, host)):
        transfers.upload(first_stop, host_bytes(host))
    if first_stop is not to:
        _convert(to, first_stop, target, host)


def _fetch(host: torch.Tensor, source: View, non_blocking: bool) -> None:
    if not (non_blocking and pinned.start_download(host, source)):
        transfers.download_result(host_bytes(host), source)


def _download(target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
    origin = view_of(source)
    if target.is_cpu and _is_same_layout(target, source):
        _fetch(target, origin, non_blocking)
        return
    dtype = target.dtype if _device_can_hold(origin, target.dtype) else source.dtype
    host = target
    if not (target.is_cpu and dtype == target.dtype and _is_dense(target)):
        host = torch.empty(source.shape, dtype=dtype, device="cpu")
    staging = _staging(origin, host)
    _convert(staging, origin, host, source)
    _fetch(host, staging, non_blocking)
    if host is not target:
        target.copy_(host)
