"""Lowerings of as_strided and its kin, whose results depend on how their operand lies in memory."""

from typing import Any, NamedTuple

import sympy
from sympy import Expr
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V


class Window(NamedTuple):
    """A view of a base that has the strides `base_strides`. `offset` is from the base's first element."""

    sizes: list[Expr]
    strides: list[Expr]
    offset: Expr
    base_strides: list[Expr]


def window_of(view: Tensor, base: Tensor) -> Window:
    offset = view.storage_offset() - base.storage_offset()
    sizes, strides, offsets, base_strides = map(
        convert_shape_to_inductor, (view.shape, view.stride(), [offset], base.stride())
    )
    return Window(sizes, strides, sympy.expand(offsets[0]), base_strides)


def view(window: Window, base: Any) -> Any:
    """Inductor's own lowering would take whichever layout the base happens to get."""
    if 0 in window.sizes:
        return lowering.empty(window.sizes, dtype=base.get_dtype(), device=base.get_device())
    base.realize()
    if window.base_strides:
        base = ir.ExternKernel.require_exact_strides(base, window.base_strides)
    storage, layout = ir.as_storage_and_layout(ir.ExternKernel.realize_input(base))
    V.graph.sizevars.check_leq(sympy.S.Zero, window.offset)
    V.graph.sizevars.check_leq(
        window.offset + _last(window.sizes, window.strides), _last(layout.size, layout.stride)
    )
    placed = ir.FixedLayout(
        layout.device, layout.dtype, window.sizes, window.strides, layout.offset + window.offset
    )
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=placed))


def _last(sizes: Any, strides: Any) -> Expr:
    pairs = zip(sizes, strides, strict=True)
    return sympy.sympify(sum((size - 1) * stride for size, stride in pairs))


def copied(window: Window, base: Any) -> Any:
    return lowering.clone(view(window, base))
