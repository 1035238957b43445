"""Lowerings of as_strided and its kin, whose results depend on how their operand lies in memory."""

from typing import Any, NamedTuple

import sympy
from sympy import Expr
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V


class StridedView(NamedTuple):
    """A view of a base that has the strides `base_strides`. `offset` is from the base's first element."""

    sizes: list[Expr]
    strides: list[Expr]
    offset: Expr
    base_strides: list[Expr]


def strided_view_of(view: Tensor, base: Tensor) -> StridedView:
    offset = view.storage_offset() - base.storage_offset()
    sizes, strides, offsets, base_strides = map(
        convert_shape_to_inductor, (view.shape, view.stride(), [offset], base.stride())
    )
    return StridedView(sizes, strides, sympy.expand(offsets[0]), base_strides)


def view(strided: StridedView, base: Any) -> Any:
    """Inductor's own lowering would take whichever layout the base happens to get."""
    if 0 in strided.sizes:
        return lowering.empty(strided.sizes, dtype=base.get_dtype(), device=base.get_device())
    base.realize()
    if strided.base_strides:
        base = ir.ExternKernel.require_exact_strides(base, strided.base_strides)
    storage, layout = ir.as_storage_and_layout(ir.ExternKernel.realize_input(base))
    V.graph.sizevars.check_leq(sympy.S.Zero, strided.offset)
    V.graph.sizevars.check_leq(
        strided.offset + _last(strided.sizes, strided.strides), _last(layout.size, layout.stride)
    )
    placed = ir.FixedLayout(
        layout.device, layout.dtype, strided.sizes, strided.strides, layout.offset + strided.offset
    )
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=placed))


def _last(sizes: Any, strides: Any) -> Expr:
    pairs = zip(sizes, strides, strict=True)
    return sympy.sympify(sum((size - 1) * stride for size, stride in pairs))


def copied(strided: StridedView, base: Any) -> Any:
    return lowering.clone(view(strided, base))
