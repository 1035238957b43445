"""A dynamic plan must do, at every size, exactly what Python would."""

import ctypes
import os
import random
import warnings

import numpy
import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from custom_backend.kernels.core import library
from op_programs import replay_mode
from torch_custom import readback
from torch_custom._dispatch.registration import define, kernel
from torch_custom._shim import library as shim


def backward_of(function):
    def run(x, *others):
        x = x.detach().requires_grad_()
        result = function(x, *others)
        return result, torch.autograd.grad(result, x, result.detach())

    return run


def recurrent(op, gates, a, b):
    """Two bidirectional layers, over the first rows of `a` as steps, and a batch that changes too."""
    samples, generator = 5 + len(a) % 3, torch.Generator().manual_seed(0)
    x = a[:130, None].expand(-1, samples, -1)
    shapes = [[(gates * 2, columns), (gates * 2, 2)] * 2 for columns in (a.shape[1], 4)]
    weights = [
        upload(torch.randn(shape, generator=generator)) for layer in shapes for shape in layer
    ]
    state = b.new_ones(4, samples, 2)
    return op(
        x, (state, state) if gates == 4 else state, weights, False, 2, 0.5, True, True, False
    )[0]


def sparse_update(a, b, i):
    table = a.clone().requires_grad_()
    bags = F.embedding_bag(i, table, i.new_zeros(1), mode="sum", sparse=True)
    rows = F.embedding(i // 2, table, sparse=True)
    (grad,) = torch.autograd.grad([bags, rows], table, [b[:1], b])
    merged = grad.coalesce()
    return a.add_(grad, alpha=len(i) / 8), grad, merged, b.sparse_mask(merged)


# Each takes two matrices of one shape, and an index for each of their rows.
PLANNED = {
    "pointwise": lambda a, b, i: (a * b + 2).relu_().sub_(b[:1], alpha=3),
    "transposed": lambda a, b, i: a.T.contiguous() / b.T,
    "cast": lambda a, b, i: a.bfloat16(),
    "cat": lambda a, b, i: (torch.cat([a, b]), torch.cat([a, b], 1)),
    "reductions": lambda a, b, i: (a.sum(0), a.mean(1), a.sum(), a.var(1)),
    "matmul": lambda a, b, i: (a.T @ b, F.linear(a, b[:40], b[:40].sum(1))),
    "softmax": backward_of(lambda a, b, i: a.softmax(1)),
    "sort": lambda a, b, i: a.sort(dim=0, stable=True),
    "cumsum": lambda a, b, i: a.cumsum(0),
    "index": backward_of(lambda a, b, i: a[i]),
    "index_add": lambda a, b, i: a.index_add(0, i, b),
    "scatter": lambda a, b, i: a.scatter_reduce(0, i[:, None].expand_as(b), b, "mean"),
    "embedding": lambda a, b, i: (F.embedding(i, a), F.embedding_bag(i, a, i.new_zeros(1))),
    "mask": lambda a, b, i: (a[b > 0], a[i % 3 == 0], (b > 1).nonzero(), a.masked_select(b < 1)),
    "masked write": lambda a, b, i: a.clone().index_put_(
        (i % 3 == 0,), b[0:1].sum(0), accumulate=True
    ),
    "group_norm": lambda a, b, i: F.group_norm(a[:, :, None].expand(-1, -1, 3).contiguous(), 1),
    "convolution": backward_of(lambda a, b, i: F.conv1d(a.T[None], b[:5].T[None], b[0, :1], 2)),
    "dropout": lambda a, b, i: F.dropout(a, 0.5),
    "repeat_interleave": lambda a, b, i: a.repeat_interleave(i % 3, 0),
    "unique": lambda a, b, i: (i // 2).unique(return_inverse=True, return_counts=True),
    "arange": lambda a, b, i: a.new_zeros(()) + torch.arange(len(i), 2 * len(i), device=a.device),
    "resized out": lambda a, b, i: (a.logsumexp(1), torch.randperm(len(i), device=a.device)),
    "download": lambda a, b, i: (a.cpu(), b.T.contiguous().cpu(), i[1:].cpu(), a[:, ::2].cpu()),
    "many parts": lambda a, b, i: torch.cat([a, b[1:], a, b.double()]),
    "two indices": backward_of(lambda a, b, i: (a @ b.T)[i, i]),
    "max_pool": backward_of(lambda a, b, i: F.max_pool2d(a[None], 2)),
    "attention": backward_of(
        lambda a, b, i: F.scaled_dot_product_attention(a, b, a, dropout_p=0.5)
    ),
    "lstm": backward_of(lambda a, b, i: recurrent(torch.lstm, 4, a, b)),
    "gru": backward_of(lambda a, b, i: recurrent(torch.gru, 3, a, b)),
    "sparse update": sparse_update,
}
# Beside the ends, these lie around where kernels change their path.
EDGES = [0, 1, 2, 3, 4, 5, 12, 13, 15, 16, 17, 63, 64, 65, 255, 256, 257, 2047, 2048, 4097]


def operands(rows, columns):
    generator = torch.Generator().manual_seed(rows + columns)
    a, b = torch.randn(2, rows, columns, generator=generator)
    return a, b, torch.randint(max(rows, 1), (rows,), generator=generator)


def outcome(function, *arguments):
    torch.manual_seed(0)
    with readback.track() as seen, warnings.catch_warnings(action="ignore"):
        try:
            results = tree_leaves(function(*tree_map_only(torch.Tensor, upload, arguments)))
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
            return (type(error), str(error)), seen
    described = list(map(description, results))
    return (described, seen.downloads_by_purpose, torch.custom.get_rng_state().tolist()), seen


def description(item):
    if isinstance(item, torch.Tensor) and item.is_sparse:
        return item.shape, item.is_coalesced(), *map(description, (item._indices(), item._values()))
    if isinstance(item, torch.Tensor) and item.layout == torch.strided:
        return item.shape, item.stride(), item.untyped_storage().nbytes(), bytes_of(item)
    return type(item)


def upload(tensor):
    return tensor.to("custom")


def bytes_of(tensor):
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def assert_as_without_plans(function, *arguments):
    found, seen = outcome(function, *arguments)
    with replay_mode("0"):
        assert found == outcome(function, *arguments)[0], tree_map_only(
            torch.Tensor, torch.Tensor.size, arguments
        )
    return seen


@pytest.mark.parametrize("mode", ["1", "verify"])
@pytest.mark.parametrize("name", PLANNED)
def test_results_are_those_of_python_bit_for_bit(name, mode):
    chance = random.Random(name + mode)
    shim.reset_plans()
    with replay_mode(mode):
        for _ in range(int(os.environ.get("TEST_SIZES", "30"))):
            rows = chance.choice([chance.choice(EDGES), int(2 ** chance.uniform(1, 12))])
            columns = chance.choice([32, 32, chance.choice(EDGES[:14])])
            assert_as_without_plans(PLANNED[name], *operands(rows, columns))


@pytest.mark.parametrize("name", PLANNED)
def test_new_sizes_stay_out_of_python(name):
    shim.reset_plans()
    sizes = random.Random(0).sample(range(70, 120), 40)
    with replay_mode("1"):
        seen = [outcome(PLANNED[name], *operands(rows, 32))[1] for rows in sizes]
    assert sum(later.misses for later in seen[20:]) <= 3, seen[-1].miss_reasons


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_function_with_dynamic_shapes(mode):
    def function(a, b, i):
        return (a[i] * b).softmax(1) + a.sum(0)

    compiled, misses = torch.compile(function, dynamic=True, mode=mode), []
    for rows in random.Random(0).sample(range(70, 120), 20):
        arguments = operands(rows, 32)
        with readback.track() as seen:
            result = compiled(*map(upload, arguments))
        misses.append([op for op, _ in seen.miss_reasons if "compiled_graph" not in op])
        torch.testing.assert_close(result.cpu(), function(*arguments), rtol=1e-4, atol=1e-4)
    assert not any(misses[-5:])


def test_what_python_refuses_is_refused_after_a_dynamic_plan():
    for rows in range(4, 12):
        a, b, i = operands(rows, 6)
        for function in (lambda a, b, i: a + b, lambda a, b, i: a.T @ b, PLANNED["index_add"]):
            assert_as_without_plans(function, a, b, i)
            assert_as_without_plans(function, a, b[1:], i)
            assert_as_without_plans(function, a, b, i + 2)


# Each uses a size in a way that a trace cannot follow.
OPAQUE = {
    "len": len,
    "range": lambda x: sum(range(x.shape[0])),
    "float": lambda x: x.numel() / 3,
    "numpy": lambda x: numpy.array(x.shape).sum().item(),
    "key": lambda x: {size: -size for size in range(99)}[x.size(0)],
    "text": lambda x: len(f"{x.shape[0]}"),
    "view": lambda x: x.unfold(0, 2, 2).shape[0],
    "structured op": lambda x: x.cumsum(0).numel(),
    "function in Python": lambda x: len(torch.split(x, 3)),
}
_opaque = define("_torch_custom::test_opaque_size(Tensor x, str use) -> Tensor")
kernel(_opaque.name())(lambda x, use: x.new_empty(2).fill_(float(OPAQUE[use](x))))


@pytest.mark.parametrize("use", OPAQUE)
def test_an_op_that_knows_nothing_of_tracing_stays_right(use):
    for size in [*range(2, 14), *range(2, 14)]:
        x = torch.ones(size)
        assert _opaque(x.custom(), use).tolist() == pytest.approx([OPAQUE[use](x)] * 2)


def test_new_sizes_add_no_plans_and_no_kernels():
    shim.reset_plans()
    x, kernels = torch.ones(400, 400, device="custom"), set()
    shapes = [(rows, columns) for rows in range(2, 402, 4) for columns in range(1, 1001)]
    with replay_mode("1"):
        for rows, columns in shapes:
            (x.as_strided((rows, columns), (9, 1)) > 0).any()
            kernels.add(len(library._kernels))
    assert len(shapes) == 100_000 and max(kernels) - min(kernels) < 10
    assert shim.plan_bytes(0) < 1 << 20


def test_fluctuating_sizes_stop_allocating():
    torch.custom.empty_cache()
    chance, allocations = random.Random(0), []
    for _ in range(600):
        size = chance.randrange(100_000, 900_000)
        held = [torch.empty(size * n // 3, device="custom") for n in range(1, 7) for _ in range(3)]
        del held
        allocations.append(torch.custom.memory_stats()["num_device_alloc"])
    assert allocations[-1] - allocations[300] < 30


def resized(arguments, old, new):
    def resize(tensor):
        for dim, size in enumerate(tensor.shape):
            if size == old:
                tensor = tensor.index_select(dim, torch.arange(new) % old)
        return tensor

    return tree_map_only(torch.Tensor, resize, arguments)


@pytest.mark.slow
def test_opinfo_samples_at_other_sizes():
    """TEST_OPS=1000 takes every op."""
    from torch.testing._internal.common_methods_invocations import op_db

    chance = random.Random(0)
    ops = [op for op in op_db if torch.float32 in op.dtypes and "empty" not in op.name]
    for op in chance.sample(ops, min(int(os.environ.get("TEST_OPS", "40")), len(ops))):
        if op.name.startswith(("resize", "sparse", "jiterator", "as_strided")):
            continue  # their results are not all defined by their arguments
        samples = list(op.sample_inputs("cpu", torch.float32))
        for sample in chance.sample(samples, min(len(samples), 4)):
            arguments = (sample.input, sample.args, sample.kwargs)
            tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
            sizes = sorted({size for tensor in tensors for size in tensor.shape if size > 1})
            if not sizes or any(tensor.layout != torch.strided for tensor in tensors):
                continue
            old = chance.choice(sizes)
            with replay_mode("verify"):
                for new in (old, old + 1, old + 3, 2, 17, 32):
                    assert_as_without_plans(
                        lambda x, args, kwargs, op=op: op(x, *args, **kwargs),
                        *resized(arguments, old, new),
                    )
