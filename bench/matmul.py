"""Matmuls beside PyTorch's CPU and NumPy."""

import numpy
import torch

import harness
import torch_custom  # noqa: F401
from tables import SPEED, TEXT, WHOLE, Table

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
CASES = [
    *((torch.float32, *shape) for shape in SHAPES),
    (torch.float32, 12, 2048, 4096, True),
    (torch.float32, 128, 2048, 4096, True),
    *((torch.bfloat16, *shape) for shape in SHAPES),
    (torch.bfloat16, 200, 2048, 4096, True),
    (torch.bfloat16, 8, 4096, 4096, True),
    (torch.bfloat16, 1, 4096, 4096, True),
    (torch.int8, 1024, 1024, 1024, False),
]
ROUNDS = 11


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


def main():
    harness.restart_with_warm_malloc()
    columns = {"m x k x n": TEXT, "Dtype": TEXT, "Device": WHOLE, "PyTorch": WHOLE, "NumPy": WHOLE}
    with Table("matmul", columns | {"Speed": SPEED}) as table:
        for dtype, *shape in CASES:
            ours, *peers = gigaflops(*shape, dtype)
            in_numpy = peers[1] if dtype == torch.float32 else None
            table.add(
                label(*shape),
                harness.dtype_name(dtype),
                ours,
                peers[0],
                in_numpy,
                ours / max(peers),
            )


if __name__ == "__main__":
    main()
