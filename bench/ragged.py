"""Jagged and sparse tensors beside PyTorch's CPU, with new sizes in every call, and their memory."""

import warnings
from functools import partial

import torch
import torch.nn.functional as F

import harness
from changing import compare, moved, size_near, with_backward
from tables import TENTHS, TEXT, Table

SEQUENCES, WIDTH, HEADS = 256, 128, 4
NODES, DEGREE = 20_000, 10


def sequences(scale):
    """Lengths have a long tail: 40 on average, and up to 400."""
    lengths = torch.empty(size_near(SEQUENCES * scale)).exponential_(1 / 40).long().clamp(1, 400)
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    return torch.randn(int(offsets[-1]), WIDTH), offsets, int(lengths.max())


def on_jagged(function):
    def run(values, offsets, longest, *more):
        return function(
            torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=longest), *more
        )

    return run


def with_weight(scale):
    return *sequences(scale), torch.randn(WIDTH, WIDTH)


def attend(x):
    heads = x.unflatten(-1, (HEADS, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads)


def pieces(scale):
    values, offsets, _ = sequences(scale)
    return values, offsets.diff().tolist()


JAGGED = {
    "from a list": (
        pieces,
        lambda x, n: torch.nested.as_nested_tensor(x.split(n), layout=torch.jagged),
    ),
    "to_padded_tensor": (sequences, on_jagged(lambda x: x.to_padded_tensor(0.0))),
    "to_padded_tensor, both passes": (
        sequences,
        with_backward(on_jagged(lambda x: x.to_padded_tensor(0.0))),
    ),
    "linear, both passes": (with_weight, with_backward(on_jagged(F.linear))),
    "layer_norm, both passes": (
        sequences,
        with_backward(on_jagged(lambda x: F.layer_norm(x, [WIDTH]))),
    ),
    "softmax over a sequence": (sequences, on_jagged(lambda x: x.softmax(1))),
    "mean of a sequence": (sequences, on_jagged(lambda x: x.mean(1))),
    "max of a sequence": (sequences, on_jagged(lambda x: x.max(1))),
    "attention": (sequences, on_jagged(attend)),
    "attention, both passes": (sequences, with_backward(on_jagged(attend))),
}


def graph(nodes, layout=torch.sparse_coo):
    edges = torch.randint(nodes, (2, DEGREE * nodes))
    matrix = torch.sparse_coo_tensor(edges, torch.rand(DEGREE * nodes), (nodes, nodes))
    return matrix if layout is None else matrix.coalesce().to_sparse(layout=layout)


def graphs(*layouts, width=(), share=1):
    """A matrix in each layout, where None is uncoalesced COO, and dense features if there is a `width`."""

    def make(scale):
        nodes = size_near(NODES * scale * share)
        features = [torch.randn(nodes, *width).squeeze(1)] if width else []
        return *(graph(nodes, layout) for layout in layouts), *features

    return make


def batches(scale):
    nodes = size_near(NODES * scale / 8)
    return torch.stack([graph(nodes) for _ in range(8)]).coalesce(), torch.randn(8, nodes, 32)


CSR, COO = torch.sparse_csr, torch.sparse_coo
SPARSE = {
    "CSR @ dense": (graphs(CSR, width=[64]), torch.mm),
    "CSR @ vector": (graphs(CSR, width=[1]), torch.mv),
    "COO @ dense": (graphs(COO, width=[64]), torch.mm),
    "sparse.mm of CSR, both gradients": (
        graphs(CSR, width=[64]),
        with_backward(torch.sparse.mm, 2),
    ),
    "sparse.mm of COO, both gradients": (
        graphs(COO, width=[64], share=0.2),
        with_backward(torch.sparse.mm, 2),
    ),
    "bmm of COO": (batches, torch.bmm),
    "CSR @ CSR": (graphs(CSR, CSR), torch.mm),
    "COO @ COO": (graphs(COO, COO), torch.sparse.mm),
    "coalesce": (graphs(None), torch.Tensor.coalesce),
    "COO to CSR": (graphs(COO), torch.Tensor.to_sparse_csr),
    "CSR to COO": (graphs(CSR), torch.Tensor.to_sparse),
    "CSR to CSC": (graphs(CSR), torch.Tensor.to_sparse_csc),
    "COO * COO": (graphs(COO, COO), torch.mul),
    "CSR + CSR": (graphs(CSR, CSR), torch.add),
    "sum of CSR rows": (graphs(CSR), partial(torch.sum, dim=1, keepdim=True)),
    "sum of CSR columns": (graphs(CSR), partial(torch.sum, dim=0, keepdim=True)),
    "softmax of COO": (graphs(COO), partial(torch.sparse.softmax, dim=1)),
}
MEMORY = [
    "softmax over a sequence",
    "attention, both passes",
    "sparse.mm of COO, both gradients",
    "sparse.mm of CSR, both gradients",
    "CSR @ CSR",
    "CSR to CSC",
]


def peak_bytes_an_entry(make, function, scale):
    """With the operands and the results. An entry is a value of the first operand."""
    before = torch.custom.memory_allocated()
    operands = moved(make(scale), "custom")
    torch.custom.reset_peak_memory_stats()
    function(*operands)
    entries = operands[0].numel() if operands[0].layout == torch.strided else operands[0]._nnz()
    return (torch.custom.max_memory_allocated() - before) / entries


def main():
    cases = JAGGED | SPARSE
    names = harness.chosen_names(cases, __doc__)
    harness.restart_with_warm_malloc()
    warnings.filterwarnings("ignore", "Sparse")
    compare("jagged", JAGGED, names)
    compare("sparse", SPARSE, names)
    columns = {"Case": TEXT, "Usual size": TENTHS, "Ten times that": TENTHS}
    with Table("ragged_memory", columns) as table:
        for name in filter(MEMORY.__contains__, names):
            table.add(name, *(peak_bytes_an_entry(*cases[name], scale) for scale in (1, 10)))


if __name__ == "__main__":
    main()
