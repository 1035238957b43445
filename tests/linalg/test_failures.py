"""Singular, indefinite, empty, non-finite and malformed input."""

import math

import pytest
import torch
from torch import linalg

import torch_custom
from agreement import agree, noise, same_error
from custom_backend.kernels.linalg import schur, spectrum

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def with_bad_second_matrix(order, value):
    a = torch.eye(order).repeat(3, 1, 1) + 0.001
    a[1, -2, :], a[1, :, -2] = value, value
    return a


@pytest.mark.parametrize("order", [4, 70])
def test_a_singular_matrix_is_named_in_the_cpus_words(order):
    a = with_bad_second_matrix(order, 0)
    for op in (linalg.cholesky, linalg.inv, linalg.lu_factor, torch.cholesky_inverse):
        assert "(Batch element 1)" in same_error(op, a)
        assert "Batch" not in same_error(op, a[1])
    assert "(Batch element 1)" in same_error(linalg.solve, a, a)
    assert "full rank" in same_error(lambda a: linalg.lstsq(a, a, driver="gels"), a)
    assert "Batch element 1" in str(agree(linalg.ldl_factor, a, raises=True))
    for op in (linalg.cholesky_ex, linalg.inv_ex, linalg.lu_factor_ex, linalg.ldl_factor_ex):
        assert agree(lambda a, op=op: op(a).info, a).tolist() == [0, order - 1, 0]
        agree(lambda a, op=op: op(a, check_errors=True), a, raises=True)
    agree(lambda a: (*a[1].slogdet(), a[1].det().abs(), linalg.matrix_rank(a)), a, atol=0, rtol=0)


@pytest.mark.parametrize("value", [-1, math.nan])
def test_the_first_minor_that_is_not_definite(value):
    a = torch.eye(150).repeat(2, 1, 1)
    a[1, 80, 80] = a[1, 140, 140] = value
    assert agree(lambda a: linalg.cholesky_ex(a).info, a).tolist() == [0, 81]


@pytest.mark.parametrize("order", [4, 40])
def test_matrices_that_are_not_finite(order):
    nan, infinite = (with_bad_second_matrix(order, value) for value in (math.nan, math.inf))
    for op in (linalg.svd, linalg.svdvals, linalg.pinv):
        assert "(Batch element 1)" in same_error(op, nan)
    assert "(Batch element 1)" in str(agree(linalg.eigvalsh, nan, raises=True))
    for a in (nan, infinite):
        assert "(Batch element 1)" in str(agree(linalg.eig, a, raises=True))
        for op in (torch.matrix_exp, linalg.inv, linalg.det, lambda a: linalg.qr(a).R):
            found = op(a.custom()).cpu()
            assert [bool(result.isfinite().all()) for result in found] == [True, False, True]
        assert linalg.ldl_factor_ex(a.custom()).pivots.abs().max() <= order
    for found in (*linalg.svd(infinite.custom()), *linalg.eigh(infinite.custom())):
        assert found[1].isnan().all() and found[::2].isfinite().all()


@pytest.mark.parametrize("op", [linalg.eigh, linalg.svd, linalg.eig])
@pytest.mark.parametrize("order", [6, 40])
def test_an_iteration_that_reaches_its_bound_raises(op, order, monkeypatch):
    for module in (spectrum, schur):
        monkeypatch.setattr(module, "max_steps", lambda order: order)
    a = torch.stack([torch.eye(order), noise((order, order), torch.float32)])
    with pytest.raises(linalg.LinAlgError, match=r"Batch element 1.*failed to converge"):
        op(a.custom())


def test_a_deferred_failure_comes_later_and_leaves_out_alone():
    a, out = with_bad_second_matrix(4, math.nan).custom(), torch.ones(3, 4, device="custom")
    with pytest.raises(linalg.LinAlgError, match="Batch element 1"):  # noqa: SIM117
        with torch_custom.readback.track() as seen, torch.custom.bounds_check("deferred"):
            linalg.svdvals(a, out=out)
            downloads = seen.downloads
    assert downloads == 0 and out.eq(1).all()


@pytest.mark.parametrize("pivot", [0, 5, -5, 2**31 - 1])
def test_pivots_out_of_range(pivot):
    a, pivots = torch.eye(4, device="custom"), torch.tensor([1, pivot, 3, 4]).int().custom()
    for op in (linalg.lu_solve, linalg.ldl_solve, lambda a, pivots, _: torch.lu_unpack(a, pivots)):
        with pytest.raises(RuntimeError, match="Pivots given to"):
            op(a, pivots, a)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 0), (3, 0), (2, 0, 3)])
def test_empty_matrices(shape):
    a = torch.ones(shape)
    ops = [linalg.svd, linalg.lu, linalg.pinv, lambda a: linalg.qr(a, "complete")]
    if shape[-1] == shape[-2]:
        ops += [linalg.eig, linalg.eigh, linalg.inv_ex, linalg.slogdet, linalg.matrix_exp]
    for op in ops:
        agree(op, a, rtol=0, atol=0)


@pytest.mark.parametrize(
    "op", [linalg.cholesky, linalg.inv, linalg.eigh, linalg.slogdet, linalg.ldl_factor]
)
def test_malformed_matrices(op):
    for a in (torch.ones(3), torch.ones(2, 3), torch.eye(2).long(), torch.eye(2).half()):
        agree(op, a, raises=True)


def test_one_bad_out_leaves_the_others_unwritten():
    outs = torch.ones(2, 2), torch.ones(2, 2).long()
    agree(lambda a, q, r: linalg.qr(a, out=(q, r)), torch.eye(2), *outs, raises=True)


def test_an_order_beyond_the_limit_is_refused_at_once():
    with pytest.raises(NotImplementedError, match="up to 4096, not 5000"):
        linalg.eigvals(torch.ones((), device="custom").expand(5000, 5000))
