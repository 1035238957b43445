import copy
import io
import os
import pickle

import pytest
import torch
from torch import nn

import processes
from agreement import assert_same, noise
from torch_custom import readback

X = noise((3, 4), torch.float32)


def test_availability_and_properties():
    assert torch.custom.is_available() and torch.accelerator.is_available()
    assert torch.accelerator.current_accelerator().type == "custom"
    assert torch.accelerator.device_count() == torch.custom.device_count()
    assert torch.custom.get_device_properties("custom:0").total_memory > 0
    assert torch.custom.get_device_name(0) == torch.custom.get_device_properties(0).name
    assert X.custom().is_custom and X.custom().device == torch.device("custom:0")


@pytest.mark.parametrize(
    "use",
    [
        lambda: X.to("custom:40"),
        lambda: torch.custom.set_device(40),
        lambda: torch.Generator("custom:40"),
    ],
)
def test_a_missing_device_is_named(use):
    with pytest.raises(RuntimeError, match="no device custom:40"):
        use()
    assert torch.custom.current_device() == 0


def test_streams():
    side = torch.custom.Stream()
    with torch.custom.stream(side):
        assert torch.custom.current_stream().stream_id == side.stream_id
        x = X.custom().requires_grad_()
        y = x * 2
    assert torch.custom.current_stream() == torch.custom.default_stream()
    torch.custom.current_stream().wait_stream(side)
    y.backward(torch.ones_like(y))
    y.record_stream(side)
    side.synchronize()
    assert side.query()
    assert_same(x.grad, torch.full((3, 4), 2.0))


def test_timed_events():
    x = torch.ones(1 << 22, device="custom")
    start, end = (torch.custom.Event(enable_timing=True) for _ in range(2))
    start.record()
    x * 2
    end.record()
    end.synchronize()
    assert isinstance(end, torch.custom.Event) and end.query() and start.elapsed_time(end) > 0
    assert end.elapsed_time(start) == -start.elapsed_time(end)
    torch.custom.Stream().wait_event(end)


def test_pinned_memory_and_non_blocking_copies():
    pinned = X.pin_memory()
    assert pinned.is_pinned() and pinned[1:].is_pinned() and not X.is_pinned()
    on_device = pinned.to("custom", non_blocking=True)
    pinned.zero_()
    back = on_device.to("cpu", non_blocking=True)
    torch.custom.synchronize()
    assert_same(back, X)
    (batch,) = next(
        iter(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X), 2, pin_memory=True))
    )
    assert batch.is_pinned()


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_duplicates_keep_views_of_one_storage(duplicate):
    base = X.custom()
    with readback.strict():
        whole, column = duplicate([base, base[:, 1]])
    whole += 1
    assert column.is_custom
    assert_same(column, X[:, 1] + 1)
    assert_same(base, X)


def test_pickle_and_map_location():
    assert_same(pickle.loads(pickle.dumps(X.custom().t())), X.t())
    assert saved_and_loaded(X.custom(), map_location="cpu").equal(X)
    loaded = saved_and_loaded(X[1:], map_location="custom")
    assert loaded.is_custom
    assert_same(loaded, X[1:])


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    optimized = model[0].weight
    for moved in (model.to("custom"), copy.deepcopy(model)):
        assert moved[0].weight is moved[1].weight and moved[0].weight.is_custom
    weight = model[0].weight
    assert weight is optimized
    assert weight[1].data_ptr() == weight.data_ptr() + 12 != model[1].bias.data_ptr()


@pytest.mark.parametrize(
    "x", [X, X.long(), X.cfloat(), X.bfloat16(), noise((40, 50), torch.float32), X[0, 0]]
)
def test_printing_needs_no_fallback(x):
    def numbers(text):
        return "".join(text.replace("device='custom:0'", "").replace(",", "").split())

    with readback.strict():
        assert numbers(repr(x.custom())) == numbers(repr(x))


def test_resizing_keeps_the_contents():
    x = X.custom()
    assert_same(x.resize_(1000, 4)[:3], X)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="beyond its storage"):
        x + 1


@pytest.mark.filterwarnings("ignore::torch_custom.readback.FallbackWarning")
def test_seeds_and_generator_state():
    def draw(**options):
        return torch.randn(4, device="custom", **options).cpu()

    torch.manual_seed(3)
    cpu_state, first, state = torch.get_rng_state(), draw(), torch.custom.get_rng_state()
    second = draw()
    torch.custom.set_rng_state(state)
    assert draw().equal(second) and not second.equal(first)
    assert draw(generator=torch.Generator("custom").manual_seed(3)).equal(first)
    nn.functional.dropout(X.custom())
    assert torch.get_rng_state().equal(cpu_state) and torch.custom.initial_seed() == 3


def test_two_devices():
    processes.needs("PoCL", os.path.exists("/etc/OpenCL/vendors/pocl.icd"))
    code = """
        print([torch.custom.get_device_properties(i).runtime for i in range(torch.custom.device_count())])
        a = torch.tensor([1.0, 2.0, 3.0], device="custom:0", requires_grad=True)
        with torch.custom.device(1):
            i = torch.tensor([2, 2], device="custom")
        b = a.to("custom:1")[i]
        b.sum().backward()
        print(b.device, a.grad.tolist(), torch.custom.current_device(), b.untyped_storage().clone().device)
        for mix in (lambda: a[:2] + b, lambda: a[i], lambda: a[:2].dot(b)):
            try:
                mix()
            except RuntimeError as error:
                print("same device" in str(error))
    """
    lines = processes.output_of(code, TORCH_CUSTOM_DEVICES="pocl, Intel").splitlines()
    assert lines == [
        "['pocl', 'intel']",
        "custom:1 [0.0, 0.0, 2.0] 0 custom:1",
        "True",
        "True",
        "True",
    ]


def test_a_device_without_float64():
    code = """
        import dataclasses
        from custom_backend.runtime import devices
        found = devices.available()
        found[0] = dataclasses.replace(found[0], has_float64=False)
        wide = torch.tensor([0.5, 2.0], dtype=torch.float64)
        x = wide.to("custom", torch.float32)
        print((x * wide[0]).to("cpu", torch.float64).tolist(), x)
        for use in (lambda: wide.to("custom"), x.double, lambda: x.cdouble(), lambda: (x > 0) < wide[0]):
            try:
                use()
            except NotImplementedError as error:
                print("has no float64" in str(error))
    """
    assert (
        processes.output_of(code).splitlines()
        == ["[0.25, 1.0] tensor([0.5000, 2.0000], device='custom:0')"] + ["True"] * 4
    )
