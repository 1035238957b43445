"""Grouped matrix multiplication for mixture-of-experts layers: one matmul for each expert's rows."""

import torch
from torch import Tensor

from torch_custom._dispatch.placement import same_device
from torch_custom.ops.matmul.grouped_mm import check_operands
from torch_custom.ops.matmul.matmul_nt import backward_op, check_arguments
from torch_custom.quant.layers import _grouped as packed
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor

__all__ = ["matmul_nt", "matmul_nt_backward"]


def matmul_nt(
    x: Tensor, w: Tensor | ScaledTensor, ends: Tensor, *, strategy: str = "auto"
) -> Tensor:
    """`x[rows] @ w[e].T` for each expert e, whose rows of x [M, K] end at `ends[e]`.

    w is [E, N, K] and `ends` is int32. The result is [M, N]; rows after the last end are zeros.
    A ScaledTensor w has its blocks along K, and is multiplied from packed form.
    """
    return packed.matmul_nt(x, w, ends, strategy)


def matmul_nt_backward(
    x: Tensor, w: Tensor | ScaledTensor, grad: Tensor, ends: Tensor, *, strategy: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The gradients of `matmul_nt`: that of x in its dtype, and that of w in float32."""
    plain = w if isinstance(w, Tensor) else x.new_empty((), device=w.device).expand(w.shape)
    check_arguments(x, plain, ends, strategy)
    same_device(x, grad)
    check_operands(x, grad)
    if grad.shape != (len(x), w.shape[1]):
        raise RuntimeError(f"grad must have shape {[len(x), w.shape[1]]}, not {list(grad.shape)}.")
    with torch.no_grad():
        dx, dw = backward_op(x, plain, grad, ends, strategy, [w is plain, True])
        if isinstance(w, ScaledTensor):  # whose values dw does not depend on
            dx = packed.multiply(grad, w, ends, strategy, as_stored=True)
    return dx, dw
