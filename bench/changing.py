"""Times calls whose operands have new sizes every time, for ragged.py and vision.py."""

import random
import statistics
from functools import partial

import torch

import harness
from tables import HUNDREDTHS, SPEED, TEXT, Table
from torch_custom import readback

WARM_ROUNDS, ROUNDS = 3, 5
SCALES = {"small": (0.1, 12), "usual": (1, 3)}  # and the calls in a round


def size_near(size):
    return max(round(size * random.uniform(0.7, 1.3)), 1)


def moved(operands, device):
    return [each.to(device) if isinstance(each, torch.Tensor) else each for each in operands]


def with_backward(function, learned=1):
    """Forward and backward, for the first `learned` operands."""

    def run(*operands):
        leaves = [operand.detach().requires_grad_() for operand in operands[:learned]]
        result = function(*leaves, *operands[learned:])
        result = result.values() if result.layout != torch.strided else result
        return torch.autograd.grad(result, leaves, result.detach())

    return run


def _call_each(function, all_operands):
    for operands in all_operands:
        function(*operands)


def seconds_a_call(make, function, scale, calls):
    """The CPU's and the device's. `make(scale)` draws operands on the CPU."""
    rounds = []
    for _ in range(WARM_ROUNDS + ROUNDS):
        drawn = [make(scale) for _ in range(calls)]
        sides = [[moved(operands, device) for operands in drawn] for device in ("cpu", "custom")]
        rounds.append(
            [harness.seconds(partial(_call_each, function, side)) / calls for side in sides]
        )
    # Sizes differ between rounds, so the round with the median ratio stands for them all.
    timed = rounds[WARM_ROUNDS:]
    middle = statistics.median_low(cpu / device for cpu, device in timed)
    return next(pair for pair in timed if pair[0] / pair[1] == middle)


def compare(title, cases, names):
    random.seed(0)
    torch.manual_seed(0)
    columns = {"Case": TEXT, "Size": TEXT, "CPU ms": HUNDREDTHS, "Device ms": HUNDREDTHS}
    with Table(title, columns | {"Speed": SPEED}) as table, readback.strict():
        for name in filter(cases.__contains__, names):
            for label, scale in SCALES.items():
                cpu, device = seconds_a_call(*cases[name], *scale)
                table.add(name, label, 1e3 * cpu, 1e3 * device, cpu / device)
