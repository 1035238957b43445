"""Conditions that are checked on the device, by the mechanism of the bounds checks."""

from torch import Tensor

from custom_backend.dtypes import UINT8
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.indexing.indices import run_bounds_check
from torch_custom._device.memory import view_of
from torch_custom._dispatch.registration import kernel


def require_none(op: str, broken: Tensor, exception: type[Exception], text: str) -> None:
    """Raise, as a bounds check would, if any element of the bool tensor is set."""
    flags = view_of(broken).typed(UINT8)
    error_spec = ErrorSpec(exception, text.replace("{", "{{").replace("}", "}}"), "")
    with flags.device.lock, CheckedOp(flags.device, op) as check:
        run_bounds_check(check, BoundsCheck(flags, 0, 1, error_spec))


@kernel("_assert_async", "_assert_async.msg")
def assert_async(
    self: Tensor, assert_msg: str = "Expected Tensor with single nonzero value, but got zero"
) -> None:
    if self.numel() != 1:
        raise RuntimeError(f"Boolean value of Tensor with {self.numel()} values is ambiguous")
    require_none("_assert_async", self.logical_not(), RuntimeError, assert_msg)
