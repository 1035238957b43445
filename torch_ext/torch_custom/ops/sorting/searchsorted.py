"""Finding values in a sorted sequence or in a set, and repeating positions."""

import torch
from torch import Tensor

from custom_backend.dtypes import BOOL
from custom_backend.kernels.copy.copy import apart_from, copy
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.core.first_error import UNLIMITED
from custom_backend.kernels.core.transfers import read_sizes
from custom_backend.kernels.indexing.indices import run_bounds_check
from custom_backend.kernels.reductions.reduce import ReductionSpec, run_reduction
from custom_backend.kernels.sorting.searchsorted import search
from torch_custom._device.memory import DTYPES, view_of
from torch_custom._dispatch.outputs import result_for
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel
from torch_custom._shim import library as shim
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import REALS, require_dtype
from torch_custom.ops.core.scalars import Number
from torch_custom.ops.core.segments import ids_of_positions

_SMALL_SET = 64
_FEW_COMPARISONS = 1 << 18
_NEGATIVE_REPEATS = ErrorSpec(
    RuntimeError, "repeats can not be negative, but one is {value}", "repeat count"
)
_WRONG_TOTAL = ErrorSpec(
    RuntimeError, "allocated size does not match required size: {largest} against {value}", "total"
)


def _as_tensor(value: Tensor | Number, beside: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(beside.device) if value.is_cpu and not value.dim() else value
    # A number that does not fit wraps, as on the CPU.
    exact = shim.wrapped_number(value)
    return exact.to(torch.result_type(beside, value), copy=True).to(beside.device)


def _check_search(sequence: Tensor, values: Tensor, sorter: Tensor | None) -> None:
    same_device(sequence, values, sorter)
    if not sequence.dim():
        raise RuntimeError("torch.searchsorted(): boundaries tensor should have positive dimension")
    if sequence.dim() > 1 and (not values.dim() or sequence.shape[:-1] != values.shape[:-1]):
        raise RuntimeError(
            "torch.searchsorted(): boundaries tensor should be 1 dimension or the first N-1 "
            "dimensions of boundaries tensor and input value tensor must match, but we got "
            f"boundaries tensor {list(sequence.shape)} and input value tensor {list(values.shape)}"
        )
    if sorter is not None and (sorter.shape, sorter.dtype) != (sequence.shape, torch.int64):
        raise RuntimeError(
            "torch.searchsorted(): sorter must be a tensor of long dtype with the boundaries' shape"
        )


@kernel(*(f"searchsorted.{name}" for name in ("Tensor", "Tensor_out", "Scalar", "Scalar_out")))
def searchsorted(
    sorted_sequence: Tensor,
    self: Tensor | Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if side not in (None, "left", "right"):
        raise RuntimeError(
            f"torch.searchsorted(): side can only be 'left' or 'right' but got {side}"
        )
    if right and side == "left":
        raise RuntimeError("torch.searchsorted(): side and right can't be set to opposites")
    values = _as_tensor(self, sorted_sequence)
    _check_search(sorted_sequence, values, sorter)
    if out_int32 and sorted_sequence.shape[-1] >= 2**31 - 1:
        raise RuntimeError("torch.searchsorted(): the boundaries are too many for out_int32")
    dtype = torch.result_type(sorted_sequence, values)
    require_dtype("searchsorted", dtype, REALS)
    if sorter is not None:
        sorted_sequence = sorted_sequence.gather(-1, sorter)
    sources = [view_of(tensor.to(dtype)) for tensor in (values, sorted_sequence)]
    out = result_for(values, sources[0].sizes, torch.int32 if out_int32 else torch.int64, out)
    target = view_of(out)
    wanted, sequence = (apart_from(target, source) for source in sources)
    search(target, wanted, sequence, side or ("right" if right else "left"))
    return out


@kernel("bucketize.Tensor", "bucketize.Tensor_out", "bucketize.Scalar")
def bucketize(
    self: Tensor | Number,
    boundaries: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    if boundaries.dim() != 1:
        raise RuntimeError(
            f"boundaries tensor must be 1 dimension, but got dim({boundaries.dim()})"
        )
    return searchsorted(boundaries, self, out_int32=out_int32, right=right, out=out)


@kernel("isin.Tensor_Tensor_out", "isin.Tensor_Scalar_out", "isin.Scalar_Tensor_out")
def isin(
    elements: Tensor | Number,
    test_elements: Tensor | Number,
    *,
    assume_unique: bool = False,
    invert: bool = False,
    out: Tensor,
) -> Tensor:
    if not isinstance(elements, Tensor):
        assert isinstance(test_elements, Tensor)
        elements = _as_tensor(elements, test_elements)
    members = _as_tensor(test_elements, elements)
    for tensor in (elements, members):
        if tensor.dtype not in REALS:
            raise RuntimeError(f"Unsupported input type encountered for isin(): {tensor.dtype}")
    same_device(elements, members)
    dtype = (
        elements.dtype if elements.dtype == members.dtype else torch.result_type(elements, members)
    )
    members = members if members.dim() == 1 else members.reshape(-1)
    source, count = view_of(elements), len(members)
    target = view_of(result_for(elements, source.sizes, torch.bool, out))
    if count > _SMALL_SET and count * source.numel > _FEW_COMPARISONS:
        sequence = view_of(members.to(dtype).sort().values)
        search(target, apart_from(target, view_of(elements.to(dtype))), sequence, "member")
        return out.logical_not_() if invert else out
    spec = ReductionSpec("amax", BOOL, (DTYPES[dtype],) * 2, "a == b", "!acc" if invert else "acc")
    pairs = apart_from(target, source)
    pairs = pairs.shaped((*pairs.sizes, count), (*pairs.strides, 0))
    run_reduction(spec, target, [pairs, apart_from(target, view_of(members))], (len(source.sizes),))
    return out


@kernel("repeat_interleave.Tensor", sizes=["output_size"])
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if repeats.dim() != 1:
        raise RuntimeError("repeat_interleave only accept 1D vector as repeat")
    require_dtype("repeat_interleave", repeats.dtype, checks.INDEX_DTYPES)
    if not repeats.numel():
        return torch.empty_like(repeats)
    ends = torch.cumsum(repeats, 0, out=repeats.new_empty(repeats.shape, dtype=torch.int64))
    total = view_of(ends).shaped((), (), repeats.numel() - 1)
    if output_size is None:
        summary = ends.new_empty(2)
        summary[0].copy_(repeats.min())
        copy(view_of(summary[1]), total)
        least, output_size = read_sizes(view_of(summary))
        if least < 0:
            raise RuntimeError(_NEGATIVE_REPEATS.text.format(value=least))
    else:
        with total.device.lock, CheckedOp(total.device, "aten::repeat_interleave") as check:
            run_bounds_check(check, BoundsCheck(total, output_size, output_size + 1, _WRONG_TOTAL))
            run_bounds_check(check, BoundsCheck(view_of(repeats), 0, UNLIMITED, _NEGATIVE_REPEATS))
    return ids_of_positions(ends, output_size, repeats.dtype)
