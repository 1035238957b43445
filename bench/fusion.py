"""Memory-bound functions under torch.compile, beside the CPU's Inductor and both eager modes."""

import torch
import torch.nn.functional as F

import harness
from tables import HUNDREDTHS, SPEED, TEXT, WHOLE, Table
from torch_custom import readback

ROWS, COLUMNS = 4096, 1024
ROUNDS, CALLS = 9, 5


def rms_norm_with_rotary(x, weight, cos, sin):
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def swiglu(gate, up):
    return F.silu(gate) * up


def masked_softmax(scores, mask):
    return (scores / 8).masked_fill(mask, -torch.inf).softmax(-1)


def focal_loss(logits, targets):
    chance = logits.sigmoid()
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    right = chance * targets + (1 - chance) * (1 - targets)
    return ((0.25 * targets + 0.75 * (1 - targets)) * entropy * (1 - right) ** 2).mean()


def optimizer_update(weight, grad, mean, square):
    mean.lerp_(grad, 0.1)
    square.mul_(0.999).addcmul_(grad, grad, value=0.001)
    return weight.mul_(1 - 1e-5).addcdiv_(mean, square.sqrt() + 1e-8, value=-1e-3)


def column_reductions(x, y):
    return torch.stack([(x * y).sum(0), x.var(0), x.amax(0)])


def cases():
    torch.manual_seed(0)
    x, y, z, w = (torch.randn(ROWS, COLUMNS) for _ in range(4))
    return {
        rms_norm_with_rotary: (x, w[0], y.cos(), y.sin()),
        swiglu: (x, y),
        masked_softmax: (x, y > 1),
        focal_loss: (x, (y > 0).float()),
        optimizer_update: (x, y, z, w.abs()),
        column_reductions: (x, y),
    }


def measure(function, arguments):
    compiled = torch.compile(function, dynamic=False)
    sides = [
        (form, [tensor.to(device, copy=True) for tensor in arguments])
        for device in ("cpu", "custom")
        for form in (function, compiled)
    ]
    expected = function(*sides[0][1])
    torch.testing.assert_close(compiled(*sides[3][1]).cpu(), expected, rtol=1e-4, atol=1e-3)
    with readback.strict(), readback.track() as seen:
        compiled(*sides[3][1])
    timed = [harness.repeated(CALLS, form, *tensors) for form, tensors in sides]
    ms = [1e3 * seconds / CALLS for seconds in harness.alternate(timed, ROUNDS)]
    cpu_eager, cpu_compiled, _, device_compiled = ms
    return *ms, seen.launches, min(cpu_eager, cpu_compiled) / device_compiled


def main():
    harness.restart_with_warm_malloc()
    by_name = {function.__name__: (function, tensors) for function, tensors in cases().items()}
    names = harness.chosen_names(by_name, __doc__)
    times = dict.fromkeys(["CPU ms", "CPU compiled", "Device", "Device compiled"], HUNDREDTHS)
    with Table("fusion", {"Function": TEXT, **times, "Launches": WHOLE, "Speed": SPEED}) as table:
        for name in names:
            table.add(name, *measure(*by_name[name]))


if __name__ == "__main__":
    main()
