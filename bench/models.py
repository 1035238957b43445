"""Whole programs beside PyTorch's CPU: agreement without a fallback, speed and peak memory.

Name some of them as arguments to run only those. The pretrained models are downloaded.
"""

import gc
import statistics
import sys

import torch
from torch.profiler import ProfilerActivity, profile

import harness
import programs
import workloads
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
}
MORE_LIMITS = {
    "t5_translate": (0,),
    "whisper_transcribe": (0,),
    "dinov2_features": (FORWARD,),
    **{
        f"{name}_train": (FORWARD, GRADIENT)
        for name in ("lora", "lstm", "speech_ctc", "mobilenet", "diffusion", "gat", "ppo")
    },
}
ROUNDS = 7


def checked_error(name, limits, actual, expected):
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
    events = [one for one in trace.profiler.kineto_results.events() if one.name() == "[memory]"]
    held, levels = 0, []
    for event in sorted(events, key=lambda one: one.start_ns()):
        held += event.nbytes()
        levels.append(held)
    return max(levels) - held


def measure(module, name, limits):
    on_cpu, on_device = (getattr(module, f"work_{name}")(side) for side in ("cpu", "custom"))
    with readback.strict():
        error = checked_error(name, limits, on_device(), on_cpu())
        cpu, device = harness.alternate([on_cpu, on_device], ROUNDS)
        torch.custom.reset_peak_memory_stats()
        on_device()
    # Between steps both sides hold the same tensors: weights, inputs, gradients and states.
    resting = torch.custom.memory_stats()["requested_bytes.all.current"]
    memory = torch.custom.max_memory_allocated() / (resting + cpu_growth(on_cpu))
    print(
        f"| {name} | {cpu * 1e3:.0f} | {device * 1e3:.0f} | {cpu / device:.2f}x | {error:.0e} "
        f"| {memory:.2f}x |",
        flush=True,
    )
    return cpu / device


def table(module, limits):
    print("\n| Program | CPU ms | Device ms | Speed | Largest error | Peak memory |")
    print("|---|--:|--:|--:|--:|--:|")
    ratios = []
    for name in limits:
        ratios.append(measure(module, name, limits[name]))
        gc.collect()
        torch.custom.empty_cache()
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")


def main():
    harness.restart_with_warm_malloc()
    print(harness.machine())
    if unknown := set(sys.argv[1:]) - {*LIMITS, *MORE_LIMITS}:
        sys.exit(f"There is no program named {', '.join(unknown)}.")
    for module, limits in ((workloads, LIMITS), (programs, MORE_LIMITS)):
        if names := [name for name in limits if name in (sys.argv[1:] or limits)]:
            table(module, {name: limits[name] for name in names})


if __name__ == "__main__":
    main()
