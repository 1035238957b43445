"""Rules for ops that take indices or masks: wide and narrow rows, and few or many repeats of an index."""

from collections.abc import Iterator
from typing import Any

import torch

from custom_gate.suites._database import Sample
from custom_gate.suites.large.rules import (
    CUBE,
    LARGE,
    SHORT_ROWS,
    SQUARE,
    Make,
    calls,
    indices,
    mask,
    rule,
    sample,
    strided,
)

# The indexed tensor's shape, the dimension, and how many indices there are.
_ACCESSES: tuple[tuple[tuple[int, ...], int, int], ...] = (
    ((50_021, 64), 0, 35_003),
    ((101, 48), 0, 30_011),
    ((50_021,), 0, 1_000_003),
    ((100_003, 3), 0, 300_007),
    (SQUARE, 1, 701),
)


def _resized(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _reducing(make: Make) -> list[str]:
    return [make.op.variant_test_name] if make.op.name.endswith("_reduce") else []


def _source(make: Make, shape: tuple[int, ...]) -> torch.Tensor:
    return (make.near_one if make.op.variant_test_name == "prod" else make)(*shape)


@rule("index_select index_add index_reduce index_fill index_copy")
def _by_slices(make: Make) -> Iterator[Sample]:
    name = make.op.name
    for shape, dim, count in _ACCESSES:
        index = indices(shape[dim], count)
        if name == "index_copy":  # which of several writes wins is left open
            shape = _resized(shape, dim, max(shape[dim], count + 5))
            index = torch.randperm(shape[dim])[:count]
        source = _source(make, _resized(shape, dim, count))
        rest: list[Any] = {"index_select": [], "index_fill": [3]}.get(name, [source])
        yield sample(make(*shape), dim, index, *rest, *_reducing(make))


@rule("gather take_along_dim scatter scatter_add scatter_reduce")
def _by_elements(make: Make) -> Iterator[Sample]:
    name = make.op.name
    for shape, dim, count in _ACCESSES:
        read = _resized(shape, dim, count)
        index = indices(shape[dim], *read)
        if name == "scatter":
            shape = _resized(shape, dim, max(shape[dim], count + 5))
            index = torch.rand(shape).argsort(dim).narrow(dim, 0, count).contiguous()
        elif shape == _ACCESSES[0][0]:  # whole rows, as graph libraries ask for them
            index = index[:, :1].contiguous().expand(read)
        if name == "take_along_dim":
            yield sample(make(*shape), index, dim)
        elif name == "gather":
            yield sample(make(*shape), dim, index)
        else:
            yield sample(make(*shape), dim, index, _source(make, read), *_reducing(make))


@rule("__getitem__")
def _subscripts(make: Make) -> Iterator[Sample]:
    for shape, dim, count in _ACCESSES:
        yield sample(make(*shape), (*[slice(None)] * dim, indices(shape[dim], count)))
    yield sample(make(*SQUARE), tuple(indices(size, 500_009) for size in SQUARE))
    yield sample(make(*SHORT_ROWS), mask(SHORT_ROWS[0]))


@rule("index_put")
def _assignments(make: Make) -> Iterator[Sample]:
    for shape, _, count in _ACCESSES[:-1]:
        values = make(*_resized(shape, 0, count))
        yield sample(make(*shape), (indices(shape[0], count),), values, accumulate=True)
    yield sample(make(50_021, 64), (torch.randperm(50_021)[:35_003],), make(35_003, 64))
    places = torch.randperm(SQUARE[0] * SQUARE[1])[:500_009]
    yield sample(make(*SQUARE), torch.unravel_index(places, SQUARE), make(500_009))


@rule("F.embedding")
def _embedding(make: Make) -> Iterator[Sample]:
    for rows, width, batch in (
        (30_011, 384, (32, 181)),
        (101, 48, (30_011,)),
        (100_003, 8, (99_991,)),
    ):
        yield sample(make(rows, width), indices(rows, *batch))


@rule("F.embedding_bag")
def _bags(make: Make) -> Iterator[Sample]:
    yield sample(make(50_021, 48), indices(50_021, 10_007, 20), mode="sum")
    ids, starts = indices(1009, 100_003), indices(100_003, 2003).sort().values
    starts[0] = 0
    yield sample(make(1009, 128), ids, offsets=starts, mode="mean")
    yield sample(make(1009, 16), ids, offsets=starts, mode="max")
    weights = make(4001, 25)
    yield sample(
        make(20_011, 64), indices(20_011, 4001, 25), mode="sum", per_sample_weights=weights
    )


@rule("_segment_reduce")
def _segments(make: Make) -> Iterator[Sample]:
    for reduce, segments, row in (("sum", 5003, (32,)), ("max", 100_003, ())):
        lengths = indices(20, segments) + 1
        bounds = {"lengths": lengths, "offsets": torch.cat([lengths[:1] * 0, lengths.cumsum(0)])}
        variant = make.op.variant_test_name
        yield sample(make(int(lengths.sum()), *row), reduce, **{variant: bounds[variant]})


def _sparse_rows(make: Make, rows: int, columns: int, entries: int) -> torch.Tensor:
    places = torch.stack([indices(rows, entries), indices(columns, entries)])
    matrix = torch.sparse_coo_tensor(places, torch.rand(entries), (rows, columns))
    return matrix.coalesce().to_sparse_csr().to(make.dtype)


def _mostly_zero(make: Make, shape: tuple[int, ...], share: float) -> torch.Tensor:
    return make.leaf(make.constant(*shape) * mask(*shape, share=share))


def _masked_pairs(make: Make) -> list[Sample]:
    places = [indices(size, 500_009) for size in SQUARE]
    last = 3 if make.op.name == "_unsafe_masked_index" else make(500_009)
    return [sample(make(*SQUARE), mask(500_009), places, last)]


calls(
    {
        "take": lambda make: [
            sample(make(*LARGE), indices(LARGE[0] * LARGE[1], 1_000_003)),
            sample(strided(make(*SQUARE)), indices(1009, 1_000_003)),
        ],
        "put": lambda make: [
            sample(make(*LARGE), torch.randperm(1_000_003) * 2, make(1_000_003), False),
            sample(make(101, 48), indices(101 * 48, 1_000_003), make(1_000_003), True),
        ],
        "masked_select": lambda make: [
            sample(make(*LARGE), mask(*LARGE)),
            sample(make(*SQUARE), mask(*SQUARE, share=0.01)),
            sample(strided(make(*SHORT_ROWS)), mask(SHORT_ROWS[0], 1)),
        ],
        "masked_scatter": lambda make: [
            sample(make(*LARGE), mask(*LARGE), make(*LARGE)),
            sample(make(*SHORT_ROWS), mask(SHORT_ROWS[0], 1, share=0.05), make(*SHORT_ROWS)),
        ],
        "nonzero argwhere to_sparse": lambda make: [
            sample(_mostly_zero(make, LARGE, 0.02)),
            sample(_mostly_zero(make, CUBE, 0.5)),
        ],
        "nonzero_static": lambda make: [sample(_mostly_zero(make, LARGE, 0.1), size=250_007)],
        "repeat_interleave": lambda make: [
            sample(make(2003, 256), indices(9, 2003), dim=0),
            sample(make(300_007), indices(9, 300_007)),
            sample(make(*SQUARE), 2, dim=1),
        ],
        "bincount": lambda make: [
            sample(indices(100, 2_200_003).to(make.dtype)),
            sample(indices(50_021, 1_000_003).to(make.dtype), torch.rand(1_000_003)),
        ],
        "F.one_hot": lambda make: [
            sample(indices(classes, 2_200_003 // classes), classes) for classes in (10, 1000)
        ],
        "unravel_index": lambda make: [sample(indices(1_000_000, 500_009).to(make.dtype), CUBE)],
        "_unsafe_masked_index _unsafe_masked_index_put_accumulate": _masked_pairs,
        "sparse.mm.reduce": lambda make: [
            sample(_sparse_rows(make, 20_011, 10_007, 300_007), make(10_007, width), reduce)
            for width, reduce in ((64, "sum"), (1, "sum"), (32, "amax"))
        ],
        "sparse.sampled_addmm": lambda make: [
            sample(_sparse_rows(make, 2003, 1009, 200_003), make(2003, 64), make(64, 1009))
        ],
    }
)
