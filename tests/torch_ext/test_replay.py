"""A repeated call must do exactly what a first call would."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import processes
from agreement import assert_same, noise
from custom_backend.runtime import native
from op_programs import default_dtype, replay_mode
from torch_custom import quant, readback
from torch_custom._dispatch import ambient
from torch_custom._dispatch.registration import define, implement, kernel
from torch_custom._fallback import user_code
from torch_custom._shim import library as shim

X = noise((4, 6), torch.float32).round()


def python_functions_in(action):
    """Those of ours that it enters, apart from looking up the line of a check that is deferred."""
    entered = []

    def note(frame, event, _):
        ours = ("torch_custom", "custom_backend", "torch._library")
        if event == "call" and frame.f_globals["__name__"].startswith(ours):
            stack = (each.f_code.co_name for each in user_code.frames(frame))
            if not (native.shared.is_deferred and "number_of_caller" in stack):
                entered.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return entered


def fused_step(x, rate):
    step = [x.new_ones(())]
    settings = {"beta1": 0.9, "beta2": 0.9, "weight_decay": 0.1, "eps": 1e-8}
    arrays = [[x.clone()] for _ in range(4)]
    torch._fused_adamw_(*arrays, [], step, lr=rate, amsgrad=False, maximize=False, **settings)


# Each takes rows of a larger tensor, indices, and a number. The first and the last change from call to call.
REPEATED = {
    "arithmetic": lambda x, i, n: (x * n + x).add_(x, alpha=-n).lerp_(x, n / 9) / n,
    "fill": lambda x, i, n: x.fill_(n).masked_fill(x > n, n).clamp(max=n),
    "layout": lambda x, i, n: torch.cat([x, x]).T.contiguous().half().roll(1),
    "reductions": lambda x, i, n: (x.sum(1), x.var(), x.argmax(), x.cumsum(0), x[0] @ x[1]),
    "rows": lambda x, i, n: (x.softmax(1), F.layer_norm(x, (6,), x[0], x[1]), x.sort(), x.topk(2)),
    "products": lambda x, i, n: F.linear(x, x, x[:, 0]),
    "attention": lambda x, i, n: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "images": lambda x, i, n: F.avg_pool2d(F.conv2d(x[None], x[None, None], padding=2), 2),
    "reads": lambda x, i, n: (x[i], x[i, i], x[:, [1, 2]], F.embedding(i, x), x.take(i)),
    "writes": lambda x, i, n: x.index_put_((i,), x * 2, True).index_add_(0, i, x * 2, alpha=n),
    "scatters": lambda x, i, n: x.scatter_add(1, i[None], x).gather(0, i[:, None]),
    "losses": lambda x, i, n: (F.cross_entropy(x, i), F.mse_loss(x, x + 1)),
    "random": lambda x, i, n: (F.dropout(x), x.normal_(), torch.randperm(9, device=x.device)),
    "autocast": torch.autocast("custom")(lambda x, i, n: F.linear(x, x).softmax(1).sum()),
    "ranges": lambda x, i, n: torch.arange(4, device=x.device) + x[:, 0],
    "grouped": lambda x, i, n: torch._grouped_mm(
        x[:, :4].clone(), x[None, :, :4].clone(), (i[:1] + 1).int()
    ),
    "optimizer": lambda x, i, n: fused_step(x, n),
    "transfers": lambda x, i, n: (x.copy_(X + n).max().item(), (X + n).to("custom")),
}


@pytest.mark.parametrize("mode", ["immediate", "deferred"])
@pytest.mark.parametrize("name", REPEATED)
def test_a_repeated_call_never_enters_python(name, mode, replaying):
    table, indices = X.repeat(9, 1).to("custom"), torch.tensor([3, 1, 0, 1], device="custom")
    with torch.custom.bounds_check(mode):
        for start in (1, 2):
            REPEATED[name](table[start : start + 4], indices, 1.5 + start)
        assert python_functions_in(lambda: REPEATED[name](table[7:11], indices, 5.25)) == []
        assert python_functions_in(lambda: REPEATED[name](table[:4], indices, 5.25))


def test_a_packed_product_never_enters_python(replaying):
    weight = quant.quantize(torch.ones(8, 64, device="custom"), "mxfp4")
    x, parts = torch.ones(2, 64, device="custom"), (weight.elements, weight.block_scales, None)
    product = partial(torch.ops.torch_custom.scaled_matmul, x, *parts, "mxfp4", [8, 64], 32, None)
    product(False)
    assert python_functions_in(lambda: product(False)) == []
    assert product(False).tolist() == [[64] * 8] * 2


def test_a_bad_index_in_a_repeated_call_is_as_in_a_first():
    x, v = X.to("custom"), torch.ones(2, 6, device="custom")

    def attempt(*rows):
        index = torch.tensor(rows, device="custom")
        with readback.track() as seen, pytest.raises(IndexError) as caught:
            x.index_put_((index,), v)
        return str(caught.value), seen.downloads

    first = attempt(0, 9)
    x.clone().index_put_((torch.tensor([0, 1], device="custom"),), v)
    assert attempt(0, 9) == first and first[1] == 2
    assert_same(x, X)


def test_a_number_that_steers_is_not_taken_for_another():
    x = torch.ones(3, dtype=torch.float16, device="custom")
    for alpha in (2.0, 3.0, 60000.0):
        x.add(x, alpha=alpha)
    with pytest.raises(RuntimeError, match="overflow"):
        x.add(x, alpha=70000.0)
    assert [(x * 2).pow(n)[0].item() for n in (2, 3, 0, 2)] == [4, 8, 1, 4]


def test_an_op_that_warns_warns_every_time():
    x = torch.ones(1, device="custom")
    for _ in range(3):
        with pytest.warns(UserWarning, match="degrees of freedom"):
            x.var()


def test_hits_and_misses_are_reported_with_reasons():
    x = X.to("custom")
    shim.reset_plans()
    x * x
    with readback.track() as seen:
        for tensor in (x, x[:2], x[:2].view(torch.int32), x, x):
            tensor * tensor
        x.to("cpu", non_blocking=True)
    assert (seen.hits, seen.misses) == (3, 3)
    assert set(seen.miss_reasons) == {
        ("aten::mul.Tensor", "a new shape"),
        ("aten::mul.Tensor", "a new dtype"),
        ("aten::copy_", "it may not wait"),
    }
    assert "3 hits, 3 misses" in seen.report() and "mul.Tensor: a new shape" in seen.report()


def test_a_call_from_a_finalizer_at_exit_does_not_crash():
    code = """
        class Late:
            x = torch.ones(3, device="custom")
            def __del__(self):
                try:
                    self.x.sum()
                except NotImplementedError as error:
                    print(error)
        late = Late()
    """
    assert "shutting down" in processes.output_of(code)


def test_the_path_can_be_turned_off():
    code = """
        x = torch.ones(2, device="custom")
        with torch_custom.readback.track() as seen:
            x + x, x + x
        print(seen.hits, *seen.miss_reasons)
    """
    printed = processes.output_of(code, TORCH_CUSTOM_REPLAY=0)
    assert printed.startswith("0 (") and "TORCH_CUSTOM_REPLAY is 0" in printed


@pytest.mark.parametrize(
    "calls",
    [
        [lambda x, y: x[0] + y[0], lambda x, y: x[1] + y[0], lambda x, y: x[0] + x[0]],
        [lambda x, y: x * 0.0, lambda x, y: x * -0.0],
        [lambda x, y: x.int() * 1, lambda x, y: x.int() * 1.0, lambda x, y: (x > 0) * True],
        [lambda x, y: x.add(y, alpha=2), lambda x, y: x.add(y, alpha=3), lambda x, y: x.add_(y)],
        [lambda x, y: x @ y.T, lambda x, y: torch._neg_view(x) @ y.T],
        [lambda x, y: torch.mul(x, 2, out=y.view(-1)[:0])] * 2,
        [lambda x, y: torch.cat([x, y]), lambda x, y: torch.cat([y, y])],
    ],
)
def test_near_signatures_are_told_apart(calls):
    for call in calls * 2:
        assert_same(call(X.to("custom"), (X * 2).to("custom")), call(X.clone(), X * 2))


def test_the_default_dtype_is_part_of_the_signature():
    whole = torch.arange(5, device="custom")
    assert (whole / 2).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert (whole / 2).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_checks_still_hold_after_a_similar_call():
    x, y = torch.ones(5000, device="custom"), torch.ones(5000, device="custom")
    torch.add(x[1:], 1, out=y[:-1])
    with pytest.raises(RuntimeError, match="single memory location"):
        torch.add(x[1:], 1, out=x[:-1])
    x + 1
    x.untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match="beyond its storage"):
        x + 1


def test_the_least_recently_used_plan_is_evicted():
    x = torch.ones(40, device="custom")
    shim.reset_plans()
    x.roll(1, 0)
    shim.reset_plans(most_bytes=shim.plan_bytes(0) * 9 // 2)

    def is_planned(shift):
        with readback.track() as seen:
            x.roll(shift, 0)
        return not seen.misses

    seen = [(is_planned(1), is_planned(shift)) for shift in range(2, 30)]
    assert seen == [(False, False)] + [(True, False)] * 27
    assert is_planned(29) and not is_planned(2)


def test_tables_count_towards_the_cache_of_plans():
    most = 1 << 20
    shim.reset_plans(most_bytes=most)

    def transform(length):
        with readback.track() as seen:
            torch.fft.fft(torch.empty(length, dtype=torch.complex64, device="custom"))
        return seen

    for length in range(4001, 4031, 2):  # each has over 100 KB of constants
        transform(length)
        assert not transform(length).misses and 100_000 < shim.plan_bytes(0) <= most
    assert transform(4001).misses
    assert ("aten::_fft_c2c", "its plan would crowd out the others") in transform(
        40_009
    ).miss_reasons


PROBE = SimpleNamespace(body=None)
probe = define("_torch_custom::probe(Tensor x) -> Tensor")
kernel(probe.name())(lambda x: PROBE.body(x))
implement(probe.name(), "Autograd", torch.library.fallthrough_kernel)


def in_backward_pass(action):
    leaf = torch.ones(1, device="custom", requires_grad=True)
    leaf.register_hook(lambda _: action())
    (leaf * 2).sum().backward()


def inside(manager):
    def run(action):
        with manager():
            action()

    return run


# How to run an action with the setting changed.
CHANGES = {
    "autocast": inside(lambda: torch.autocast("custom")),
    "backward_pass": in_backward_pass,
    "default_dtype": inside(lambda: default_dtype(torch.float64)),
    "forward_ad": inside(forward_ad.dual_level),
    "fused_attention": inside(lambda: sdpa_kernel(SDPBackend.MATH)),
    "grad_mode": inside(torch.enable_grad),
}


@pytest.mark.parametrize("setting", CHANGES)
def test_a_setting_that_an_op_reads_is_in_its_key(setting):
    x, seen = torch.ones(1, device="custom"), []

    def call():
        with torch.set_grad_enabled(setting == "grad_mode" and torch.is_grad_enabled()):
            seen.append(probe(x).item())

    with torch.no_grad():
        usual = ambient.read(setting)
    PROBE.body = lambda x: x + (ambient.read(setting) != usual)
    with readback.track() as counts:
        for _ in range(2):
            CHANGES[setting](call)
            inside(torch.no_grad)(call)
    assert seen == [2, 1, 2, 1]
    assert sum(n for (op, _), n in counts.miss_reasons.items() if op == probe.name()) == 2


def test_a_setting_that_no_key_holds_leaves_no_plan(monkeypatch):
    x, steps = torch.ones(1, device="custom"), iter(range(3))
    monkeypatch.setitem(ambient._GETTERS, "step", lambda: next(steps))
    PROBE.body = lambda x: x + ambient.read("step")
    assert [probe(x).item() for _ in range(3)] == [1, 2, 3]


def test_a_product_in_a_backward_pass_leaves_no_plan_for_others():
    a, b = torch.ones(3, 4, device="custom"), torch.ones(4, 5, device="custom").bfloat16()
    in_backward_pass(lambda: a.mm(b) is None or None)
    with torch.no_grad(), pytest.raises(RuntimeError, match="dtype"):
        a.mm(b)


def test_attention_under_forward_ad_leaves_no_plan_for_others():
    q = torch.ones(1, 1, 512, 8, device="custom")
    with forward_ad.dual_level():
        F.scaled_dot_product_attention(q, q, q)
    torch.custom.reset_peak_memory_stats()
    before = torch.custom.memory_allocated()
    F.scaled_dot_product_attention(q, q, q)
    assert torch.custom.max_memory_allocated() - before < 512 * 512


@pytest.mark.parametrize(
    "second, difference",
    [
        (lambda x: x + 3, "other arguments"),
        (lambda x: x * 2, "another kernel"),
        (lambda x: x[:2] + 2, "another size"),
        (lambda x: (x + 2).add_(1), "2 commands, not 3"),
        (lambda x: (x + 2).view(2, 2), "another layout"),
        (lambda x: x + x[0].item(), "reads from the device"),
    ],
)
def test_verify_mode_finds_an_op_that_depends_on_hidden_state(second, difference):
    x = torch.ones(4, device="custom")
    with replay_mode("verify"), readback.track() as seen:
        PROBE.body = lambda x: x + 2
        assert [probe(x).tolist() for _ in range(2)] == [[3] * 4] * 2 and seen.hits
        PROBE.body = second
        with pytest.raises(RuntimeError, match=f"wrong plan for {probe.name()}: .*{difference}"):
            probe(x)


@pytest.mark.parametrize("name", REPEATED)
def test_verify_mode_accepts_plans_at_other_offsets_and_numbers(name):
    table, indices = X.repeat(9, 1).to("custom"), torch.tensor([3, 1, 0, 1], device="custom")
    with replay_mode("verify"), readback.track() as seen:
        for start in (1, 2, 7):
            REPEATED[name](table[start : start + 4], indices, 1.5 + start)
    assert seen.hits >= 2
