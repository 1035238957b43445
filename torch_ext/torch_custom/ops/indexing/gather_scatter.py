"""gather and the scatter ops, whose index has a value for every position."""

from functools import partial

from torch import Tensor

from custom_backend.kernels.core.bounds import BoundsCheck
from custom_backend.kernels.indexing.combine import Combine
from custom_backend.kernels.indexing.indices import Axis
from custom_backend.view import Ints
from torch_custom._compat.private import share_storage
from torch_custom._device.memory import view_of
from torch_custom._dispatch.outputs import check_out, output
from torch_custom._dispatch.placement import no_overlap, same_device, writable
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.scalars import Number, element_on
from torch_custom.ops.indexing import _access
from torch_custom.ops.indexing._access import at_least_1d, size_along

_LEGACY_REDUCTIONS = {None: "assign", "add": "sum", "multiply": "prod"}
_REDUCTIONS = {name: name for name in ("sum", "prod", "mean", "amax", "amin")} | {
    "max": "amax",
    "min": "amin",
}


def _shape(tensor: Tensor) -> Ints:
    return tuple(tensor.shape) or (1,)


def _check_index(op: str, index: Tensor, name: str, other: Tensor, free_dim: int | None) -> None:
    """The index fits inside `other` along every dimension but the free one."""
    if index.dtype not in checks.INDEX_DTYPES:
        raise RuntimeError(f"{op}(): Expected dtype int32/int64 for index")
    if len(_shape(index)) != len(_shape(other)):
        raise RuntimeError(f"Index tensor must have the same number of dimensions as {name} tensor")
    for dim, (size, limit) in enumerate(zip(_shape(index), _shape(other), strict=True)):
        if size > limit and dim != free_dim:
            raise RuntimeError(
                f"Size does not match at dimension {dim} expected index {list(index.shape)} to be "
                f"no larger than {name} {list(other.shape)}"
                + ("" if free_dim is None else f" apart from dimension {free_dim}")
            )


@kernel("gather", "gather.out")
def gather(
    self: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Tensor | None = None
) -> Tensor:
    same_device(self, index)
    dim = checks.wrap_dim(dim, self.dim())
    check_out(out, self.dtype, self)
    if out is not None and share_storage(out, index):  # resizing may make them overlap
        no_overlap(output(out, tuple(index.shape), self.dtype, self.device), index, in_step=True)
    if index.numel() == 0:
        return output(out, tuple(index.shape), self.dtype, self.device)
    _check_index("gather", index, "self", self, dim)
    table, stride = _access.table_along(self, _shape(index), dim)
    error_spec = _access.out_of_bounds(RuntimeError, dim)
    axis = Axis(
        BoundsCheck(at_least_1d(view_of(index)), 0, size_along(self, dim), error_spec), stride
    )
    return _access.read("aten::gather", self, table, [axis], tuple(index.shape), out)


def _scatter(
    op: str,
    reduction: str,
    self: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | Number,
    *,
    include_self: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    source = src if isinstance(src, Tensor) else None
    same_device(self, index, source)
    dim = checks.wrap_dim(dim, self.dim())
    if source is not None and source.dtype != self.dtype:
        raise RuntimeError("scatter(): Expected self.dtype to be equal to src.dtype")
    if out is not None:
        writable(out, index, source)
    values = positions = at_least_1d(view_of(index))
    if index.numel():
        _check_index("scatter", index, "self", self, dim)
        if source is None:
            values = element_on(positions.device, src, self.dtype).expanded(positions.sizes)
        else:
            _check_index("scatter", index, "src", source, None)
            values = at_least_1d(view_of(source))
            values = values.shaped(positions.sizes, values.strides)
    error_spec = _access.out_of_bounds(RuntimeError, dim)
    change = _access.Update(
        op,
        dim,
        positions,
        values,
        error_spec,
        Combine(reduction, wide=reduction in ("sum", "mean", "prod")),
        include_self,
    )
    return _access.update(self, change, out)


_OVERLOADS = ("src", "value", "reduce", "value_reduce")


@kernel(
    *(f"scatter.{overload}{suffix}" for overload in _OVERLOADS for suffix in ("", "_out")),
    in_place=tuple(f"scatter_.{overload}" for overload in _OVERLOADS),
)
def scatter(
    self: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | Number,
    *,
    reduce: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if reduce not in _LEGACY_REDUCTIONS:
        raise RuntimeError("reduce argument must be either add or multiply.")
    return _scatter("aten::scatter", _LEGACY_REDUCTIONS[reduce], self, dim, index, src, out=out)


kernel("scatter_add", "scatter_add.out", in_place=("scatter_add_",))(
    partial(_scatter, "aten::scatter_add", "sum")
)


@kernel("scatter_reduce.two", "scatter_reduce.two_out", in_place=("scatter_reduce_.two",))
def scatter_reduce(
    self: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    if reduce not in _REDUCTIONS:
        raise RuntimeError(
            f"reduce argument must be either sum, prod, mean, amax or amin, got {reduce}"
        )
    return _scatter(
        "aten::scatter_reduce",
        _REDUCTIONS[reduce],
        self,
        dim,
        index,
        src,
        include_self=include_self,
        out=out,
    )
