"""Sends calls of a `custom_op` through the dispatcher, from the device's first use onwards.

Newer versions call it past the dispatcher, which would hide its downloads.
"""

from torch._library import custom_ops
from torch._ops import OpOverload

from torch_custom._device import op_watch


def install() -> None:
    if hasattr(OpOverload, "_enable_pyobj_dispatch"):
        op_watch.on_start.append(_close_the_short_cut)


def _close_the_short_cut() -> None:
    OpOverload._can_enable_pyobj_dispatch = lambda self: False  # type: ignore[attr-defined]
    for definition in list(custom_ops.OPDEFS.values()):
        definition._opoverload._enable_pyobj_dispatch(False)
