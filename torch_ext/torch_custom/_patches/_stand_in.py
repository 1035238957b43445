"""Changes how a compiled class is called, which its own attributes cannot do."""

from collections.abc import Callable
from typing import Any


def stand_in(original: type, make: Callable[..., Any], module: str) -> type:
    """A class for `module` whose call is `make`, and that otherwise passes for `original`."""

    class StandIn(type):
        def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
            if not bases:
                return super().__new__(cls, name, bases, body)
            real_bases = tuple(original if isinstance(base, cls) else base for base in bases)
            return type(name, real_bases, body)  # a user's subclass

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    class_body = {"__module__": module, "__doc__": original.__doc__}
    return StandIn(original.__name__, (), class_body)
