"""Launches flex_attention.cl."""

from collections.abc import Sequence

import pyopencl as cl

from custom_backend.kernels.attention import attention
from custom_backend.kernels.attention.operands import Attention
from custom_backend.kernels.core.library import Macros, longs
from custom_backend.kernels.core.sections import with_prelude
from custom_backend.runtime.buffer import Argument
from custom_backend.view import View


def forward(problem: Attention, source: str, captured: Sequence[View], has_bad_index: View) -> None:
    """`source` takes each captured view as a pointer, its offset, its sizes and its strides."""

    def build(file: str, name: str, macros: Macros) -> cl.Kernel:
        files = f"fusion/flex_attention.cl {file}"
        return with_prelude(problem.query.device, source, files, name, macros)

    arguments: list[Argument] = []
    for view in captured:
        arguments += [view.buffer, *longs(view.offset, *view.sizes, *view.strides)]
    attention.forward_with(build, problem, [*arguments, has_bad_index.buffer])
