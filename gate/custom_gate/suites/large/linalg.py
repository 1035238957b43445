"""Rules for matmuls, distances, factorisations and solvers: one large problem, and many small ones."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from custom_gate.suites._database import Sample
from custom_gate.suites.large.rules import (
    LARGE,
    SHORT_ROWS,
    SQUARE,
    Make,
    Rule,
    calls,
    rule,
    sample,
    transposed,
)

# m, k and n: square, a few rows, a short sum and a long one.
_MATMULS = ((509, 503, 521), (4, 1021, 2003), (20_011, 7, 61), (47, 20_011, 31))
_BATCHED_MATMULS = ((24, 127, 64, 131), (20_011, 4, 4, 3))
_SYSTEMS = ((251, 251), (1009, 9, 9))


@rule("mm addmm F.linear inner")
def _matmul(make: Make) -> Iterator[Sample]:
    name = make.op.name
    for m, k, n in _MATMULS:
        if name == "mm":
            yield sample(make(m, k), make(k, n))
        elif name == "addmm":
            yield sample(make(n), transposed(make(m, k)), make(k, n))
        else:
            yield sample(make(m, k), make(n, k), *([] if name == "inner" else [make(n)]))


@rule("bmm baddbmm addbmm matmul __rmatmul__")
def _batched_matmul(make: Make) -> Iterator[Sample]:
    for batch, m, k, n in _BATCHED_MATMULS:
        pair = [make(batch, m, k), transposed(make(batch, k, n))]
        addend = [make(m, n)] if "add" in make.op.name else []
        yield sample(*addend, *(reversed(pair) if make.op.name == "__rmatmul__" else pair))


@rule("mv addmv")
def _matrix_vector(make: Make) -> Iterator[Sample]:
    for matrix in (make(*LARGE), make(*SHORT_ROWS), transposed(make(*SQUARE))):
        rows, columns = matrix.shape
        yield sample(*([make(rows)] if make.op.name == "addmv" else []), matrix, make(columns))


def _general(shape: tuple[int, ...]) -> Tensor:
    """Well conditioned, with a determinant near 1 in size, and rows in an order that needs pivoting."""
    n = shape[-1]
    return (torch.eye(n) + 0.3 * torch.randn(shape) / n**0.5)[..., torch.randperm(n), :]


def _positive_definite(shape: tuple[int, ...]) -> Tensor:
    factor = _general(shape)
    product = factor @ factor.mT
    return (product + product.mT) / 2


def _spread(shape: tuple[int, ...], is_symmetric: bool = False) -> Tensor:
    """With evenly spaced singular values, so that each vector is well defined."""
    left, right = (torch.linalg.qr(torch.randn(shape)).Q for _ in range(2))
    scaled = left * torch.linspace(1, 4, shape[-1])
    product = scaled @ (left if is_symmetric else right).mT
    return (product + product.mT) / 2 if is_symmetric else product


def _triangular(shape: tuple[int, ...]) -> Tensor:
    return torch.linalg.cholesky(_positive_definite(shape))


_Matrix = Callable[[tuple[int, ...]], Tensor]


def _of(matrix: _Matrix, *args: Any, **kwargs: Any) -> Rule:
    return lambda make: [sample(make.leaf(matrix(shape)), *args, **kwargs) for shape in _SYSTEMS]


def _solving(matrix: _Matrix, arguments: Callable[[Tensor, Tensor], Sample]) -> Rule:
    """`arguments` takes the matrix and the right-hand sides."""
    return lambda make: [
        arguments(make.leaf(matrix(shape)), make(*shape[:-1], shape[-1] // 4)) for shape in _SYSTEMS
    ]


def _tall(shape: tuple[int, ...]) -> Tensor:
    return torch.randn(*shape[:-2], 3 * shape[-2], shape[-1])


def _factored(factorise: Callable[[Tensor], Any], matrix: Tensor) -> list[Tensor]:
    """The floats among the factors get a gradient if the matrix does."""
    return [
        factor.requires_grad_(matrix.requires_grad and factor.is_floating_point())
        for factor in factorise(matrix.detach())
    ]


_lu, _ldl = torch.linalg.lu_factor, torch.linalg.ldl_factor

calls(
    {
        "dot vdot": lambda make: [sample(make(2_200_003), make(2_200_003))],
        "outer": lambda make: [sample(*map(make, shape)) for shape in (LARGE, SHORT_ROWS)],
        "addr": lambda make: [
            sample(make(*shape), *map(make, shape)) for shape in (LARGE, SHORT_ROWS)
        ],
        "kron": lambda make: [
            sample(make(61, 47), make(23, 19)),
            sample(make(509, 503), make(2, 2)),
        ],
        "tensordot": lambda make: [sample(make(301, 31, 33), make(31, 33, 293), dims=2)],
        "einsum": lambda make: [
            sample([make(8, 127, 4, 64), make(8, 131, 4, 64)], "bqhd,bkhd->bhqk"),
            sample([make(*SHORT_ROWS), make(*SHORT_ROWS)], "ij,ij->i"),
        ],
        "linalg.multi_dot": lambda make: [sample([make(509, 61), make(61, 1003), make(1003, 127)])],
        "F.bilinear": lambda make: [
            sample(make(509, 61), make(509, 47), make(31, 61, 47), make(31))
        ],
        "cross linalg.cross": lambda make: [
            sample(make(*shape), make(*shape), dim=dim)
            for shape, dim in (((300_007, 3), 1), ((3, 300_007), 0))
        ],
        "cdist": lambda make: [
            sample(make(1003, 64), make(997, 64)),
            sample(make(509, 31), make(503, 31), 1.0),
            sample(make(1003, 3), make(997, 3), 2.0, "donot_use_mm_for_euclid_dist"),
        ],
        "F.pdist": lambda make: [sample(make(701, 61))],
        "cov corrcoef": lambda make: [sample(make(127, 5003))],
        "linalg.vander": lambda make: [sample(make.near_one(100_003), N=7)],
        "linalg.norm linalg.matrix_norm": lambda make: [
            sample(make(*LARGE)),
            sample(make(*SQUARE), 1),
        ],
        """linalg.det linalg.slogdet linalg.inv linalg.inv_ex linalg.lu linalg.lu_factor
        linalg.lu_factor_ex matrix_exp""": _of(_general),
        "lu": _of(_general, True, True),
        "linalg.matrix_power": _of(_general, 5),
        "linalg.tensorinv": lambda make: [
            sample(make.leaf(_general((252, 252)).view(12, 21, 252)))
        ],
        "linalg.tensorsolve": lambda make: [
            sample(make.leaf(_general((252, 252)).view(12, 21, 252)), make(12, 21))
        ],
        """cholesky linalg.cholesky linalg.cholesky_ex logdet linalg.ldl_factor
        linalg.ldl_factor_ex""": _of(_positive_definite),
        "cholesky_inverse": _of(_triangular),
        "qr linalg.qr geqrf": _of(_tall),
        "svd linalg.svdvals linalg.cond linalg.pinv pinverse linalg.matrix_rank": _of(_spread),
        "linalg.svd": _of(_spread, full_matrices=False),
        "norm.nuc": _of(_spread, "nuc", (-2, -1)),
        "linalg.eigh linalg.eigvalsh": _of(lambda shape: _spread(shape, True)),
        "linalg.pinv.hermitian linalg.matrix_rank.hermitian": _of(
            lambda shape: _spread(shape, True), hermitian=True
        ),
        "linalg.pinv.singular": lambda make: [
            sample(make.leaf(_tall((61, 61))), make.leaf(_tall((61, 61))))
        ],
        "linalg.eig linalg.eigvals": _of(torch.randn),
        "linalg.solve linalg.solve_ex": _solving(_general, sample),
        "linalg.lstsq": lambda make: [
            sample(x := make.leaf(_tall(shape)), make(*x.shape[:-1], 3), driver="gels")
            for shape in _SYSTEMS
        ],
        "linalg.lstsq.grad_oriented": lambda make: [
            sample(x := make.leaf(_tall(shape)), make(*x.shape[:-1], 3), "gels")
            for shape in _SYSTEMS
        ],
        "linalg.solve_triangular": _solving(_triangular, lambda a, b: sample(a, b, upper=False)),
        "triangular_solve": _solving(_triangular, lambda a, b: sample(b, a, upper=False)),
        "cholesky_solve": _solving(_triangular, lambda a, b: sample(b, a)),
        "linalg.lu_solve": _solving(_general, lambda a, b: sample(*_factored(_lu, a), b)),
        "lu_solve": _solving(_general, lambda a, b: sample(b, *_factored(_lu, a))),
        "lu_unpack": _solving(_general, lambda a, _: sample(*_factored(_lu, a))),
        "linalg.ldl_solve": _solving(
            _positive_definite, lambda a, b: sample(*_factored(_ldl, a), b)
        ),
        "linalg.householder_product": _solving(
            _general, lambda a, _: sample(*_factored(torch.geqrf, a))
        ),
        "ormqr": _solving(_general, lambda a, b: sample(*_factored(torch.geqrf, a), b)),
    }
)
