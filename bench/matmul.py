"""Matrix products beside PyTorch's CPU and NumPy."""

import statistics

import numpy
import torch

import harness
import torch_custom  # noqa: F401

# m, k, n, and whether the second operand is transposed, as a Linear layer's weight is.
SHAPES = [
    (1024, 1024, 1024, False),
    (128, 768, 3072, False),
    (128, 3072, 768, True),
    (2048, 384, 1536, True),
    (512, 4096, 4096, True),
    (128, 768, 50257, True),
    (1, 768, 50257, True),
    (1, 4096, 11008, False),
]
# What language models do: a square product, and linear layers on a prompt or a few tokens.
KINDS = [
    (torch.bfloat16, 1024, 1024, 1024, False),
    (torch.bfloat16, 200, 2048, 4096, True),
    (torch.bfloat16, 8, 4096, 4096, True),
    (torch.bfloat16, 1, 4096, 4096, True),
    (torch.int8, 1024, 1024, 1024, False),
    (torch.float32, 12, 2048, 4096, True),
    (torch.float32, 128, 2048, 4096, True),
]
ROUNDS = 11
MOST_COUNTED = 2


def operand(rows, columns, dtype):
    if dtype == torch.int8:
        return torch.randint(-128, 128, (rows, columns), dtype=dtype)
    return torch.randn(rows, columns).to(dtype)


def gigaflops(m, k, n, is_transposed, dtype):
    a = operand(m, k, dtype)
    b = operand(n, k, dtype).T if is_transposed else operand(k, n, dtype)
    x, y = a.to("custom"), b.to("custom")
    multiply = torch._int_mm if dtype == torch.int8 else torch.mm
    sides = [lambda: multiply(x, y), lambda: multiply(a, b)]
    if dtype == torch.float32:
        sides.append(lambda: numpy.matmul(a.numpy(), b.numpy()))
    return [2e-9 * m * k * n / seconds for seconds in harness.alternate(sides, ROUNDS)]


def label(m, k, n, is_transposed):
    return f"{m} x {k} x {n}" + (", b transposed" if is_transposed else "")


def kinds_of_product():
    print("| Dtype | m x k x n | Device | PyTorch | Speed |\n|---|---|--:|--:|--:|")
    ratios = []
    for dtype, *shape in KINDS:
        ours, theirs, *_ = gigaflops(*shape, dtype)
        ratios.append(ours / theirs)
        rates = f"{ours:.0f} | {theirs:.0f} | {ratios[-1]:.2f}x"
        print(f"| {str(dtype)[6:]} | {label(*shape)} | {rates} |", flush=True)
    mean = statistics.geometric_mean(min(ratio, MOST_COUNTED) for ratio in ratios)
    print(
        f"\nGeometric mean, with none above {MOST_COUNTED}: {mean:.2f}x. Lowest: {min(ratios):.2f}x\n"
    )


def main():
    harness.restart_with_warm_malloc()
    print(f"{harness.machine()}\n\nGFLOP/s:\n")
    kinds_of_product()
    print("| m x k x n | float32 | PyTorch | NumPy | Speed | bfloat16 | PyTorch | Speed |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for shape in SHAPES:
        cells = [label(*shape)]
        for dtype in (torch.float32, torch.bfloat16):
            ours, *peers = gigaflops(*shape, dtype)
            cells += [f"{rate:.0f}" for rate in (ours, *peers)] + [f"{ours / max(peers):.2f}x"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
