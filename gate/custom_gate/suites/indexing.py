"""Repeated, negative and out-of-range indices, bit for bit, with nothing written on an error."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.testing import make_tensor

from custom_gate.suite import Case, Unit

_ROWS = 7
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_ORDERED = _FLOATS + _INTEGERS
_EVERY = (*_ORDERED, torch.bool, torch.complex64, torch.complex128)
# In narrow floats the CPU's own precision for these sums depends on its path.
_WIDE = tuple(dtype for dtype in _EVERY if dtype not in (torch.float16, torch.bfloat16))
_IN_CI = (torch.float32, torch.bfloat16, torch.int64, torch.bool)


class _Op(NamedTuple):
    """A function of a table, row numbers, and one row of values for each."""

    function: Callable[[Tensor, Tensor, Tensor], Tensor]
    dtypes: tuple[torch.dtype, ...] = _EVERY
    may_run_out: bool = False  # of source elements, even with good rows


def _per_element(rows: Tensor, values: Tensor) -> Tensor:
    return rows[:, None].expand(values.shape).contiguous()


def _scatter_reduce(name: str, dtypes: tuple[torch.dtype, ...]) -> _Op:
    return _Op(
        lambda x, i, v: x.scatter_reduce_(
            0, _per_element(i, v), v, name, include_self=name == "prod"
        ),
        dtypes,
    )


_OPS = {
    "index": _Op(lambda x, i, v: x[i]),
    "index.two_axes": _Op(lambda x, i, v: x[None, :, None][i * 0, :, :, i * 0][:, i]),
    "index.mask": _Op(lambda x, i, v: v[i > 2]),
    "index_put": _Op(lambda x, i, v: x.index_put_((i,), v)),
    "index_put.accumulate": _Op(lambda x, i, v: x.index_put_((i,), v, accumulate=True)),
    "index_select": _Op(lambda x, i, v: x.index_select(0, i)),
    "index_add": _Op(lambda x, i, v: x.index_add_(0, i, v), _WIDE),
    "index_copy": _Op(lambda x, i, v: x.index_copy_(0, i, v)),
    "index_fill": _Op(lambda x, i, v: x.index_fill_(0, i, 1)),
    "index_reduce.amax": _Op(lambda x, i, v: x.index_reduce_(0, i, v, "amax"), _ORDERED),
    "gather": _Op(lambda x, i, v: x.gather(0, _per_element(i, v))),
    "scatter": _Op(lambda x, i, v: x.scatter_(0, _per_element(i, v), v)),
    "scatter_add": _Op(lambda x, i, v: x.scatter_add_(0, _per_element(i, v), v)),
    **{
        f"scatter_reduce.{name}": _scatter_reduce(name, _ORDERED)
        for name in ("sum", "prod", "mean", "amax", "amin")
    },
    "take": _Op(lambda x, i, v: x[:, 0].take(i)),
    "put": _Op(lambda x, i, v: x[:, 0].put_(i, v[:, 0].contiguous(), accumulate=True)),
    "masked_scatter": _Op(
        lambda x, i, v: v.masked_scatter_((i != 0)[:, None], x), may_run_out=True
    ),
    "nn.functional.embedding": _Op(lambda x, i, v: functional.embedding(i, x)),
    "nn.functional.embedding_bag": _Op(
        lambda x, i, v: functional.embedding_bag(i, x, i.new_zeros(1), mode="sum"), _FLOATS
    ),
}


def units() -> Iterator[Unit]:
    for name, op in _OPS.items():
        for dtype in op.dtypes:
            yield Unit(name, dtype, "indexing", partial(_cases, op, dtype), in_ci=dtype in _IN_CI)


def _cases(op: _Op, dtype: torch.dtype) -> Iterator[Case]:
    # Whether a negative index wraps or raises is the CPU's to say.
    suspects = [[0, bad, 2] for bad in (-1, -_ROWS, _ROWS, -_ROWS - 1, 2**32 + 1, -(2**63))]
    for width in (3, 40):
        for rows in (
            torch.randint(_ROWS, (6,)),
            torch.randint(_ROWS, (300,)),
            torch.full((90,), 4),
            *map(torch.tensor, suspects),
        ):
            memory = make_tensor(_ROWS + 2, width, dtype=dtype, device="cpu", low=-2, high=3)
            values = make_tensor(len(rows), width, dtype=dtype, device="cpu", low=-2, high=3)
            yield Case(
                op.function,
                (memory[1:-1], rows, values),
                exact=True,
                is_error=len(rows) == 3 or op.may_run_out,
                fails_cleanly=True,
            )
