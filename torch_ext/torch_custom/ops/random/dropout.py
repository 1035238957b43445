"""Layers that are random in training: dropout and the randomised leaky ReLU."""

import torch
from torch import Generator, Tensor

from custom_backend.kernels.random.draw import SamplerSpec
from torch_custom._dispatch.outputs import output
from torch_custom._dispatch.placement import same_device, writable
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import FLOATS, require_dtype
from torch_custom.ops.pointwise._elementwise import PointwiseSpec, compute
from torch_custom.ops.random._draws import fill_random, probability_threshold, require

# A product and not a choice, so that NaN stays NaN where it is dropped, as on the CPU.
_DROPOUT = SamplerSpec("word", "a * (x < b ? c : 0)", aux="x < b")
_DROPOUT_BACKWARD = PointwiseSpec("a * (b ? c : (Value)0)", "float", inputs="a b:boolean c:wide")
_SLOPE = "(a <= 0 ? STORED(b + x * c) : 1)"
_RRELU = SamplerSpec("uniform", f"a * {_SLOPE}", aux=_SLOPE)


@kernel("native_dropout")
def native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if not input.numel():
        return input, torch.empty_like(input)
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    require(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got {p:g}")
    if not input.is_complex():
        require(
            input.dtype in FLOATS,
            "result type Float can't be cast to the desired output type "
            + checks.type_name(input.dtype),
        )
    result, mask = torch.empty_like(input), torch.empty_like(input, dtype=torch.bool)
    scale = 1 / (1 - p) if p < 1 else 0
    return fill_random(
        result, _DROPOUT, None, input, probability_threshold(1 - p), scale, aux=mask
    ), mask


@kernel("native_dropout_backward")
def native_dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    if mask.dtype == torch.bool and grad_output.dtype in FLOATS:
        operands = (grad_output, mask, scale)
        return compute("native_dropout_backward", _DROPOUT_BACKWARD, operands, None)
    return grad_output * mask * scale


@kernel("rrelu_with_noise", "rrelu_with_noise.out", in_place=("rrelu_with_noise_",))
def rrelu_with_noise(
    self: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Generator | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    device = same_device(self, noise, out)
    require(
        noise.shape == self.shape,
        f"noise tensor shape must match self tensor shape. Got self.shape = {list(self.shape)} "
        f"noise.shape = {list(noise.shape)}",
    )
    if not training:
        out = self.new_empty(self.shape) if out is None else out
        return torch.ops.aten.leaky_relu.out(self, (lower + upper) / 2, out=out)
    require_dtype("rrelu_with_noise", self.dtype, FLOATS)
    require(lower <= upper, "Lower bound should be less than or equal to the upper bound")
    for tensor in (noise, self if out is None else out):
        found, expected = checks.type_name(tensor.dtype), checks.type_name(self.dtype)
        require(found == expected, f"expected scalar type {expected} but found {found}")
    out = output(out, tuple(self.shape), self.dtype, device)
    writable(noise, out)
    return fill_random(out, _RRELU, generator, self, lower, upper - lower, aux=noise)
