"""Every layout through conversions, products and sums, against dense tensors and the CPU's own parts."""

from functools import partial

import pytest
import torch

from agreement import agree, assert_same, noise
from torch_custom import readback
from torch_custom.ops.sparse import _indices, _spmm

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def matrix(seed=0, shape=(6, 8), dtype=torch.float32):
    """Whole numbers, with an empty row and an empty column."""
    values = noise(shape, torch.int8, seed) // 16 * (noise(shape, torch.int8, seed + 9) > 20)
    values[..., 1, :] = values[..., 2] = 0
    return values.to(dtype)


def uncoalesced(dense):
    indices, values = (sparse := dense.to_sparse()).indices(), sparse.values()
    twice = torch.cat([indices.flip(1), indices], 1), torch.cat([values.flip(0) * 2, -values])
    return torch.sparse_coo_tensor(*twice, dense.shape, check_invariants=False)


def falsely_coalesced(dense):
    indices, values = (sparse := dense.to_sparse()).indices(), sparse.values()
    return torch.sparse_coo_tensor(
        indices.flip(1), values.flip(0), dense.shape, is_coalesced=True, check_invariants=False
    )


def unsorted_rows(dense):
    """As the CPU's products are, and with int32 indices."""
    mirrored = dense.flip(1).to_sparse_csr()
    indices = mirrored.crow_indices().int(), (dense.shape[1] - 1 - mirrored.col_indices()).int()
    options = {"device": dense.device, "check_invariants": False}
    return torch.sparse_csr_tensor(*indices, mirrored.values(), dense.shape, **options)


LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda x: x.to_sparse_bsr((3, 2)),
    "bsc": lambda x: x.to_sparse_bsc((3, 2)),
}
FORMS = LAYOUTS | {each.__name__: each for each in (uncoalesced, falsely_coalesced, unsorted_rows)}
COO_FORMS = ["coo", "uncoalesced", "falsely_coalesced"]


def parts(tensor):
    if tensor.is_sparse:
        return tensor._indices(), tensor._values(), tensor.is_coalesced()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


@pytest.fixture(params=["one launch", "radix"])
def each_sort(request, monkeypatch):
    if request.param == "radix":
        monkeypatch.setattr(_indices, "_FEW_KEYS", 1)


@pytest.mark.parametrize("target", LAYOUTS)
@pytest.mark.parametrize("source", ["strided", *LAYOUTS, "uncoalesced"])
def test_conversions_give_the_cpus_parts(source, target, each_sort):
    def converted(dense):
        return LAYOUTS[target](FORMS.get(source, torch.clone)(dense))

    if source.startswith("bs") and target.startswith("cs"):  # which the CPU refuses
        agree(lambda x: converted(x).to_dense(), matrix(), oracle=torch.clone)
    else:
        for dense in (matrix(), matrix(dtype=torch.int16), torch.zeros(3, 2)):
            agree(lambda x: parts(converted(x)), dense)


@pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "bsc"])
def test_batches_and_dense_dimensions(layout):
    block = (3, 2) if layout[0] == "b" else None
    flipped = getattr(torch, f"sparse_{layout[:2]}{'c' if layout[2] == 'r' else 'r'}")

    def converted(dense, dense_dim):
        sparse = dense.to_sparse(
            layout=getattr(torch, f"sparse_{layout}"), blocksize=block, dense_dim=dense_dim
        )
        return (
            parts(sparse),
            parts(sparse.to_sparse(layout=flipped, blocksize=block)),
            sparse.to_dense(),
        )

    batch = torch.stack([matrix(), matrix().flip(0) * 2]).expand(3, 2, 6, 8)
    agree(partial(converted, dense_dim=0), batch)
    agree(partial(converted, dense_dim=1), torch.stack([matrix(), matrix(1)], 2))
    agree(partial(converted, dense_dim=0), torch.stack([matrix(), matrix() * 0]), raises=True)


def as_dense(function, converts, *operands):
    def on_sparse(*dense):
        return function(
            *(convert(each) for convert, each in zip(converts, dense, strict=True))
        ).to_dense()

    agree(on_sparse, *operands, oracle=function, **CLOSE)


@pytest.mark.kernels
@pytest.mark.parametrize("form", FORMS)
def test_products_with_dense_operands(form):
    converts = FORMS[form], torch.clone
    as_dense(torch.mm, converts, matrix(), matrix(1, (8, 3)))
    as_dense(torch.mv, converts, matrix(), matrix(1, (8, 3))[:, 0])
    as_dense(lambda a, b: b @ a, converts, matrix(), matrix(1, (4, 6)))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64, torch.complex64])
@pytest.mark.parametrize("width", [1, 3])
def test_batched_products_in_other_dtypes(dtype, width):
    right = matrix(1, (2, 8, 3), dtype)[..., :width]
    as_dense(torch.bmm, (uncoalesced, torch.clone), matrix(0, (2, 6, 8), dtype), right)


PAIRS = [
    ("coo", "coo"),
    ("uncoalesced", "falsely_coalesced"),
    ("csr", "csr"),
    ("unsorted_rows", "csr"),
    ("csr", "csc"),
    ("csc", "csc"),
]


@pytest.mark.kernels
@pytest.mark.parametrize("forms", PAIRS, ids="-".join)
def test_two_sparse_operands(forms):
    converts = [FORMS[form] for form in forms]
    as_dense(torch.mm, converts, matrix(), matrix(1, (8, 70)))
    as_dense(torch.mm, converts, matrix() * 0, matrix(1, (8, 3)))
    as_dense(torch.mul, converts, matrix(), matrix(1))
    if forms != ("csr", "csc"):
        as_dense(partial(torch.add, alpha=3), converts, matrix(), matrix(1))


@pytest.mark.parametrize("width", [70_000, 1_000_000, 2**40])
def test_products_of_wide_matrices_have_sorted_columns(width, monkeypatch):
    monkeypatch.setattr(_spmm, "_MAX_TERMS", 7)  # the widest is multiplied by sorting, in chunks
    left, narrow = matrix(), matrix(1, (8, 30)).to_sparse()
    stretch = torch.tensor([[1], [width // 30]])
    right = torch.sparse_coo_tensor(narrow.indices() * stretch, narrow.values(), (8, width))
    found, wanted = left.custom().to_sparse() @ right.custom(), left.to_sparse() @ narrow
    assert_same(found.indices(), wanted.indices() * stretch)
    assert_same(found.values(), wanted.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_gradients_of_products(layout, dtype):
    left, right = matrix(dtype=dtype), matrix(1, (8, 3), dtype)
    left, right = (
        (left * 1j + left.flip(0), right * (2 - 1j)) if dtype.is_complex else (left, right)
    )

    def gradients(function, convert, *dense):
        leaves = [LAYOUTS[layout](dense[0]).requires_grad_(), convert(dense[1]).requires_grad_()]
        result = function(*leaves).to_dense()
        found = torch.autograd.grad(result, leaves, result.detach() + 1)
        return [(each.layout, each.to_dense()) for each in found]

    agree(partial(gradients, torch.sparse.mm, torch.clone), left, right, **CLOSE)
    agree(partial(gradients, torch.mm, LAYOUTS[layout]), left, right, **CLOSE)


def test_a_second_derivative_of_a_product():
    indices = matrix().to_sparse().indices().custom()
    values, dense = (noise(shape, torch.float64).custom() for shape in (indices.shape[1:], (8, 2)))
    product = partial(_spmm.times_dense, indices, height=6)
    assert torch.autograd.gradgradcheck(
        product, (values.requires_grad_(), dense.requires_grad_()), fast_mode=True
    )


@pytest.mark.parametrize(
    "function", [torch.sparse.softmax, torch.sparse.log_softmax, torch.sparse.sum]
)
@pytest.mark.parametrize(("sparse_dim", "dim"), [(3, 0), (2, 1), (2, 2), (1, 0)])
def test_softmax_and_sums_with_their_gradients(function, sparse_dim, dim):
    def run(dense):
        sparse = dense.to_sparse(sparse_dim).requires_grad_()
        result = function(sparse, dim).to_dense()
        return result, torch.autograd.grad(result, sparse, result.detach().cos())[0].to_dense()

    agree(run, matrix(shape=(3, 4, 5)) / 4, **CLOSE)


@pytest.mark.kernels
@pytest.mark.parametrize("dim", [[0], [1], [0, 1]])
@pytest.mark.parametrize("reduce", [torch._sparse_csr_sum, torch._sparse_csr_prod])
def test_csr_reductions(reduce, dim):
    for dense in (matrix(), matrix(dtype=torch.int32), torch.eye(5, 3)):
        agree(lambda x: parts(reduce(x.to_sparse_csr(), dim, True)), dense)
    assert reduce(torch.zeros(2, 3).custom().to_sparse_csr(), dim, True).values().shape == (0,)


@pytest.mark.parametrize("other", [torch.clone, torch.Tensor.to_sparse])
def test_mul_broadcasts_the_sparse_operand_too(other):
    """The CPU leaves it in the first column."""
    as_dense(torch.mul, (torch.Tensor.to_sparse, other), matrix()[:, :1] + 1, matrix(1))


def test_alpha_scales_the_second_operand():
    """The CPU scales the sparse one, wherever it stands."""
    as_dense(partial(torch.add, alpha=3), (LAYOUTS["csr"], torch.clone), matrix(), matrix(1))


USES = {
    "to_dense": lambda bad, good: bad.to_dense(),
    "convert": lambda bad, good: (
        bad.to_sparse_csc() if bad.layout != torch.sparse_csc else bad.to_sparse()
    ),
    "times dense": lambda bad, good: bad @ good.to_dense(),
    "times vector": lambda bad, good: bad @ good.to_dense()[0],
    "times sparse": lambda bad, good: good @ bad,
    "mul": lambda bad, good: good * bad,
    "add": lambda bad, good: good + bad,
    "mask": lambda bad, good: good.to_dense().sparse_mask(bad),
}
DAMAGE = [
    *[
        (layout, 1, place, value)
        for layout in ("csr", "csc")
        for place, value in ((0, -1), (-1, 6))
    ],
    *[("csr", 0, place, value) for place, value in ((0, 1), (1, 99), (2, -4), (-1, 99), (-1, 3))],
    *[("bsr", *damage) for damage in ((0, 1, 99), (1, -1, 3))],
    *[("coo", 0, place, value) for place, value in (((0, 0), -1), ((1, -1), 6))],
]


@pytest.mark.kernels
@pytest.mark.parametrize("mode", ["immediate", "deferred"])
@pytest.mark.parametrize(("layout", "part", "place", "value"), DAMAGE)
def test_every_stored_index_and_offset_is_checked(layout, part, place, value, mode):
    good = LAYOUTS[layout](matrix(shape=(6, 6)).custom())
    bad = good.clone()
    parts(bad)[part][place] = value
    for name in USES.keys() - ({"times sparse", "mul", "add"} if layout == "bsr" else set()):
        with (
            pytest.raises(RuntimeError, match=r"out of (bounds|range)"),
            readback.strict(),
            torch.custom.bounds_check(mode),
        ):
            USES[name](bad, good)


def test_memory_follows_the_entries():
    size = 200_000  # dense, one such matrix is 160 GB
    pairs = torch.randint(size, (2, 1000)).custom()
    sparse = torch.sparse_coo_tensor(pairs, torch.ones(1000).custom(), (size, size)).coalesce()
    with readback.strict():
        for layout in (sparse, sparse.to_sparse_csr()):
            leaf = layout.detach().requires_grad_()
            torch.sparse.mm(leaf, torch.ones(size, 2, device="custom")).sum().backward()
            assert leaf.grad.layout == leaf.layout and (layout @ layout * layout)._nnz() < 1000
        sparse.to_sparse_bsr((2, 2)).to_sparse_bsc((2, 2))
    assert torch.custom.max_memory_allocated() < 200 * size


def test_compressed_tensors_have_plans_for_changing_sizes(replaying):
    def step(size):
        dense = torch.rand(size, size).sub(0.5).relu()
        csr, coo, vector = (
            dense.to_sparse_csr().custom(),
            dense.to_sparse().custom(),
            dense[0].custom(),
        )
        with readback.track() as seen:
            found = (
                csr @ vector,
                csr.to_sparse(),
                coo.to_sparse_csr(),
                csr.to_sparse_csc(),
                csr.sum(1, True),
            )
        for got, wanted in zip(
            found, (dense @ dense[0], *[dense] * 3, dense.sum(1, True)), strict=True
        ):
            assert_same(got.cpu().to_dense(), wanted, **CLOSE)
        return seen.miss_reasons

    assert step(20) and not [step(size) for size in range(21, 30)][-1]
