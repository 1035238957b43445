"""Weights are packed once, and a packed copy is never stale. Small integers make every sum exact."""

import contextlib
import gc

import pyopencl as cl
import pyopencl.array
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from agreement import assert_same, noise
from compiling import compiled, tracked
from custom_backend.kernels.convolution import convolution
from custom_backend.runtime import devices
from dot_isas import request_isas
from torch_custom._device.memory import view_of

READS = 20  # enough for a copy, even of a weight that has changed often


def whole(*shape, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-3, 4, shape, generator=generator).to(dtype)


def allocated():
    gc.collect()
    return torch.custom.memory_allocated()


def grows_by(call, reads=READS):
    before = allocated()
    with torch.no_grad():
        for _ in range(reads):
            call()
    return allocated() - before


@pytest.fixture
def packing(replaying):
    device = devices.get(0)
    if not (device.schedule.is_cpu and device.info.is_native_cpu):
        pytest.skip("only the cpu schedule on a real processor packs weights")


@pytest.fixture
def layer(packing):
    """A linear layer that has its packed copy, and a function that checks its result."""
    linear, x = nn.Linear(96, 80, device="custom"), whole(20, 96).custom()
    linear.load_state_dict({"weight": whole(80, 96, seed=1), "bias": whole(80, seed=2)})

    def check(call=linear):
        with torch.no_grad():
            wanted = F.linear(x.cpu(), linear.weight.cpu(), linear.bias.cpu())
            for _ in range(READS):
                assert_same(call(x), wanted)

    assert grows_by(lambda: linear(x)) >= linear.weight.nbytes
    linear.check, linear.x = check, x
    return linear


def by_an_optimizer(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.SGD([layer.weight], lr=1).step()


def by_a_pinned_copy(layer):
    layer.weight.data.copy_(whole(80, 96, seed=5).pin_memory(), non_blocking=True)


def by_a_graph(layer):
    graph = torch.custom.Graph()
    with torch.custom.graph(graph):
        layer.weight.data.add_(1)
    layer.check()
    graph.replay()


def by_a_kernel_that_casts_const_away(layer):
    source = "kernel void k(global const float *x) { ((global float *)x)[get_global_id(0)] += 1; }"
    torch.custom.compile_shader(source).k(layer.weight.data)


def by_resizing_the_storage(layer):
    storage, nbytes = layer.weight.untyped_storage(), layer.weight.nbytes
    storage.resize_(0), storage.resize_(nbytes)
    layer.weight.data.fill_(2)


WRITES = {
    "optimizer": by_an_optimizer,
    "load_state_dict": lambda layer: layer.load_state_dict(
        {"weight": whole(80, 96, seed=3)}, False
    ),
    "data": lambda layer: layer.weight.data.mul_(2),
    "new data": lambda layer: setattr(layer.weight, "data", whole(80, 96, seed=4).custom()),
    "view": lambda layer: layer.weight.detach().t()[5, 7].fill_(9),
    "view of bytes": lambda layer: layer.weight.data.view(torch.uint8)[3].zero_(),
    "index": lambda layer: layer.weight.data.index_fill_(0, torch.tensor([4]).custom(), 1),
    "foreach": lambda layer: torch._foreach_add_([layer.weight.data, layer.bias.data], 1),
    "out": lambda layer: torch.mm(
        whole(80, 8).custom(), whole(8, 96).custom(), out=layer.weight.data
    ),
    "storage": lambda layer: layer.weight.untyped_storage().fill_(0),
    "compiled": lambda layer: compiled(lambda w: w.add_(1).neg_())(layer.weight.data),
    "pinned": by_a_pinned_copy,
    "graph": by_a_graph,
    "kernel": by_a_kernel_that_casts_const_away,
    "resize": by_resizing_the_storage,
}


@pytest.mark.parametrize("name", WRITES)
def test_every_write_is_seen(layer, name):
    before = layer.weight.cpu()
    WRITES[name](layer)
    assert not torch.equal(layer.weight.cpu(), before)
    layer.check()


def test_a_captured_or_compiled_call_sees_writes_and_uses_the_copy(layer):
    graph = torch.custom.Graph()
    with torch.no_grad(), torch.custom.graph(graph):
        out = layer(layer.x)
    for call in (lambda _: (graph.replay(), out)[1], compiled(layer, mode="reduce-overhead")):
        layer.check(call)
        with_copy = allocated()
        layer.weight.data.add_(1)
        assert allocated() <= with_copy - layer.weight.nbytes
        layer.check(call)
        assert allocated() == with_copy


@pytest.mark.parametrize("route", ["pyopencl", "dlpack", "adopted"])
def test_shared_memory_is_never_cached(layer, route):
    queue, weight = torch.custom.opencl_queue(), layer.weight.data
    if route == "adopted":
        array = cl.array.to_device(queue, weight.cpu().numpy())
        layer.weight.data, buffer = torch.custom.from_pyopencl(array), array.base_data
    elif route == "pyopencl":
        buffer = torch.custom.to_pyopencl(weight).base_data
    else:
        weight.__dlpack__()
        buffer = view_of(weight).buffer.memory
    assert grows_by(lambda: layer(layer.x)) == 0
    cl.enqueue_copy(queue, buffer, whole(80, 96, seed=6).numpy())
    layer.check()


def test_a_copy_goes_with_its_weight_and_with_empty_cache(layer):
    with_copy, nbytes = allocated(), layer.weight.nbytes
    torch.custom.empty_cache()
    assert allocated() <= with_copy - nbytes
    layer.check()
    assert allocated() == with_copy
    del layer.weight
    assert allocated() <= with_copy - 2 * nbytes


@contextlib.contextmanager
def budget(nbytes):
    torch.custom.set_per_process_memory_fraction(nbytes / torch.custom.mem_get_info()[1])
    try:
        yield
    finally:
        torch.custom.set_per_process_memory_fraction(1.0)


def test_copies_give_way_before_memory_runs_out(packing):
    x, weight = whole(16, 1024).custom(), whole(1024, 1024).custom()
    base = allocated()
    assert grows_by(lambda: x @ weight) >= weight.nbytes
    with budget(base + 2 * weight.nbytes):
        rest = torch.empty(weight.nbytes * 3 // 2, dtype=torch.uint8, device="custom")
        assert allocated() == base + rest.nbytes
        assert grows_by(lambda: x @ weight) == 0
        assert_same(x @ weight, x.cpu() @ weight.cpu())


def test_training_packs_nothing(packing):
    model = nn.Sequential(nn.Linear(96, 96), nn.Linear(96, 96).requires_grad_(False)).custom()
    x = whole(20, 96).custom()

    def accumulate():
        with torch.enable_grad():
            model(x).sum().backward()

    accumulate()
    assert grows_by(accumulate) == 0


def test_a_weight_that_changes_often_is_not_packed_again_and_again(packing):
    x, weight = whole(20, 96).custom(), whole(96, 80).custom()

    def step():
        weight.add_(1)
        for _ in range(4):
            x @ weight

    assert [tracked(step).launches for _ in range(3)] == [6, 5, 5]


def test_slices_of_one_tensor_cannot_pile_up_copies(packing):
    x, table = whole(20, 64).custom(), whole(512, 64).custom()
    grown = grows_by(lambda: [x @ table[:rows].T for rows in range(256, 512, 8)], reads=4)
    assert table.nbytes <= grown <= 6 * table.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_copy_changes_no_bit(packing, dtype, transposed):
    for m, k, n in [(13, 701, 19), (75, 130, 403), (250, 515, 40)]:
        x, weight = noise((m, k), dtype).custom(), noise((k + 1, n), dtype, 1).custom()[1:]
        weight = weight.t().contiguous().t() if transposed else weight
        first = x @ weight
        assert grows_by(lambda: x @ weight, 3) >= weight.nbytes  # noqa: B023
        assert_same(x @ weight, first.cpu())


def test_pairs_of_bfloat16_are_packed(packing, monkeypatch):
    request_isas(monkeypatch, "portable")
    x, weight = whole(20, 301, dtype=torch.bfloat16), whole(301, 37, seed=1, dtype=torch.bfloat16)
    placed = x.custom(), weight.custom()
    assert grows_by(lambda: torch.mm(*placed)) >= weight.nbytes
    assert_same(torch.mm(*placed), (x.double() @ weight.double()).bfloat16())


@pytest.mark.parametrize(
    ("filters", "options", "layout"),
    [
        ((128, 32, 1, 1), {}, torch.channels_last),
        ((24, 16, 3, 2), {"stride": 2, "groups": 2}, torch.channels_last),
        ((32, 1, 3, 3), {"padding": 1, "groups": 32}, torch.channels_last),
        ((40, 32, 3, 3), {"padding": 1}, torch.channels_last),
        ((40, 32, 3, 3), {"padding": 1}, torch.contiguous_format),
    ],
)
def test_convolutions_keep_their_weights_packed(packing, filters, options, layout):
    x, weight = whole(1, 32, 24, 23).to("custom", memory_format=layout), whole(*filters).custom()
    for _ in range(2):
        assert grows_by(lambda: F.conv2d(x, weight, **options)) >= weight.nbytes
        wanted = F.conv2d(x.cpu().double(), weight.cpu().double(), **options).float()
        assert_same(F.conv2d(x, weight, **options), wanted)
        weight[1].add_(1)


@pytest.mark.kernels
def test_sizes_for_the_simulator(monkeypatch):
    """It is no real processor, so it has to be made to pack."""
    if not devices.get(0).schedule.is_cpu:
        pytest.skip("needs the cpu schedule")
    monkeypatch.setattr(convolution, "can_pack", lambda *_: True)
    x = whole(1, 17, 3, 4).contiguous(memory_format=torch.channels_last)
    for filters, groups in [((17, 1, 3, 3), 17), ((5, 17, 2, 2), 1)]:
        weight = whole(*filters, seed=1)
        found = F.conv2d(x.custom(), weight.custom(), padding=1, groups=groups)
        assert_same(found, F.conv2d(x, weight, padding=1, groups=groups))


def test_medium_precision_uses_bfloat16_dots_and_is_part_of_a_plans_key(packing, monkeypatch):
    request_isas(monkeypatch, "portable")
    x, weight, bias = (noise(shape, torch.float32, 1) for shape in [(20, 301), (37, 301), (37,)])
    placed = x.custom(), weight.custom(), bias.custom()
    exact = F.linear(x.double(), weight.double(), bias.double())
    rounded = F.linear(x.bfloat16().double(), weight.bfloat16().double(), bias.double())
    try:
        for precision, wanted in [("highest", exact), ("medium", rounded), ("high", exact)]:
            torch.set_float32_matmul_precision(precision)
            for _ in range(4):  # planned, repeated, and then packed
                assert_same(F.linear(*placed), wanted.float(), rtol=1e-5, atol=5e-4)
    finally:
        torch.set_float32_matmul_precision("highest")
