"""Chooses how an optimizer steps when it is given neither `foreach` nor `fused`.

Adam, AdamW and SGD take the fused kernel, which needs no temporaries. Unlike with `fused=True`, their
state stays that of the default step, with its counts on the CPU. Other optimizers take their foreach
step. That holds its temporaries for all the parameters of a group at once, so groups are kept small.

The fused kernel looks at the status record, so it need not wait for deferred checks. Any other step does.
"""

from collections.abc import Callable, Iterator
from functools import partial, wraps
from importlib import import_module
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.core import bounds
from custom_backend.runtime.device import Device
from torch_custom._device import step_guard
from torch_custom.ops.optimizers import optimizers

_Lists = tuple[list[Any], ...]
_Options = dict[str, Any]
_FusedStep = Callable[[_Lists, _Options, bool], bool]
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# The default step rounds a narrow float after each op, and the fused kernel only once.
_DTYPES = (torch.float32, torch.float64)
_OTHER_PATHS = ("foreach", "fused", "grad_scale", "found_inf")
_MAX_GROUP_BYTES = 4 << 20  # of parameters, unless one is larger
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def _adam(lists: _Lists, options: _Options, is_guarded: bool) -> bool:
    *arrays, counts = lists
    if not all(count.is_cpu for count in counts):
        return False
    numbers = (options[name] for name in ("beta1", "beta2", "weight_decay", "eps", "maximize"))
    settings = optimizers.adam_settings(options["decoupled_weight_decay"], *numbers)
    steps = [count.item() + 1.0 for count in counts]
    if not optimizers.try_step("ADAM", arrays, steps, settings, options["lr"], is_guarded):
        return False
    torch._foreach_add_(counts, _ONE, alpha=1.0)
    return True


def _sgd(lists: _Lists, options: _Options, is_guarded: bool) -> bool:
    names = ("weight_decay", "momentum", "dampening", "nesterov", "maximize")
    settings = optimizers.sgd_settings(*(options[name] for name in names))
    return optimizers.try_step(
        "SGD", lists if options["momentum"] else lists[:2], [], settings, options["lr"], is_guarded
    )


def _guarded(
    fused_step: _FusedStep, lists: _Lists, options: _Options, unread: list[Device], is_whole: bool
) -> bool:
    """For a step that follows checks on the `unread` devices."""
    device = unread[0]
    is_local = len(unread) == 1 and all(tensor.get_device() == device.index for tensor in lists[0])
    with device.lock:
        if is_whole and is_local and bounds.has_unread_checks(device):
            bounds.make_ready(device)
            if fused_step(lists, options, True):
                counts = lists[-1] if fused_step is _adam else []
                bounds.guard_step(device, partial(_take_back_step, counts))
                return True
    bounds.raise_all_pending(unread)
    return fused_step(lists, options, False)


def _take_back_step(counts: list[Tensor]) -> None:
    for count in counts:
        count.sub_(1)


def _is_default_step(options: _Options) -> bool:
    return (
        all(options.get(name, True) is None for name in _OTHER_PATHS)
        and not (options.get("capturable") or options.get("differentiable"))
        and not any(isinstance(value, Tensor) for value in options.values())
        and not torch._C._len_torch_dispatch_stack()
    )


def _is_fusable(parameter: Any, grad: Any, *states: Any) -> bool:
    return (
        type(parameter) in _PLAIN_TYPES
        and type(grad) is Tensor
        and parameter.is_custom
        and parameter.dtype in _DTYPES
        and parameter.layout is grad.layout is torch.strided
        and all(type(state) is Tensor for state in states)  # SGD's is None before its first step
    )


def _with_fused_step(
    usual_step: Callable[..., None], fused_step: _FusedStep
) -> Callable[..., None]:
    # Not a wrapt wrapper, since Dynamo traces through this.
    @wraps(usual_step)
    def step(*lists: list[Any], **options: Any) -> None:
        if torch.compiler.is_compiling():
            return usual_step(*lists, **options)
        unread = step_guard.devices_with_unread_checks()
        if not lists or not _is_default_step(options):
            bounds.raise_all_pending(unread)
            return usual_step(*lists, **options)
        # A list is empty if the options need no such state.
        fusable = list(map(_is_fusable, *(items for items in lists if items))) if lists[0] else []
        fused = tuple(list(compress(items, fusable)) for items in lists)
        has_repeats = len(set(map(id, fused[0]))) < len(fused[0])
        if not fused[0] or has_repeats:
            bounds.raise_all_pending(unread)
            return usual_step(*lists, **options)
        if not (
            _guarded(fused_step, fused, options, unread, all(fusable))
            if unread
            else fused_step(fused, options, False)
        ):
            return usual_step(*lists, **options)
        torch.autograd.graph.increment_version(fused[0])
        positions = [position for position, is_fused in enumerate(fusable) if not is_fused]
        if positions:
            rest = [[items[position] for position in positions] if items else [] for items in lists]
            usual_step(*rest, **options)
            for items, stepped in zip(lists, rest, strict=True):  # SGD puts new state in its list
                for position, item in zip(positions, stepped, strict=False):
                    items[position] = item

    return step


class _GroupKey(tuple[torch.device, torch.dtype]):
    """Equal only to itself, so that several groups can have one device and dtype."""

    __eq__, __hash__ = object.__eq__, object.__hash__


def _spans(parameters: list[Tensor]) -> Iterator[slice]:
    start = total = 0
    for position, parameter in enumerate(parameters):
        total += (nbytes := parameter.numel() * parameter.element_size())
        if total > _MAX_GROUP_BYTES and position > start:
            yield slice(start, position)
            start, total = position, nbytes
    yield slice(start, None)


def _with_small_groups(usual: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(usual)
    def group(*args: Any, **kwargs: Any) -> Any:
        groups = usual(*args, **kwargs)
        if torch.compiler.is_compiling():
            return groups
        divided: dict[Any, Any] = {}
        for key, (lists, indices) in groups.items():
            if key[0].type != "custom":
                divided[key] = lists, indices
                continue
            for span in _spans(lists[0]):
                divided[_GroupKey(key)] = [items[span] for items in lists], indices[span]
        return divided

    return group


def _unless_compiling(supported: Callable[[], list[str]]) -> list[str]:
    """The compiler fuses each parameter's ops, whichever step it is given."""
    is_compiling = torch.compiler.is_compiling()
    return [device for device in supported() if not (is_compiling and device == "custom")]


def install() -> None:
    for name, fused_step in (("adam", _adam), ("sgd", _sgd)):
        module = import_module(f"torch.optim.{name}")
        setattr(module, name, _with_fused_step(getattr(module, name), fused_step))
    base, name = import_module("torch.optim.optimizer"), "_get_foreach_kernels_supported_devices"
    if supported := getattr(base, name, None):
        setattr(base, name, lambda: _unless_compiling(supported))
    name = "_group_tensors_by_device_and_dtype"
    if usual := getattr(base.Optimizer, name, None):
        setattr(base.Optimizer, name, staticmethod(_with_small_groups(usual)))
