"""torchvision's ops beside its own CPU kernels, with new sizes in every call. It needs torchvision."""

from functools import partial

import torch
from torchvision import ops

import harness
from changing import compare, size_near, with_backward

STRIDE = 8  # of the feature map, in pixels of the image


def boxes_in(count, height, width):
    corners = torch.rand(count, 2) * torch.tensor([width, height]) * 0.8
    return torch.cat([corners, corners + 16 + torch.rand(count, 2) * min(height, width) / 3], 1)


def detections(scale):
    count = size_near(3000 * scale)
    return boxes_in(count, 600, 800), torch.rand(count), torch.randint(20, (count,))


def regions(scale):
    height, width, count = size_near(50), size_near(70), size_near(200 * scale)
    boxes = boxes_in(count, STRIDE * height, STRIDE * width)
    return torch.randn(2, 128, height, width), torch.cat([torch.randint(2, (count, 1)), boxes], 1)


def deformations(scale):
    size = size_near(40 * scale**0.5), size_near(50 * scale**0.5)
    shapes = [(2, 64, *size), (2, 18, *size), (64, 64, 3, 3), (2, 9, *size)]
    return [torch.randn(shape) for shape in shapes]


def deform(x, offset, weight, mask):
    return ops.deform_conv2d(x, offset, weight, padding=1, mask=mask)


align = partial(ops.roi_align, output_size=7, spatial_scale=1 / STRIDE, aligned=True)
pool = partial(ops.roi_pool, output_size=7, spatial_scale=1 / STRIDE)
CASES = {
    "nms": (detections, lambda boxes, scores, _: ops.nms(boxes, scores, 0.5)),
    "batched_nms": (detections, partial(ops.batched_nms, iou_threshold=0.5)),
    "roi_align": (regions, partial(align, sampling_ratio=2)),
    "roi_align, adaptive, both passes": (regions, with_backward(align)),
    "roi_pool": (regions, pool),
    "roi_pool, both passes": (regions, with_backward(pool)),
    "deform_conv2d": (deformations, deform),
    "deform_conv2d, both passes": (deformations, with_backward(deform, 4)),
}


def main():
    names = harness.chosen_names(CASES, __doc__)
    harness.restart_with_warm_malloc()
    compare("vision", CASES, names)


if __name__ == "__main__":
    main()
