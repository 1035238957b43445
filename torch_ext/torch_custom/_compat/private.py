"""PyTorch's private API, under names of our own. Only this file and `_patches/` may reach for it."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as flatten
from torch.utils._pytree import tree_unflatten as unflatten

__all__ = ["OpOverload", "Schema", "flatten", "unflatten"]

_C: Any = torch._C
_CONJUGATE = _C.DispatchKey.Conjugate
_Function = TypeVar("_Function", bound=Callable[..., Any])
Schema = torch._C.FunctionSchema
DTENSOR_RANDOM_MODULE = "torch.distributed.tensor._random"

# The backend's place in PyTorch.

outside_backend_name: Callable[[], str] = _C._get_privateuse1_backend_name
is_allocator_initialized: Callable[[], bool] = _C._accelerator_isAllocatorInitialized


def register_device_module(device: str, module: ModuleType) -> None:
    torch._register_device_module(device, module)


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


# The dispatcher.

all_op_names: Callable[[], list[str]] = _C._dispatch_get_all_op_names
ops_with_kernel: Callable[[str], list[str]] = _C._dispatch_get_registrations_for_dispatch_key
is_dispatched: Callable[[str], bool] = _C._dispatch_has_kernel
has_kernel: Callable[[str, str], bool] = _C._dispatch_has_kernel_for_dispatch_key
without_torch_function: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction


def key_set(key: str) -> Any:
    return _C.DispatchKeySet(getattr(_C.DispatchKey, key))


def schema_of(op: OpOverload) -> Schema:
    return op._schema


def schema_named(name: str) -> Schema:
    """For "namespace::op.overload", without the cost of making the op's Python object."""
    packet, _, overload = name.partition(".")
    return _C._get_schema(packet, overload)


def bare_call(op: OpOverload) -> Callable[..., Any]:
    """The op without its Python frame."""
    return op._op


def call_cpp_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Unlike `op.decompose`, this passes over a decomposition that is written in Python."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def call_generic(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """The form that PyTorch has for devices without a kernel of their own."""
    return op._op_dk(_C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def call_autograd(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own autograd kernel, where ours stands in front of it."""
    return op._op_dk(_C.DispatchKey.Autograd, *args, **kwargs)


def call_below_autograd(op: OpOverload, *args: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*args)


def is_dispatch_mode_active() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def backend_keys(device: torch.device) -> Any:
    return key_set(_C._dispatch_key_for_device(device.type))


def scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return torch._scaled_mm(a, b, scale_a, scale_b)


def are_lazy_bits_ignored() -> bool:
    """As under a TorchDispatchMode, which has seen them resolved in the op's own operands."""
    return _C._dispatch_tls_is_dispatch_key_excluded(_CONJUGATE)


def with_lazy_bits(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    guard = _C._SetExcludeDispatchKeyGuard
    with guard(_CONJUGATE, False), guard(_C.DispatchKey.Negative, False):
        return function(*args, **kwargs)


def hidden_from_dynamo(function: _Function) -> _Function:
    """Between the graphs of a compiled function, Dynamo traces any Python that runs, even an op's kernel."""
    frames = _C._dynamo.eval_frame
    never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(inspect.unwrap(function).__code__, never)
    return function


def uncompiled(function: _Function) -> _Function:
    """Compiled callers break their graph at it. Dynamo is imported only at the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


# Modules.

# On the stack once for each module that is running.
MODULE_CALL = torch.nn.Module._call_impl.__code__
COMPILED_MODULE_ATTRIBUTE = "_orig_mod"


# Tensors.

share_storage: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
storage_at: Callable[[int, torch.device, int], Any] = _C._construct_storage_from_data_pointer
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor


def impl_address(tensor: Tensor) -> int:
    return tensor._cdata


def storage_identity(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def copy_lazy_bits(target: Tensor, source: Tensor) -> None:
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


def dispatches_in_python(tensor: Tensor) -> bool:
    """As tracing's tensors and DTensors do. They hold no memory of ours."""
    return _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)


def is_batched(tensor: Tensor) -> bool:
    """By either of PyTorch's two vmaps."""
    return _C._functorch.is_batchedtensor(tensor) or _C._functorch.is_legacy_batchedtensor(tensor)


# Autograd, and settings that have no public getter for every device.


are_functorch_transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active


def is_forward_ad_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_in_backward_pass() -> bool:
    return _C._current_graph_task_id() != -1


def saved_tensor_pack_hook() -> Callable[..., Any] | None:
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks else None


def run_backward(
    outputs: Sequence[Tensor], gradients: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Any:
    """The engine alone, which keeps the graph and accumulates nothing."""
    engine: Any = torch.autograd.Variable._execution_engine
    return engine.run_backward(outputs, gradients, True, False, inputs, True, False)


def is_fused_attention_enabled() -> bool:
    return _C._get_flash_sdp_enabled() or _C._get_mem_efficient_sdp_enabled()


@cache
def onednn_dtypes() -> list[torch.dtype]:
    ops = torch.ops.mkldnn
    narrow = {
        torch.bfloat16: "_is_mkldnn_bf16_supported",
        torch.float16: "_is_mkldnn_fp16_supported",
    }
    has_onednn = torch.backends.mkldnn.is_available()
    return [
        torch.float32,
        *(dtype for dtype, name in narrow.items() if has_onednn and getattr(ops, name)()),
    ]
