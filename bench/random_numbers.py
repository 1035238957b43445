"""Random ops against PyTorch's CPU."""

import torch
from torch.nn import functional as F

import harness
import torch_custom  # noqa: F401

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


def repeated(op, operand, calls):
    def run():
        for _ in range(calls):
            op(operand)

    return run


def main():
    harness.restart_with_warm_malloc()
    print(f"{harness.machine()}\n\n| Op | CPU, ms | Device, ms | Speed-up |\n|---|---:|---:|---:|")
    for name, (shape, calls, op) in CASES.items():
        x = 20 * torch.rand(shape)
        cpu, device = harness.alternate([repeated(op, one, calls) for one in (x, x.custom())], 7)
        print(
            f"| {name} | {1e3 * cpu / calls:.3f} | {1e3 * device / calls:.3f} | {cpu / device:.1f}x |"
        )


if __name__ == "__main__":
    main()
