from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.linalg import solve_triangular

from agreement import agree, laid_out, noise, same_error, tensors

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def well_conditioned(batches, size, dtype):
    return noise((*batches, size, size), dtype) / (4 * size + 1) + 2 * torch.eye(size)


@pytest.mark.kernels
@given(st.data(), st.booleans(), st.booleans(), st.booleans())
def test_any_layout_and_broadcast(data, upper, left, unitriangular):
    dtype = data.draw(st.sampled_from([torch.float32, torch.complex64]))
    size, columns = (data.draw(st.sampled_from(sizes)) for sizes in ([5, 1, 0, 9], [3, 1, 0, 19]))
    of_a, of_b = data.draw(st.sampled_from([((2,), ()), ((), ()), ((), (3,)), ((2, 1), (3,))]))
    a = data.draw(laid_out(well_conditioned(of_a, size, dtype)))
    b = data.draw(tensors((*of_b, *((size, columns) if left else (columns, size))), dtype, True))
    solve = partial(solve_triangular, upper=upper, left=left, unitriangular=unitriangular)
    agree(solve, a, b, **CLOSE)


@pytest.mark.kernels
@pytest.mark.large
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("unitriangular", [False, True])
def test_a_large_system_reads_only_its_triangle(upper, unitriangular):
    unread = torch.ones(131, 131, dtype=torch.bool).triu(1 - unitriangular)
    a = well_conditioned((2,), 131, torch.float32).masked_fill(
        unread.T if upper else unread, torch.nan
    )
    solve = partial(solve_triangular, upper=upper, unitriangular=unitriangular)
    assert agree(solve, a, noise((2, 131, 150), torch.float32), **CLOSE).isfinite().all()


def test_conjugate_views_and_an_out_that_is_an_operand():
    a, b = well_conditioned((), 4, torch.complex64), noise((4, 4), torch.complex64)
    agree(lambda a, b: solve_triangular(a.mH, b.conj(), upper=True), a, b, **CLOSE)
    agree(lambda a, b: solve_triangular(a, b, upper=True, out=b), a, b, **CLOSE)


def test_the_result_has_the_cpus_strides():
    for left in (True, False):
        solve = partial(solve_triangular, upper=True, left=left)
        agree(lambda a, solve=solve: solve(a, a.expand(2, 3, 3)).stride(), torch.eye(3))


@pytest.mark.parametrize(
    "shapes", [((3,), (3, 2)), ((3, 3), (3,)), ((2, 3), (3, 2)), ((3, 3), (2, 3))]
)
def test_bad_shapes(shapes):
    assert same_error(partial(solve_triangular, upper=True), *map(torch.ones, shapes))
