"""Runs an op that has no device route on the CPU."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any, Literal, NamedTuple, NoReturn

import torch

from torch_custom._compat import private
from torch_custom._compat.private import OpOverload
from torch_custom._device.transfer import move
from torch_custom._fallback import accounting, host_random
from torch_custom._fallback.mirror import Mirror, Operand
from torch_custom._shim import library as shim

# Arguments that PyTorch lets stay on the CPU beside device tensors.
_CPU_ARGUMENTS = frozenset(
    ("batch_sizes", "indices", "input_lengths", "lengths", "offsets", "target_lengths", "targets")
)
# These update their running statistics, although their schemas do not say so.
_UNDECLARED_UPDATES = ("aten::native_batch_norm", "aten::batch_norm_update_stats")
_PLAIN_FORMS = {"quantized": "dequantize", "sparse": "to_dense"}


class _Parameter(NamedTuple):
    name: str
    type: str
    use: Literal["read", "updated", "out"]


def run_on_host(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    parameters = _parameters(op)
    given = dict(zip(parameters, args, strict=False)) | kwargs
    device = _device_of(op, given)

    def run() -> Any:
        mirror = Mirror(
            Operand(tensor, parameters[name].use)
            for name, value in given.items()
            for tensor in _tensors_in(value)
            if not tensor.is_cpu
        )
        hosted = {name: _to_host(value, parameters[name], mirror) for name, value in given.items()}
        generators = [
            parameter.name for parameter in parameters.values() if "Generator" in parameter.type
        ]
        for name in generators:
            hosted[name] = host_random.cpu_generator(given.get(name), device)
        uses_default = not generators and torch.Tag.nondeterministic_seeded in op.tags
        call = partial(op, *[hosted.pop(name) for name in list(parameters)[: len(args)]], **hosted)
        result = host_random.drawing_for(device, call) if uses_default else call()
        # Results first: if one cannot be held, the operands are still as they were.
        result = _to_device(op, result, device, mirror)
        mirror.write_back()
        return result

    return accounting.on_host(op.name(), run)


@cache
def _parameters(op: OpOverload) -> dict[str, _Parameter]:
    schema = private.schema_of(op)
    if any(result.alias_info and not result.alias_info.is_write for result in schema.returns):
        raise NotImplementedError(f"{op.name()} makes a view, so it cannot run on a host copy.")
    parameters = {}
    for argument in schema.arguments:
        undeclared = schema.name in _UNDECLARED_UPDATES and argument.name.startswith("running_")
        use: Literal["read", "updated", "out"] = "read"
        if undeclared or argument.is_write:
            # Only aten's out= arguments are sure to be overwritten whole.
            use = "out" if argument.is_out and op.namespace == "aten" else "updated"
        parameters[argument.name] = _Parameter(argument.name, str(argument.type), use)
    return parameters


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    items = value if isinstance(value, (list, tuple)) else [value]
    return (item for item in items if isinstance(item, torch.Tensor))


def _device_of(op: OpOverload, given: dict[str, Any]) -> torch.device:
    """Mixed devices are refused here as a device kernel would refuse them."""
    found = {}
    for name, value in given.items():
        if isinstance(value, torch.device) and value.type == "custom":
            index = torch.accelerator.current_device_index() if value.index is None else value.index
            found[torch.device("custom", index)] = name
        for tensor in _tensors_in(value):
            welcome = tensor.dim() == 0 or name in _CPU_ARGUMENTS or op.namespace != "aten"
            if not (tensor.is_cpu and welcome and _parameters(op)[name].use == "read"):
                found[tensor.device] = name
    if len(found) > 1:
        places = " and ".join(f"{name} on {device}" for device, name in found.items())
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {op.name()} got {places}"
        )
    return next(iter(found))


def _to_host(value: Any, parameter: _Parameter, mirror: Mirror) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.is_cpu else mirror.host(value)
    if isinstance(value, (list, tuple)):
        return [_to_host(item, parameter, mirror) for item in value]
    if isinstance(value, torch.device) and value.type == "custom":
        return torch.device("cpu")
    return with_wrapped_number(value, parameter.type)


def with_wrapped_number(value: Any, schema_type: str) -> Any:
    """Undoes what the dispatcher does to a number that stands for a tensor."""
    if "Tensor" in schema_type and isinstance(value, (int, float, complex)):
        return shim.wrapped_number(value)
    return value


def _to_device(op: OpOverload, result: Any, device: torch.device, mirror: Mirror) -> Any:
    if isinstance(result, (list, tuple)):
        items = [_to_device(op, item, device, mirror) for item in result]
        return items if isinstance(result, list) else tuple(items)
    if not isinstance(result, torch.Tensor):
        return result
    if result.is_mkldnn or result.is_quantized or result.is_nested:
        layout = "nested" if result.is_nested else "quantized" if result.is_quantized else "mkldnn"
        refuse_layout(layout, op)
    tensor = mirror.original(result)
    if tensor is None and result.layout != torch.strided:
        return result.to(device)
    if tensor is None:
        tensor = torch.empty_like(result, device=device)
        move(tensor, result)
    return tensor


def refuse_layout(layout: str, op: OpOverload, /, *args: Any, **kwargs: Any) -> NoReturn:
    if layout in _PLAIN_FORMS:
        outermost = next((call.op for call in shim.op_stack()), op.name())
        raise NotImplementedError(
            f"{outermost} is not available for {layout} tensors on the custom device; "
            f"call {_PLAIN_FORMS[layout]}() first."
        )
    raise NotImplementedError(
        f"{op.name()} needs a {layout} tensor, which the custom device cannot hold."
    )
