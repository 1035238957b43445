"""The windows and output shapes of pooling. PyTorch makes the 1-D forms from the 2-D."""

from collections.abc import Sequence

from torch import Tensor

from custom_backend.kernels.resampling.max_pool import Window
from custom_backend.view import Ints
from torch_custom.ops.resampling._spatial import check_planes, per_axis

Sizes = Sequence[int]


def sliding_windows(
    op: str, axes: int, self: Tensor, extent: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes,
    ceil_mode: bool,
) -> tuple[list[Window], Ints]:  # fmt: skip
    """The checked windows, and the shape of the output."""
    windows = list(
        map(
            Window,
            per_axis(op, "kernel_size", extent, axes, 1),
            per_axis(op, "stride", stride or extent, axes, 1),
            per_axis(op, "padding", padding, axes, 0),
            per_axis(op, "dilation", dilation, axes, 1),
        )
    )
    check_planes(op, self, axes)
    for window in windows:
        if window.padding > window.extent // 2:
            raise RuntimeError(
                "pad should be at most half of effective kernel size, but got "
                f"pad={window.padding}, kernel_size={window.extent} and dilation={window.dilation}"
            )
    pairs = zip(windows, self.shape[-axes:], strict=True)
    shape = (*self.shape[:-axes], *(window.places(size, ceil_mode) for window, size in pairs))
    if min(shape[-axes:]) < 1:
        given, found = ("x".join(map(str, sizes[-axes - 1 :])) for sizes in (self.shape, shape))
        raise RuntimeError(
            f"Given input size: ({given}). Calculated output size: ({found}). Output size is too small"
        )
    return windows, shape


def adaptive_shape(op: str, axes: int, self: Tensor, output_size: Sizes) -> Ints:
    if self.dim() not in (axes + 1, axes + 2) or 0 in self.shape[-axes:]:
        check_planes(op, self, axes)
    if len(output_size) != axes or min(output_size) < 0:
        raise RuntimeError(
            f"{op}: output_size must be {axes} sizes that are not negative, but got {list(output_size)}"
        )
    return (*self.shape[:-axes], *output_size)


def check_adaptive_gradient(op: str, gradient: Tensor) -> None:
    if 0 in gradient.shape[1:]:
        raise RuntimeError(
            f"{op}: Expected grad_output to have non-zero size for non-batch dimensions, but got "
            f"{list(gradient.shape)}"
        )
