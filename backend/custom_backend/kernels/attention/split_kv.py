"""The host's half of attention_split_kv.cl."""

from collections.abc import Callable

from custom_backend.kernels.attention.operands import Attention
from custom_backend.kernels.core.library import Macros
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div, work_items
from custom_backend.runtime.buffer import Argument
from custom_backend.view import scratch

# Keys, whatever their number: see Note [Paged attention] in attention_keys.cl.
CPU_DECODE_SPLIT, GPU_DECODE_SPLIT = 256, 128
_FILE = "attention/attention_split_kv.cl"
_SPLITS = block(_FILE, "Splits")
_PARTIAL_ACCS = 2
_CPU_COLUMNS = 64


def in_splits(
    problem: Attention, length: int, launch: Callable[[int, list[Argument]], None]
) -> None:
    """`launch` gets the number of splits, and the SPLIT_PARAMETERS and PAGE_PARAMETERS."""
    out, stats, device = problem.out, problem.stats, problem.out.device
    count = ceil_div(problem.most_keys, length)
    splits, partials = _SPLITS.pack(count=count, length=length), stats
    if count > 1:
        partials = scratch(
            device, (*out.sizes[:3], count, _PARTIAL_ACCS + out.sizes[3]), stats.dtype
        )
    launch(count, [splits, partials.buffer, *problem.page_arguments()])
    if count == 1 and not problem.pages:
        return
    macros: Macros = {"T": out.dtype, "MASK": out.dtype, "PAGED": bool(problem.pages)}
    macros["COLUMNS"] = _CPU_COLUMNS if device.schedule.is_cpu else 1
    # Built before it is needed, so that a growing cache does not stall in the middle of a reply.
    program = problem.build(_FILE, "combine_splits", macros)
    if count > 1:
        buffers = [view.buffer for view in (partials, out, stats)]
        items = work_items(device.schedule, out.numel)
        device.launch(program, items, problem.params(), splits, *buffers, *problem.page_arguments())
