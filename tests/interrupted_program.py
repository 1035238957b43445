"""Interrupts device work over and over, and checks after each time that nothing is the worse."""

import faulthandler
import gc
import itertools
import os
import random
import signal
import sys
from contextlib import suppress

import torch

from torch_custom import readback
from torch_custom._shim import library as shim

os.environ["TORCH_CUSTOM_FALLBACK"] = "allow"
X = torch.randn(48, 48, generator=torch.Generator().manual_seed(0))
ROWS = torch.tensor([3, 47, 3, 0])
x, rows, bad = X.custom(), ROWS.custom(), torch.tensor([1, 99]).custom()
large = torch.ones(
    400, 400, device="custom"
)  # its product is still running when the next op starts
OURS = tuple(
    os.path.dirname(sys.modules[name].__file__) for name in ("torch_custom", "custom_backend")
)


def bad_index():
    with suppress(IndexError):
        x[bad] = 0
        sys.exit("a bad index did not raise")


def deferred_bad_index():
    with suppress(IndexError):
        try:
            x[bad]
        finally:
            torch.custom.synchronize()


def new_blocks():
    torch.ones(random.choice([70_000, 90_000, 500]), device="custom")
    torch.custom.empty_cache()


WORK = [
    lambda: (x @ x).softmax(1),
    lambda: x[rows],
    bad_index,
    new_blocks,
    lambda: torch._compute_linear_combination(x[:2, :2], x[:2, :2]),  # on the host
    lambda: (large @ large, x[0] + 1),
]


def gradient(x, rows):
    leaf = x.clone().requires_grad_()
    (leaf @ leaf).softmax(1)[rows].square().sum().backward()
    return leaf.grad.cpu()


EXPECTED = gradient(X, ROWS)


def check():
    faulthandler.dump_traceback_later(120, exit=True)
    with readback.strict(), readback.track() as tracker:
        torch.testing.assert_close(gradient(x, rows), EXPECTED, rtol=1e-3, atol=1e-4)
    assert not tracker.downloads_by_purpose["operand"]
    assert x.cpu().equal(X)
    bad_index()


def interrupted(start, work):
    """Whether the interrupt came."""
    try:
        start()
        work()
        sys.setprofile(None)
        return False
    except KeyboardInterrupt:
        sys.last_traceback = sys.exc_info()[2]  # as a notebook keeps it
        return True


def after_timer():
    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 3e-3))


def all_work():
    if random.random() < 0.5:
        shim.reset_plans()
    for work in itertools.cycle(random.sample(WORK, len(WORK))):
        work()


def at_event(number):
    """Python looks for a signal when a function starts, and when one written in C returns."""
    events = itertools.count()

    def hook(frame, event, _):
        is_ours = frame.f_code.co_filename.startswith(OURS)
        if event in ("call", "c_return") and is_ours and next(events) == number:
            raise KeyboardInterrupt

    return lambda: sys.setprofile(hook)


def sweep(work, is_first_call):
    for number in itertools.count():
        if is_first_call:
            shim.reset_plans()
        if not interrupted(at_event(number), work):
            return number
        check()
        torch.custom.empty_cache()  # or blocks left to release would add events as fast as they are swept


def sweep_deferred():
    """The caught interrupt may stand in for the error, or the next wait raises it."""

    def settle():
        with suppress(IndexError):
            torch.custom.synchronize()

    for number in itertools.count():
        with torch.custom.bounds_check("deferred"):
            came = interrupted(at_event(number), deferred_bad_index)
            settle()
        check()
        if not came:
            return number


if __name__ == "__main__":
    random.seed(0)
    for work in WORK:
        work()
    check()
    torch.custom.empty_cache()
    reserved = torch.custom.memory_reserved()
    if sys.argv[1] == "timer":
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(count := int(sys.argv[2])):
            assert interrupted(after_timer, all_work)
            check()
    else:
        count = (
            sum(sweep(work, is_first) for work in WORK for is_first in (True, False))
            + sweep_deferred()
        )
    sys.last_traceback = None
    gc.collect()
    torch.custom.empty_cache()
    assert torch.custom.memory_reserved() <= reserved
    print(count, "interrupts")
