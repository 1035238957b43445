"""Where versions or builds of PyTorch differ, asks the installed CPU, with made-up values."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from custom_backend.kernels import library


def _filled(value: float) -> Tensor:
    return torch.full((1,), value, dtype=torch.float32, device="cpu")


def install() -> None:
    def code_of(value: float, dtype: torch.dtype) -> int:
        return int(_filled(value).to(dtype).view(torch.uint8))

    library.conventions.update(
        E4M3_OVERFLOW=code_of(1000, torch.float8_e4m3fn),  # the largest value, or NaN
        E8M0_LEAST_HALFWAY=0x400001 if code_of(1.25 * 2**-127, torch.float8_e8m0fnu) else 0x600000,
    )


def dtype_refusal(text: str, like: Callable[..., object], *dtypes: torch.dtype) -> Exception:
    """`text`, as the exception that the CPU's `like` raises for tensors of those dtypes."""
    try:
        like(*(_filled(1).to(dtype) for dtype in dtypes))
    except (RuntimeError, TypeError, ValueError) as error:
        return type(error)(text)
    return NotImplementedError(text)


@cache
def refuses_overlapping_extremes() -> bool:
    both = _filled(0)[0]
    try:
        torch.aminmax(_filled(1), out=(both, both))
    except ValueError:
        return True
    return False


@cache
def rounds_qint_before_adding() -> bool:
    """Whether a tie goes to an even multiple of the scale, rather than to an even code."""
    with warnings.catch_warnings(action="ignore"):  # these tensors are deprecated
        return int(torch.quantize_per_tensor(_filled(0.5), 1.0, 1, torch.qint32).int_repr()) == 1
