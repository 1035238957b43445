"""Calls on a few elements, whose cost is all overhead, and a small training step as a graph."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F

import harness
import torch_custom  # noqa: F401
from tables import SPEED, TENTHS, TEXT, Table

CALLS, ROUNDS, STEPS = 2000, 7, 100
ROW_COUNTS = range(2, 34)


def cases(device, count=4):
    """Each takes the number of the call. The operands have `count` rows."""
    torch.manual_seed(0)
    shapes = [
        (count, 32),
        (count, 32),
        (32, 32),
        (32,),
        (64, 32),
        (1, 2, count, 16),
        (1, 2, count + 2, 6),
    ]
    a, b, weight, gain, table, heads, image = (torch.randn(shape).to(device) for shape in shapes)
    rows, columns = (
        torch.randint(32, (count,)).to(device),
        torch.randint(32, (count, 32)).to(device),
    )
    mask = a > 0
    return {
        "`a + b`": lambda n: a + b,
        "`a *` a changing number": lambda n: a * (1 + n * 1e-6),
        "A row at a changing offset": lambda n: table[n % 64].add_(gain, alpha=1e-9),
        "`where`": lambda n: torch.where(mask, a, b),
        "A cast": lambda n: a.to(torch.bfloat16),
        "`cat`": lambda n: torch.cat([a, b]),
        "`sum`": lambda n: a.sum(1),
        "`softmax`": lambda n: a.softmax(-1),
        "`layer_norm`": lambda n: F.layer_norm(a, (32,), gain, gain),
        "`linear`": lambda n: F.linear(a, weight, gain),
        "Attention": lambda n: F.scaled_dot_product_attention(heads, heads, heads),
        "`avg_pool2d`": lambda n: F.avg_pool2d(image, 2),
        "`x[rows]`": lambda n: table[rows],
        "`x[rows] = v`": lambda n: table.index_put_((rows,), a),
        "`index_add_`": lambda n: table.index_add_(0, rows, a, alpha=1e-9),
        "`gather`": lambda n: a.gather(1, columns),
        "`scatter_add`": lambda n: a.scatter_add(1, columns, b),
        "`embedding`": lambda n: F.embedding(rows, table),
        "`cross_entropy`": lambda n: F.cross_entropy(a, rows),
        "`dropout`": lambda n: F.dropout(a, 0.1),
        "`randn_like`": lambda n: torch.randn_like(a),
        "`max().item()`": lambda n: a.max().item(),
    }


def with_new_sizes(device):
    """The same calls, each at another size than the last."""
    by_size = [cases(device, count) for count in ROW_COUNTS]

    def taking_turns(calls):
        return lambda n: calls[n % len(calls)](n)

    return {name: taking_turns([each[name] for each in by_size]) for name in by_size[0]}


def numbered_calls(call, count):
    numbers = itertools.count()

    def run():
        for number in itertools.islice(numbers, count):
            call(number)

    return run


def training_step(device, **options):
    torch.manual_seed(0)
    layers = [nn.Embedding(1000, 16), nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)]
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters(), **options)
    tokens, labels = torch.randint(1000, (32, 4)).to(device), torch.randint(10, (32,)).to(device)

    def step(_):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens), labels).backward()
        optimizer.step()

    return step


def captured_step():
    step, graph = training_step("custom", capturable=True), torch.custom.Graph()
    step(0)
    with torch.custom.graph(graph):
        step(1)
    return lambda _: graph.replay()


def report(name, title, pairs, count):
    with Table(name, {title: TEXT, "CPU us": TENTHS, "Device us": TENTHS, "Speed": SPEED}) as table:
        for label, calls in pairs.items():
            cpu, device = harness.alternate([numbered_calls(call, count) for call in calls], ROUNDS)
            table.add(label, 1e6 * cpu / count, 1e6 * device / count, cpu / device)


def main():
    harness.restart_with_warm_malloc()
    for table, make in (("small_ops", cases), ("small_ops_new_sizes", with_new_sizes)):
        on_cpu, on_device = make("cpu"), make("custom")
        report(table, "Call", {name: (on_cpu[name], on_device[name]) for name in on_cpu}, CALLS)
    steps = {
        "Eager": (training_step("cpu"), training_step("custom")),
        "As a graph": (training_step("cpu"), captured_step()),
    }
    report("small_step", "Training step", steps, STEPS)


if __name__ == "__main__":
    main()
