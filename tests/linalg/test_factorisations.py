"""Results that are not unique, judged by the gate's residuals beside the CPU's own."""

import gc

import pytest
import torch
from torch import linalg

from agreement import COMPLEX, WHOLE_FLOATS, agree, noise
from custom_gate.suites._residuals import residuals_of
from custom_gate.suites._spectra import SPECTRA, with_spectrum
from torch_custom import readback

MULTIPLE = 4  # of the CPU's residual, which counts as two last places at least
RECTANGULAR, HERMITIAN = ["svd", "qr", "lu"], ["eigh", "ldl_factor"]
NAMES = [*RECTANGULAR, *HERMITIAN, "eig"]


def widened(x):
    x = x.cpu()
    is_inexact = x.is_floating_point() or x.is_complex()
    return x.to(torch.promote_types(x.dtype, torch.float64)) if is_inexact else x


def too_large(name, a, fault=lambda *results: results, **options):
    """The names of the device's residuals that are over the limit."""
    op, residuals = getattr(linalg, name), residuals_of(f"linalg.{name}")
    with readback.strict():
        outcomes = op(a, **options), fault(*op(a.custom(), **options))
    theirs, ours = (
        residuals([*map(widened, outcome)], widened(a), (), options) for outcome in outcomes
    )
    assert max(theirs.values()) < 1e-4
    # The nth power of a value has n times its error.
    places = {key: 2 * (a.shape[-1] if "powers" in key else 1) for key in theirs}
    least = {key: max(theirs[key], places[key] * torch.finfo(a.dtype).eps) for key in theirs}
    return {key for key in theirs if not ours[key] <= MULTIPLE * least[key]}


def operand(name, spectrum, order, dtype=torch.float32, more_rows=3, count=2):
    torch.manual_seed(order)
    rows = order + more_rows * (name in RECTANGULAR)
    made = (with_spectrum(spectrum, rows, order, dtype, name in HERMITIAN) for _ in range(count))
    return torch.stack([*made])


@pytest.mark.kernels
@pytest.mark.parametrize("name", NAMES)
def test_every_step_of_the_blocked_algorithms(name, small_blocks):
    assert not too_large(name, operand(name, "even", 5 if name == "eig" else 7, count=1))


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["svd", "eigh"])
def test_a_batch_of_tiny_matrices(name):
    assert not too_large(name, operand(name, "even", 3))


@pytest.mark.parametrize("dtype", [torch.float32, COMPLEX[-1]])
@pytest.mark.parametrize("name", NAMES)
def test_hard_spectra(name, dtype):
    for spectrum in SPECTRA:
        for order in (9, 31) if name == "eig" else (9, 31, 70):
            a = operand(name, spectrum, order, dtype)
            assert not too_large(name, a), (spectrum, order)


@pytest.mark.parametrize("name", NAMES)
def test_complex_panels(name, small_blocks):
    a = operand(name, "even", 13, COMPLEX[-1])
    assert not too_large(name, a, **{"hermitian": True} if name == "ldl_factor" else {})


@pytest.mark.parametrize("name", RECTANGULAR)
@pytest.mark.parametrize("more_rows", [0, 30])
def test_square_tall_and_wide(name, more_rows, small_blocks):
    a = operand(name, "even", 9, more_rows=more_rows)
    options = {"svd": {"full_matrices": False}, "qr": {"mode": "complete"}, "lu": {}}[name]
    for matrix in (a, a.mT):
        assert not too_large(name, matrix) | too_large(name, matrix, **options)


@pytest.mark.parametrize("name", ["svd", "eigh", "qr", "eig"])
@pytest.mark.parametrize("order", [4, 40])
def test_the_ends_of_the_range_and_special_patterns(name, order):
    a, ones = operand(name, "even", order, more_rows=0)[0], torch.ones(order, order)
    grades = torch.logspace(0, -15, order)
    graded = grades[:, None] * a * grades
    shift = torch.eye(order).roll(1, 0)  # on which the usual shifts make no progress
    patterns = [
        a * 1e36,
        a * 1e-36,
        a * 0,
        ones,
        torch.eye(order),
        graded,
        graded.flip(0, 1),
        shift,
    ]
    for number, pattern in enumerate(patterns):
        assert not too_large(name, pattern), number


def mixed(vectors):
    """Within a cluster, this leaves each column a vector of it."""
    vectors[..., 0] += 1e-4 * vectors[..., 2]
    return vectors


def test_planted_faults_fail():
    a = with_spectrum("even", 30, 30, torch.float32)
    clustered = a @ (a @ a.mT).inverse() @ a.mT
    fault = too_large("eigh", clustered, lambda values, vectors: (values, mixed(vectors)))
    assert fault == {"orthonormal V"}
    graded = operand("svd", "graded", 30)
    assert too_large("svd", graded, lambda u, s, vh: (u, s * (s > 1e-5), vh)) == {"A = U S Vh"}
    indefinite = operand("ldl_factor", "even", 9)
    assert too_large("ldl_factor", indefinite, lambda ld, pivots: (ld, pivots.abs()))


@pytest.mark.parametrize("order", [6, 40])
@pytest.mark.parametrize("flips", [False, True])
def test_a_graded_band_keeps_its_small_values(order, flips):
    diagonal = torch.logspace(0, -12, order)
    diagonal = diagonal.flip(0) if flips else diagonal
    a = diagonal.diag() + (diagonal[1:] * diagonal[:-1]).sqrt().diag(1) / 4
    for op, operand in ((linalg.svdvals, a), (linalg.eigvalsh, a.T)):
        found, true = op(operand.custom()).cpu(), op(operand.double()).float()
        torch.testing.assert_close(found, true, rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", WHOLE_FLOATS)
def test_a_real_matrix_has_real_eigenpairs_or_conjugate_ones(dtype):
    a = noise((20, 20), dtype)
    values, vectors = (result.cpu() for result in linalg.eig(a.custom()))
    is_real, upper = values.imag == 0, (values.imag > 0).nonzero()[:, 0]
    assert is_real.sum() == (linalg.eigvals(a).imag == 0).sum() == 20 - 2 * len(upper)
    assert not vectors[:, is_real].imag.any()
    assert values[upper + 1].equal(values[upper].conj())
    assert vectors[:, upper + 1].equal(vectors[:, upper].conj())


def test_eigenvalues_of_defective_and_badly_scaled_matrices():
    def sizes(a):
        return linalg.eigvals(a).abs().sort().values

    jordan = 2 * torch.eye(8) + torch.ones(7).diag(-1)
    agree(sizes, jordan)
    assert not too_large("eig", jordan) | too_large("eig", jordan.T)
    scales = torch.logspace(-6, 6, 8)
    agree(sizes, scales[:, None] * noise((8, 8), torch.float32) / scales, rtol=1e-4, atol=0)


def test_lu_without_exchanges(small_blocks):
    a = noise((2, 9, 9), torch.float32) + 20 * torch.eye(9)[:, :9].flip(0) + 9 * torch.eye(9)
    order, lower, upper = linalg.lu(a.custom(), pivot=False)
    assert not order.numel()
    torch.testing.assert_close((lower @ upper).cpu(), a, rtol=1e-3, atol=1e-3)


def test_lu_leaves_no_memory_for_the_collector(small_blocks):
    a = operand("lu", "even", 9).custom()
    before = torch.custom.memory_allocated()
    gc.disable()
    try:
        torch.linalg.lu(a)
        assert torch.custom.memory_allocated() == before
    finally:
        gc.enable()
