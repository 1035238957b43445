"""Results that are unique, beyond the gate's small samples, and what a call costs."""

from functools import partial

import pytest
import torch
from torch import linalg
from torch.utils._pytree import tree_leaves

from agreement import COMPLEX, agree, noise
from torch_custom import readback
from torch_custom.ops.linalg import lstsq

CLOSE = {"rtol": 2e-4, "atol": 2e-4}


def definite(shape, dtype=torch.float32):
    a = noise(shape, dtype) / 3
    return a @ a.mH / shape[-1] + torch.eye(shape[-1])


def with_reflectors(op):
    return lambda a, b: op(*torch.geqrf(a), b)


SOLVERS = {
    "cholesky": lambda a, b: (linalg.cholesky(a), linalg.cholesky(a, upper=True)),
    "solve": lambda a, b: (linalg.solve(a.flip(-1), b), linalg.inv(a.flip(-1))),
    "det": lambda a, b: (linalg.det(a.flip(-1)), *linalg.slogdet(a.flip(-1))),
    "ldl_solve": lambda a, b: linalg.ldl_solve(*linalg.ldl_factor(a.flip(-1) + a.flip(-1).mT), b),
    "ormqr": with_reflectors(torch.ormqr),
}
MORE_SOLVERS = {
    "cholesky_solve": lambda a, b: (b.cholesky_solve(a), a.cholesky_inverse(upper=True)),
    "lu_solve": lambda a, b: linalg.lu_solve(*linalg.lu_factor(a.flip(-1)), b, adjoint=True),
    "one Hermitian ldl": lambda a, b: linalg.ldl_solve(
        *linalg.ldl_factor(a[0].flip(-1) + a[0].flip(-1).mH, hermitian=True), b, hermitian=True
    ),
    "from the right": lambda a, b: linalg.solve(a.flip(-1), b.mH, left=False),
    "ormqr from the right": with_reflectors(lambda a, tau, b: a.ormqr(tau, b.mT, False, True)),
    "householder_product": with_reflectors(lambda a, tau, b: a.orgqr(tau[..., :-2])),
    "pinv": lambda a, b: (linalg.pinv(a[..., 2:]), linalg.pinv(a, hermitian=True)),
    "matrix_exp": lambda a, b: torch.stack([-4 * a, a / 9, a - a.flip(-1)]).matrix_exp(),
}


@pytest.mark.kernels
@pytest.mark.parametrize("name", SOLVERS)
def test_blocked_solvers(name, small_blocks):
    agree(SOLVERS[name], definite((1, 6, 6)), noise((1, 6, 7), torch.float32), **CLOSE)


@pytest.mark.kernels
def test_reflectors_and_exponentials_of_tiny_matrices():
    a = definite((2, 3, 3))
    agree(SOLVERS["ormqr"], a, a, **CLOSE)
    agree(torch.matrix_exp, 2 * a, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float32, COMPLEX[-1]])
@pytest.mark.parametrize("name", SOLVERS | MORE_SOLVERS)
def test_large_systems(name, dtype):
    a, b = definite((2, 97, 97), dtype), noise((2, 97, 70), dtype) / 30
    agree((SOLVERS | MORE_SOLVERS)[name], a, b, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("driver", ["gels", "gelsy", "gelsd"])
@pytest.mark.parametrize("shape", [(90, 40), (40, 90)])
def test_least_squares(driver, shape):
    a, b = noise((2, *shape), torch.float32), noise((2, shape[0], 3), torch.float32, seed=1)
    agree(partial(linalg.lstsq, driver=driver), a, b, **CLOSE)
    agree(partial(linalg.lstsq, driver=driver), a[0], b[0, :, 0], **CLOSE)


def test_least_squares_of_deficient_rank_has_the_least_norm():
    a = noise((9, 2), torch.float32) @ noise((2, 5), torch.float32)
    found = agree(partial(linalg.lstsq, driver="gelsd"), a, noise((9, 2), torch.float32), **CLOSE)
    assert found.rank == 2 and not found.residuals.numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
def test_least_squares_takes_singular_values_only_if_the_rank_is_in_doubt(
    dtype, scale, monkeypatch
):
    taken, svd = [], lstsq.svd
    monkeypatch.setattr(lstsq, "svd", lambda a: taken.append(a) or svd(a))
    a, b = noise((2, 60, 40), dtype) * scale, noise((2, 60, 2), dtype, seed=1) * scale
    assert agree(linalg.lstsq, a, b, **CLOSE).rank.tolist() == [40, 40]
    assert agree(linalg.lstsq, a.mT, b[:, :40], **CLOSE).rank.tolist() == [40, 40]
    assert not taken
    a[1, :, 7] = a[1, :, 3] - a[1, :, 30]
    found, expected = linalg.lstsq(a.custom(), b.custom()), linalg.lstsq(a, b, driver="gelsd")
    assert found.rank.tolist() == [40, 39]
    torch.testing.assert_close(found.solution.cpu(), expected.solution, **CLOSE)


def test_least_squares_can_be_captured():
    a, b = noise((60, 40), torch.float32), noise((60, 2), torch.float32, seed=1)
    ours, sides, graph = torch.eye(60, 40, device="custom"), b.custom(), torch.custom.Graph()
    with torch.custom.graph(graph):
        solution = linalg.lstsq(ours, sides).solution
    ours.copy_(a)
    graph.replay()
    torch.testing.assert_close(solution.cpu(), linalg.lstsq(a, b).solution, **CLOSE)


@pytest.mark.parametrize(
    "loss",
    [
        lambda a: linalg.cholesky(a).sin().sum() + a.logdet().sum() + a.inverse().square().sum(),
        lambda a: linalg.svdvals(a[..., 1:]).log().sum() + linalg.eigvalsh(a).square().sum(),
        lambda a: linalg.qr(a).R.square().cumsum(-1).mean() + a.mT.slogdet()[1].sum(),
    ],
)
def test_gradients_of_large_matrices(loss):
    def gradient(a):
        a = a.clone().requires_grad_()
        return torch.autograd.grad(loss(a), a)

    agree(gradient, definite((2, 70, 70)), **CLOSE)


EX_FORMS = [
    linalg.cholesky_ex,
    linalg.inv_ex,
    linalg.lu_factor_ex,
    lambda a: linalg.solve_ex(a, a),
    linalg.qr,
    linalg.matrix_exp,
]


def tracked(op, shape):
    a = definite(shape).custom()
    op(a)
    with readback.track() as seen:
        op(a)
    return seen


@pytest.mark.parametrize("op", EX_FORMS)
def test_a_batch_of_small_matrices_takes_one_launch(op):
    seen = tracked(op, (300, 4, 4))
    assert (seen.launches, seen.downloads, seen.misses) == (1, 0, 0)


@pytest.mark.parametrize("op", [*EX_FORMS[:-1], linalg.ldl_factor_ex, linalg.det])
def test_the_ex_forms_read_nothing(op):
    assert tracked(op, (70, 70)).downloads == 0


@pytest.mark.parametrize("op", [linalg.eigh, linalg.svd, linalg.eig, linalg.cholesky])
def test_other_forms_read_one_status_word(op):
    for shape in ((300, 3, 3), (70, 70)):
        assert tracked(op, shape).downloads_by_purpose == {"status": 1}
    if op is not linalg.eig:  # one for the work, and the others for the check
        assert tracked(op, (300, 3, 3)).launches <= 3


@pytest.mark.parametrize(
    "op",
    [
        *(linalg.cholesky, linalg.inv, linalg.det, linalg.ldl_factor, linalg.qr, linalg.eigh),
        *(linalg.eigvalsh, linalg.svd, linalg.svdvals, linalg.eig, linalg.eigvals),
        *(linalg.matrix_exp, linalg.pinv, lambda a: linalg.lstsq(a, a[..., :1], driver="gels")),
    ],
)
@pytest.mark.parametrize("shape", [(130, 130), (500, 4, 4)])
def test_working_memory_is_within_three_times_the_operands(op, shape):
    a = definite(shape).custom()
    torch.custom.empty_cache()  # or earlier tests' blocks, up to a quarter larger, would be counted
    torch.custom.reset_peak_memory_stats()
    before = torch.custom.memory_allocated()
    results = sum(leaf.nbytes for leaf in tree_leaves(op(a)))
    assert torch.custom.max_memory_allocated() - before - results <= 3 * (a.nbytes + results)


def test_least_squares_of_full_rank_is_within_that_memory_too():
    test_working_memory_is_within_three_times_the_operands(
        lambda a: linalg.lstsq(a, a[..., :1]), (130, 130)
    )


def test_factors_of_any_dtype_are_unpacked():
    lu, pivots = linalg.lu_factor(noise((2, 5, 4), torch.float32))
    agree(torch.lu_unpack, lu.half(), pivots)
