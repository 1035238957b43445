"""index_select and its writing kin, whose 1-D index picks whole slices along one dimension."""

import torch
from torch import Tensor

from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.indexing.combine import Combine
from custom_backend.kernels.indexing.indices import Axis, run_bounds_check
from custom_backend.view import Ints, View
from torch_custom._device.memory import DTYPES, TORCH_DTYPES, view_of
from torch_custom._dispatch.outputs import check_out
from torch_custom._dispatch.placement import no_overlap, same_device, warn_if_expanded, writable
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.scalars import Number, element_bytes, element_on
from torch_custom.ops.indexing import _access
from torch_custom.ops.indexing._access import (
    OUT_OF_RANGE,
    Update,
    out_of_bounds,
    size_along,
    spread_along,
)

_OUTSIDE_DATA = ErrorSpec(
    RuntimeError, "INDICES element is out of DATA bounds, id={value} axis_dim={size}"
)


def bad_selection(dim: int) -> ErrorSpec:
    return _OUTSIDE_DATA if dim == 1 else OUT_OF_RANGE


def bad_copy(dim: int) -> ErrorSpec:
    return out_of_bounds(IndexError, dim, "index_copy_(): ")


def _picked_shape(self: Tensor, dim: int, index: Tensor) -> Ints:
    return (*self.shape[:dim], index.numel(), *self.shape[dim + 1 :])


def _check_vector(
    op: str, index: Tensor, dtypes: tuple[torch.dtype, ...] = checks.INDEX_DTYPES
) -> None:
    if index.dim() > 1:
        raise IndexError(f"{op}(): Index is supposed to be a vector, but got dim: {index.dim()}")
    if index.dtype not in dtypes:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in reversed(dtypes))
        raise RuntimeError(
            f"{op}(): Expected dtype {names} for index, but got {checks.type_name(index.dtype)}"
        )


def _source(
    op: str,
    self: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    out: Tensor | None,
    miscount: type[Exception],
) -> tuple[View, View]:
    """The index and the source, checked, as views of one shape."""
    same_device(self, index, source)
    if source.dtype != self.dtype:
        raise RuntimeError(
            f"{op}(): self ({checks.type_name(self.dtype)}) and source "
            f"({checks.type_name(source.dtype)}) must have the same scalar type"
        )
    shape, given = _picked_shape(self, dim, index), tuple(source.shape) or (1,)
    if len(given) != len(shape) or given[:dim] + given[dim + 1 :] != shape[:dim] + shape[dim + 1 :]:
        raise RuntimeError(
            "source tensor shape must match self tensor shape, excluding the specified dimension. "
            f"Got self.shape = {list(self.shape)} source.shape = {list(source.shape)}"
        )
    if given != shape:
        raise miscount(
            f"{op}(): Number of indices ({index.numel()}) should be equal to source.size(dim) ({given[dim]})"
        )
    if out is not None:
        writable(out, index, source)
    return spread_along(index, shape, dim), _access.at_least_1d(view_of(source))


@kernel("index_select", "index_select.out")
def index_select(self: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    same_device(self, index)
    dim = checks.wrap_dim(dim, self.dim())
    _check_vector("index_select", index)
    if self.dim() == 0 and index.numel() != 1:
        raise RuntimeError(
            f"index_select(): Index to scalar can have only 1 value, got {index.numel()} value(s)"
        )
    check_out(out, self.dtype, self, index)
    shape, size = _picked_shape(self, dim, index), size_along(self, dim)
    if self.dim() > 1 and self.numel() == 0 and index.numel():  # the CPU checks even so
        if size == 0:
            raise RuntimeError("index_select(): self indexing axis dim should be positive")
        device = view_of(index).device
        with device.lock, CheckedOp(device, "aten::index_select") as check:
            run_bounds_check(check, BoundsCheck(view_of(index), 0, size, _OUTSIDE_DATA))
    table, stride = _access.table_along(self, shape, dim)
    stays_contiguous = out is None or out.shape != shape or out.is_contiguous()
    error_spec = bad_selection(dim) if stays_contiguous else OUT_OF_RANGE
    axis = Axis(_access.check_along(index, shape, dim, size, error_spec), stride)
    return _access.read("aten::index_select", self, table, [axis], shape if self.dim() else (), out)


@kernel("index_add", "index_add.out", in_place=("index_add_",), parameters=["alpha"])
def index_add(
    self: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    dim = checks.wrap_dim(dim, self.dim())
    _check_vector("index_add_", index)
    positions, values = _source("index_add_", self, dim, index, source, out, RuntimeError)
    # The CPU has two kernels for this, and each has its own message.
    as_scatter = (
        self.dim() > 1 and dim in (0, self.dim() - 1) and index.dtype == torch.int64 and alpha == 1
    )
    error_spec = out_of_bounds(RuntimeError, dim) if as_scatter else OUT_OF_RANGE
    combine = Combine("sum", wide=True)
    if alpha != 1:
        scale = element_bytes(alpha, TORCH_DTYPES[DTYPES[self.dtype].widened])
        combine = Combine("scaled_sum", wide=True, scale=scale)
    change = Update("aten::index_add", dim, positions, values, error_spec, combine, has_vector=True)
    return _access.update(self, change, out)


@kernel("index_reduce", "index_reduce.out", in_place=("index_reduce_",))
def index_reduce(
    self: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    if reduce not in ("prod", "mean", "amax", "amin"):
        raise RuntimeError(
            f"index_reduce(): Expected reduce to be one of prod, mean, amax or amin but got {reduce}."
        )
    dim = checks.wrap_dim(dim, self.dim())
    _check_vector("index_reduce_", index)
    positions, values = _source("index_reduce_", self, dim, index, source, out, RuntimeError)
    combine = Combine(reduce, wide=reduce == "mean")
    change = Update(
        "aten::index_reduce",
        dim,
        positions,
        values,
        OUT_OF_RANGE,
        combine,
        include_self,
        has_vector=True,
    )
    if not include_self:  # the CPU starts with an index_fill_, which lets negative indices by
        size = size_along(self, dim)
        looser = _access.check_along(
            index, positions.sizes, dim, size, out_of_bounds(IndexError, dim)
        )
        change = change._replace(first_check=looser._replace(low=-size))
    return _access.update(self, change, out)


@kernel("index_copy", "index_copy.out", in_place=("index_copy_",))
def index_copy(
    self: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor | None = None
) -> Tensor:
    dim = checks.wrap_dim(dim, self.dim())
    if source.dim() and self.dim() and source.dim() != self.dim():
        raise IndexError(
            "index_copy_(): When source and destination are not scalars, their dimensionality must "
            f"match. Source dimensionality ({source.dim()}), destination dimensionality ({self.dim()})"
        )
    _check_vector("index_copy_", index, (torch.int64,))
    positions, values = _source("index_copy_", self, dim, index, source, out, IndexError)
    change = Update("aten::index_copy", dim, positions, values, bad_copy(dim), has_vector=True)
    return _access.update(self, change, out)


@kernel("index_fill_.int_Scalar", "index_fill_.int_Tensor")
def index_fill_(self: Tensor, dim: int, index: Tensor, value: Number | Tensor) -> Tensor:
    if isinstance(value, Tensor) and value.dim():
        raise RuntimeError(
            f"index_fill_ only supports a 0-dimensional value tensor, but got tensor with {value.dim()} dimension(s)."
        )
    same_device(self, index, value if isinstance(value, Tensor) and not value.is_cpu else None)
    if index.dtype != torch.int64:
        raise IndexError("index_fill_(): Expected dtype int64 for index.")
    no_overlap(self, index)
    warn_if_expanded("index_fill_", self)
    is_complex = value.is_complex() if isinstance(value, Tensor) else isinstance(value, complex)
    if is_complex and not self.is_complex():
        raise RuntimeError(
            "index_fill_(): Converting complex Scalar to non-complex type is not supported"
        )
    dim = checks.wrap_dim(dim, self.dim())
    if index.dim() > 1:
        raise RuntimeError("Index has to be a vector/scalar")
    positions = spread_along(index, _picked_shape(self, dim, index), dim)
    values = element_on(positions.device, value, self.dtype).expanded(positions.sizes)
    change = Update(
        "aten::index_fill_",
        dim,
        positions,
        values,
        out_of_bounds(IndexError, dim),
        wraps=True,
        has_vector=True,
    )
    return _access.update(self, change, self)
