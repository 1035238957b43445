"""arange of integers, which indexing code makes its indices and offsets with."""

import torch
from torch import Tensor

from custom_backend.dtypes import INT64
from custom_backend.kernels.copy import copy
from custom_backend.kernels.pointwise import Formula, apply
from custom_backend.view import Constant, scratch
from torch_custom import _fallback
from torch_custom._memory import DTYPES, view_of
from torch_custom.ops._outputs import output
from torch_custom.ops._registry import kernel
from torch_custom.ops._scalars import Number, element_bytes

_ARANGE = torch.ops.aten.arange.start_out
# In a contiguous output, an element's position is its distance from the first.
_STEPPED = Formula(
    "add_scaled(a, b, AT(walk, run, 0, i) - walk.offset[0])", (INT64, INT64), INT64, INT64
)

_fallback.rerouted_ops.add(_ARANGE.name())  # for floats


@kernel("arange.start_out")
def arange(start: Number, end: Number, step: Number = 1, *, out: Tensor) -> Tensor:
    are_integers = isinstance(start, int) and isinstance(end, int) and isinstance(step, int)
    if not (are_integers and DTYPES[out.dtype].is_integer):
        return _fallback.run_on_host(_ARANGE, start, end, step, out=out)
    first, stop, stride = int(start.real), int(end.real), int(step.real)
    if stride == 0:
        raise RuntimeError("step must be nonzero")
    if (stop - first) * stride < 0:
        raise RuntimeError("upper bound and lower bound inconsistent with step sign")
    count = -((first - stop) // stride)
    if count >= 2**63:
        raise RuntimeError("invalid size, possible overflow?")
    if out.numel() != count:
        output(out, (count,), out.dtype, out.device)
    target = view_of(out)
    dense = target if out.is_contiguous() else scratch(target.device, target.sizes, target.dtype)
    apply(
        _STEPPED,
        dense,
        [Constant(element_bytes(one, torch.int64), INT64) for one in (first, stride)],
    )
    if dense is not target:
        copy(target, dense)
    return out
