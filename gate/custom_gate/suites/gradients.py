"""The gradient of every differentiable OpInfo sample, for a fixed random cotangent."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from custom_gate.comparing.operands import Operands, tensors_in
from custom_gate.suite import Case, Unit
from custom_gate.suites import _ties
from custom_gate.suites._database import OpInfo, Sample, call, case_of, make_units, samples


def units() -> Iterator[Unit]:
    return make_units(_cases, dtypes_of, usual=(torch.float32, torch.complex64))


def dtypes_of(op: OpInfo) -> set[torch.dtype]:
    supported = op.supported_backward_dtypes("cpu") if op.supports_autograd else ()
    return {dtype for dtype in supported if dtype.is_floating_point or dtype.is_complex}


def _cases(op: OpInfo, dtype: torch.dtype) -> Iterator[Case]:
    return (gradient_case(op, sample, op) for sample in samples(op, dtype, requires_grad=True))


def gradient_case(op: OpInfo, sample: Sample, function: Callable[..., Any]) -> Case:
    case = case_of(op, sample, partial(_results, call(op, function), sample))
    results = case.function(*Operands(case.arguments, torch.device("cpu")).arguments)
    # They are inputs of the backward pass, so the tolerance must know them as such.
    cotangents = [_cotangent(result) for result in results if result.requires_grad]
    return replace(
        case,
        function=partial(_gradients, op, case),
        arguments=(cotangents, *case.arguments),
        residuals=None,
    )


def _results(function: Callable[..., Any], sample: Sample, *arguments: Any) -> list[Tensor]:
    return tensors_in(sample.output_process_fn_grad(function(*arguments)))


def _gradients(op: OpInfo, forward: Case, cotangents: list[Tensor], *arguments: Any) -> Any:
    results = forward.function(*arguments)
    outputs = [result for result in results if result.requires_grad]
    inputs = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad]
    if not (inputs and outputs):
        return results
    gradients = torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)
    first, args, kwargs = arguments
    dim = _ties.open_dim(op.name, args, kwargs)
    return gradients if dim is None else _ties.ordered_among_equals(gradients[0], first, dim)


def _cotangent(output: Tensor) -> Tensor:
    """Sixteenths, which every float type holds exactly."""
    generator = torch.Generator().manual_seed(torch.initial_seed())
    real, imaginary = torch.randint(-32, 33, (2, *output.shape), generator=generator) / 16
    values = torch.complex(real, imaginary) if output.is_complex() else real
    return values.to(output.dtype)
