"""What random small inputs do not reach: long chains, big tables, aliasing and gradients."""

import math

import pytest
import torch

from agreement import agree, noise
from custom_backend.kernels.core import walk as walks
from custom_backend.kernels.indexing import scatter, segments
from custom_backend.kernels.pointwise import pointwise
from torch_custom._shim import library as shim

pytestmark = pytest.mark.kernels


def picks(size, *shape):
    return torch.randint(size, shape, generator=torch.Generator().manual_seed(size))


WRITES = {
    "assign": lambda x, i, v: x.index_put_((i,), v),
    "accumulate": lambda x, i, v: x.index_put_((i,), v, True),
    "amax": lambda x, i, v: x.index_reduce_(0, i, v, "amax", include_self=False),
    "mean": lambda x, i, v: x.index_reduce_(0, i, v, "mean"),
    "strided": lambda x, i, v: x.repeat_interleave(2, 0)[1::2].index_add_(0, i, v),
    "read": lambda x, i, v: x[i],
}


@pytest.mark.large
@pytest.mark.parametrize("op", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize(
    "shape, count, slots",
    [
        ((300_000,), 90_000, 300_000),
        ((300_000,), 90_000, 1),
        ((5000, 48), 6000, 5000),
        ((6, 20), 9000, 6),
    ],
)
def test_work_shared_among_cores(op, shape, count, slots):
    agree(
        op,
        noise(shape, torch.float32),
        picks(slots, count),
        noise((count, *shape[1:]), torch.float32, 1),
    )


@pytest.mark.large
def test_large_work_along_inner_dimensions():
    x, i = noise((3, 200_000), torch.float32), picks(200_000, 3, 30_000)
    agree(lambda x, i: x.scatter_add_(1, i, x.gather(1, i)), x, i)
    agree(lambda x, i: x.index_copy_(1, i[0], x[:, i[1]]), x, i)
    agree(lambda x, i: x.scatter_(1, i, x.gather(1, i) + 1), x.view(-1, 60), picks(60, 10_000, 70))
    agree(lambda x, m: (x[m], x.t()[m.t()], m.nonzero(), x.masked_scatter(m, x + 1)), x, x > 1)


@pytest.mark.parametrize("width", [(), (3,)])
@pytest.mark.parametrize("cores_for_buckets", [1, 1000])
def test_many_chunks_of_small_work(monkeypatch, request, width, cores_for_buckets):
    """Small enough for a simulator, yet divided as large work is."""
    # What is cached now would serve later tests with this grain.
    request.addfinalizer(shim.reset_plans)
    for cached in (walks.cached_walk, pointwise._prepare, scatter._in_independent_chunks):
        request.addfinalizer(cached.cache_clear)
    for module in (walks, scatter):
        monkeypatch.setattr(module, "GRAIN", 16)
    monkeypatch.setattr(scatter, "_MANY_CORES", cores_for_buckets)
    monkeypatch.setattr("custom_backend.kernels.indexing.indices._CACHED_BYTES", 0)
    x, i, v = (
        noise((41, *width), torch.float32),
        picks(41, 1201),
        noise((1201, *width), torch.float32, 1),
    )
    for op in WRITES.values():
        agree(op, x, i, v)
    agree(lambda v: (v[v > 0], v.masked_scatter(v > 0, v + 1), (v > 0).sum(0)), v)


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod"])
def test_a_chain_that_spans_launches(monkeypatch, reduce):
    monkeypatch.setattr(segments, "LAUNCH_CHUNK", {"cpu": 16, "gpu": 16})
    x, index = noise((3, 4), torch.bfloat16), picks(3, 90)[:, None].expand(90, 4)
    source = 1 + noise((90, 4), torch.bfloat16, 1) / 30
    agree(lambda x, i, s: x.scatter_reduce_(0, i[:, :1].expand(90, 4), s, reduce), x, index, source)


@pytest.mark.large
@pytest.mark.parametrize("dtype, stalls_at", [(torch.float16, 2048), (torch.bfloat16, 256)])
def test_narrow_sums(dtype, stalls_at):
    x, i = (
        torch.zeros(1, dtype=dtype, device="custom"),
        torch.zeros(4096, dtype=torch.int64, device="custom"),
    )
    ones = x.new_ones(4096)
    assert x.index_put((i,), ones, True).item() == stalls_at
    assert x.scatter_add(0, i, ones).item() == x.index_add(0, i, ones).item() == 4096
    assert x.index_reduce(0, i, ones * 100, "mean", include_self=False).item() == 100


@pytest.mark.large
def test_positions_beyond_float32s_integers():
    x = torch.zeros(2**24 + 9, dtype=torch.uint8)
    i = torch.tensor([2**24 + 1, -2, 2**24 + 1])
    agree(lambda x, i: (x.index_put_((i,), x.new_ones(()), True)[i], x.nonzero()), x, i)


@pytest.mark.large
def test_offsets_beyond_32_bits():
    """Only a few pages of the 4 GiB are ever touched."""
    x = torch.empty(2**32 + 4096, dtype=torch.uint8, device="custom")
    i = torch.tensor([2**32 + 5, 5, 2**31 + 5, 2**32 + 5], device="custom")
    x[i] = 0
    x.index_put_((i,), torch.tensor([1, 2, 4, 8], dtype=torch.uint8, device="custom"), True)
    rows = x.view(-1, 4096)
    assert x[i].tolist() == [9, 2, 4, 9]
    assert rows[torch.tensor([2**20, 2**19]), torch.tensor([5])].tolist() == [9, 4]
    rows.index_reduce_(
        0, torch.tensor([2**20], device="custom"), rows.new_full((1, 4096), 21), "mean"
    )
    assert [x[2**32 + 5].item(), x[5].item()] == [15, 2]


@pytest.mark.large
@pytest.mark.parametrize("op", ["assign", "accumulate", "amax", "mean"])
@pytest.mark.parametrize("width", [(), (16,)])
def test_extra_memory_follows_the_indices_not_the_table(op, width):
    x = torch.zeros(4_000_000 // math.prod(width), *width, device="custom")
    i, v = picks(len(x), 40_000).to("custom"), x.new_ones(40_000, *width)
    torch.custom.reset_peak_memory_stats()
    WRITES[op](x, i, v)
    assert torch.custom.max_memory_allocated() - torch.custom.memory_allocated() < 40 * len(i)


def test_python_indexing_forms():
    x, i = noise((4, 5, 6), torch.float32), torch.tensor([3, -1, 0])
    agree(lambda x: (x[i], x[:, i, None, i], x[[0, 1], :, [2, 3]], x[True], x[1, i]), x)
    agree(lambda x: x.__setitem__((i, slice(None), i), 2.5), x)
    agree(lambda x: x.index_put_((i,), torch.tensor(1.5), True), x)
    agree(lambda x: x.__setitem__(torch.tensor([True, False, True, True]), x[0] + 1), x)
    agree(lambda x: x.__setitem__(x > 0, 0), x)


def test_results_keep_the_cpus_strides():
    x = noise((2, 3, 4, 5), torch.float32).contiguous(memory_format=torch.channels_last)
    i = torch.tensor([[1, 0], [0, 0]])
    agree(
        lambda x, i: [
            result.stride() for result in (x[i[0]], x[:, i[0]], x[..., i.t()], x.nonzero())
        ],
        x,
        i,
    )


def test_operands_that_share_the_destinations_memory():
    x, i = noise((6, 4), torch.float32), torch.tensor([1, 0, 2])
    agree(lambda x, i: x.index_put_((i,), x[:3]), x, i, raises=True)
    agree(lambda i: i.scatter_(0, i, 0), i, raises=True)
    agree(
        lambda x, i: x[:, :2].index_copy_(0, i, x[:3, 1:3]),
        x,
        i,
        oracle=lambda x, i: x[:, :2].index_copy_(0, i, x[:3, 1:3].clone()),
    )
    grid = torch.tensor([[2, 9], [0, 9], [1, 9]])
    agree(lambda g: g[:, 0].scatter_(0, g[:, 0], 77), grid, oracle=lambda g: g[:, 0].fill_(77))
    agree(
        lambda g: torch.take(g[:, 0], g[:, 0], out=g[:, 0]),
        grid,
        oracle=lambda g: g[:, 0].copy_(g[:, 0].take(g[:, 0])),
    )


def test_a_destination_that_overlaps_itself():
    x, i = noise((6,), torch.int32), torch.tensor([0, 1, 1, 3])
    agree(lambda x, i: x.unfold(0, 3, 1).index_put_((i,), x.new_ones(4, 3), True), x, i)
    agree(lambda x, i: x.expand(4, 6).index_put_((i,), x.new_ones(4, 6), True), x, i)


def test_nan_wins_extremes():
    x, i = torch.tensor([1.0, math.nan, 0.0]), torch.tensor([0, 0, 1, 2])
    for reduce in ("amax", "amin"):
        agree(
            lambda x, i, s, r=reduce: x.scatter_reduce(0, i, s, r),
            x,
            i,
            torch.tensor([math.nan, 3, 4, 5]),
        )


GRADIENTS = {
    "index": lambda x, v, i: x[i, 1:],
    "mask": lambda x, v, i: x[x > 0],
    "index_put": lambda x, v, i: x.index_put((i,), v[0], True),
    "gather": lambda x, v, i: x.gather(1, i[None].expand(4, 3)),
    "scatter": lambda x, v, i: x.scatter(0, i[1:, None], v[1:, :1]),
    "scatter_add": lambda x, v, i: x.scatter_add(0, i[:, None].expand(3, 5), v),
    "index_select": lambda x, v, i: x.index_select(1, i),
    "index_add": lambda x, v, i: x.index_add(0, i, v, alpha=2),
    "index_copy": lambda x, v, i: x.index_copy(0, i[1:], v[1:]),
    "index_fill": lambda x, v, i: x.index_fill(0, i, 3),
    "take": lambda x, v, i: x.take(i),
    "put": lambda x, v, i: x.put(i, v[:, 0], True),
    "masked_select": lambda x, v, i: x.masked_select(x > 0),
    "masked_fill": lambda x, v, i: x.masked_fill(x > 0, v[0, 0]),
    "masked_scatter": lambda x, v, i: x.masked_scatter(x > 2, v),
    **{
        f"scatter_reduce {name}": lambda x, v, i, name=name: x.scatter_reduce(
            0, i[:, None].expand(3, 5), v, name
        )
        for name in ("sum", "prod", "mean", "amax")
    },
    **{
        f"index_reduce {name}": lambda x, v, i, name=name: x.index_reduce(
            0, i, v, name, include_self=False
        )
        for name in ("prod", "mean", "amin")
    },
}


@pytest.mark.parametrize("op", GRADIENTS.values(), ids=GRADIENTS)
def test_gradients_stay_on_the_device(op):
    def gradients(x, v, i):
        leaves = x.detach().requires_grad_(), v.detach().requires_grad_()
        result = op(*leaves, i)
        weights = noise(result.shape, result.dtype, 3).to(x.device)
        return torch.autograd.grad(result, leaves, weights, materialize_grads=True)

    x, v = noise((4, 5), torch.float64), noise((3, 5), torch.float64, 1)
    agree(gradients, x, v, torch.tensor([2, 2, 0]), rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x, i: x[i.float()],
        lambda x, i: x[i, i[:2]],
        lambda x, i: x[i > 0],
        lambda x, i: x.index_put_((i,), x.new_ones(2, 5)),
        lambda x, i: x.index_put_((i,), x.new_ones(3, 5).half()),
        lambda x, i: x.gather(0, i),
        lambda x, i: x.gather(2, i[None]),
        lambda x, i: x.gather(0, i.new_zeros(1, 6)),
        lambda x, i: x.scatter_(0, i[:, None], x[:2] + 1),
        lambda x, i: x.scatter_(0, i[:, None], x.half()),
        lambda x, i: x.scatter_reduce(0, i[:, None], x, "median"),
        lambda x, i: x.index_select(0, i[None]),
        lambda x, i: torch.index_select(x, 0, i, out=i.new_empty(0)),
        lambda x, i: x.index_add(0, i, x),
        lambda x, i: x.index_copy(0, i.int(), x[:3]),
        lambda x, i: x.index_copy(0, i, x),
        lambda x, i: x.index_fill(0, i.int(), 1),
        lambda x, i: x.put(i, x),
        lambda x, i: x.masked_fill(x, 1),
        lambda x, i: x.masked_select(i > 0),
        lambda x, i: x.int().masked_fill(x > 0, 2**40),
    ],
)
def test_malformed_calls_raise_the_cpus_type(misuse):
    agree(misuse, noise((4, 5), torch.float32), torch.tensor([2, 2, 0]), raises=True)


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax"])
@pytest.mark.parametrize("whole_rows", [False, True])
def test_a_narrow_table_that_most_positions_reach(whole_rows, reduce, dtype):
    index = picks(3001, 12_007, 3)
    x, values = ((noise(shape, torch.int8) % 8).to(dtype) for shape in ((3001, 4), index.shape))

    def update(x, index, values):
        index = index[:, :1].expand(-1, 3) if whole_rows else index
        return x[:, 1:].scatter_reduce_(0, index, values, reduce, include_self=whole_rows)

    agree(update, x, index, values)
    index[-1] = 3001
    agree(update, x, index, values, raises=True)


def test_a_deferred_error_leaves_a_mean_unwritten():
    x = torch.arange(4.0).custom()
    with pytest.raises(RuntimeError, match="out of bounds"), torch.custom.bounds_check("deferred"):
        x.scatter_reduce_(0, torch.tensor([0, 0, 1, 4]).custom(), x + 1, "mean")
    assert x.tolist() == [0, 1, 2, 3]


def test_repeats_of_every_length_around_a_vector():
    agree(torch.repeat_interleave, torch.tensor([0, 0, 15, 16, 17, 0, 1, 40, 2, 0, 3, 0]))


@pytest.mark.large
@pytest.mark.parametrize("shape", [(20_001,), (7001, 3)])
def test_one_bad_index_among_many_gathered_points(shape):
    x, index = noise((50, *shape[1:]), torch.float32), noise(shape, torch.int64) % 50
    agree(lambda x, i: x.gather(0, i), x, index)
    index.view(-1)[12_345] = 2**40
    agree(lambda x, i: x.gather(0, i), x, index, raises=True)
