"""Running sums, products and extremes along a dimension."""

from functools import partial

import torch
from torch import Tensor

from custom_backend.kernels.copy.copy import apart_from
from custom_backend.kernels.reductions.cumulative import cumulate
from torch_custom._device.memory import view_of
from torch_custom._dispatch.outputs import result_for
from torch_custom._dispatch.placement import no_overlap
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import INEXACT, INTEGERS, ORDERED, require_dtype


def _scan(
    reduction_type: str, self: Tensor, dim: int, dtype: torch.dtype, out: Tensor | None
) -> Tensor:
    source = view_of(self)
    dim = checks.wrap_dim(dim, len(source.sizes))
    out = result_for(self, source.sizes, dtype, out)
    no_overlap(out, self, in_step=True)
    target = view_of(out)
    cumulate(reduction_type, target, apart_from(target, source, in_step=True), dim)
    return out


def _cumulative(
    reduction_type: str, self: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor
) -> Tensor:
    if self.numel():
        require_dtype(f"cum{reduction_type}", out.dtype, (*INEXACT, *INTEGERS))
    return _scan(reduction_type, self, dim, dtype or out.dtype, out)


kernel("cumsum.out")(partial(_cumulative, "sum"))
kernel("cumprod.out")(partial(_cumulative, "prod"))


@kernel("_logcumsumexp", "_logcumsumexp.out")
def logcumsumexp(self: Tensor, dim: int, *, out: Tensor | None = None) -> Tensor:
    require_dtype("logcumsumexp", self.dtype, INEXACT)
    return _scan("logsumexp", self, dim, self.dtype, out)


def _extreme(reduction_type: str, self: Tensor, values: Tensor, indices: Tensor, dim: int) -> None:
    require_dtype(f"cum{reduction_type[1:]}", self.dtype, ORDERED)
    source = view_of(self)
    target = view_of(result_for(self, source.sizes, self.dtype, values))
    index_view = view_of(result_for(self, source.sizes, torch.int64, indices))
    source = apart_from(index_view, apart_from(target, source, in_step=True))
    cumulate(reduction_type, target, source, checks.wrap_dim(dim, self.dim()), index_view)


kernel("_cummax_helper")(partial(_extreme, "amax"))
kernel("_cummin_helper")(partial(_extreme, "amin"))
