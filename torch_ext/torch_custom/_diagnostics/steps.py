"""The steps of `torch-custom check`. Each runs in the supervisor's child."""

import json
import platform
import subprocess
import sys
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from custom_backend.kernels.matmul import dots
from custom_backend.runtime import devices, processor, ranks
from torch_custom._diagnostics import info, workloads
from torch_custom._diagnostics.self_tests import SELF_TESTS
from torch_custom._diagnostics.supervisor import Outcome, Step
from torch_custom._diagnostics.workloads import WORKLOADS

_TRACE = "torch_custom._diagnostics.kernel_trace"
_SAMPLES = 5
_GATE_SAMPLE = {
    "indexing": "gather scatter_add index_put index_select masked_select nonzero nn.functional.embedding",
    "pointwise and reductions": "add where exp sum argmax var cumsum topk cat",
    "layers": "addmm bmm softmax nn.functional.layer_norm nn.functional.conv2d nn.functional.nll_loss",
    "the rest": "nn.functional.batch_norm nn.functional.avg_pool2d linalg.cholesky linalg.qr fft.rfft",
}


def every_step(index: int) -> list[Step]:
    place = torch.device("custom", index)
    return [
        Step("Device", "machine", _machine),
        Step("Device", "driver", partial(_driver, index)),
        Step("Arithmetic", "dot instructions and matrix units", partial(_instructions, index), 60),
        *(Step("Arithmetic", name, partial(_self_test, name, place)) for name in SELF_TESTS),
        *(Step("Speed", name, partial(_transfer, name, place)) for name in ("upload", "download")),
        *(Step("Speed", name, partial(_speed, name, place)) for name in WORKLOADS),
        *(
            Step("Sample of the gate", name, partial(_gate, ops.split(), place), 90)
            for name, ops in _GATE_SAMPLE.items()
        ),
    ]


def _machine() -> Outcome:
    system = f"{platform.platform()}, Python {platform.python_version()}"
    lines = [system, f"{processor.name()}, {len(ranks.own_cores())} cores", *info.every_device()]
    return Outcome("ok", info.versions(), "\n".join(lines))


def _driver(index: int) -> Outcome:
    described = devices.get(index).info
    handle = described.handle
    lines = [
        f"{handle.version.strip()}; {handle.opencl_c_version.strip()}; {described.megahertz} MHz",
        f"at most {handle.max_work_group_size} items in a group, {handle.local_mem_size} bytes of "
        f"local memory, {handle.max_parameter_size} of arguments, {described.largest_buffer} in a buffer",
        f"extensions: {' '.join(handle.extensions.split())}",
    ]
    return Outcome("ok", f"custom:{index}, {described.name}", "\n".join(lines))


def _instructions(index: int) -> Outcome:
    """A CPU runtime often lacks an instruction that the processor has, which is no fault."""
    device = devices.get(index)
    passed = dots.self_tests(device.info, device.schedule.group)
    verdicts = [
        f"{form} {'passed' if has_passed else 'failed, so is not used'}"
        for form, has_passed in passed.items()
    ]
    is_fine = device.info.kind != "gpu" or all(passed.values())
    return Outcome("ok" if is_fine else "FAILED", "; ".join(verdicts) or "it claims none")


def _self_test(name: str, place: torch.device) -> Outcome:
    test = SELF_TESTS[name]
    if test.needs and not getattr(devices.describe(place.index), test.needs):
        return Outcome("skipped", "the device does not offer it")
    test.run(place)
    return Outcome("ok")


def _peers(*others: str) -> list[torch.device]:
    return [torch.device(name) for name in (*others, *["cuda"] * torch.cuda.is_available())]


def _rates(amount: float, unit: str, seconds: dict[torch.device, float]) -> Outcome:
    ours, *_ = seconds.values()
    parts = [f"{amount / ours / 1e9:.1f} {unit}"]
    parts += [f"{theirs / ours:.2f}x {peer.type}" for peer, theirs in list(seconds.items())[1:]]
    return Outcome("ok", ", ".join(parts))


def _transfer(direction: str, place: torch.device) -> Outcome:
    """With pinned memory. PyTorch pins through one backend only, so CUDA is not compared."""
    torch.custom.set_device(place)  # type: ignore[attr-defined]
    host = torch.ones(16 << 20).pin_memory()
    sides = (host.to(place), host)
    target, source = sides if direction == "upload" else sides[::-1]
    seconds = workloads.seconds_for(partial(target.copy_, source), place, _SAMPLES)
    return _rates(host.nbytes, "GB/s", {place: seconds})


def _speed(name: str, place: torch.device) -> Outcome:
    workload = WORKLOADS[name]
    operands = workload.inputs(devices.describe(place.index).kind == "gpu")
    result = workload.function(*(operand.to(place) for operand in operands))
    if fault := workloads.disagreement(result, workload.expected(operands)):
        raise AssertionError(fault)
    seconds = {}
    with import_module(_TRACE).paused():
        for device in (place, *_peers("cpu")):
            call = partial(workload.function, *(operand.to(device) for operand in operands))
            call()
            seconds[device] = workloads.seconds_for(call, device, _SAMPLES)
    if workload.flops:
        return _rates(workload.flops(*operands), "GFLOP/s", seconds)
    return _rates(sum(tensor.nbytes for tensor in (*operands, result)), "GB/s", seconds)


def _gate(ops: list[str], place: torch.device) -> Outcome:
    """As a command, since the gate is above this package."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        command = [sys.executable, "-P", "-m", "custom_gate", "run", "--profile", "ci"]
        command += [
            "--suite",
            "opinfo",
            "--device",
            str(place),
            "--import",
            _TRACE,
            "--timeout",
            "40",
        ]
        command += ["--json", str(results), "--junit", str(Path(folder, "results.xml"))]
        command += ["--jobs", str(min(len(ranks.own_cores()), 4))]
        child = subprocess.run(
            [*command, "--ops", *(f"={op}" for op in ops)], capture_output=True, text=True
        )
        if not results.exists():
            return Outcome("FAILED", "the gate did not run", child.stderr)
        found = json.loads(results.read_text(encoding="utf-8"))["results"]
    failed = [result for result in found if result["problem"]]
    cases = sum(result["cases"] for result in found)
    summary = f"{len(found) - len(failed)} of {len(found)} ops pass, in {cases} cases"
    lines = [
        f"{result['op']}: {result['verdict']}. {result['detail']}\n{result['command']}"
        for result in failed
    ]
    return Outcome("FAILED" if failed else "ok", summary, "\n".join(lines))
