"""Factorisations and Fourier transforms against PyTorch's CPU, in single precision."""

from functools import partial

import torch
from torch import fft, linalg
from torch.utils._pytree import tree_leaves

import harness
import torch_custom  # noqa: F401
from tables import HUNDREDTHS, SPEED, TENTHS, TEXT, Table


def positive_definite(*shape):
    a = torch.randn(shape)
    return a @ a.mT / shape[-1] + torch.eye(shape[-1])


def least_squares(a):
    return linalg.lstsq(a, a[:, :4]).solution


signal = partial(torch.randn, dtype=torch.complex64)
thin_svd = partial(linalg.svd, full_matrices=False)
# Each is the op, what makes its operand, and that operand's shape.
CASES = {
    "`cholesky`, 1000": (linalg.cholesky, positive_definite, (1000, 1000)),
    "`cholesky`, 4096 of 12": (linalg.cholesky, positive_definite, (4096, 12, 12)),
    "`inv`, 700": (linalg.inv, torch.randn, (700, 700)),
    "`inv`, 20,000 of 4": (linalg.inv, positive_definite, (20_000, 4, 4)),
    "`qr`, 1200 x 400": (linalg.qr, torch.randn, (1200, 400)),
    "`eigh`, 300": (linalg.eigh, positive_definite, (300, 300)),
    "`svd`, 400 x 200": (thin_svd, torch.randn, (400, 200)),
    "`svd`, 10,000 of 3": (linalg.svd, torch.randn, (10_000, 3, 3)),
    "`rfft`, 256 of 4096": (fft.rfft, torch.randn, (256, 4096)),
    "`rfft`, 3000 of 400": (fft.rfft, torch.randn, (3000, 400)),
    "`fft2`, 1024": (fft.fft2, signal, (1024, 1024)),
    "`fft`, 8 of 10,007": (fft.fft, signal, (8, 10_007)),
    "`cholesky`, 3000": (linalg.cholesky, positive_definite, (3000, 3000)),
    "`inv`, 256 of 40": (linalg.inv, positive_definite, (256, 40, 40)),
    "`inv`, 300, complex": (linalg.inv, signal, (300, 300)),
    "`ldl_factor`, 700": (linalg.ldl_factor, positive_definite, (700, 700)),
    "`qr`, 100,000 x 16": (linalg.qr, torch.randn, (100_000, 16)),
    "`eigh`, 1200": (linalg.eigh, positive_definite, (1200, 1200)),
    "`svd`, 1000": (thin_svd, torch.randn, (1000, 1000)),
    "`eigh`, 300, complex": (linalg.eigh, signal, (300, 300)),
    "`lstsq`, 2000 x 500": (least_squares, torch.randn, (2000, 500)),
    "`eig`, 200": (linalg.eig, torch.randn, (200, 200)),
    "`eig`, 500": (linalg.eig, torch.randn, (500, 500)),
    "`matrix_exp`, 300": (linalg.matrix_exp, positive_definite, (300, 300)),
    "`fft`, 1 of 2^20": (fft.fft, signal, (1 << 20,)),
    "`rfft`, 1000 of 441": (fft.rfft, torch.randn, (1000, 441)),
}


def working_memory(op, x):
    """The peak beyond the operand and the results, as a multiple of those."""
    torch.custom.reset_peak_memory_stats()
    before = torch.custom.memory_allocated()
    results = sum(result.nbytes for result in tree_leaves(op(x)))
    return (torch.custom.max_memory_allocated() - before - results) / (x.nbytes + results)


def main():
    names = harness.chosen_names(CASES, __doc__)
    harness.restart_with_warm_malloc()
    torch.manual_seed(0)
    columns = {"Op": TEXT, "CPU ms": HUNDREDTHS, "Device ms": HUNDREDTHS, "Speed": SPEED}
    with Table("linalg", columns | {"Working memory": TENTHS}) as table:
        for name in names:
            op, make, shape = CASES[name]
            x = make(*shape)
            ours = x.custom()
            cpu, device = harness.alternate([partial(op, x), partial(op, ours)], 7)
            table.add(name, 1e3 * cpu, 1e3 * device, cpu / device, working_memory(op, ours))


if __name__ == "__main__":
    main()
