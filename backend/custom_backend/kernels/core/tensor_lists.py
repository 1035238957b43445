"""Launches an elementwise kernel on many sets of operands: the host's half of tensor_lists.cl."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import pyopencl as cl

from custom_backend.kernels.core.library import Macros
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div, chunk_size, in_memory_order, packed_steps
from custom_backend.runtime.buffer import NO_BUFFER, Argument, Buffer
from custom_backend.view import Ints, View, is_dense

_MAX_TENSORS = 16  # in a launch, if the device has room for their arguments
_LEAST_ARGUMENT_BYTES = 8  # a driver may pad each


class Operands(NamedTuple):
    views: Sequence[View]  # that the kernel walks, all of one shape
    arguments: Sequence[Argument]  # one for each of its LISTs


def launch_each(
    build: Callable[[Macros], cl.Kernel], sets: Iterable[Operands], shared: Sequence[Argument] = ()
) -> None:
    """`build` gives the kernel for a walk's macros. The sets must be independent, and run in any order."""
    by_steps: dict[Ints | None, list[Operands]] = defaultdict(list)
    for operands in sets:
        if operands.views[0].numel:
            by_steps[steps_of(operands.views)].append(operands)
    for steps, alike in by_steps.items():
        if steps is not None and len(alike) > 1:
            _launch_together(build, alike, steps, shared)
            continue
        for views, arguments in alike:
            walk = in_memory_order(*views)
            at = walk.at(*(view.offset for view in views))
            views[0].device.launch(build({**walk.macros}), walk.items, at, *arguments, *shared)


def are_independent(sets: Iterable[tuple[Sequence[View], Sequence[View]]]) -> bool:
    """Whether no set writes where another reads or writes. Each has the views that it writes, and then the others."""
    spans = sorted(
        (view.buffer.int_ptr, view.first_byte, view.nbytes, number, not is_read)
        for number, parts in enumerate(sets)
        for is_read, views in enumerate(parts)
        for view in views
        if view.numel
    )
    reach, is_written = (0, 0), False
    owners: set[int] = set()
    for buffer, start, nbytes, number, writes in spans:
        if (buffer, start) >= reach:  # nothing before it overlaps
            owners, is_written = set(), False
        reach, is_written = max(reach, (buffer, start + nbytes)), is_written or writes
        owners.add(number)
        if is_written and len(owners) > 1:
            return False
    return True


def steps_of(views: Sequence[View]) -> Ints | None:
    """1 for a view that lies as the first does, and 0 for one element. None unless all are, and the first is dense."""
    sizes, first = views[0].sizes, views[0].strides
    steps = []
    for view in views:
        dims = [dim for dim in zip(sizes, first, view.strides, strict=True) if dim[0] != 1]
        if all(wanted == stride for _, wanted, stride in dims):
            steps.append(1)
        elif any(stride for *_, stride in dims):
            return None
        else:
            steps.append(0)
    return tuple(steps) if is_dense(sizes, first) else None


def _launch_together(
    build: Callable[[Macros], cl.Kernel],
    sets: Sequence[Operands],
    steps: Ints,
    shared: Sequence[Argument],
) -> None:
    device = sets[0].views[0].device
    unused = [NO_BUFFER if type(each) is Buffer else bytes(len(each)) for each in sets[0].arguments]  # type: ignore[arg-type]
    bytes_each = _bytes_of(unused) + 8 * (2 + len(steps))
    room = device.max_argument_bytes - _bytes_of(shared) - 8
    tensors = min(room // bytes_each, _MAX_TENSORS)
    each_tensor = " ".join(f"DO({number}, type, name)" for number in range(tensors))
    lengths = {"OPERANDS": len(steps), "TENSORS": tensors}
    macros: Macros = {"RANK": 1, "STEPS": packed_steps(steps), **lengths}
    program = build(macros | {"EACH_TENSOR(DO, type, name)": each_tensor})
    for first in range(0, len(sets), tensors):
        batch = sets[first : first + tensors]
        padding = [0] * (tensors - len(batch))
        bounds = [0, *accumulate([*(views[0].numel for views, _ in batch), *padding])]
        chunk = chunk_size(device.schedule, bounds[-1])
        offsets = ([*(views[k].offset for views, _ in batch), *padding] for k in range(len(steps)))
        walks = block("core/tensor_lists.cl", "Walks", **lengths).pack(
            chunk=chunk, start=bounds[:-1], end=bounds[1:], offset=list(chain(*offsets))
        )
        lists = zip(*(arguments for _, arguments in batch), *[unused] * len(padding), strict=True)
        items = ceil_div(bounds[-1], chunk) * device.schedule.group
        device.launch(program, items, walks, *chain(*lists), *shared)


def _bytes_of(arguments: Sequence[Argument]) -> int:
    sizes = (0 if isinstance(each, Buffer) else len(each) for each in arguments)
    return sum(max(size, _LEAST_ARGUMENT_BYTES) for size in sizes)
