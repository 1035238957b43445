"""Launches the kernels that are built on team.cl, and sets the sizes at which algorithms change."""

from math import isqrt
from typing import NamedTuple

from custom_backend.dtypes import DType
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.lines import items_for
from custom_backend.kernels.matmul.layouts import matrix
from custom_backend.runtime.buffer import Argument
from custom_backend.view import View

_TINY = 12  # rows and columns: too few for a vector, or for a work-group


class Blocking(NamedTuple):
    unblocked: int  # the largest order that is factorised or solved without GEMMs
    panel: int  # columns in a panel, between one GEMM and the next
    cached_bytes: int  # the most that one team should pass over again and again
    steps: int  # rotations in one launch, which keeps it short

    def panel_of(self, a: View) -> int:
        """A tall matrix gets narrow panels."""
        fitting = self.cached_bytes // (max(a.sizes[1], 1) * a.dtype.size)
        return max(min(self.panel, max(fitting, isqrt(fitting * self.panel))), 1)

    def fits_in_cache(self, a: View) -> bool:
        return a.sizes[1] * a.sizes[2] * a.dtype.size <= self.cached_bytes

    def is_small(self, a: View) -> bool:
        return min(a.sizes[1:]) <= self.unblocked and self.fits_in_cache(a)


BLOCKING = {"cpu": Blocking(64, 32, 1 << 20, 1 << 20), "gpu": Blocking(64, 32, 1 << 17, 1 << 17)}


def blocking(a: View) -> Blocking:
    return BLOCKING[a.device.schedule.name]


def is_tiny(a: View) -> bool:
    return max(a.sizes[1:]) <= _TINY


def launch_teams(name: str, a: View, *arguments: View | int, **macros: int | DType) -> None:
    """Give each matrix of `a` a team. `name` is a file's stem, and then a kernel's name.

    The kernel takes the three sizes of `a`, then `a` and the arguments, with each view as a BATCH.
    """
    schedule, (count, rows, columns) = a.device.schedule, a.sizes
    if schedule.is_cpu or is_tiny(a):
        launch_tasks(name, count, rows * columns * min(rows, columns), a, *arguments, **macros)
    else:
        launch_groups(name, count, a, *arguments, **macros)


def launch_groups(
    name: str, tasks: int, a: View, *arguments: View | int, **macros: int | DType
) -> None:
    """Likewise with a work-group for each task, on the gpu schedule."""
    _launch(name, tasks * a.device.schedule.group, a, arguments, SOLO=False, **macros)


def launch_tasks(
    name: str, tasks: int, cost: int, a: View, *arguments: View | int, **macros: int | DType
) -> None:
    """Likewise for a kernel whose work-items work alone, each task costing about `cost` steps."""
    schedule = a.device.schedule
    items = items_for(schedule, max(tasks, 1), cost // 4) if tasks else 0
    _launch(name, items, a, arguments, SOLO=True, TINY=schedule.is_cpu and is_tiny(a), **macros)


def _launch(
    name: str, items: int, a: View, arguments: tuple[View | int, ...], **macros: int | DType
) -> None:
    if not items:
        return
    packed: list[Argument] = [*longs(*a.sizes)]
    for argument in (a, *arguments):
        packed += (
            (argument.buffer, matrix(_as_matrices(argument)))
            if isinstance(argument, View)
            else longs(argument)
        )
    stem, function = name.split()
    program = kernel(a.device, f"linalg/{stem}.cl", function, T=a.dtype, **macros)
    a.device.launch(program, items, *packed)


def _as_matrices(view: View) -> View:
    missing = 3 - len(view.sizes)
    return view.shaped(view.sizes + (1,) * missing, view.strides + (0,) * missing)
