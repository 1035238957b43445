"""Runs float64 ops in more precision and rounds them once, which shows the CPU's own error."""

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from custom_gate.comparing.operands import map_tensors, tensors_in
from custom_gate.comparing.wide_functions import FUNCTIONS, TooLarge

_DOUBLE = (torch.float64, torch.complex128)
# Further apart than this, the two differ by convention, as at a pole, and not by rounding.
_SAME_FUNCTION = 1e-6


class WideOracle(TorchDispatchMode):
    """Ops without a wide form run as they are."""

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__.strip("_").removeprefix("special_")
        exact = _attempt(FUNCTIONS[name], op, args, kwargs) if name in FUNCTIONS else None
        result = op(*args, **kwargs)
        if exact is not None and (outputs := tensors_in(result)):
            _correct(outputs[0], exact)
        return result


def _attempt(function: Callable[..., Any], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Before the op runs, which may write to its input."""
    outputs = {argument.name for argument in op._schema.arguments if argument.is_out}
    settings = {name: value for name, value in kwargs.items() if name not in (*outputs, "dtype")}
    if any(tensor.layout != torch.strided for tensor in tensors_in((args, settings))):
        return None
    try:
        with numpy.errstate(all="ignore"):
            args, settings = map_tensors(_as_array, (args, settings))
            return numpy.asarray(function(*args, **settings))
    except (TooLarge, ArithmeticError, IndexError, TypeError, ValueError, RuntimeError):
        return None  # a form of the op that the wide one lacks, so the tolerance stays as it is


def _as_array(tensor: Tensor) -> Any:
    wide = numpy.clongdouble if tensor.is_complex() else numpy.longdouble
    return tensor.numpy(force=True).astype(wide)


def _correct(result: Tensor, exact: Any) -> None:
    if result.dtype not in _DOUBLE or exact.size != result.numel():
        return
    if result.is_conj():  # ops inside a mode do not heed that flag
        result, exact = result.conj(), exact.conj()
    rounded = torch.from_numpy(exact.astype(numpy.complex128).reshape(result.shape))
    rounded = rounded if result.is_complex() else rounded.real
    is_close = rounded.isclose(result, rtol=_SAME_FUNCTION, atol=_SAME_FUNCTION)
    result.copy_(rounded.where(is_close, result))
