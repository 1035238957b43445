"""The equations that define a factorisation, whose signs, order or pivots PyTorch leaves open.

Each function takes a case's results and then its op's arguments, and gives relative errors by name.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Residuals = dict[str, float]


def _error(actual: Tensor, expected: Tensor, scale: Tensor | None = None) -> float:
    """The worst of a batch of matrices, each against its own size."""
    size = torch.linalg.matrix_norm(expected if scale is None else scale)
    errors = torch.linalg.matrix_norm(actual - expected) / size.where(size > 0, 1)
    return float(errors.nan_to_num(torch.inf).max()) if errors.numel() else 0


def _skew(columns: Tensor) -> float:
    products = columns.mH @ columns
    return _error(products, torch.eye(products.shape[-1]).to(products).expand_as(products))


def _unless(holds: Tensor | bool) -> float:
    return 0 if holds else torch.inf


def _svd(results: list[Tensor], a: Tensor, *_: Any, **__: Any) -> Residuals:
    u, s, vh = results[:3]
    rank = s.shape[-1]
    return {
        "A = U S Vh": _error(u[..., :rank] * s[..., None, :] @ vh[..., :rank, :], a),
        "orthonormal U": _skew(u),
        "orthonormal V": _skew(vh.mH),
        "descending S": _unless((s.diff() <= 0).all() & (s >= 0).all()),
    }


def _former_svd(results: list[Tensor], a: Tensor, *_: Any, **__: Any) -> Residuals:
    return _svd([*results[:2], results[2].mH], a)


def _eigenpairs(values: Tensor, vectors: Tensor, a: Tensor) -> float:
    return _error(a.to(vectors) @ vectors, vectors * values[..., None, :], a)


def _hermitian(a: Tensor) -> Tensor:
    """From its lower triangle."""
    return a.tril(-1) + a.tril(-1).mH + a.diagonal(0, -2, -1).real.diag_embed()


def _eigh(results: list[Tensor], a: Tensor, UPLO: str = "L") -> Residuals:
    values, vectors = results[:2]
    whole = _hermitian(a.mH if UPLO.upper() == "U" else a)
    return {
        "A V = V L": _eigenpairs(values, vectors, whole),
        "orthonormal V": _skew(vectors),
        "ascending L": _unless((values.diff() >= 0).all()),
    }


def _eigvals(results: list[Tensor], a: Tensor) -> Residuals:
    """Sums of the first n powers fix n values, in any order and with their multiplicities."""
    size = torch.linalg.matrix_norm(a)[..., None]
    size = size.where(size > 0, 1)
    errors = [
        ((results[0] / size) ** power).sum(-1)
        - (a / size[..., None]).matrix_power(power).diagonal(0, -2, -1).sum(-1)
        for power in range(1, a.shape[-1] + 1)
    ]
    # High powers are too small to show much, so each value must also make A - L singular.
    shifted = a[..., None, :, :] - results[0][..., None, None] * torch.eye(a.shape[-1])
    nearest = torch.linalg.svdvals(shifted.nan_to_num())[..., -1] / size
    return {
        "sums of powers of L": float(torch.stack(errors).abs().nan_to_num(torch.inf).max()),
        "singular A - L": float(nearest.max()),
    }


def _eig(results: list[Tensor], a: Tensor) -> Residuals:
    values, vectors = results[:2]
    lengths = torch.linalg.vector_norm(vectors, dim=-2, keepdim=True)
    return _eigvals(results, a) | {
        "A V = V L": _eigenpairs(values, vectors, a),
        "unit V": _error(lengths, torch.ones_like(lengths)),
    }


def _qr(results: list[Tensor], a: Tensor, *_: Any, **__: Any) -> Residuals:
    q, r = results[:2]
    shape = {"triangular R": _unless(r.equal(r.triu()))}
    if not q.numel():  # mode="r"
        return shape | {"Ah A = Rh R": _error(r.mH @ r, a.mH @ a)}
    return shape | {"A = Q R": _error(q @ r, a), "orthonormal Q": _skew(q)}


def _geqrf(results: list[Tensor], a: Tensor) -> Residuals:
    rank = min(a.shape[-2:])
    q = torch.linalg.householder_product(results[0][..., :rank], results[1])
    return _qr([q, results[0][..., :rank, :].triu()], a)


def _lu(results: list[Tensor], a: Tensor, *_: Any, **__: Any) -> Residuals:
    order, lower, upper = results[:3]
    is_permutation = ((order == 0) | (order == 1)).all() and not _skew(order)
    is_unit = (lower.diagonal(0, -2, -1) == 1).all()
    return {
        "A = P L U": _error(order @ lower @ upper, a),
        "a permutation P": _unless(is_permutation),
        "triangular L and U": _unless(
            is_unit and lower.equal(lower.tril()) and upper.equal(upper.triu())
        ),
    }


def _lu_factor(results: list[Tensor], a: Tensor, *_: Any, **__: Any) -> Residuals:
    packed, pivots = results[:2]
    rows = pivots.clamp(1, a.shape[-2])
    found = _lu(list(torch.lu_unpack(packed, rows)), a)
    found["pivots in range"] = _unless(rows.equal(pivots))
    for info in results[2:3]:
        if not (info.is_floating_point() or info.is_complex()):  # otherwise it begins the `out`
            is_singular = (packed.diagonal(0, -2, -1) == 0).any(-1)
            found["info"] = _unless(is_singular.equal(info > 0))
    return found


def _ldl_factor(results: list[Tensor], a: Tensor, hermitian: bool = False, **_: Any) -> Residuals:
    """The factors are multiplied out, from the last block to the first."""
    packed, pivots = results[:2]
    order = a.shape[-1]
    if not ((pivots.abs() >= 1) & (pivots.abs() <= order)).all():
        return {"A = L D Lt": torch.inf, "triangular L": torch.inf}
    mirror = (lambda x: x.mH) if hermitian else (lambda x: x.mT)
    products = torch.zeros_like(packed).contiguous()
    listed = pivots.reshape(-1, order).tolist()
    batch = products.view(-1, order, order), packed.reshape(-1, order, order), listed
    for product, factors, rows in zip(*batch, strict=True):
        end = order
        while end:
            block = slice(max(end - 1 - (rows[end - 1] < 0), 0), end)
            product[block, block] = factors[block, block] + mirror(factors[block, block].tril(-1))
            product[end:] += factors[end:, block] @ product[block]
            product[:, end:] += product[:, block] @ mirror(factors[end:, block])
            pair = [end - 1, abs(rows[end - 1]) - 1]
            product[pair] = product[pair[::-1]]
            product[:, pair] = product[:, pair[::-1]]
            end = block.start
    return {
        "A = L D Lt": _error(products, _hermitian(a) if hermitian else a.tril() + a.tril(-1).mT),
        "triangular L": _unless(packed.equal(packed.tril())),
    }


_BY_OP: dict[str, Callable[..., Residuals]] = {
    "linalg.svd": _svd,
    "svd": _former_svd,
    "linalg.eigh": _eigh,
    "linalg.eig": _eig,
    "linalg.eigvals": _eigvals,
    "linalg.qr": _qr,
    "qr": _qr,
    "geqrf": _geqrf,
    "linalg.lu": _lu,
    "linalg.lu_factor": _lu_factor,
    "linalg.lu_factor_ex": _lu_factor,
    "lu": _lu_factor,
    "linalg.ldl_factor": _ldl_factor,
}


def residuals_of(op: str) -> Callable[..., Residuals] | None:
    """For a case whose arguments are an OpInfo sample's input, args and kwargs."""
    return partial(_of_sample, _BY_OP[op]) if op in _BY_OP else None


def _of_sample(
    residuals: Callable[..., Residuals],
    results: list[Tensor],
    first: Tensor,
    args: Any,
    kwargs: dict[str, Any],
    *out: Any,
) -> Residuals:
    return residuals(results, first, *args, **kwargs)
