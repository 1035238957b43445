import json
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

PROFILER_HOOK = Path(
    torch.__path__[0], "include/torch/csrc/profiler/standalone/privateuse1_profiler.h"
)


@pytest.mark.skipif(not PROFILER_HOOK.exists(), reason="this torch's profiler takes no plug-in")
def test_kernels_show_in_the_profiler_under_their_ops(tmp_path):
    x = torch.ones(200, 200, device="custom")
    x @ x
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]) as trace:
        (x @ x).cpu()
    (product,) = (event for event in trace.events() if event.name == "aten::mm")
    assert [kernel.name for kernel in product.kernels] == ["custom::matmul"]
    assert product.self_device_time_total > 0
    assert "custom::matmul" in trace.key_averages().table()
    trace.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event.get("cat") == "kernel"] == ["custom::matmul"]
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        x @ x
    assert not any(event.kernels for event in trace.events())


def test_profile_memory_shows_the_devices(replaying):
    x = torch.ones(1024, device="custom")
    x + x
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        kept = x + x
        x * x
    used = {event.key: event.self_device_memory_usage for event in trace.key_averages()}
    assert used["aten::add"] == kept.nbytes and sum(used.values()) == kept.nbytes
