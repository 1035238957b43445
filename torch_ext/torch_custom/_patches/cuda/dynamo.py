"""Makes compiled code see what eager code sees. Dynamo answers some questions about CUDA without asking."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt

from torch_custom._patches.cuda import torch_cuda
from torch_custom._patches.cuda.tensor_types import TensorType, cuda_type_name


def install() -> None:
    wrapt.register_post_import_hook(_translate, "torch._dynamo")


def _translate(dynamo: ModuleType) -> None:
    variables = dynamo.variables
    variables.TensorVariable.method_attr_is_cuda = _is_cuda
    wrapt.wrap_function_wrapper(variables.TensorVariable, "call_method", _call_method)
    wrapt.wrap_function_wrapper(variables.BuiltinVariable, "call_isinstance", _isinstance)
    # It traces through our wrappers, to functions that it knows only by the wrappers' names.
    queries = (torch._C.is_autocast_enabled, torch._C.get_autocast_dtype)
    variables.torch.constant_fold_functions.update(dict.fromkeys(queries))
    device_context = variables.ctx_manager.CUDADeviceVariable
    device_context._exchange_fn = staticmethod(torch_cuda.exchange_device)
    device_context._maybe_exchange_fn = staticmethod(torch_cuda.maybe_exchange_device)
    device_context._get_device_index_fn = staticmethod(torch_cuda.get_device_index)


def _constant(value: object) -> Any:
    return torch._dynamo.variables.ConstantVariable.create(value)


def _is_cuda(tensor: Any, _: object) -> Any:
    return None if tensor.device is None else _constant(tensor.device.type == "custom")


def _call_method(theirs: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    if len(args) != 4 or args[1] != "type":
        return theirs(*args, **kwargs)
    tracer, method, given, named = args
    if given and isinstance(kind := getattr(given[0], "value", None), TensorType):
        # A graph can hold the name, but not the class.
        given = [_constant(f"torch.cuda.{kind.__name__}"), *given[1:]]
    result = theirs(tracer, method, given, named)
    name = getattr(result, "value", None)
    return _constant(cuda_type_name(name)) if isinstance(name, str) else result


def _isinstance(theirs: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    tracer, tensor, wanted = args
    variables = torch._dynamo.variables
    if not (isinstance(tensor, variables.TensorVariable) and wanted.is_python_constant()):
        return theirs(*args, **kwargs)
    given = wanted.as_python_constant()
    kinds = given if isinstance(given, tuple) else (given,)
    ours = tuple(kind for kind in kinds if isinstance(kind, TensorType))
    if not ours:
        return theirs(*args, **kwargs)
    if isinstance(tensor.as_proxy().node.meta["example_value"], ours):
        return _constant(True)
    others = [variables.VariableTracker.build(tracer, kind) for kind in kinds if kind not in ours]
    return theirs(tracer, tensor, variables.TupleVariable(others))
