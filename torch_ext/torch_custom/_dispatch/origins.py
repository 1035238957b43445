"""Finds and numbers the line and the module behind a checked op. See Note [Where an error comes from]."""

import threading
from collections import deque
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from custom_backend.kernels.core import origins
from torch_custom._compat import private
from torch_custom._device.callbacks import callback
from torch_custom._fallback import user_code
from torch_custom._fallback.user_code import Line
from torch_custom._shim import library as shim


class Origin(NamedTuple):
    line: Line
    path: tuple[str, ...] = ()  # of the module, from the outermost one
    kind: str = ""  # its class
    is_relative: bool = False  # a node's path starts at the module that calls the graph


_lock = threading.Lock()
_origins = [Origin(user_code.UNKNOWN)]
_numbers: dict[Origin, int] = {}


def number_of(origin: Origin) -> int:
    if origin not in _numbers:
        with _lock:
            _origins.append(origin)
            _numbers.setdefault(origin, len(_origins) - 1)
    return _numbers[origin]


def _of_caller() -> Origin:
    stack = user_code.current_stack()
    line = user_code.best_line(user_code.lines_of(stack))
    running = [frame.f_locals["self"] for frame in stack if frame.f_code is private.MODULE_CALL]
    if not running:
        return Origin(line)
    path = (name for parent, child in pairwise(running[::-1]) for name in _path_to(child, parent))
    return Origin(line, without_wrappers(path), type(running[0]).__name__)


def _path_to(wanted: nn.Module, parent: nn.Module) -> tuple[str, ...]:
    """Breadth first, since a module mostly calls its own children. Empty if it is not registered there."""
    waiting, seen = deque[tuple[tuple[str, ...], nn.Module]]([((), parent)]), {id(parent)}
    while waiting:
        path, module = waiting.popleft()
        for name, child in module._modules.items():
            if child is wanted:
                return (*path, name)
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                waiting.append(((*path, name), child))
    return ()


def without_wrappers(path: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in path if name != private.COMPILED_MODULE_ATTRIBUTE)


@callback("() -> int")
def number_of_caller() -> int:
    return number_of(_of_caller())


class _Locator(origins.Locator):
    def node(self) -> int:
        return shim.compiled_node()

    def caller(self) -> int:
        return number_of_caller()

    def describe(self, node: int, caller: int) -> str:
        line, path, kind, _ = _origins[caller] if caller else _of_caller()
        inner = _origins[node]
        line = user_code.best_line(each for each in (inner.line, line) if each != user_code.UNKNOWN)
        if inner.kind:
            path, kind = (path if inner.is_relative else ()) + inner.path, inner.kind
        place = "" if line == user_code.UNKNOWN else f", at {line}"
        if not kind:
            return place
        return f"{place}, in module " + (f"{'.'.join(path)} ({kind})" if path else kind)


def install() -> None:
    origins.locator = _Locator()
