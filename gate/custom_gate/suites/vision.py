"""torchvision's detection ops and their gradients, where it is installed."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from custom_gate.suite import Case, Unit


def units() -> Iterator[Unit]:
    if not find_spec("torchvision"):
        return
    try:
        ops = import_module("torchvision.ops")
    except (ImportError, RuntimeError):  # it was built for another torch
        return
    makers: dict[str, Callable[[Any, torch.dtype], Iterator[Case]]] = {
        "nms": _nms_cases,
        "roi_align": partial(_pooling_cases, [{}, {"sampling_ratio": 2, "aligned": True}]),
        "roi_pool": partial(_pooling_cases, [{}]),
        "deform_conv2d": _deform_cases,
    }
    for name, make in makers.items():
        for dtype in (torch.float32, torch.float64):
            yield Unit(
                f"torchvision.{name}",
                dtype,
                "torchvision",
                partial(make, getattr(ops, name), dtype),
            )


def _boxes(count: int, size: float, dtype: torch.dtype) -> Tensor:
    """Some reach past the edges."""
    corners = size * (1.2 * torch.rand(count, 2, dtype=dtype) - 0.2)
    return torch.cat([corners, corners + size / 2 * torch.rand(count, 2, dtype=dtype)], 1)


def _both_passes(
    function: Callable[..., Tensor], learned: int, *tensors: Tensor
) -> tuple[Tensor, ...]:
    leaves = [tensor.requires_grad_() for tensor in tensors[:learned]]
    result = function(*tensors)
    grad = torch.arange(result.numel(), device=result.device).view(result.shape) % 5 + 1
    return result, *torch.autograd.grad(result, leaves, grad.to(result.dtype))


def _nms_cases(nms: Any, dtype: torch.dtype) -> Iterator[Case]:
    for count in (0, 1, 100, 3000):
        scores = torch.rand(count, dtype=dtype).round(decimals=2)
        for threshold in (0.1, 0.7):
            yield Case(nms, (_boxes(count, 200, dtype), scores, threshold))


def _pooling_cases(
    all_options: list[dict[str, Any]], pool: Any, dtype: torch.dtype
) -> Iterator[Case]:
    for count, channels, size in ((0, 2, 5), (3, 5, 40), (60, 130, 12)):
        rois = torch.cat([torch.randint(2, (count, 1)), _boxes(count, 4 * size, dtype)], 1)
        for options in all_options:
            function = partial(pool, output_size=(3, 4), spatial_scale=0.25, **options)
            features = torch.randn(2, channels, size, size + 1, dtype=dtype)
            yield Case(partial(_both_passes, function, 1), (features, rois))


def _deform_cases(convolve: Any, dtype: torch.dtype) -> Iterator[Case]:
    def strided(x: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, *mask: Tensor) -> Tensor:
        return convolve(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), *mask)

    for channels, groups, offset_groups in ((3, 1, 1), (12, 2, 3), (70, 1, 2)):
        shapes = [
            (2, channels, 7, 8),
            (2, 12 * offset_groups, 4, 6),
            (4, channels // groups, 3, 2),
            (4,),
        ]
        for given in (shapes, [*shapes, (2, 6 * offset_groups, 4, 6)]):
            operands = tuple(torch.randn(shape, dtype=dtype) for shape in given)
            yield Case(partial(_both_passes, strided, len(given)), operands)
