"""Rules for network layers: convolution, pooling, resampling, normalisation, attention and losses."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from custom_gate.suites._database import Sample
from custom_gate.suites.large.rules import (
    IMAGES,
    LARGE,
    SHORT_ROWS,
    SQUARE,
    Make,
    calls,
    channels_last,
    indices,
    mask,
    rule,
    sample,
    strided,
)

_FEATURE_MAPS = {1: (8, 48, 2111), 2: IMAGES, 3: (2, 48, 19, 21, 23)}
_CHANNELS = IMAGES[1]


def _spatial_dims(make: Make) -> int:
    name = make.op.full_name
    if "3d" in name or name.endswith("trilinear"):
        return 3
    return 1 if "1d" in name or name.endswith(".linear") else 2


def _feature_maps(make: Make) -> Iterator[Tensor]:
    dims = _spatial_dims(make)
    yield make(*_FEATURE_MAPS[dims])
    if dims > 1:
        yield channels_last(make(*_FEATURE_MAPS[dims]))


@rule("F.conv1d F.conv2d F.conv3d")
def _convolution(make: Make) -> Iterator[Sample]:
    dims = _spatial_dims(make)
    for x in _feature_maps(make):
        yield sample(x, make(32, _CHANNELS, *[3] * dims), make(32), padding=1)
    maps = _FEATURE_MAPS[dims]
    yield sample(make(*maps), make(96, _CHANNELS, *[1] * dims))
    yield sample(make(*maps), make(_CHANNELS, 1, *[3] * dims), padding=1, groups=_CHANNELS)
    yield sample(make(4, 3, *[size * 2 for size in maps[2:]]), make(32, 3, *[5] * dims), stride=2)


@rule("F.conv_transpose1d F.conv_transpose2d F.conv_transpose3d")
def _transposed_convolution(make: Make) -> Iterator[Sample]:
    for x in _feature_maps(make):
        yield sample(x, make(_CHANNELS, 8, *[4] * (x.dim() - 2)), make(8), stride=2, padding=1)


@rule(
    """F.avg_pool1d F.avg_pool2d F.avg_pool3d F.max_pool1d F.max_pool2d F.max_pool3d
    max_pool2d_with_indices_backward"""
)
def _pooling(make: Make) -> Iterator[Sample]:
    needed: dict[str, Any] = {}
    if make.op.name.endswith("backward"):
        needed = {"dilation": 1, "ceil_mode": False, "return_indices": True}
    for x in _feature_maps(make):
        yield sample(x, kernel_size=3, stride=2, padding=1, **needed)
    x = make(*_FEATURE_MAPS[_spatial_dims(make)])
    yield sample(x, kernel_size=2, stride=2, padding=0, **needed)


@rule(" ".join(f"F.adaptive_{kind}_pool{dims}d" for kind in ("avg", "max") for dims in (1, 2, 3)))
def _adaptive_pooling(make: Make) -> Iterator[Sample]:
    for size in (1, 7):
        for x in _feature_maps(make):
            yield sample(x, size)


@rule("F.fractional_max_pool2d F.fractional_max_pool3d")
def _fractional_pooling(make: Make) -> Iterator[Sample]:
    for x in _feature_maps(make):
        draws = make.constant(*x.shape[:2], x.dim() - 2, low=0, high=1)
        yield sample(x, 2, output_ratio=(0.6,) * (x.dim() - 2), _random_samples=draws)


@rule("F.max_unpool1d F.max_unpool2d F.max_unpool3d")
def _unpooling(make: Make) -> Iterator[Sample]:
    for x in _feature_maps(make):
        pooled, places = getattr(F, f"max_pool{x.dim() - 2}d")(x.float(), 2, return_indices=True)
        yield sample(make.leaf(pooled), places, 2, output_size=x.shape[2:])


@rule("F.interpolate F.upsample_bilinear F.upsample_nearest")
def _resizing(make: Make) -> Iterator[Sample]:
    mode = {"mode": make.op.variant_test_name} if make.op.variant_test_name else {}
    for x in _feature_maps(make):
        yield sample(x, scale_factor=2 if x.dim() < 5 else 1.3, **mode)
    yield sample(make(*_FEATURE_MAPS[_spatial_dims(make)]), size=17, **mode)


@rule("F.grid_sample grid_sampler_2d grid_sampler_3d")
def _grid_sampling(make: Make) -> Iterator[Sample]:
    settings = (0, 0, False) if make.op.name.startswith("grid") else ("bilinear", "zeros", False)
    for x in _feature_maps(make):
        if make.dtype.itemsize == 2 and not x.is_contiguous():
            continue  # the CPU is no oracle: it gives NaNs there, which vary from run to run
        grid = make(len(x), *x.shape[2:], x.dim() - 2, low=-1.1, high=1.1)
        yield sample(x, grid, *settings)


@rule("F.layer_norm F.rms_norm native_layer_norm")
def _row_norm(make: Make) -> Iterator[Sample]:
    for x in (make(*LARGE), make(*SHORT_ROWS), strided(make(13_001, 64))):
        width = x.shape[-1]
        bias = [] if make.op.name.endswith("rms_norm") else [make(width)]
        yield sample(x, (width,), make(width), *bias, eps=1e-5)


@rule(
    """F.batch_norm F.instance_norm F.group_norm native_batch_norm _native_batch_norm_legit
    _batch_norm_with_update"""
)
def _channel_norm(make: Make) -> Iterator[Sample]:
    name = make.op.name.removeprefix("nn.functional.")
    rows = [make(20_011, _CHANNELS)] if "batch" in name else []
    for x in (*_feature_maps(make), *rows):
        affine = make(_CHANNELS), make(_CHANNELS)
        running = make.constant(_CHANNELS), make.constant(_CHANNELS, low=0.5, high=2)
        if name == "group_norm":
            yield sample(x, 8, *affine)
        elif name == "_batch_norm_with_update":
            yield sample(x, *affine, *running, 0.1, 1e-5)
        elif "native" in name:
            yield sample(x, *affine, *running, True, 0.1, 1e-5)
        else:
            yield sample(x, *running, *affine, True)
        if name == "batch_norm":
            yield sample(x, *running, *affine, False)


@rule("F.scaled_dot_product_attention")
def _attention(make: Make) -> Iterator[Sample]:
    def heads(batch: int, queries: int, keys: int, width: int) -> list[Tensor]:
        """As a projection leaves them, with the heads side by side."""
        return [make(batch, n, 8, width).transpose(1, 2) for n in (queries, keys, keys)]

    yield sample(*heads(2, 509, 509, 64), is_causal=True)
    yield sample(*heads(32, 47, 47, 32), attn_mask=mask(32, 1, 1, 47, share=0.9))
    yield sample(*heads(2, 1, 2003, 64))


@rule("F.multi_head_attention_forward")
def _attention_layer(make: Make) -> Iterator[Sample]:
    def weight(*shape: int) -> Tensor:
        return make(*shape, low=-0.1, high=0.1)

    x = make(127, 8, 256)
    inward, outward = (weight(768, 256), weight(768)), (weight(256, 256), weight(256))
    yield sample(x, x, x, 256, 4, *inward, None, None, False, 0.0, *outward)


@rule("F.cross_entropy F.nll_loss F.multi_margin_loss")
def _classification(make: Make) -> Iterator[Sample]:
    for rows, classes in (LARGE, SHORT_ROWS, (31, 32_003)):
        yield sample(make(rows, classes), indices(classes, rows))
    if "margin" not in make.op.name:
        labels = indices(_CHANNELS, IMAGES[0], *IMAGES[2:])
        yield sample(make(*IMAGES), labels, make.constant(_CHANNELS).abs())


@rule("F.multilabel_margin_loss")
def _several_labels(make: Make) -> Iterator[Sample]:
    labels = torch.rand(5003, 101).argsort(1)
    labels[:, 5:] = -1
    yield sample(make(5003, 101), labels)


@rule("F.ctc_loss")
def _ctc(make: Make) -> Iterator[Sample]:
    scores = make.leaf(make.constant(301, 32, 61).log_softmax(2))
    yield sample(scores, indices(60, 32, 40) + 1, indices(100, 32) + 200, indices(20, 32) + 20)


def _rows(make: Make, count: int) -> list[list[Tensor]]:
    return [[make(*shape) for _ in range(count)] for shape in (SQUARE, SHORT_ROWS)]


calls(
    {
        "native_group_norm": lambda make: [
            sample(make(*IMAGES), make(48), make(48), 8, 48, IMAGES[2] * IMAGES[3], 8, 1e-5)
        ],
        "F.local_response_norm": lambda make: [
            sample(make(*_FEATURE_MAPS[1]), 5),
            *(
                [] if make.dtype == torch.bfloat16 else [sample(make(*IMAGES), 5)]
            ),  # the CPU refuses it
        ],
        "F.unfold": lambda make: [sample(x[:2], 3, padding=1) for x in _feature_maps(make)],
        "_upsample_bilinear2d_aa": lambda make: [
            sample(x, output_size=(17, 19), align_corners=False) for x in _feature_maps(make)
        ],
        "F.glu": lambda make: [sample(make(2203, 1022)), sample(channels_last(make(*IMAGES)), 1)],
        "F.linear_cross_entropy": lambda make: [
            sample(make(509, 128), make(2003, 128), indices(2003, 509))
        ],
        "F.triplet_margin_loss F.triplet_margin_with_distance_loss": lambda make: [
            sample(*rows) for rows in _rows(make, 3)
        ],
        "F.pairwise_distance": lambda make: [sample(*rows) for rows in _rows(make, 2)],
        "F.cosine_embedding_loss": lambda make: [
            sample(x, y, (indices(2, len(x)) * 2 - 1).to(make.dtype)) for x, y in _rows(make, 2)
        ],
    }
)
