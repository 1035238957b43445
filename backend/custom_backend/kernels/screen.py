"""Launches screen.cl: checks a condition on values as indices are checked, without reading them."""

from custom_backend.bounds import Check, Complaint, Rule
from custom_backend.dtypes import INT32
from custom_backend.kernels.library import kernel
from custom_backend.kernels.walk import in_memory_order
from custom_backend.view import View


def screen(check: Check, values: View, condition: str, complaint: Complaint) -> None:
    """The only rule of `check`: `condition`, an expression in `a`, holds for every element."""
    if not values.numel:
        return
    # No value lies in an empty range, so this rule takes the blame whenever the flag is raised.
    check.require(Rule(View(check.device.placeholder, 0, (), (), INT32), 0, 0, complaint))
    walk = in_memory_order(values.unexpanded())
    program = kernel(
        check.device, "screen.cl", "screen", T=values.dtype, CONDITION=condition, **walk.macros
    )
    check.device.launch(program, walk.items, walk.at(values.offset), values.buffer, check.flag)
