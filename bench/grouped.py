"""Grouped matmuls beside the faster of PyTorch CPU's grouped op and a loop over the experts."""

from itertools import pairwise

import torch

import harness
from tables import HUNDREDTHS, SHARE, SPEED, TEXT, Table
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
    """For each pass: the CPU's seconds, the two strategies', and a dense matmul's of equal work."""
    ends = torch.tensor(rows).cumsum(0).int()
    shapes = [(sum(rows), k), (len(rows), n, k), (sum(rows), n)]
    operands = [*(torch.randn(shape).to(dtype) for shape in shapes), ends]
    cpu, device = cpu_sides(*operands), device_sides(*(tensor.to("custom") for tensor in operands))
    calls = max(int(LEAST_WORK // (sum(rows) * k * n)), 1)
    for name in cpu:
        tiled, simple, dense = device[name]
        sides = [harness.repeated(calls, side) for side in (*cpu[name], tiled, dense)]
        # Some CPU routes take seconds in float16. One such call is measure enough.
        once = [harness.seconds(peer) for peer in cpu[name]]
        skipped = len(once) if min(once) > SLOW_SECONDS else 0
        times = [seconds / calls for seconds in harness.alternate(sides[skipped:], ROUNDS)]
        *peers, fast, whole = once[:skipped] + times
        simple()
        yield name, min(peers), fast, harness.seconds(simple), whole


def main():
    dtypes = harness.chosen_names(["float32", "float16", "bfloat16"], __doc__)
    harness.restart_with_warm_malloc()
    columns = {"Experts, rows, K, N": TEXT, "Dtype": TEXT, "Pass": TEXT, "CPU ms": HUNDREDTHS}
    columns |= {"Speed": SPEED, "Speed of `simple`": SPEED, "Share of dense": SHARE}
    with Table("grouped", columns) as table:
        for dtype in dtypes:
            for shape in SHAPES:
                rows, k, n = shape
                label = f"{len(rows)}, {'skewed' if rows is SKEWED else rows[0]}, {k}, {n}"
                for name, cpu, tiled, simple, dense in measure(*shape, getattr(torch, dtype)):
                    share = dense / tiled if shape in LARGE else None
                    table.add(label, dtype, name, 1e3 * cpu, cpu / tiled, cpu / simple, share)


if __name__ == "__main__":
    main()
