"""All of a model that its traced step can depend on, but for its tensors' values."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from torch_custom._generation.tracing import Untraceable

_KNOWN_PACKAGES = ("transformers.", "torch.nn.modules.", "torch_custom.")
_PLAIN = (bool, int, float, str, type(None))
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
_NOT_OF_A_STEP = {"generation_config", "_compiled_call", "_cache"}


def fingerprint_of(model: Any) -> list[Any]:
    """Refuses a model whose modules could do more than their ops show."""
    home = nn.modules.module
    if home._global_forward_hooks or home._global_forward_pre_hooks:
        raise Untraceable("all modules have a hook")
    modules = list(model.modules())
    configs = {id(vars(part)["config"]): part.config for part in modules if "config" in vars(part)}
    return [*map(_of_module, modules), *(_of_value(vars(config)) for config in configs.values())]


def _of_module(module: nn.Module) -> list[Any]:
    kind, attributes = type(module), vars(module)
    forward = attributes.get("forward", kind.forward)
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    for code in (kind, forward.func if isinstance(forward, partial) else forward, *hooks):
        if not str(getattr(code, "__module__", "")).startswith(_KNOWN_PACKAGES):
            raise Untraceable(f"its {kind.__name__} has a hook, or code from outside transformers")
    if "_hf_hook" in attributes or module._compiled_call_impl is not None:
        raise Untraceable(f"its {kind.__name__} is dispatched by accelerate, or compiled")
    names = attributes.keys() - _OF_EVERY_MODULE - _NOT_OF_A_STEP
    return [kind.forward, {name: _of_value(attributes[name]) for name in names}]


def _of_value(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        return id(value), value.dtype, value.shape, value.stride(), value.device
    if isinstance(value, dict):
        return {key: _of_value(item) for key, item in value.items()}
    return list(map(_of_value, value)) if isinstance(value, list | tuple) else id(value)
