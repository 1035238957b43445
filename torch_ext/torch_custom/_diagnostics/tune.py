"""`torch-custom tune`: tries each size's candidates in turn, and keeps those that are right and faster."""

from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median

import torch

from custom_backend.errors import DeviceError, UnsupportedError
from custom_backend.runtime import devices, tuning
from custom_backend.runtime.tuning import Sizes
from torch_custom._diagnostics import workloads
from torch_custom._diagnostics.workloads import WORKLOADS

_PRODUCTS = ["product, square", "product, wide", "product, tall", "product, bfloat16"]
_TILED = [*_PRODUCTS, "weight's gradient", "convolution"]
_WALKED = ["add, large", "gelu, middling", "add a row", "sum of rows", "gather rows", "add to rows"]
_LEAST_GAIN, _WORST_LOSS = 1.02, 0.93
_FIRST_ROUNDS, _CONFIRMING_ROUNDS = 3, 7


class _Rejected(Exception):
    pass


class _Bench:
    def __init__(self, index: int) -> None:
        self.device, self._place = devices.get(index), torch.device("custom", index)
        self._calls: dict[str, Callable[[], torch.Tensor]] = {}
        self._expected: dict[str, torch.Tensor] = {}
        for name, workload in WORKLOADS.items():
            operands = workload.inputs(self.device.info.kind == "gpu")
            self._expected[name] = workload.expected(operands)
            self._calls[name] = partial(workload.function, *(x.to(self._place) for x in operands))

    def use(self, sizes: Sizes) -> None:
        self.device.schedule = self.device.schedule._replace(sizes=sizes)

    def verify(self, sizes: Sizes, names: list[str]) -> None:
        self.use(sizes)
        for name in names:
            try:
                # Or a kernel that wrote nothing could be handed the right result of the one before.
                self._calls[name]().fill_(torch.nan)
                fault = workloads.disagreement(self._calls[name](), self._expected[name])
            except (DeviceError, UnsupportedError, torch.OutOfMemoryError) as error:
                fault = str(error).splitlines()[0]
            if fault:
                raise _Rejected(f"{name}: {fault}")
        if self.device.schedule.sizes != sizes:
            raise _Rejected("a kernel cannot run in groups so large")

    def gains(self, old: Sizes, new: Sizes, names: list[str], rounds: int) -> dict[str, float]:
        """The two take turns, so that a machine's changing load falls on both."""

        def seconds(name: str, sizes: Sizes) -> float:
            self.use(sizes)
            return workloads.seconds_for(self._calls[name], self._place, 1)

        return {
            name: median(seconds(name, old) / seconds(name, new) for _ in range(rounds))
            for name in names
        }


def _affected_by(size: str) -> list[str]:
    if size.startswith("tile"):
        return _TILED
    if size.startswith("attention"):
        return ["attention"]
    return _WALKED if size.endswith("per_unit") else list(WORKLOADS)


def _is_better(gains: dict[str, float]) -> bool:
    return geometric_mean(gains.values()) >= _LEAST_GAIN and min(gains.values()) >= _WORST_LOSS


def _best_of(bench: _Bench, sizes: Sizes, size: str) -> Sizes:
    device, names, found = bench.device, _affected_by(size), {}
    for candidate in tuning.candidates(device.info, device.schedule.name, sizes, size):
        title = f"{size} {getattr(candidate, size)}"
        try:
            bench.verify(candidate, names)
        except _Rejected as reason:
            print(f"{title:<24} rejected. {reason}", flush=True)
            continue
        gains = bench.gains(sizes, candidate, names, _FIRST_ROUNDS)
        print(f"{title:<24} {geometric_mean(gains.values()):.2f}x", flush=True)
        if _is_better(gains):
            found[candidate] = geometric_mean(gains.values())
    best = max(found, key=found.__getitem__, default=sizes)
    # The best of several noisy figures flatters itself.
    is_kept = best != sizes and _is_better(bench.gains(sizes, best, names, _CONFIRMING_ROUNDS))
    return best if is_kept else sizes


def tune(index: int) -> None:
    """Raises DeviceError if nothing could be kept."""
    bench = _Bench(index)
    info, schedule = bench.device.info, bench.device.schedule.name
    print(
        f"Tuning custom:{index}, {info.name}. Keep the machine idle for a few minutes.", flush=True
    )
    try:
        start = best = _workable(bench, tuning.usual(info, schedule))
        for size in tuning.tunable(info, schedule):
            best = _best_of(bench, best, size)
        bench.verify(best, list(WORKLOADS))
    except _Rejected as reason:
        raise DeviceError(f"No sizes were kept. {reason}. Run `torch-custom check`.") from None
    _keep(index, best)
    if best == start:
        print("The usual sizes are the best that were tried.")
        return
    for size, old, new in zip(Sizes._fields, start, best, strict=True):
        if old != new:
            print(f"Kept {size} {new}, in place of {old}.")
    gains = bench.gains(start, best, list(WORKLOADS), _CONFIRMING_ROUNDS)
    for name, gain in (gains | {"geometric mean": geometric_mean(gains.values())}).items():
        print(f"  {name:<22} {gain:.2f}x")


def _workable(bench: _Bench, sizes: Sizes) -> Sizes:
    """With as large a group as every kernel allows."""
    try:
        bench.verify(sizes, list(WORKLOADS))
    except _Rejected:
        if bench.device.schedule.sizes == sizes:
            raise
        return _workable(bench, bench.device.schedule.sizes)
    return sizes


def reset(index: int) -> None:
    device = devices.get(index)
    _keep(index, tuning.usual(device.info, device.schedule.name))
    print(f"custom:{index} has the usual sizes.")


def _keep(index: int, sizes: Sizes) -> None:
    device = devices.get(index)
    device.schedule = device.schedule._replace(sizes=sizes)
    if not tuning.keep(device.info, device.schedule.name, sizes):
        raise DeviceError("The cache cannot be written. Name a folder in TORCH_CUSTOM_CACHE_DIR.")
