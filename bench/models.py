"""Whole programs beside PyTorch's CPU: agreement without a fallback, speed and peak memory.

The pretrained models are downloaded.
"""

import gc
import sys

import torch
from torch.profiler import ProfilerActivity, profile

import harness
import programs
import workloads
from tables import ERROR, HUNDREDTHS, SPEED, TEXT, WHOLE, Table
from torch_custom import readback

FORWARD, GRADIENT = 1e-4, 1e-3
# For each tensor that a step returns, the limit on max |difference| / max |CPU's value|.
LIMITS = {
    "gpt2_generate": (0, FORWARD, FORWARD),
    "gpt2_train": (FORWARD, *[GRADIENT] * 5),
    "minilm_embed": (FORWARD, FORWARD),
    "resnet50_infer": (FORWARD, 0),
    "gnn_train": (FORWARD, FORWARD, GRADIENT, GRADIENT),
    "dlrm_train": (FORWARD, FORWARD, *[2 * GRADIENT] * 4),
    "moe_train": (FORWARD, FORWARD, FORWARD, *[GRADIENT] * 3),
    "t5_translate": (0,),
    "whisper_transcribe": (0,),
    "dinov2_features": (FORWARD,),
    **{
        f"{name}_train": (FORWARD, GRADIENT)
        for name in ("lora", "lstm", "speech_ctc", "mobilenet", "diffusion", "gat", "ppo")
    },
}
ROUNDS = 7


def program(name):
    return (vars(workloads) | vars(programs))[f"work_{name}"]


def checked_error(name, actual, expected):
    limits = LIMITS[name]
    errors = [
        ((got.cpu().double() - wanted.double()).abs().max() / wanted.abs().max()).item()
        for got, wanted in zip(actual, expected, strict=True)
    ]
    if not all(error <= limit for error, limit in zip(errors, limits, strict=True)):
        sys.exit(f"{name} disagrees with the CPU: errors {errors}, limits {limits}")
    return max(errors)


def cpu_growth(step):
    """The most by which the CPU's tensors grow during a step, over its first allocation."""
    step()  # what the profiler sees freed, it must have seen allocated
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
        step()
    events = [
        event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"
    ]
    held, levels = 0, []
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        levels.append(held)
    return max(levels) - held


def measure(name):
    on_cpu, on_device = map(program(name), ("cpu", "custom"))
    with readback.strict():
        error = checked_error(name, on_device(), on_cpu())
        cpu, device = harness.alternate([on_cpu, on_device], ROUNDS)
        torch.custom.reset_peak_memory_stats()
        on_device()
    # Between steps both sides hold the same tensors: weights, inputs, gradients and states.
    resting = torch.custom.memory_stats()["requested_bytes.all.current"]
    memory = torch.custom.max_memory_allocated() / (resting + cpu_growth(on_cpu))
    return 1e3 * cpu, 1e3 * device, cpu / device, error, memory


def main():
    names = harness.chosen_names(LIMITS, __doc__)
    harness.restart_with_warm_malloc()
    columns = {"Program": TEXT, "CPU ms": WHOLE, "Device ms": WHOLE, "Speed": SPEED}
    with Table("models", columns | {"Largest error": ERROR, "Peak memory": HUNDREDTHS}) as table:
        for name in names:
            table.add(name, *measure(name))
            gc.collect()
            torch.custom.empty_cache()


if __name__ == "__main__":
    main()
