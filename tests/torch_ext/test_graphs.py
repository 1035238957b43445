import copy
import gc
import re
import threading
import weakref
from functools import partial

import numpy
import pyopencl as cl
import pytest
import torch
from pyopencl import array as cl_array
from torch import nn
from torch.nn import functional as F

from agreement import assert_same
from custom_backend.kernels.core import constants
from torch_custom import readback

THEIR_REFUSAL = "capturable is False"  # torch 2.16 refuses those of its own optimizers first
needs_accelerator_graph = pytest.mark.skipif(
    not hasattr(torch.accelerator, "Graph"), reason="this torch has no accelerator graphs"
)


def captured(action, **options):
    graph = torch.custom.Graph()
    with torch.custom.graph(graph, **options):
        result = action()
    return graph, result


def on_device(*values):
    return torch.tensor(values, device="custom")


@pytest.mark.runtime
def test_capture_runs_nothing_and_replay_reads_the_current_values():
    x = on_device(1.0, 2.0)
    graph, doubled = captured(lambda: x.add_(1) * 2)
    assert x.tolist() == [1, 2]
    graph.replay()
    x[0] = 10
    with readback.track() as seen:
        graph.replay()
    assert (x.tolist(), doubled.tolist()) == ([11, 4], [22, 8])
    assert (seen.launches, seen.downloads) == (2, 0)


@needs_accelerator_graph
def test_the_accelerators_graph(tmp_path):
    x, graph, stream = on_device(1.0), torch.accelerator.Graph(), torch.Stream()
    with stream, graph:
        assert stream.is_capturing() and torch.custom.is_current_stream_capturing()
        x += 1
    assert not stream.is_capturing()
    graph.replay()
    graph.replay()
    assert x.item() == 3
    graph.debug_dump(str(tmp_path / "graph.dot"))
    assert "pointwise" in (tmp_path / "graph.dot").read_text()
    graph.reset()
    with pytest.raises(RuntimeError, match="download"), graph:
        x.item()
    with pytest.raises(RuntimeError, match="capture has succeeded"):
        graph.replay()


class Training:
    def __init__(self, **options):
        torch.manual_seed(0)
        layers = [
            nn.Embedding(20, 8),
            nn.Flatten(),
            nn.Linear(24, 16),
            nn.Dropout(),
            nn.Linear(16, 5),
        ]
        self.model = nn.Sequential(*layers).to("custom")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **options)
        self.tokens = torch.randint(20, (4, 3), device="custom")
        self.labels = torch.randint(5, (4,), device="custom")
        self.step()

    def step(self):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(self.tokens), self.labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def state(self):
        moments = [value for each in self.optimizer.state.values() for value in each.values()]
        return [tensor.detach().cpu() for tensor in (*self.model.parameters(), *moments)]


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_captured_training_step_equals_eager_steps_to_the_bit(options):
    def losses(run, step):
        torch.manual_seed(1)
        found = []
        for _ in range(4):
            run.tokens.copy_(torch.randint(20, (4, 3)))
            found.append(step().item())
        return found

    eager, graphed = Training(capturable=True, **options), Training(capturable=True, **options)
    graph, loss = captured(graphed.step)
    assert losses(graphed, lambda: graph.replay() or loss) == losses(eager, eager.step)
    for actual, expected in zip(graphed.state(), eager.state(), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("mode", ["immediate", "deferred"])
@pytest.mark.parametrize("operand, op", [("tokens", "embedding"), ("labels", "nll_loss")])
def test_a_bad_batch_never_reaches_the_weights(mode, operand, op):
    run = Training(capturable=True)
    graph, _ = captured(run.step)
    graph.replay()
    before, batch = run.state(), getattr(run, operand).view(-1)
    batch[1] = 99
    with pytest.raises(IndexError, match=rf"aten::{op}.*replay"), torch.custom.bounds_check(mode):
        graph.replay()
        graph.replay()
    assert all(map(torch.equal, run.state(), before))
    batch[1] = 0
    graph.replay()
    assert not torch.equal(run.state()[0], before[0])


@pytest.mark.parametrize("bad", [0, 1, 2])
def test_a_replay_reads_the_status_once_and_stops_its_writes_at_a_bad_index(bad):
    table, cache, steps = on_device(1.0, 2.0), on_device(0.0, 0.0), on_device(0)
    indices, square = [on_device(1) for _ in range(3)], torch.ones(2, 2, device="custom")

    def step():
        for index in indices:
            cache.index_add_(0, steps % 2, table[index].sort().values)
            steps.add_(1)
        torch.mm(square + 1, square + 1, out=square)  # a kernel without a guard

    graph, _ = captured(step)
    for tensor in (cache, steps, square):
        tensor.zero_()
    with readback.track() as reads:
        graph.replay()
    assert reads.downloads == 1
    assert (cache.tolist(), steps.item(), square[0, 0].item()) == ([4, 2], 3, 2)
    indices[bad].fill_(2)
    with pytest.raises(IndexError, match="index 2 is out of bounds"):
        graph.replay()
    assert (cache.sum().item(), steps.item(), square[0, 0].item()) == (6 + 2 * bad, 3 + bad, 2)


def test_an_op_that_raises_runtime_error_alone_raises_both_in_a_replay():
    x, index = on_device(1.0, 2.0), on_device(7)
    graph, _ = captured(lambda: (x.gather(0, index), x.zero_()))
    with pytest.raises(IndexError, match=r"(?s)index 7 .*gather") as caught:
        graph.replay()
    assert isinstance(caught.value, RuntimeError) and x.tolist() == [1, 2]


def test_each_replay_draws_what_eager_calls_would():
    own, q = torch.Generator("custom"), torch.ones(1, 1, 8, 4, device="custom").cumsum(2)

    def draws():
        return [
            torch.rand(8, device="custom"),
            torch.randperm(30, device="custom", generator=own),
            F.scaled_dot_product_attention(q / 9, q / 9, q, dropout_p=0.5),
            q[0, 0].multinomial(2),
        ]

    def twice(action):
        torch.manual_seed(3)
        own.manual_seed(4)
        return [[tensor.tolist() for tensor in action()] for _ in range(2)]

    graph, results = captured(draws)
    first, second = twice(lambda: graph.replay() or results)
    assert [first, second] == twice(draws)
    assert all(tensor != other for tensor, other in zip(first, second, strict=True))


@pytest.mark.parametrize(
    "action, cause",
    [
        (lambda x: x.cpu(), "download"),
        (lambda x: x[0, 0].item(), "download"),
        (lambda x: x.nonzero(), "download"),
        (lambda x: torch._compute_linear_combination(x, x), "falls back to the host"),
    ],
)
def test_leaving_the_device_is_refused_with_the_users_line(action, cause):
    x, graph = torch.eye(2, device="custom"), torch.custom.Graph()
    x[0, 0].item()
    line = re.escape(f"{__file__}:{action.__code__.co_firstlineno}")
    with pytest.raises(RuntimeError, match=f"{line}.*{cause}"), torch.custom.graph(graph):
        action(x)
    with pytest.raises(RuntimeError, match="capture has succeeded"):
        graph.replay()
    assert (x + 1).sum().item() == 6


@pytest.mark.parametrize(
    "action, cause",
    [
        (Training.step, f"capturable=True|{THEIR_REFUSAL}"),
        (lambda _: torch.custom.manual_seed(1), "generator's state"),
        (lambda _: torch.rand(2, device="custom", generator=torch.Generator()), "CPU generator"),
        (lambda _: torch.ones(4)[::2].custom().copy_(torch.ones(4)[::2]), "dense CPU tensor"),
        (lambda _: torch.custom.Graph().capture_begin(), "Another graph"),
    ],
)
def test_what_a_replay_would_get_wrong_is_refused(action, cause):
    run = Training()
    with pytest.raises(RuntimeError, match=cause):
        captured(lambda: action(run))


def test_an_upload_reads_its_source_in_each_replay():
    host, x = torch.zeros(2000), torch.empty(2000, device="custom")
    graph, result = captured(lambda: x.copy_(host)[:2] + torch.tensor([1.0, 2.0], device="custom"))
    host += 5
    graph.replay()
    assert result.tolist() == [6, 7]


def test_no_other_tensor_gets_the_memory_of_a_graph():
    gc.collect()
    torch.custom.empty_cache()
    reserved = torch.custom.memory_reserved()
    x = torch.ones(1000, device="custom")
    graph, total = captured(lambda: (x.add_(1) * 2 + 1).sum())  # noqa: F821
    del x
    torch.custom.empty_cache()
    others = [torch.full((1000,), 7.0, device="custom") for _ in range(6)]
    graph.replay()
    assert total.item() == 5000 and all(other.eq(7).all() for other in others)
    del graph, total, others
    torch.custom.empty_cache()
    assert torch.custom.memory_reserved() == reserved


def test_graphs_of_one_pool_share_memory():
    x, pool = torch.ones(100_000, device="custom"), torch.custom.graph_pool_handle()
    first, a = captured(lambda: (x + 1 + 1 + 1).sum(), pool=pool)
    torch.custom.empty_cache()
    reserved = torch.custom.memory_reserved()
    second, b = captured(lambda: (x * 2 * 2 * 2).sum(), pool=first.pool())
    assert first.pool() == pool and torch.custom.memory_reserved() - reserved < x.nbytes
    first.replay()
    second.replay()
    assert (a.item(), b.item()) == (400_000, 800_000)


def test_other_threads_use_the_device_during_a_capture():
    x, seen = on_device(1.0), []

    def action():
        other = threading.Thread(target=lambda: seen.append((x * 5).item()))
        other.start()
        other.join()
        x.add_(1)

    graph, _ = captured(action)
    with readback.track() as counts:
        graph.replay()
    assert (seen, counts.launches, x.item()) == ([5], 1, 2)


def test_a_capture_leaves_another_threads_backward_pass_alone(queued):
    weight, x, seen = on_device(1.0, 1.0).requires_grad_(), on_device(3.0, 4.0), []

    def train():
        (weight * x).sum().backward()
        seen.extend(weight.grad.tolist())

    def action():
        other = threading.Thread(target=train)
        other.start()
        other.join()
        return torch.autograd.grad((weight * x * 2).sum(), weight)[0]

    graph, own = captured(action)
    graph.replay()
    assert (seen, weight.grad.tolist(), own.tolist()) == ([3, 4], [3, 4], [6, 8])


class Counting(torch.optim.Optimizer):
    """As other libraries' optimizers are: no `capturable`, and a count on the host."""

    def __init__(self, parameters, place, count=int):
        super().__init__(parameters, {"count": 0})
        self.count, self.place = count(0), place

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        (parameter,) = group["params"]
        counts = {"state": self.state[parameter], "group": group, "attribute": vars(self)}[
            self.place
        ]
        counts.setdefault("count", 0)
        counts["count"] += 1
        parameter.sub_(parameter.grad / counts["count"])


def started(make):
    parameter = nn.Parameter(torch.ones(2, 2, device="custom"))
    parameter.grad = torch.ones_like(parameter)
    optimizer = make([parameter])
    optimizer.step()
    return parameter, optimizer


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.Adagrad, lr_decay=0.5),
        torch.optim.NAdam,
        partial(Counting, place="attribute", count=torch.tensor),
        *(partial(Counting, place=place) for place in ("state", "group", "attribute")),
    ],
)
def test_an_optimizer_with_a_count_on_the_host_is_refused_and_left_as_it_was(make):
    (expected, eager), (actual, refused) = started(make), started(make)
    with pytest.raises(RuntimeError, match=rf"changes '(step|count)' on the host|{THEIR_REFUSAL}"):
        captured(refused.step)
    eager.step()
    refused.step()
    assert actual.equal(expected)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_an_optimizer_without_a_count_is_captured(momentum):
    make = partial(torch.optim.SGD, momentum=momentum)
    (expected, eager), (actual, graphed) = started(make), started(make)
    graph, _ = captured(graphed.step)
    for _ in range(3):
        eager.step()
        graph.replay()
    assert actual.equal(expected)


def test_an_optimizer_cannot_make_its_state_in_a_capture():
    parameter, _ = started(torch.optim.SGD)
    optimizer = torch.optim.Adam([parameter], capturable=True)
    with pytest.raises(RuntimeError, match="one step before the capture"):
        captured(optimizer.step)
    assert not optimizer.state


def test_a_graph_keeps_the_host_memory_behind_a_foreign_input():
    queue, host = torch.custom.opencl_queue(), numpy.ones(1 << 20, "f")
    buffer = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
    x = torch.custom.from_pyopencl(cl_array.Array(queue, host.shape, host.dtype, data=buffer))
    graph, total = captured(x.sum)
    memory = weakref.ref(host)
    del x, buffer, host
    gc.collect()
    assert memory() is not None
    graph.replay()
    assert total.item() == 1 << 20
    graph.reset()
    gc.collect()
    assert memory() is None


def test_a_graph_keeps_tables_that_python_has_dropped():
    x = torch.ones(127, dtype=torch.complex64, device="custom")
    graph, spectrum = captured(lambda: torch.fft.fft(x))
    constants._entries.clear()
    graph.replay()
    assert spectrum.equal(torch.fft.fft(x))


def test_graphed_callables_train_as_the_eager_ones_do():
    torch.manual_seed(0)
    eager = nn.ModuleList([nn.Linear(4, 6), nn.Sequential(nn.Dropout(), nn.Linear(6, 2))])
    graphed = copy.deepcopy(eager.to("custom"))
    samples = [
        torch.ones(3, 4, device="custom"),
        torch.ones(3, 6, device="custom").requires_grad_(),
    ]
    first, second, loss = torch.custom.make_graphed_callables(
        (*graphed, lambda y: {"loss": y.square().sum()}),
        (*((sample,) for sample in samples), (torch.ones(3, 2, device="custom").requires_grad_(),)),
    )
    for model, run in (
        (eager, lambda x: eager[1](eager[0](x)).square().sum()),
        (graphed, lambda x: loss(second(first(x)))["loss"]),
    ):
        torch.manual_seed(1)
        for _ in range(3):  # the gradients add up
            run(torch.randn(3, 4).to("custom")).backward()
        assert all(parameter.grad.any() for parameter in model.parameters())
    for actual, expected in zip(graphed.parameters(), eager.parameters(), strict=True):
        assert_same(actual.grad, expected.grad.cpu())
    assert second.eval()(torch.ones(9, 6, device="custom")).shape == (9, 2)
    with pytest.raises(RuntimeError, match="captured for shapes"):
        first(torch.ones(1, 4, device="custom"))
