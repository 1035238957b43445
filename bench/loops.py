"""Loops in which the CPU prepares each batch, most of them with a new size in every step.

Steps follow each other with no pause, and each ends by reading a number back.
"""

import itertools
import math
import multiprocessing
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

import harness
from tables import HUNDREDTHS, SPEED, TEXT, WHOLE, Table
from torch_custom import readback
from torch_custom._shim.library import reset_plans

STEPS, ROUNDS = 40, 7
SIZES_A_ROUND, STEPS_AT_A_SIZE = 8, 4
BESIDE_A_TWIN = ("graph_batches", "prepared_on_the_cpu")
LARGEST_ERROR = 1e-3  # relative, in the numbers that the first steps read back


class Loader:
    """Draws batches on the CPU. Equal seeds give both sides the same ones."""

    def __init__(self):
        self._values = torch.Generator().manual_seed(1)
        self._sizes = torch.Generator()
        self._seeds = itertools.count(2)

    def start_step(self, seed):
        """The seed decides the sizes. None draws new ones."""
        self._sizes.manual_seed(next(self._seeds) if seed is None else seed)

    def sizes(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self._sizes)

    def size(self, low, high):
        return int(self.sizes(low, high))

    def ids(self, limit, *shape):
        return torch.randint(limit, shape, generator=self._values)

    def normal(self, *shape):
        return torch.randn(shape, generator=self._values)

    def scores(self, *shape):
        """Uniform values that decide a size, and so repeat when sizes do."""
        return torch.rand(shape, generator=self._sizes)


def train(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def recommender(device, loader):
    """Four embedding bags with sparse gradients, over bags of any length."""
    bags = [nn.EmbeddingBag(20_000, 32, mode="sum", sparse=True) for _ in range(4)]
    head = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1))
    optimizer = torch.optim.SGD(nn.ModuleList([*bags, head]).to(device).parameters(), 0.01)

    def lookup(bag):
        lengths = loader.sizes(1, 20, 256)
        ids, offsets = loader.ids(20_000, int(lengths.sum())), lengths.cumsum(0) - lengths
        return bag(ids.to(device), offsets.to(device))

    return lambda: train(optimizer, head(torch.cat(list(map(lookup, bags)), 1)).square().mean())


def graph_batches(device, loader):
    """Three rounds of mean aggregation over a new graph of 1,000 to 3,000 nodes."""
    layers = nn.ModuleList(nn.Linear(128, 64) for _ in range(3)).to(device)
    optimizer = torch.optim.Adam(layers.parameters())

    def step():
        nodes = loader.size(1000, 3000)
        x = loader.normal(nodes, 64).to(device)
        sources, targets = loader.ids(nodes, 2, 3 * nodes).to(device)
        for layer in layers:
            index = targets[:, None].expand(-1, 64)
            neighbours = torch.zeros_like(x).scatter_reduce(0, index, x[sources], "mean")
            x = layer(torch.cat([x, neighbours], 1)).relu()
        return train(optimizer, x.square().mean())

    return step


def sentences(device, loader):
    """A two-layer transformer on 2 to 15 sentences of 8 to 59 tokens."""
    blocks = [nn.TransformerEncoderLayer(128, 4, 256, 0.0, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(5000, 128), *blocks).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        tokens = loader.ids(5000, loader.size(2, 16), loader.size(8, 60)).to(device)
        return train(optimizer, model(tokens).mean(1).square().mean())

    return step


def prepared_on_the_cpu(device, loader):
    """Inference at one size, right after a short op on PyTorch's own threads."""
    layers = [layer for _ in range(3) for layer in (nn.Linear(512, 512), nn.ReLU())]
    model = nn.Sequential(*layers).to(device).requires_grad_(False)
    pixels = loader.ids(256, 256, 512).byte()
    return lambda: model((pixels.float() / 255).to(device)).sum().item()


def small_training(device, loader):
    """One size, so small that the step is all overhead."""
    layers = [nn.Embedding(100, 32), nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 5)]
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        tokens = loader.ids(100, 32).to(device)
        return train(optimizer, F.cross_entropy(model(tokens), tokens % 5))

    return step


def masked_selection(device, loader):
    """A detector's last stage, whose sizes the scores decide."""

    def step():
        boxes = loader.scores(5000, 6).to(device)
        boxes = boxes[boxes[:, 4] > 0.3 + 0.6 * loader.scores().item()]
        boxes = boxes[boxes[:, 4].argsort(descending=True)]
        areas = (boxes[:, 2:4] - boxes[:, :2]).clamp(min=0).prod(1)
        classes = (boxes[:, 5] * 20).long()
        return areas.new_zeros(20).index_add_(0, classes, areas)[classes.unique()].sum().item()

    return step


def point_clouds(device, loader):
    """A PointNet over 8 clouds of 200 to 900 points each, pooled by cloud."""
    points = nn.Sequential(nn.Linear(3, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 128))
    head = nn.Linear(128, 10)
    optimizer = torch.optim.Adam(nn.ModuleList([points, head]).to(device).parameters())

    def step():
        clouds = torch.arange(8).repeat_interleave(loader.sizes(200, 900, 8)).to(device)
        x = points(loader.normal(len(clouds), 3).to(device))
        index = clouds[:, None].expand_as(x)
        pooled = x.new_zeros(8, 128).scatter_reduce(0, index, x, "amax", include_self=False)
        return train(optimizer, F.cross_entropy(head(pooled), loader.ids(10, 8).to(device)))

    return step


def audio_clips(device, loader):
    """A convolutional keyword spotter on 8 spectrograms of 80 to 300 frames."""
    layers = [nn.Conv1d(40, 64, 5), nn.GELU(), nn.Conv1d(64, 64, 5, stride=2), nn.GELU()]
    model = nn.Sequential(*layers, nn.Conv1d(64, 12, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step():
        clips = loader.normal(8, 40, loader.size(80, 300)).abs().log1p().to(device)
        words = loader.ids(12, 8).to(device)
        return train(optimizer, F.cross_entropy(model(clips).mean(2), words))

    return step


def policy_gradient(device, loader):
    """An actor-critic update on one episode of 50 to 500 steps."""
    layers = [nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 5)]
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-4)

    def step():
        length = loader.size(50, 500)
        returns = loader.normal(length).flip(0).cumsum(0).flip(0).to(device)
        outputs = model(loader.normal(length, 16).to(device))
        actions = loader.ids(4, length, 1).to(device)
        chosen = outputs[:, :4].log_softmax(1).gather(1, actions).squeeze(1)
        advantages = returns - outputs[:, 4]
        return train(optimizer, (advantages.square() - chosen * advantages.detach()).mean())

    return step


def retrieval(device, loader):
    """The ten nearest of 20,000 passages, for 1 to 63 queries."""
    passages = F.normalize(loader.normal(20_000, 128)).to(device)

    def step():
        queries = F.normalize(loader.normal(loader.size(1, 64), 128).to(device))
        scores, found = (queries @ passages.T).topk(10)
        return (scores.softmax(1)[:, :, None] * passages[found]).square().sum().item()

    return step


LOOPS = {
    loop.__name__: loop
    for loop in (
        recommender,
        graph_batches,
        sentences,
        prepared_on_the_cpu,
        small_training,
        masked_selection,
        point_clouds,
        audio_clips,
        policy_gradient,
        retrieval,
    )
}


def make_step(name, device):
    torch.manual_seed(0)
    loader = Loader()
    body = LOOPS[name](device, loader)

    def step(seed=None):
        loader.start_step(seed)
        return body()

    return step


def seconds_a_step(name, on_device):
    on_cpu = make_step(name, "cpu")
    for _ in range(3):
        if not math.isclose(on_cpu(), on_device(), rel_tol=LARGEST_ERROR):
            sys.exit(f"{name} disagrees with the CPU")
    times = harness.alternate(
        [harness.repeated(STEPS, step) for step in (on_cpu, on_device)], ROUNDS
    )
    with readback.track() as seen:
        harness.repeated(STEPS, on_device)()
    return *(seconds / STEPS for seconds in times), seen.misses / STEPS


def cost_of_changing_sizes(name, step, pool):
    """The time of steps at new sizes, over that of the same steps in a process that has seen no other size."""
    ratios = []
    for first in range(10_000, 10_000 + ROUNDS * SIZES_A_ROUND, SIZES_A_ROUND):
        seeds = range(first, first + SIZES_A_ROUND)
        at_one_size = pool.apply(_seconds_at_each_size, (name, seeds))
        harness.seconds(harness.repeated(STEPS_AT_A_SIZE, step))  # brings it back into the caches
        ratios.append(_seconds_of_steps(step, seeds) / at_one_size)
    return statistics.median(ratios)


def _seconds_at_each_size(name, seeds):
    step, total = make_step(name, "custom"), 0
    for seed in seeds:
        reset_plans()
        _seconds_of_steps(step, [seed] * STEPS_AT_A_SIZE)
        total += _seconds_of_steps(step, [seed] * STEPS_AT_A_SIZE) / STEPS_AT_A_SIZE
    return total


def _seconds_of_steps(step, seeds):
    start = time.perf_counter()
    for seed in seeds:
        step(seed)
    return time.perf_counter() - start


def seconds_beside_a_twin(name, device):
    """For each step, while another process runs the same loop on the same cores."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(2) as pool:
        return max(pool.starmap(_timed_steps, [(name, device, manager.Barrier(2))] * 2, 1))


def _timed_steps(name, device, barrier):
    steps = harness.repeated(STEPS, make_step(name, device))
    steps()
    barrier.wait()
    return harness.seconds(steps) / STEPS


def main():
    names = harness.chosen_names(LOOPS, __doc__)
    harness.restart_with_warm_malloc()
    columns = {"Loop": TEXT, "CPU ms": HUNDREDTHS, "Device ms": HUNDREDTHS, "Speed": SPEED}
    columns |= {"Plan misses a step": WHOLE, "Time, changing over one size": HUNDREDTHS}
    pool = multiprocessing.get_context("spawn").Pool(1)
    with pool, Table("loops", columns) as table, readback.strict():
        for name in names:
            step = make_step(name, "custom")
            cpu, device, misses = seconds_a_step(name, step)
            cost = cost_of_changing_sizes(name, step, pool)
            table.add(name, 1e3 * cpu, 1e3 * device, cpu / device, misses, cost)
    with Table("two_processes", dict(list(columns.items())[:4])) as table:
        for name in filter(BESIDE_A_TWIN.__contains__, names):
            cpu, device = (seconds_beside_a_twin(name, device) for device in ("cpu", "custom"))
            table.add(name, 1e3 * cpu, 1e3 * device, cpu / device)


if __name__ == "__main__":
    main()
