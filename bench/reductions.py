"""Reductions, norms, scans and sorts at the shapes that models use, against PyTorch's CPU."""

from functools import partial

import torch
from torch.nn import functional

import harness
import torch_custom  # noqa: F401
from tables import SPEED, TEXT, WHOLE, Table

aten = torch.ops.aten
ROUNDS = 5
ELEMENTS_PER_ROUND = 4_000_000
MOST_CALLS = 200


def normal(*shape, dtype=torch.float32):
    return partial(torch.randn, shape, dtype=dtype)


def ids(limit, *shape):
    return partial(torch.randint, limit, shape)


def layer_norm(x, weight):
    return functional.layer_norm(x, weight.shape, weight, weight)


def layer_norm_backward(x, moments, weight):
    return aten.native_layer_norm_backward(
        x, x, weight.shape, moments, moments, weight, weight, [True] * 3
    )


def log_softmax_backward(x):
    return aten._log_softmax_backward_data(x, x, 1, x.dtype)


def nll_loss_backward(x, target, scalar):
    return aten.nll_loss_backward(scalar, x, target, None, 1, -100, scalar)


CASES = [
    ("layer_norm 2240x384", layer_norm, normal(2240, 384), normal(384)),
    (
        "layer_norm 2240x384 bfloat16",
        layer_norm,
        normal(2240, 384, dtype=torch.bfloat16),
        normal(384),
    ),
    ("layer_norm 1x768", layer_norm, normal(1, 768), normal(768)),
    (
        "layer_norm backward 128x768",
        layer_norm_backward,
        normal(128, 768),
        normal(128, 1),
        normal(768),
    ),
    (
        "rms_norm 2048x1024",
        lambda x, w: functional.rms_norm(x, w.shape, w),
        normal(2048, 1024),
        normal(1024),
    ),
    (
        "group_norm 8x128x32x32",
        lambda x, w: functional.group_norm(x, 32, w, w),
        normal(8, 128, 32, 32),
        normal(128),
    ),
    ("log_softmax 128x50257", lambda x: x.log_softmax(1), normal(128, 50257)),
    ("log_softmax backward 128x50257", log_softmax_backward, normal(128, 50257)),
    ("log_softmax 60000x16", lambda x: x.log_softmax(1), normal(60000, 16)),
    ("log_softmax backward 60000x16", log_softmax_backward, normal(60000, 16)),
    ("softmax 1024x8", lambda x: x.softmax(1), normal(1024, 8)),
    ("softmax 8x21x128x128 dim 1", lambda x: x.softmax(1), normal(8, 21, 128, 128)),
    ("nll_loss 60000x16", functional.nll_loss, normal(60000, 16), ids(16, 60000)),
    (
        "nll_loss backward 128x50257",
        nll_loss_backward,
        normal(128, 50257),
        ids(50257, 128),
        normal(),
    ),
    (
        "binary_cross_entropy_with_logits 4096",
        functional.binary_cross_entropy_with_logits,
        normal(4096),
        normal(4096),
    ),
    ("mse_loss 4M", functional.mse_loss, normal(4_000_000), normal(4_000_000)),
    ("sum 100000x64 dim 0", lambda x: x.sum(0), normal(100_000, 64)),
    ("sum 128x3072 dim 0", lambda x: x.sum(0), normal(128, 3072)),
    ("mean 1024x256 dim 1", lambda x: x.mean(1), normal(1024, 256)),
    ("mean 8x2048x7x7 dims 2, 3", lambda x: x.mean((2, 3)), normal(8, 2048, 7, 7)),
    ("var 2048x1024 dim 1", lambda x: x.var(1), normal(2048, 1024)),
    ("vector_norm 38M", torch.linalg.vector_norm, normal(50257, 768)),
    ("amax 2048x1024 dim 1", lambda x: x.amax(1), normal(2048, 1024)),
    ("argmax 1x50257", lambda x: x.argmax(1), normal(1, 50257)),
    ("max of 1", torch.max, ids(2, 1)),
    ("any 1x1 dim 1", lambda x: x.any(1), ids(2, 1, 1)),
    ("isin 50257 in 1", torch.isin, ids(50257, 50257), ids(50257, 1)),
    ("isin 1 in 1", torch.isin, ids(9, 1), ids(9, 1)),
    ("cumsum 1M", lambda x: x.cumsum(0), normal(1_000_000)),
    ("cumsum 1024x1024 dim 0", lambda x: x.cumsum(0), normal(1024, 1024)),
    ("bincount 1M into 100k", torch.bincount, ids(100_000, 1_000_000)),
    ("histc 2048 into 8", lambda x: x.histc(8, -2, 2), normal(2048)),
    ("sort 2048 ids below 8", torch.sort, ids(8, 2048)),
    ("sort 1M", torch.sort, normal(1_000_000)),
    ("topk 2 of 1024x8", lambda x: x.topk(2), normal(1024, 8)),
    ("topk 50 of 50257", lambda x: x.topk(50), normal(1, 50257)),
    ("unique 1M ids below 100k", torch.unique, ids(100_000, 1_000_000)),
]


def main():
    by_name = {name: case for name, *case in CASES}
    names = harness.chosen_names(by_name, __doc__)
    harness.restart_with_warm_malloc()
    torch.manual_seed(0)
    with Table(
        "reductions", {"Case": TEXT, "CPU us": WHOLE, "Device us": WHOLE, "Speed": SPEED}
    ) as table:
        for name in names:
            function, *makers = by_name[name]
            on_cpu = [make() for make in makers]
            calls = min(max(ELEMENTS_PER_ROUND // on_cpu[0].numel(), 1), MOST_CALLS)
            sides = on_cpu, [tensor.to("custom") for tensor in on_cpu]
            cpu, device = harness.alternate(
                [harness.repeated(calls, function, *side) for side in sides], ROUNDS
            )
            table.add(name, 1e6 * cpu / calls, 1e6 * device / calls, cpu / device)


if __name__ == "__main__":
    main()
