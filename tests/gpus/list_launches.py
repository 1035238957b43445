"""Lists the benchmarks' launches that would leave a large GPU idle, or outlast a display's watchdog.

docs/gpu-compilers.md has the method. Patterns on the command line choose calls by name.
"""

import re
import sys
from math import prod
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import benchmark_calls
from accepted_launches import ACCEPTED
from custom_backend.kernels.core.parameters import block
from paper_gpu import UNITS, PaperGpu

MOST_IDLE_STEPS = 128  # of a work-item while a unit has no group: some tens of microseconds
PRODUCTS_PER_STEP = 32  # multiply-adds in the time that an element takes to arrive
# A small integrated GPU, and the shortest watchdog.
PRODUCTS_PER_SECOND, ELEMENTS_PER_SECOND, STEPS_PER_SECOND, MOST_SECONDS = 1e11, 2.5e9, 1e6, 0.5

_MULTIPLIES = re.compile(r"(matmul|attention|convolution)/|quantization/\w+_matmul").match
# These pick from tables: their largest operands, so many of which do not count.
_TABLES = {
    "indexing/embedding_bag.cl reduce_bags": 1,
    "indexing/gather.cl gather": 1,
    "losses/nll_loss.cl nll_forward": 1,
    "losses/nll_loss.cl nll_backward": 1,
    "quantization/scaled_lookup.cl look_up": 2,
    "random/multinomial.cl sample": 2,
    "sorting/sort.cl collect": 1,
}


class Offence(NamedTuple):
    call: str
    kernel: str
    kind: str
    detail: str


def multiply_adds(op, arguments, options, result):
    name, first = op._schema.name.partition("::")[2], arguments[0] if arguments else None
    if op.overloadpacket in flop_registry:
        return flop_registry[op.overloadpacket](*arguments, **options, out_val=result) // 2
    if name in ("attention", "attention_backward"):
        query, key, value = arguments[:3] if name == "attention" else arguments[3:6]
        forward = prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
        return forward if name == "attention" else forward * 7 // 2  # scores are computed twice
    if name in ("_int_mm", "_grouped_mm", "matmul_nt", "scaled_matmul", "scaled_grouped_matmul"):
        return first.numel() * result.shape[-1]
    return 2 * first.numel() * arguments[1].shape[1] if name == "matmul_nt_backward" else 0


class _Products(TorchDispatchMode):
    """Shares each op's multiply-adds evenly among those of its launches that multiply."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.of_launch = gpu, {}

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        first = len(self.gpu.launches)
        result = op(*arguments, **options or {})
        launches = dict(enumerate(self.gpu.launches[first:], first))
        sharing = [at for at, launch in launches.items() if _multiplies(launch)]
        for at in sharing:
            self.of_launch[at] = multiply_adds(op, arguments, options or {}, result) / len(sharing)
        return result


def _multiplies(launch):
    """A kernel that only joins the parts of a split product has no tile, and no loop over k."""
    kernel = launch.program.kernel
    return _MULTIPLIES(kernel) and not re.search(
        r" (recompute_nans|quantize_\w+|combine_splits|join\w*)$", kernel
    )


def _elements(launch, before):
    kernel = launch.program.kernel
    if (
        kernel == "fusion/loops.cl generated"
        and before.program == launch.program
        and launch.items < before.items
    ):
        return launch.operands[-1]  # a last stage, which joins partial totals
    return max(sorted(launch.operands, reverse=True)[_TABLES.get(kernel, 0) :], default=0)


def _chain_steps(launch):
    """A scatter's entries may all have one destination. One item then takes two steps for each."""
    kernel, source = launch.program
    if kernel != "indexing/segments.cl reduce_segments" or "#define LAST_WINS 1" in source:
        return 0
    packed = launch.arguments[2]
    window = block("indexing/segments.cl", "ChunkParams").unpack(getattr(packed, "value", packed))
    return 2 * (window["end"] - window["begin"])


def _judged(launch, elements, products):
    """The kinds of offence, each with its figures."""
    steps = (elements + products / PRODUCTS_PER_STEP) / launch.items
    in_all = products / PRODUCTS_PER_SECOND + elements / ELEMENTS_PER_SECOND
    seconds = max(in_all, max(steps, _chain_steps(launch)) / STEPS_PER_SECOND)
    if launch.groups < UNITS and steps > MOST_IDLE_STEPS:
        yield "too few items", f"{launch.groups} groups, {steps:.0f} steps an item"
    if seconds > MOST_SECONDS:
        yield "too long", f"{seconds:.1f} s"


def offences(gpu, makers):
    """The first of each call, kernel and kind."""
    found = {}
    for name, make in makers.items():
        products = _Products(gpu)
        # The compiler leaves alone what runs under a mode, and its products are the eager ones.
        watcher = [] if name.startswith("compiled") else [products]
        launches = gpu.launches_of(make, *watcher)
        for at, launch in enumerate(launches):
            elements = _elements(launch, launches[max(at - 1, 0)])
            for kind, detail in _judged(launch, elements, products.of_launch.get(at, 0)):
                found.setdefault((name, launch.program.kernel, kind), detail)
    return [Offence(*key, detail) for key, detail in found.items()]


def main():
    patterns = sys.argv[1:]
    makers = benchmark_calls.makers()
    makers = {name: maker for name, maker in makers.items() if re.search("|".join(patterns), name)}
    found = offences(PaperGpu(), makers)
    new = [offence for offence in found if not any(entry.covers(offence) for entry in ACCEPTED)]
    for offence in found:
        verdict = "NEW" if offence in new else "accepted"
        print(f"{verdict:8} {offence.kernel} in {offence.call}: {offence.kind} ({offence.detail})")
    print(f"Planned {len(makers)} calls.")
    mended = [entry for entry in ACCEPTED if not any(map(entry.covers, found))]
    if mended and not patterns:
        sys.exit(f"These no longer offend, so take them off accepted_launches.py: {mended}")
    sys.exit(bool(new) or not makers)


if __name__ == "__main__":
    main()
