"""The strides of eager kernels' results, which generated code must predict in advance.

Inductor takes them from PyTorch's meta kernels. Those follow CUDA, and our kernels follow the CPU.
"""

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from torch_custom._inductor import lowerings
from torch_custom._inductor.formulas import names_in
from torch_custom.ops.core.memory_formats import (
    convolution_keeps_format,
    has_channels_last_strides,
    strides_for,
)

aten = torch.ops.aten

# The two agree on these only if the operands are contiguous.
NEED_CONTIGUOUS = names_in("""
    _segment_reduce_backward channel_shuffle max_unpool2d
    multilabel_margin_loss_forward nll_loss2d_forward normal reflection_pad2d_backward
    reflection_pad3d reflection_pad3d_backward replication_pad2d_backward replication_pad3d
    replication_pad3d_backward
""")
# The positions of the input, which the weight follows.
CONVOLUTIONS = {aten.convolution.default: 0, aten.convolution_backward.default: 1}


def on_contiguous(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    operands = [
        ir.ExternKernel.require_contiguous(arg) if isinstance(arg, ir.TensorBox) else arg
        for arg in args
    ]
    return lowerings.eager(op, *operands, **kwargs)


def convolution(op: Any, /, *args: Any) -> Any:
    """Its results have their channels last if the input or the weight does."""
    operands, index = list(args), CONVOLUTIONS[op]
    channels_last = False
    for position in (index, index + 1):
        operands[position] = ir.ExternKernel.realize_input(operands[position])
        layout = ir.as_storage_and_layout(operands[position])[1]
        hints = (
            tuple(map(V.graph.sizevars.optimization_hint, part))
            for part in (layout.size, layout.stride)
        )
        channels_last |= has_channels_last_strides(*hints)
    source = operands[index]
    channels_last &= convolution_keeps_format(len(source.get_size()), source.get_dtype())
    results = lowerings.eager(op, *operands)
    for result in results[:2] if isinstance(results, list | tuple) else [results]:
        if result is not None and channels_last:
            buffer, sizes = result.data.data, tuple(result.get_size())
            strides = strides_for(sizes, channels_last=True)
            buffer.layout = ir.FixedLayout(buffer.get_device(), buffer.get_dtype(), sizes, strides)
    return results
