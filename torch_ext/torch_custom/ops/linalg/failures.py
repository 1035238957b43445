"""Turns a factorisation's `info` into the CPU's exception, by the mechanism of the bounds checks."""

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.indexing.indices import run_bounds_check
from torch_custom._device.memory import view_of
from torch_custom._dispatch.registration import kernel

# By a part of the op's name. The first that fits applies.
_CAUSES = {
    "inv": "The diagonal element {value} is zero, the inversion could not be completed because "
    "the input matrix is singular.",
    "solve": "The solver failed because the input matrix is singular.",
    "cholesky": "The factorization could not be completed because the input is not positive-definite "
    "(the leading minor of order {value} is not positive-definite).",
    "lstsq": "The least squares solution could not be computed because the input matrix does not "
    "have full rank (error code: {value}).",
    "lu_factor": "U[{value},{value}] is zero and using it on lu_solve would result in a division by "
    "zero. If you still want to perform the factorization, consider calling linalg.lu(A, pivot) or "
    "linalg.lu_factor_ex(A, pivot)",
    "ldl_factor": "D[{value},{value}] is zero or NaN, so the input matrix is singular or not finite.",
}
_NOT_FINITE = (
    "The algorithm failed to converge because the input matrix contained non-finite values."
)
_NOT_CONVERGED = "The algorithm failed to converge because the input matrix is ill-conditioned."
_HAS_INFINITY, _HAS_NAN = -1, 1  # as in scaling.cl


def require_within(name: str, *all_bounds: BoundsCheck) -> None:
    """One download for them all. The earliest failure is reported."""
    device = all_bounds[0].values.device
    with device.lock, CheckedOp(device, name) as check:
        for bounds in all_bounds:
            run_bounds_check(check, bounds)


def _info_bounds(
    name: str, info: Tensor, allowed: range, error: type[Exception], cause: str
) -> BoundsCheck:
    element = "(Batch element {position}): " if info.dim() else ""
    error_spec = ErrorSpec(error, f"{name}: {element}{cause}", "")
    return BoundsCheck(view_of(info), allowed.start, allowed.stop, error_spec)


@kernel("_linalg_check_errors")
def check_errors(info: Tensor, api_name: str, *, is_matrix: bool = False) -> None:
    if info.dtype != torch.int32:
        raise RuntimeError(f"{api_name}: info must be int32, not {info.dtype}")
    cause = next(
        (_CAUSES[fragment] for fragment in _CAUSES if fragment in api_name), "Error code {value}."
    )
    error = RuntimeError if "_factor" in api_name else LinAlgError
    name = api_name.replace("{", "{{").replace("}", "}}")
    info = info.reshape(()) if is_matrix and info.numel() == 1 else info
    require_within(name, _info_bounds(name, info, range(1), error, cause))


def check_iteration(name: str, info: Tensor, refused: str = "nan") -> None:
    """`refused` is "nan", "non-finite" or nothing. Otherwise such a matrix has results of NaN."""
    finished = range(_HAS_INFINITY, _HAS_NAN + 1)
    all_bounds = [_info_bounds(name, info, finished, LinAlgError, _NOT_CONVERGED)]
    if refused == "nan":
        all_bounds.append(_info_bounds(name, info, finished[:-1], LinAlgError, _NOT_FINITE))
    elif refused:
        cause = "input tensor should not contain infs or NaNs."
        all_bounds.append(_info_bounds(name, info, range(1), RuntimeError, cause))
    require_within(name, *all_bounds)


def check_diagonal(name: str, triangle: Tensor, spared: Tensor | None = None) -> None:
    """Refuse a zero on it, unless that matrix is `spared`."""
    if triangle.numel():
        has_zero, first = (triangle.diagonal(0, -2, -1) == 0).max(-1)
        has_zero = has_zero if spared is None else has_zero & ~spared
        check_errors(((first + 1) * has_zero).int(), name)
