"""torchvision's ops from their definitions, in plain PyTorch, and their schemas where it is not installed."""

import importlib.util
import itertools
import math
from functools import cache

import torch
from torch.nn import functional

from torch_custom._patches import torchvision as patch

_BINS = "Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"
_MAP = "SymInt batch_size, SymInt channels, SymInt height, SymInt width"
_DEFORM = (
    "Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, SymInt stride_w, "
    "SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, SymInt groups, SymInt offset_groups, "
    "bool use_mask"
)
_SCHEMAS = [
    "nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    f"roi_align(Tensor input, {_BINS}, int sampling_ratio, bool aligned) -> Tensor",
    f"_roi_align_backward(Tensor grad, {_BINS}, {_MAP}, int sampling_ratio, bool aligned) -> Tensor",
    f"roi_pool(Tensor input, {_BINS}) -> (Tensor, Tensor)",
    f"_roi_pool_backward(Tensor grad, {_BINS.replace('rois', 'rois, Tensor argmax')}, {_MAP}) -> Tensor",
    f"deform_conv2d({_DEFORM}) -> Tensor",
    f"_deform_conv2d_backward(Tensor grad, {_DEFORM}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
]
ops = torch.ops.torchvision


@cache
def install():
    """No build of torchvision fits the CPU's torch. So this defines its ops, with the reference on the CPU."""
    if importlib.util.find_spec("torchvision"):
        return importlib.import_module("torchvision")
    library = torch.library.Library("torchvision", "DEF")
    for schema in _SCHEMAS:
        library.define(schema)
    for function in (nms, roi_align, roi_pool, deform_conv2d):
        library.impl(function.__name__, function, "AutogradCPU")
    for name in _BACKWARD:
        library.impl(
            name, lambda *given, name=name: _OnDevice.apply(name, *given), "AutogradPrivateUse1"
        )
    patch.register()
    return library


_BACKWARD = {
    "roi_align": lambda grad, _, x, *rest: [
        ops._roi_align_backward(grad, *rest[:4], *x.shape, *rest[4:])
    ],
    "roi_pool": lambda grad, out, x, rois, *rest: [
        ops._roi_pool_backward(grad, rois, out[1], *rest, *x.shape)
    ],
    "deform_conv2d": lambda grad, _, *given: ops._deform_conv2d_backward(grad, *given),
}


class _OnDevice(torch.autograd.Function):
    @staticmethod
    def forward(context, name, *given):
        with torch._C._AutoDispatchBelowAutograd():
            out = getattr(ops, name)(*given)
        context.call = name, out if name == "roi_pool" else None, given
        return out

    @staticmethod
    def backward(context, grad, *_):
        name, out, given = context.call
        found = _BACKWARD[name](grad, out, *given)
        return None, *found, *[None] * (len(given) - len(found))


def nms(boxes, scores, threshold):
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    for n in scores.argsort(descending=True, stable=True).tolist():
        sides = boxes[kept, 2:].minimum(boxes[n, 2:]) - boxes[kept, :2].maximum(boxes[n, :2])
        shared = sides.clamp(min=0).prod(1)
        if not ((shared / (areas[kept] + areas[n] - shared)).double() > threshold).any():
            kept.append(n)
    return torch.tensor(kept, dtype=torch.int64)


def _tents(places, size):
    """The weight of each pixel at each place."""
    return (1 - (places[..., None] - torch.arange(size)).abs()).clamp(min=0)


def roi_align(x, rois, scale, height, width, ratio, aligned):
    def averages(low, high, bins, size):
        start, length = low * scale - aligned / 2, (high - low) * scale
        step = (length if aligned else max(length, 1)) / bins
        samples = ratio if ratio > 0 else max(math.ceil(step), 0)
        places = start + step * (
            torch.arange(bins)[:, None] + (torch.arange(samples).double() + 0.5) / samples
        )
        weights = (
            _tents(places.clamp(0, size - 1), size) * ((places >= -1) & (places <= size))[..., None]
        )
        return (weights.sum(1) / max(samples, 1)).to(x.dtype)

    pooled = [
        averages(y1, y2, height, x.shape[2]) @ x[int(image)] @ averages(x1, x2, width, x.shape[3]).T
        for image, x1, y1, x2, y2 in rois.tolist()
    ]
    return torch.stack(pooled) if pooled else x[:0, :, :1, :1].expand(-1, -1, height, width)


def roi_pool(x, rois, scale, height, width):
    def spans(low, high, bins, size):
        step = rois.new_tensor(max(high - low + 1, 1)) / bins
        edges = [(math.floor(n * step), math.ceil((n + 1) * step)) for n in range(bins)]
        return enumerate(slice(*(min(max(low + edge, 0), size) for edge in pair)) for pair in edges)

    pooled = x.new_zeros(len(rois), x.shape[1], height, width)
    winners = torch.full(pooled.shape, -1, dtype=torch.int32)
    places = torch.arange(x.shape[2] * x.shape[3]).view(x.shape[2:])
    corners = rois[:, 1:] * scale
    for n, (x1, y1, x2, y2) in enumerate((corners + corners.sign() / 2).long().tolist()):
        bins = itertools.product(
            spans(y1, y2, height, x.shape[2]), spans(x1, x2, width, x.shape[3])
        )
        for (i, rows), (j, columns) in bins:
            if places[rows, columns].numel():
                pooled[n, :, i, j], at = x[int(rois[n, 0]), :, rows, columns].flatten(1).max(1)
                winners[n, :, i, j] = places[rows, columns].flatten()[at]
    return pooled, winners


def deform_conv2d(x, weight, offset, mask, bias, *settings):
    *pairs, groups, offset_groups, use_mask = settings
    (count, channels, *size), filter, out_size = x.shape, weight.shape[2:], offset.shape[2:]
    offset = offset.view(count, offset_groups, *filter, 2, *out_size)
    grid = torch.meshgrid(*map(torch.arange, (*filter, *out_size)), indexing="ij")
    rows, columns = (
        _tents(
            grid[2 + n] * pairs[n] - pairs[2 + n] + grid[n] * pairs[4 + n] + offset[..., n, :, :],
            size[n],
        )
        for n in (0, 1)
    )
    sampled = torch.einsum(
        "ngijpqh,ngijpqw,ngchw->ngcijpq", rows, columns, x.unflatten(1, (offset_groups, -1))
    )
    if use_mask:
        sampled = sampled * mask.view(count, offset_groups, 1, *filter, *out_size)
    taps = sampled.reshape(count, channels * math.prod(filter), *out_size)
    return functional.conv2d(taps, weight.flatten(1)[..., None, None], bias, groups=groups)
