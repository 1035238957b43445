"""Launches optimizers.cl."""

from collections.abc import Sequence

from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.numbers import scalar_name
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import in_memory_order
from custom_backend.view import View

_SCALARS = block("optimizers/optimizers.cl", "Scalars")
SETTINGS = tuple(block("optimizers/optimizers.cl", "Settings", Value="float").spans)
_MAX_ARRAYS = 5


def update(
    rule: str, arrays: Sequence[View], scalars: Sequence[View | None], settings: dict[str, float]
) -> None:
    """One step for a parameter, its gradient and its states.

    `scalars` are the step count, learning rate, gradient scale and overflow flag, in float32. Without
    the first two, those of `settings` count.
    """
    parameter, device = arrays[0], arrays[0].device
    if not parameter.numel:
        return
    walk = in_memory_order(*arrays)
    declared = block("optimizers/optimizers.cl", "Settings", Value=scalar_name(parameter.dtype))
    step, lr, scale, overflow = (scalar.offset if scalar else -1 for scalar in scalars)
    device.launch(
        kernel(
            device,
            "optimizers/optimizers.cl",
            "update",
            T=parameter.dtype,
            RULE=rule,
            **walk.macros,
        ),
        walk.items,
        walk.at(*(array.offset for array in arrays)),
        declared.pack(**dict.fromkeys(declared.spans, 0) | settings),
        _SCALARS.pack(step=step, lr=lr, scale=scale, overflow=overflow),
        *(array.buffer for array in arrays),
        *[device.placeholder] * (_MAX_ARRAYS - len(arrays)),
        *(scalar.buffer if scalar else device.placeholder for scalar in scalars),
    )


def unscale(grad: View, factor: View, found: View) -> None:
    """Multiply `grad` by `factor`, and set `found` to 1 if it held a NaN or an infinity."""
    if grad.numel:
        device, walk = grad.device, in_memory_order(grad)
        device.launch(
            kernel(device, "optimizers/optimizers.cl", "unscale", T=grad.dtype, **walk.macros),
            walk.items,
            walk.at(grad.offset),
            *(view.buffer for view in (grad, factor, found)),
            *longs(factor.offset, found.offset),
        )
