"""Long runs, threads, faults in mid-training, and very large tensors."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from torch_custom import quant, readback

pytestmark = pytest.mark.xdist_group("models")

SOAK_STEPS = int(os.environ.get("TEST_SOAK_STEPS", "600"))
opt_in = pytest.mark.skipif("TEST_HUGE" not in os.environ, reason="needs 12 GB: set TEST_HUGE=1")


class Training:
    def __init__(self):
        self.data = torch.Generator().manual_seed(0)
        self.model = nn.ModuleList([nn.Embedding(30, 16), nn.LayerNorm(16), nn.Linear(16, 30)])
        for parameter in self.model.parameters():
            nn.init.normal_(parameter, generator=self.data)
        self.optimizer = torch.optim.AdamW(self.model.to("custom").parameters(), 1e-2)

    def loss(self, ids):
        embed, norm, project = self.model
        x = norm(embed(ids))[:, None]
        x = x + functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return functional.cross_entropy(project(x).flatten(0, 2), ids.flatten())

    def step(self):
        batch, length = torch.randint(3, 40, (2,), generator=self.data).tolist()
        loss = self.loss(torch.randint(30, (batch, length), generator=self.data).to("custom"))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def run(self, steps):
        return [self.step() for _ in range(steps)]


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def test_memory_stays_flat_while_shapes_change():
    training = Training()
    with readback.strict():
        training.run(SOAK_STEPS // 2)  # fills the caches, which are bounded
        allocated, reserved, resident = (
            torch.custom.memory_allocated(),
            torch.custom.memory_reserved(),
            resident_megabytes(),
        )
        losses = training.run(SOAK_STEPS // 2)
    assert torch.custom.memory_allocated() <= allocated + 4096
    assert torch.custom.memory_reserved() < reserved + 4e6
    assert resident_megabytes() < resident + 16
    assert losses[-1] < 0.1


def test_four_threads_agree_with_one():
    expected, interval = Training().run(12), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda _: Training().run(12), range(4))) == [expected] * 4
    finally:
        sys.setswitchinterval(interval)


def interrupted(training, ids):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        for _ in range(5000):
            training.loss(ids).backward()
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    "error, fault",
    [
        (IndexError, lambda training, ids: training.loss(ids + 30)),
        (torch.OutOfMemoryError, lambda training, ids: training.loss(ids[:1].expand(2**33, -1))),
        (KeyboardInterrupt, interrupted),
    ],
)
def test_training_goes_on_unchanged_after_a_fault(error, fault):
    expected, training = Training().run(6), Training()
    before = training.run(3)
    with pytest.raises(error):
        fault(training, torch.ones(4, 9, dtype=torch.int64, device="custom"))
    assert before + training.run(3) == expected


@opt_in
def test_more_than_2_to_the_31_elements():
    count = 2**31 + 4096
    far = torch.tensor([5, 2**31 + 7, count - 1], device="custom")
    with readback.strict():
        x = torch.zeros(count, dtype=torch.bfloat16, device="custom")
        x[far] = torch.tensor([1.0, 2.0, 6.0], dtype=torch.bfloat16, device="custom")
        x.scatter_add_(0, far[1:2], x[5:6].clone())
        assert x[far].tolist() == x.gather(0, far).tolist() == [1, 3, 6]
        assert (x.sum().item(), x.argmax().item()) == (10, count - 1)
        narrow = x.to(torch.int8)
        assert narrow[far].tolist() == [1, 3, 6] and narrow.count_nonzero().item() == 3
        del narrow
        packed = quant.quantize(x.view(-1, 4096), "mxfp4")
        del x
        assert packed.dequantize(torch.bfloat16).view(-1)[far].tolist() == [1, 3, 6]
