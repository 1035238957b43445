"""Hands an op's function the numbers that it has declared as parameters, as variables."""

from collections.abc import Callable, Sequence
from typing import Any

from custom_backend.runtime.variables import Scalar
from torch_custom._shim import library as shim


def with_parameters(
    places: Sequence[tuple[int, str]], function: Callable[..., Any]
) -> Callable[..., Any]:
    """`places` gives each one's position and name. The plan is specialized on all other numbers."""

    def run(*args: Any, **kwargs: Any) -> Any:
        given, scalars = list(args), []

        def as_variable(value: Any, position: int) -> Any:
            if type(value) is list:
                return [
                    as_variable(item, position + n * shim.ITEM_STEP)
                    for n, item in enumerate(value, 1)
                ]
            if type(value) is not float and type(value) is not int:
                return value
            scalars.append(Scalar(value, position))
            return scalars[-1]

        for position, name in places:
            if position < len(given):
                given[position] = as_variable(given[position], position)
            elif name in kwargs:
                kwargs[name] = as_variable(kwargs[name], position)
        result = function(*given, **kwargs)
        for scalar in scalars:
            if not scalar.is_specialized:
                shim.set_number_range(scalar.position, scalar.low, scalar.high)
        return result

    return run if places else function
