import itertools
import math

import pytest
import torch

from agreement import agree, noise

# Small integers make every sum exact in any order, so results must be equal.
SIZES = [(1, 1, 1), (1, 70, 37), (3, 18, 130), (37, 20, 2), (7, 5, 17), (13, 33, 70), (9, 0, 8)]


def whole(shape, dtype=torch.float32, seed=0):
    values = noise(shape, torch.int8, seed) % 5 - 2
    return (values + 1j * values.flip(-1) if dtype.is_complex else values).to(dtype)


def laid_out(matrix, layout):
    if layout == "spread":
        return torch.stack([matrix, matrix], -1)[..., 0]
    return matrix.mT.contiguous().mT if layout == "columns" else matrix


def in_layouts(function, *layouts):
    return lambda *operands: function(*map(laid_out, operands, layouts))


@pytest.mark.kernels
@pytest.mark.parametrize("layouts", [("rows", "columns"), ("columns", "rows")])
def test_matmuls_of_every_size_class(layouts):
    for m, k, n in SIZES[1:]:
        operands = whole((m, k)), whole((k, n), seed=1), whole((n,), seed=2)
        matmul = lambda a, b, bias: torch.addmm(bias, a, b, alpha=2, beta=-3)  # noqa: E731
        agree(in_layouts(matmul, *layouts, "rows"), *operands, rtol=0, atol=0)


@pytest.mark.kernels
@pytest.mark.large
@pytest.mark.parametrize("m, k, n", [(401, 800, 270), (9, 9001, 20), (2, 9001, 4200)])
def test_matmuls_of_several_tiles_and_k_splits(m, k, n):
    operands = whole((m, k)), whole((k, n), seed=1), whole((n,), seed=2)
    for layouts in [("rows", "columns"), ("columns", "rows")]:
        matmul = in_layouts(lambda a, b, bias: torch.addmm(bias, a, b), *layouts, "rows")
        agree(matmul, *operands, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64, torch.int8])
def test_batches_in_other_dtypes_and_strides(dtype):
    for m, k, n in SIZES:
        a, b = whole((3, m, k), dtype), whole((1, k, n), dtype, 1)
        matmul = in_layouts(lambda a, b: a.conj().bmm(b.expand(3, -1, -1)), "spread", "rows")
        agree(matmul, a, b, rtol=0, atol=0)


@pytest.mark.parametrize("m, k, n", [(19, 17, 41), (70, 31, 3), (2, 41, 66), (67, 65, 1)])
def test_complex_matmuls_through_real_ones(m, k, n):
    shapes = (2, m, k), (2, k, n), (2, m, n)
    a, b, c = (whole(shape, torch.complex64, seed) for seed, shape in enumerate(shapes))
    for layouts in itertools.product(("rows", "columns", "spread"), repeat=3):
        for alpha, beta in (2, -3), (1 - 2j, 3j):
            in_place = lambda a, b, c: c.baddbmm_(a, b, alpha=alpha, beta=beta)  # noqa: B023, E731
            agree(in_layouts(in_place, *layouts), a, b, c, rtol=0, atol=0)
    a, b, c = (tensor.cdouble() for tensor in (a, b, c))
    for row in 0, 1, 1, 0:  # a repeated call moves the operands of its plan
        agree(lambda a, b, c: c[row, 0].addmm(a[row], b[row]), a, b, c, rtol=0, atol=0)  # noqa: B023
    agree(lambda a, b: a[:1].mT.contiguous().mT.expand(2, -1, -1) @ b[:1], a, b, rtol=0, atol=0)


def test_out_may_be_strided_or_an_operand():
    a, b = whole((8, 8)), whole((8, 8), seed=1)
    agree(lambda a, b, out: torch.mm(a, b, out=out.T), a, b, a.clone(), rtol=0, atol=0)
    agree(lambda a, b: b.addmm_(a, a), a, b, rtol=0, atol=0)
    agree(
        lambda a, b: torch.mm(a, b, out=a), a, b, oracle=lambda a, b: a.copy_(a @ b), rtol=0, atol=0
    )


def test_a_zero_scale_keeps_nans_out():
    nans, ones = torch.full((6, 6), math.nan), torch.ones(6, 6)
    agree(lambda nans, ones: torch.addmm(nans, ones, ones, beta=0), nans, ones)


def test_long_sums_are_as_accurate_as_the_cpus():
    a, b = noise((8, 200_000), torch.float32).abs(), noise((200_000, 8), torch.float32, 1).abs()
    for rows in (1, 8):
        truth = a[:rows].double() @ b.double()
        error = ((a[:rows].to("custom") @ b.to("custom")).cpu() - truth).abs() / truth
        assert error.max() < 2e-6


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x @ x,
        lambda x: x.mm(x.T.double()),
        lambda x: torch.addmm(x, x, x.T),
        lambda x: x[None].bmm(x.T.expand(2, -1, -1)),
        lambda x: x[0].dot(x[:, 0]),
        lambda x: torch.mm(x, x.T, out=x.int()),
        lambda x: x[:1, :1].addmm_(x, x.T),
    ],
)
def test_bad_operands_are_refused(misuse):
    agree(misuse, whole((2, 3)), raises=True)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64])
@pytest.mark.parametrize("batch, m, k, n", [(513, 2, 3, 4), (513, 1, 37, 1), (1, 515, 7, 1)])
def test_many_small_products(batch, m, k, n, dtype):
    a, b, bias = (
        whole((batch, m, k), dtype),
        whole((batch, n, k), dtype, 1),
        whole((m, 1), dtype, 2),
    )
    agree(lambda a, b: (a @ b.mT) + 0, a, b)
    agree(
        lambda a, b, bias: torch.baddbmm(bias, a, b.mT.contiguous(), alpha=2, beta=-1) + 0,
        a,
        b,
        bias,
    )
