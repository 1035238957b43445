"""Refuses to capture an optimizer's step that changes state on the host, since no replay would change it again.

Nothing here knows any optimizer. The state is compared before and after the step, and put back.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, proxy

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_custom._compat import private
from torch_custom._shim import library as shim

_NUMBERS = (int, float)
_ABSENT = object()


class _Snapshot:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = proxy(optimizer)  # or its entry in _snapshots would keep it alive
        roots = [optimizer.state, optimizer.param_groups]
        self._containers = [(found, found.copy()) for found in _containers_in(roots)]
        self._attributes = self._own_attributes()
        self._host_tensors = [
            (key, value, value.clone())
            for items in (self._attributes, *(saved for _, saved in self._containers))
            for key, value in _items(items).items()
            if isinstance(value, torch.Tensor) and value.is_cpu
        ]

    def _own_attributes(self) -> dict[str, Any]:
        attributes = vars(self._optimizer).items()
        return {
            name: value for name, value in attributes if type(value) in (*_NUMBERS, torch.Tensor)
        }

    def changed_keys(self) -> Iterator[Any]:
        yield from (key for key, now, before in self._host_tensors if not now.equal(before))
        for current, saved in (*self._containers, (self._own_attributes(), self._attributes)):
            now, before = _items(current), _items(saved)
            for key in now | before:
                if not _is_same(now.get(key, _ABSENT), before.get(key, _ABSENT)):
                    yield key

    def restore(self) -> None:
        for _, now, before in self._host_tensors:
            now.detach().copy_(before)
        for current, saved in self._containers:
            current.clear()
            (current.update if isinstance(current, dict) else current.extend)(saved)
        vars(self._optimizer).update(self._attributes)


def _items(container: dict[Any, Any] | list[Any]) -> dict[Any, Any]:
    return container if isinstance(container, dict) else dict(enumerate(container))


def _containers_in(container: Any) -> Iterator[Any]:
    for value in _items(container).values():
        if isinstance(value, dict | list):
            yield value
            yield from _containers_in(value)


def _is_same(now: object, before: object) -> bool:
    # Optimizers look their state up in a defaultdict, which leaves an empty entry where they keep none.
    is_empty_entry = before is _ABSENT and isinstance(now, dict) and not now
    return now is before or is_empty_entry or (type(now) in _NUMBERS and now == before)


_snapshots: WeakKeyDictionary[Optimizer, _Snapshot] = WeakKeyDictionary()


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(private.uncompiled(_before_step))
    register_optimizer_step_post_hook(private.uncompiled(_after_step))


def _before_step(optimizer: Optimizer, *_: object) -> None:
    _snapshots.pop(optimizer, None)  # of a step that raised
    if shim.is_capturing():
        shim.note_captured_step()
        _snapshots[optimizer] = _Snapshot(optimizer)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    snapshot = _snapshots.pop(optimizer, None)
    if snapshot is None or (key := next(snapshot.changed_keys(), _ABSENT)) is _ABSENT:
        return
    snapshot.restore()
    shim.break_capture()
    if isinstance(key, torch.Tensor):
        cause = "it makes a parameter's state, which each replay would reset. Take one step before the capture."
    else:
        cause = f"it changes {key!r} on the host, which no replay would do."
        if not optimizer.defaults.get("capturable", True):
            cause += " Make the optimizer with capturable=True."
    raise RuntimeError(f"{type(optimizer).__name__}.step() cannot be captured in a graph: {cause}")
