"""Indexing and scatter beside PyTorch's CPU kernels on the same cores, with bounds checks on."""

import argparse
from functools import partial
from types import SimpleNamespace

import torch

import harness
from tables import SHARE, SPEED, TENTHS, TEXT, Table
from torch_custom import readback

ROWS, WIDTH, POINTS = 250_000, 64, 4_000_000

# Each case's statement, and the tensors that it must read or write in full (or `half` of).
CASES = {
    "x[rows]": (lambda t: t.x[t.rows], "rows x v"),
    "index_select": (lambda t: t.x.index_select(0, t.rows), "rows x v"),
    "x[rows] = v": (lambda t: t.x.index_put_((t.rows,), t.v), "rows v x"),
    "x[rows] += v (accumulate)": (lambda t: t.x.index_put_((t.rows,), t.v, True), "rows v x x"),
    "index_add_": (lambda t: t.x.index_add_(0, t.rows, t.v), "rows v x x"),
    "scatter_add_, expanded": (lambda t: t.x.scatter_add_(0, t.expanded, t.v), "rows v x x"),
    "scatter_reduce_ amax, expanded": (
        lambda t: t.x.scatter_reduce_(0, t.expanded, t.v, "amax"),
        "rows v x x",
    ),
    "gather, dim 1": (lambda t: t.x.gather(1, t.columns), "columns x v"),
    "scatter_, dim 1": (lambda t: t.x.scatter_(1, t.columns, t.v), "columns v x"),
    "x[mask], of elements": (lambda t: t.x[t.mask], "mask x half"),
    "x[mask], of rows": (lambda t: t.x[t.row_mask], "row_mask half half"),
    "p[i]": (lambda t: t.p[t.i], "i p q"),
    "p[i] += q (accumulate)": (lambda t: t.p.index_put_((t.i,), t.q, True), "i q p p"),
}
SCALED = [
    "x[rows]",
    "x[rows] = v",
    "x[rows] += v (accumulate)",
    "scatter_, dim 1",
    "p[i]",
    "p[i] += q (accumulate)",
]


def operands(device, scale=1.0, all_same=False):
    torch.manual_seed(0)
    rows, points = int(ROWS * scale), int(POINTS * scale)

    def picks(size, shape):
        return torch.randint(1 if all_same else size, shape)

    tensors = {
        "x": torch.randn(rows, WIDTH),
        "v": torch.randn(rows, WIDTH),
        "rows": picks(rows, (rows,)),
        "columns": picks(WIDTH, (rows, WIDTH)),
        "mask": torch.rand(rows, WIDTH) < 0.5,
        "row_mask": torch.rand(rows) < 0.5,
        "p": torch.randn(points),
        "q": torch.randn(points),
        "i": picks(points, (points,)),
    }
    t = SimpleNamespace(**{name: tensor.to(device) for name, tensor in tensors.items()})
    t.expanded, t.half = t.rows[:, None].expand(rows, WIDTH), t.x[: rows // 2]
    return t


def check_agreement(names, host, device):
    """Speed counts only for right answers. With one thread the CPU's order is the device's."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for name in names:
        case = CASES[name][0]
        if not torch.equal(case(device).cpu(), case(host)):
            raise SystemExit(f"{name} disagrees with the CPU")
    torch.set_num_threads(threads)


def compare(names, rounds):
    host, device = operands("cpu"), operands("custom")
    check_agreement(names, host, device)
    copies = harness.alternate([lambda t=t: t.x.copy_(t.v) for t in (host, device)], rounds)
    bandwidth = 2 * host.x.nbytes / min(copies)
    columns = {"Case": TEXT, "CPU ms": TENTHS, "Device ms": TENTHS, "Speed": SPEED}
    with Table("indexing", columns | {"Share of copy bandwidth": SHARE}) as table:
        for name in names:
            case, touched = CASES[name]
            cpu, ours = harness.alternate([partial(case, host), partial(case, device)], rounds)
            moved = sum(getattr(host, tensor).nbytes for tensor in touched.split())
            table.add(f"`{name}`", 1e3 * cpu, 1e3 * ours, cpu / ours, moved / ours / bandwidth)


def growth(rounds, all_same):
    """Each case's time at ten times the size, over its time at the usual size."""
    small, large = (operands("custom", scale, all_same) for scale in (1, 10))
    cases = [CASES[name][0] for name in SCALED]
    times = [
        harness.alternate([partial(case, small), partial(case, large)], rounds) for case in cases
    ]
    return [grown / base for base, grown in times]


def scaling(rounds):
    columns = {"Case": TEXT, "Random indices": TENTHS, "All indices the same": TENTHS}
    with Table("indexing_growth", columns) as table:
        for name, *ratios in zip(SCALED, growth(rounds, False), growth(rounds, True), strict=True):
            table.add(f"`{name}`", *ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--no-scaling", action="store_true", help="skip the part that needs 8 GB")
    options = parser.parse_args()
    names = [name for name in CASES if options.only in name]
    if not names:
        parser.error(f"no case matches {options.only!r}")
    harness.restart_with_warm_malloc()
    with readback.strict():
        compare(names, options.rounds)
        if not (options.no_scaling or options.only):
            scaling(max(options.rounds // 3, 1))


if __name__ == "__main__":
    main()
