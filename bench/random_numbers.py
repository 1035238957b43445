"""Random ops against PyTorch's CPU."""

import torch
from torch.nn import functional as F

import harness
import torch_custom  # noqa: F401
from tables import SPEED, TEXT, WHOLE, Table

LARGE, VOCABULARY = 4_000_000, 50_257
# Each is the operand's shape, the calls in one timing, and the op.
CASES = {
    "`uniform_`, 4M": ((LARGE,), 1, lambda x: x.uniform_()),
    "`normal_`, 4M": ((LARGE,), 1, lambda x: x.normal_()),
    "`exponential_`, 4M": ((LARGE,), 1, lambda x: x.exponential_()),
    "`random_(1000)`, 4M": ((LARGE,), 1, lambda x: x.random_(1000)),
    "`dropout`, 4M": ((LARGE,), 1, lambda x: F.dropout(x, 0.1)),
    "`dropout`, 64": ((64,), 100, lambda x: F.dropout(x, 0.1)),
    "`poisson`, 400k": ((LARGE // 10,), 1, torch.poisson),
    "`_standard_gamma`, 400k": ((LARGE // 10,), 1, torch._standard_gamma),
    "`multinomial`, 1 of 50,257": ((1, VOCABULARY), 20, lambda x: x.multinomial(1)),
    "`multinomial`, 8 of 50,257": ((1, VOCABULARY), 20, lambda x: x.multinomial(8)),
    "`randperm`, 1M": ((LARGE // 4,), 1, lambda x: torch.randperm(len(x), device=x.device)),
}


def main():
    names = harness.chosen_names(CASES, __doc__)
    harness.restart_with_warm_malloc()
    with Table(
        "random_numbers", {"Op": TEXT, "CPU us": WHOLE, "Device us": WHOLE, "Speed": SPEED}
    ) as table:
        for name in names:
            shape, calls, op = CASES[name]
            x = 20 * torch.rand(shape)
            sides = [harness.repeated(calls, op, operand) for operand in (x, x.custom())]
            cpu, device = harness.alternate(sides, 7)
            table.add(name, 1e6 * cpu / calls, 1e6 * device / calls, cpu / device)


if __name__ == "__main__":
    main()
