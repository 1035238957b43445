"""Launches optimizers.cl, with many tensors in a launch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pyopencl as cl

from custom_backend.kernels.core.library import Macros, kernel, longs
from custom_backend.kernels.core.numbers import scalar_name
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.tensor_lists import Operands, are_independent, launch_each
from custom_backend.runtime.buffer import NO_BUFFER, Argument, Buffer
from custom_backend.runtime.variables import number
from custom_backend.view import View

_FILE = "optimizers/optimizers.cl"
_SCALARS = block(_FILE, "Scalars")
SETTINGS = tuple(block(_FILE, "Settings", Value="float").spans)
_MAX_ARRAYS = 5


class Group(NamedTuple):
    arrays: Sequence[View]  # a parameter, its gradient and its states
    step: View | float = 0  # its count, in float32


def update(
    rule: str,
    groups: Sequence[Group],
    scalars: Sequence[View | None],
    settings: dict[str, float],
    flag: Buffer,
) -> None:
    """One step for each group. All are on one device.

    `scalars` are the learning rate, gradient scale and overflow flag, in float32. Without the first,
    that of `settings` counts. Nothing is written if `flag` is raised.
    """
    lr, scale, overflow = (scalar.offset if scalar else -1 for scalar in scalars)
    shared = [
        _SCALARS.pack(lr=lr, scale=scale, overflow=overflow),
        *(scalar.buffer if scalar else NO_BUFFER for scalar in scalars),
        flag,
    ]
    for batch in _batches(map(_operands_of, groups)):
        declared = block(_FILE, "Settings", Value=scalar_name(batch[0].views[0].dtype))
        given = declared.pack(**dict.fromkeys(declared.spans, 0) | settings)
        _launch("update", batch, [given, *shared], RULE=rule)


def unscale(grads: Sequence[View], factor: View, found: View) -> None:
    """Multiply each by `factor`, and set `found` to 1 if any held a NaN or an infinity."""
    shared: list[Argument] = [factor.buffer, found.buffer, *longs(factor.offset, found.offset)]
    for batch in _batches(Operands([grad], [grad.buffer]) for grad in grads):
        _launch("unscale", batch, shared)


def _operands_of(group: Group) -> Operands:
    arrays, step = group
    buffers: list[Argument] = [array.buffer for array in arrays]
    buffers += [NO_BUFFER] * (_MAX_ARRAYS - len(arrays))
    code = "d" if arrays[0].dtype.needs_float64 else "f"
    if isinstance(step, View):
        return Operands(arrays, [*buffers, step.buffer, *longs(step.offset), number(0, code)])
    return Operands(arrays, [*buffers, NO_BUFFER, *longs(-1), number(step, code)])


def _batches(given: Iterable[Operands]) -> Iterable[list[Operands]]:
    """By dtype. If some overlap, they go one by one, as on the CPU."""
    sets = list(given)
    if not are_independent((views, ()) for views, _ in sets):
        return [[operands] for operands in sets]
    by_dtype: dict[Any, list[Operands]] = defaultdict(list)
    for operands in sets:
        by_dtype[operands.views[0].dtype].append(operands)
    return by_dtype.values()


def _launch(name: str, batch: list[Operands], shared: Sequence[Argument], **macros: str) -> None:
    first = batch[0].views[0]

    def build(walk_macros: Macros) -> cl.Kernel:
        return kernel(first.device, _FILE, name, T=first.dtype, **macros, **walk_macros)

    launch_each(build, batch, shared)
