"""Grouped products beside the faster of PyTorch CPU's grouped op and a loop over the experts."""

import statistics
import sys
from itertools import pairwise

import torch

import harness
from torch_custom.grouped import matmul_nt, matmul_nt_backward

SKEWED = [max(1024 // (rank + 1) - 16, 0) for rank in range(64)]  # a few large groups, many small
SHAPES = [  # the rows of each expert, K and N
    ([4] * 8, 128, 128),
    ([17] * 8, 256, 256),
    ([65] * 4, 128, 256),
    ([256] * 8, 256, 1024),
    (SKEWED, 512, 512),
]
LARGE = SHAPES[3:]
ROUNDS = 7
SLOW_SECONDS = 0.25
LEAST_WORK = 2e8  # small shapes are repeated up to this many multiplications


def cpu_sides(x, w, grad, ends):
    groups = [slice(*bounds) for bounds in pairwise([0, *ends.tolist()])]
    out, dx, dw = torch.empty_like(grad), torch.empty_like(x), torch.empty_like(w)

    def loop_forward():
        for weight, rows in zip(w, groups, strict=True):
            torch.mm(x[rows], weight.T, out=out[rows])

    def loop_backward():
        for weight, change, rows in zip(w, dw, groups, strict=True):
            torch.mm(grad[rows], weight, out=dx[rows])
            torch.mm(grad[rows].T, x[rows], out=change)

    return {
        "forward": [loop_forward, lambda: torch._grouped_mm(x, w.mT, offs=ends)],
        "backward": [
            loop_backward,
            lambda: (torch._grouped_mm(grad, w, ends), torch._grouped_mm(grad.T, x, ends)),
        ],
    }


def device_sides(x, w, grad, ends):
    strategies = ("tiled", "simple")
    return {
        "forward": [lambda s=s: matmul_nt(x, w, ends, strategy=s) for s in strategies]
        + [lambda: x @ w[0].T],
        "backward": [
            lambda s=s: matmul_nt_backward(x, w, grad, ends, strategy=s) for s in strategies
        ]
        + [lambda: (grad @ w[0], grad.T @ x)],
    }


def measure(rows, k, n, dtype):
    """For each pass: the CPU's seconds, the two strategies', and a dense product's of equal work."""
    ends = torch.tensor(rows).cumsum(0).int()
    shapes = [(sum(rows), k), (len(rows), n, k), (sum(rows), n)]
    operands = [*(torch.randn(shape).to(dtype) for shape in shapes), ends]
    cpu, device = cpu_sides(*operands), device_sides(*(one.to("custom") for one in operands))
    calls = max(int(LEAST_WORK // (sum(rows) * k * n)), 1)
    for name in cpu:
        tiled, simple, dense = device[name]
        sides = [lambda f=f: [f() for _ in range(calls)][-1] for f in (*cpu[name], tiled, dense)]
        # Some CPU routes take seconds in float16. One such call is measure enough.
        once = [harness.seconds(peer) for peer in cpu[name]]
        skipped = len(once) if min(once) > SLOW_SECONDS else 0
        times = [seconds / calls for seconds in harness.alternate(sides[skipped:], ROUNDS)]
        *peers, fast, whole = once[:skipped] + times
        simple()
        yield name, min(peers), fast, harness.seconds(simple), whole


def main():
    harness.restart_with_warm_malloc()
    print(harness.machine())
    for dtype in [
        getattr(torch, name) for name in sys.argv[1:] or ("float32", "float16", "bfloat16")
    ]:
        print(
            f"\n{dtype}\n\n| Experts, rows, K, N | Pass | CPU ms | tiled | simple | Share of dense |"
        )
        print("|---|---|--:|--:|--:|--:|")
        ratios = []
        for shape in SHAPES:
            rows, k, n = shape
            label = f"{len(rows)}, {'skewed' if rows is SKEWED else rows[0]}, {k}, {n}"
            for name, cpu, tiled, simple, dense in measure(*shape, dtype):
                share = f"{dense / tiled:.0%}" if shape in LARGE else ""
                speeds = f"{cpu / tiled:.2f}x | {cpu / simple:.2f}x"
                print(f"| {label} | {name} | {cpu * 1e3:.2f} | {speeds} | {share} |", flush=True)
                ratios.append(cpu / tiled)
        print(f"\nGeometric mean of tiled: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
