"""A failed check says which value it was, where in its tensor, and where in the program."""

import contextlib
import copy
import gc
import inspect
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from compiling import compiled
from processes import output_of
from torch_custom import quant, readback

deferred = partial(torch.custom.bounds_check, "deferred")
in_each_mode = pytest.mark.parametrize("mode", [contextlib.nullcontext, deferred])


def ids(*shape, bad=None, at=()):
    values = torch.zeros(shape, dtype=torch.int64)
    if bad is not None:
        values[at] = bad
    return values.custom()


def notes_of(call, *arguments, mode=contextlib.nullcontext):
    with pytest.raises((IndexError, RuntimeError)) as raised, mode():
        call(*arguments)
    return raised.value.__notes__


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (number,) = (first + n for n, line in enumerate(lines) if text in line)
    return f"{__file__}:{number}"


VALUES = {
    "embedding": (
        lambda x, i: functional.embedding(i.T, x[0]),
        "index 9, at position [2, 1]",
        0,
        4,
    ),
    "index": (lambda x, i: x[:, i], "index 9, at position [1, 2]", -4, 4),
    "index_apart": (lambda x, i: x[i[:, :1] * 0, :, i[1]], "index 9, at position [2]", -5, 5),
    "index_select": (lambda x, i: x.index_select(2, i[1]), "index 9, at position [2]", 0, 5),
    "index_add": (lambda x, i: x.index_add(1, i[1], x[:, :3]), "index 9, at position [2]", 0, 4),
    "gather": (lambda x, i: x.gather(2, i.expand(3, 2, 3)), "index 9, at position [0, 1, 2]", 0, 5),
    "scatter": (lambda x, i: x[0].scatter(0, i, 1.0), "index 9, at position [1, 2]", 0, 4),
    "take": (lambda x, i: x[0, 0].take(i), "index 9, at position [1, 2]", -5, 5),
    "target": (
        lambda x, i: functional.cross_entropy(x[0, :3], i[1]),
        "target 9, at position [2]",
        0,
        5,
    ),
    "bag": (lambda x, i: functional.embedding_bag(i, x[0]), "index 9, at position [5]", 0, 4),
}


@pytest.mark.kernels
@in_each_mode
@pytest.mark.parametrize("name", VALUES)
def test_the_value_its_position_and_the_range(name, mode):
    call, which, low, end = VALUES[name]
    x = torch.ones(3, 4, 5).custom()
    with mode():
        call(x, ids(2, 3))  # so that a plan serves the bad call
    value, place = notes_of(call, x, ids(2, 3, bad=9, at=(1, 2)), mode=mode)
    assert value == f"The {which}, is outside the valid range [{low}, {end})."
    assert place.endswith(f", at {__file__}:{call.__code__.co_firstlineno}.")


def test_a_plan_for_changing_sizes_gives_the_position_in_this_call():
    table = torch.ones(4, 2).custom()
    with deferred():
        for length in range(2, 12):
            torch.embedding(table, ids(3, length))
    notes = notes_of(torch.embedding, table, ids(3, 17, bad=-1, at=(2, 15)), mode=deferred)
    assert "index -1, at position [2, 15]," in notes[0]


def test_a_flag_has_only_a_position():
    notes = notes_of(torch.floor_divide, ids(2, 2), 1 - ids(2, 2, bad=1, at=(1, 0)))
    assert notes[0] == "The first one is at position [1, 0]."


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings, self.position_embeddings = nn.Embedding(9, 32), nn.Embedding(9, 32)
        self.bags = nn.ModuleList([nn.EmbeddingBag(9, 32)])

    def forward(self, words, positions, extras):
        x = self.word_embeddings(words)
        x = x + self.position_embeddings(positions)
        return x.sum(1) + self.bags[0](extras)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.twin = Encoder(), Encoder()

    def forward(self, *inputs):
        return self.encoder(*inputs[:3]) + self.twin(*inputs[3:])


def check_each_lookup(call, mode, prepare=lambda inputs: inputs):
    lookups = ["word_embeddings", "position_embeddings", "bags.0"]
    with mode():
        for _ in range(3):
            call(*prepare([ids(2, 3) for _ in range(6)]))
    for number in range(6):
        inputs = [ids(2, 3, bad=161 if n == number else None, at=(0, 1)) for n in range(6)]
        value, place = notes_of(call, *prepare(inputs), mode=mode)
        lookup = lookups[number % 3]
        kind = "EmbeddingBag" if lookup == "bags.0" else "Embedding"
        line = line_of(Encoder.forward, f"self.{lookup.removesuffix('.0')}")
        assert "161" in value
        assert place.endswith(
            f"{line}, in module {['encoder', 'twin'][number // 3]}.{lookup} ({kind})."
        )


@in_each_mode
def test_the_line_and_the_module(mode):
    check_each_lookup(Model().custom(), mode)


@pytest.mark.xdist_group("compiler")
@in_each_mode
@pytest.mark.parametrize("options", [{}, {"mode": "reduce-overhead"}])
def test_in_a_compiled_model(mode, options):
    check_each_lookup(compiled(Model().custom(), **options), mode)


@pytest.mark.xdist_group("compiler")
@in_each_mode
def test_in_modules_that_share_compiled_code(mode):
    model = Model().custom()
    torch.compiler.reset()
    model.encoder.compile(mode="reduce-overhead")
    model.twin = torch.compile(model.twin, mode="reduce-overhead")
    check_each_lookup(model, mode)


@pytest.mark.slow
def test_cached_code_names_the_line_that_an_edit_has_moved_it_to(tmp_path):
    for padding in (0, 3):
        script = tmp_path / f"edit{padding}.py"
        script.write_text(
            "\n" * padding + "import torch\nlookup = torch.compile(lambda x, i: x[i] + 41)\n"
        )
        printed = output_of(f"""
            import runpy, torch, torch_custom
            try:
                runpy.run_path({str(script)!r})["lookup"](torch.ones(2).custom(), torch.tensor([5]).custom())
            except IndexError as error:
                print(error.__notes__[1], torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
        """)
        assert f"{script}:{padding + 2}." in printed
    assert printed.split()[-1] == "1"


@in_each_mode
def test_in_the_replay_of_a_graph(mode):
    model, graph = Model().custom().requires_grad_(False), torch.custom.Graph()
    static = [ids(2, 3) for _ in range(6)]
    with torch.custom.graph(graph):
        model(*static)
    check_each_lookup(
        lambda: graph.replay(), mode, lambda inputs: torch._foreach_copy_(static, inputs) and ()
    )


def test_in_a_packed_table():
    table = quant.quantize(torch.ones(4, 32).custom(), "mxfp4")
    notes = notes_of(functional.embedding, ids(2, 3, bad=4, at=(1, 0)), table)
    assert notes[0] == "The index 4, at position [1, 0], is outside the valid range [0, 4)."


@in_each_mode
@pytest.mark.parametrize("on_autograds_thread", [False, True])
def test_in_a_backward_pass(mode, on_autograds_thread, request):
    if on_autograds_thread:
        request.getfixturevalue("queued")
    x, index = torch.ones(4).custom().requires_grad_(), ids(3)
    loss = x[index].sum()
    index.data[1] = 7

    def differentiate():
        loss.backward()

    value, place = notes_of(differentiate, mode=mode)
    assert "index 7, at position [1]," in value
    assert place.endswith(f"{line_of(differentiate, 'backward')}.")


class Plain(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 * parameter.grad


OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "one_by_one": partial(torch.optim.Adam, foreach=False),
    "fused": partial(torch.optim.Adam, fused=True),
    "rmsprop": torch.optim.RMSprop,
    "lbfgs": partial(torch.optim.LBFGS, max_iter=2),
    "users_own": Plain,
}


def make_training(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)).custom()
    optimizer = OPTIMIZERS[name](model.parameters(), lr=0.1)

    def step(batch, with_closure=name == "lbfgs", take_step=optimizer.step):
        def closure():
            optimizer.zero_grad()
            loss = (model(batch) - 1).square().mean()
            loss.backward()
            return loss

        return take_step(closure) if with_closure else (closure(), take_step())

    return model, optimizer, step


@pytest.mark.parametrize("good_steps", [0, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_pending_error_keeps_a_step_from_changing_anything(name, good_steps):
    good, bad = ids(3), ids(3, bad=9, at=1)
    (model, _, step), (reference, _, usual_step) = make_training(name), make_training(name)
    with pytest.raises(IndexError), deferred():
        for batch in [*[good] * good_steps, bad, good]:
            step(batch)
    step(good)
    for _ in range(good_steps + 1):
        usual_step(good)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_nor_one_whose_closure_fails(name):
    model, _, step = make_training(name)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(IndexError), deferred():
        step(ids(3, bad=9, at=1), with_closure=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.xdist_group("compiler")
@pytest.mark.parametrize("how", ["compiled", "captured"])
def test_nor_a_compiled_or_captured_one(how):
    model, optimizer, step = make_training("momentum")
    step(ids(3))
    if how == "compiled":
        take_step = compiled(optimizer.step, fullgraph=False)
    else:
        with torch.custom.graph(graph := torch.custom.Graph()):
            optimizer.step()
        take_step = graph.replay
    take_step()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(IndexError), deferred():
        model(ids(3, bad=9, at=1))
        take_step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.kernels
@pytest.mark.parametrize(("name", "downloads"), [("adamw", 0), ("momentum", 0), ("rmsprop", 1)])
def test_the_default_steps_still_do_not_wait(name, downloads):
    step, batch = make_training(name)[2], ids(3)
    with deferred():
        step(batch)
        with readback.track() as seen:
            step(batch)
    assert seen.downloads == downloads


def test_looking_up_a_line_keeps_no_tensor_of_its_frame():
    def look_up():
        table = torch.ones(5, 2, device="custom")
        table[ids(2, 3)]
        return weakref.ref(table)

    gc.disable()
    try:
        with torch.custom.bounds_check("deferred"):
            assert [look_up()() for _ in range(3)] == [None] * 3
    finally:
        gc.enable()
