"""Sparse gradients and matrices as programs use them. The gate's sparse suite has the single ops."""

import io
from functools import partial

import pytest
import torch
from torch import nn

from agreement import agree, assert_same, noise
from torch_custom import readback

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
CLOSE = {"rtol": 1e-5, "atol": 1e-5}
MATRIX = noise((7, 9), torch.float32).relu()
LAYOUTS = [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr]


@pytest.mark.parametrize(
    "optimizer",
    [torch.optim.SparseAdam, torch.optim.Adagrad, partial(torch.optim.SGD, momentum=0.9)],
)
@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_training_with_sparse_gradients(layer, optimizer):
    def train(weight, ids):
        table = layer(7, 9, sparse=True, padding_idx=2, _weight=weight.clone())
        stepper = optimizer(table.parameters(), lr=0.1)
        for _ in range(3):
            stepper.zero_grad()
            for part in (ids, ids[:1]):
                table(part).sin().sum().backward()
            stepper.step()
        assert table.weight.grad.is_sparse
        return table.weight.detach(), table.weight.grad.to_dense()

    agree(train, MATRIX, torch.tensor([[1, 5, 1], [2, 0, 5]]), **CLOSE)


@pytest.mark.parametrize("convert", LAYOUTS)
def test_a_graph_convolution(convert):
    def layer(adjacency, x):
        sparse, x = convert(adjacency), x.clone().requires_grad_()
        y = torch.sparse.mm(sparse, x)
        return y, x.T @ convert(adjacency.T), torch.autograd.grad(y.square().sum(), x)

    agree(layer, MATRIX, noise((9, 20), torch.float32) / 3, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bad", [[[0, 9], [0, 1]], [[0, 1], [0, 9]]])
def test_a_bad_stored_index_raises_and_writes_nothing(bad):
    indices, dense = torch.tensor(bad, device="custom"), torch.ones(3, 3, device="custom")
    sparse = torch.sparse_coo_tensor(indices, dense[0, :2].clone(), (3, 3), check_invariants=False)
    for use in (
        dense.add_,
        dense.sparse_mask,
        lambda sparse: sparse @ dense,
        torch.Tensor.to_dense,
    ):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            use(sparse)
    assert_same(dense, torch.ones(3, 3))


@pytest.mark.parametrize("convert", [*LAYOUTS, lambda x: x[:6].to_sparse_bsr((2, 3))])
def test_moving_copying_saving_and_printing(convert):
    theirs, file = convert(MATRIX), io.BytesIO()
    with readback.strict():
        holder = nn.Module()
        holder.register_buffer("matrix", theirs)
        ours = holder.to("custom").matrix
        torch.save(ours, file)
        file.seek(0)
        for tensor in (ours.clone(), torch.load(file), ours.double().float()):
            assert (tensor.device.type, tensor.layout) == ("custom", theirs.layout)
            assert_same(tensor.cpu().to_dense(), theirs.to_dense())
        assert "device='custom:0'" in repr(ours) and f"nnz={theirs._nnz()}" in repr(ours)


def test_a_sparse_parameter_moves_with_its_module():
    holder = nn.ParameterList([MATRIX.to_sparse()]).to("custom")
    assert holder[0].device.type == "custom"
    assert_same(holder[0].cpu().detach().to_dense(), MATRIX)


def test_other_ops_are_counted_fallbacks_that_get_no_bad_index(monkeypatch):
    monkeypatch.setenv("TORCH_CUSTOM_FALLBACK", "allow")
    ours, dense = MATRIX.to_sparse().to("custom"), MATRIX.T.to("custom")
    with readback.track() as seen:
        product = torch.hspmm(ours, dense)
    assert seen.fallbacks == {"aten::hspmm": 1}
    assert_same(product.to_dense(), MATRIX @ MATRIX.T, **CLOSE)
    ours._indices()[1, 0] = 9
    with pytest.raises(RuntimeError, match=r"index 9 .* out of bounds for size 9"):
        torch.hspmm(ours, dense)
    rows = MATRIX[:, :7].triu().to_sparse_csr().to("custom")
    rows.crow_indices()[1] = 99
    with pytest.raises(RuntimeError, match="out of range or out of order"):
        torch.triangular_solve(dense[:7], rows)


def test_an_op_that_takes_no_sparse_tensor_is_named():
    with pytest.raises(NotImplementedError, match=r"aten::exp is not available for sparse"):
        MATRIX.to("custom").to_sparse().exp()


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_a_matmul_that_reduces_its_rows_with_ties_and_an_empty_row(reduce):
    def layer(adjacency, x):
        sparse, x = adjacency.to_sparse_csr().requires_grad_(), x.clone().requires_grad_()
        y = torch.sparse.mm(sparse, x, reduce)
        of_sparse, of_x = torch.autograd.grad(y, (sparse, x), y.detach().cos())
        return y, of_sparse.values(), of_x

    adjacency = MATRIX.sign().index_fill(0, torch.tensor(3), 0)
    agree(layer, adjacency, noise((9, 20), torch.float32).round(), **CLOSE)


def test_a_sampled_matmul_of_batches():
    def scores(pattern, a, b):
        return torch.sparse.sampled_addmm(pattern.to_sparse_csr(), a, b, beta=2, alpha=0.5).values()

    a, b = noise((2, 7, 5), torch.float32), noise((2, 5, 9), torch.float32)
    agree(scores, MATRIX, a, b, **CLOSE)
    agree(scores, MATRIX, a, b[..., 1:], raises=True)


@pytest.mark.kernels
@pytest.mark.parametrize("width", [1, 37])
def test_csr_products_by_rows_and_by_entries(width):
    matrix = MATRIX.round().index_fill(0, torch.tensor([2]), 0)
    left, right = (noise((rows, width), torch.int8, rows).float() for rows in MATRIX.shape)
    for reduce in ("sum", "mean", "amax", "amin"):
        agree(
            lambda a, b, how=reduce: torch.sparse.mm(a.to_sparse_csr(), b, how),
            matrix,
            right,
            **CLOSE,
        )
    agree(
        lambda a, x, y: torch.sparse.sampled_addmm(a.to_sparse_csr(), x, y.T).values(),
        matrix,
        left,
        right,
    )


def test_a_bad_column_of_a_csr_matrix_is_an_error():
    parts = [torch.tensor(part).custom() for part in ([0, 1, 2], [0, 9], [1.0, 2])]
    matrix = torch.sparse_csr_tensor(*parts, (2, 3), check_invariants=False, device="custom")
    dense = torch.ones(3, 4, device="custom")
    with pytest.raises(RuntimeError, match="index 9 of a sparse tensor is out of bounds"):
        torch.sparse.sampled_addmm(matrix, dense[:2], dense.T)
    with pytest.raises(RuntimeError, match="index 9 of a sparse tensor is out of bounds"):
        torch.sparse.mm(matrix, dense, "amax")


@pytest.mark.parametrize("starts, values", [([0, 1, 2], [1.0]), ([0, 2], [1.0, 2])])
def test_csr_parts_of_wrong_lengths_are_refused(starts, values):
    parts = [torch.tensor(part).custom() for part in (starts, [0, 1], values)]
    matrix = torch.sparse_csr_tensor(*parts, (2, 3), check_invariants=False, device="custom")
    with pytest.raises(RuntimeError, match=r"do not make a torch\.sparse_csr tensor"):
        torch.sparse.mm(matrix, torch.ones(3, 4, device="custom"), "sum")
