"""Runs an op's function on tensors whose sizes are `Size` objects.

See Note [Plans for changing sizes] in the shim's size_program.h. The tensors are real, and a
TorchFunctionMode answers for their geometry. It follows the functions of geometry_rules.py, and calls that
go straight to another of our kernels. Any other function specializes the plan on all the sizes that it is given.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.overrides import TorchFunctionMode

from custom_backend.runtime import sizes
from custom_backend.runtime.sizes import Size, SizeProgram
from torch_custom._compat import private
from torch_custom._dispatch import geometry_rules
from torch_custom._dispatch.geometry_rules import Geometries
from torch_custom._shim import library as shim

# PyTorch parses arguments before it asks a mode, and would call `__index__` on anything but a SymInt.
Size.apparent_class = type("Size", (int, SymInt), {})


class _Call:
    """A function that the mode has passed on to PyTorch."""

    def __init__(self) -> None:
        self.depth = len(shim.op_stack())
        self.kernels = 0  # of ours, that it has reached
        self.is_direct = False


class _Trace(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        tensors, values, is_dynamic = shim.trace_inputs()
        self.program = sizes.this_thread.program = SizeProgram(len(values))
        self.geometries = Geometries()
        self.running: list[str] = []
        self.call: _Call | None = None
        inputs = [Size(value, register, self.program) for register, value in enumerate(values)]
        # What the tensors leave of these is for the size arguments.
        self.inputs: Iterator[Any] = iter(
            [size if is_dynamic[size.register] else int(size) for size in inputs]
        )
        for tensor in tensors:
            shape, strides = (list(islice(self.inputs, tensor.dim())) for _ in range(2))
            self.geometries.set(tensor, shape, strides)
        for position, tensor in enumerate(tensors):
            if tensor.layout != torch.strided:
                self.geometries.set_parts(
                    *tensors[position : position + (3 if tensor.is_sparse else 4)]
                )
        self.program.register_of(0)  # so that it is never empty

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in geometry_rules.WITHOUT_SIZES:
            return function(*args, **kwargs)
        if rule := geometry_rules.RULES.get(function):
            result = rule(self.geometries, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if composite := geometry_rules.COMPOSITES.get(function):
            with self:
                result = composite(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return self._pass_on(function, args, kwargs)

    def _pass_on(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        leaves, structure = private.flatten((args, kwargs))
        args, kwargs = private.unflatten(list(map(_specialized, leaves)), structure)
        call = self.call = _Call()
        try:
            result = function(*args, **kwargs)
        finally:
            self.call = None
        # PyTorch's functions in Python may look at sizes before they call an op.
        if not (call.is_direct and call.kernels == 1 and not hasattr(function, "__code__")):
            for leaf in (*leaves, *private.flatten(result)[0]):
                if isinstance(leaf, Tensor):
                    self.geometries.specialize(leaf)
        return result

    def run_kernel(self, name: str, kernel: Callable[[], Any]) -> Any:
        if name in self.running:
            raise RuntimeError(f"{name} calls itself.")
        self.running.append(name)
        try:
            with self:
                return kernel()
        finally:
            self.running.pop()

    def run_inner_kernel(self, name: str, kernel: Callable[[], Any]) -> Any:
        call = self.call
        if call is None:
            raise RuntimeError(f"{name} was reached past the mode, so sizes may have been too.")
        call.kernels += 1
        # With no op in between, no C++ has looked at the sizes.
        call.is_direct = len(shim.op_stack()) == call.depth + 1 and call.kernels == 1
        if not call.is_direct:
            return kernel()
        self.call = None
        try:
            return self.run_kernel(name, kernel)
        finally:
            self.call = call

    def submit(self, result: Any) -> Any:
        if next(self.inputs, None) is not None:
            raise RuntimeError("A size argument did not reach the op.")
        leaves, structure = private.flatten(result)
        for leaf in leaves:
            if not isinstance(leaf, Tensor):
                continue
            geometries = self.geometries.get(leaf), *self.geometries.parts_of(leaf)
            for part, (shape, strides) in enumerate(geometries):
                registers = [self.program.register_of(size) for size in (*shape, *strides)]
                shim.set_result_registers(leaf, part, registers)
        result = private.unflatten(list(map(_specialized, leaves)), structure)
        instructions = self.program.instructions
        shim.set_size_program([word for op, a, b in instructions for word in (ord(op), a, b)])
        return result


def _specialized(value: Any) -> Any:
    return int(value) if type(value) is Size else value


class _ThisThread(threading.local):
    trace: _Trace


_this_thread = _ThisThread()


def run(name: str, kernel: Callable[[], Any]) -> Any:
    """Calls an op's function, under the mode if the shim is tracing it or an op around it."""
    depth = shim.trace_depth()
    if not depth:
        sizes.this_thread.program = None  # in case an interrupt skipped the end of a trace
        return kernel()
    if depth > 1:
        return _this_thread.trace.run_inner_kernel(name, kernel)
    try:
        trace = _this_thread.trace = _Trace()
        return trace.submit(trace.run_kernel(name, kernel))
    except (
        Exception
    ):  # the real call has succeeded, so this is only something that cannot be traced
        shim.abandon_trace()
        raise
    finally:
        sizes.this_thread.program = None
        vars(_this_thread).clear()


def with_size_arguments(
    places: Sequence[tuple[int, str]], function: Callable[..., Any]
) -> Callable[..., Any]:
    """For the arguments, integers or lists of them, that an op has declared as sizes."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if shim.trace_depth() != 1:
            return function(*args, **kwargs)
        given, inputs = list(args), _this_thread.trace.inputs

        def traced(value: Any) -> Any:
            if type(value) is list:
                return [next(inputs) for _ in value]
            return next(inputs) if type(value) is int else value

        for position, name in places:
            if position < len(given):
                given[position] = traced(given[position])
            elif name in kwargs:
                kwargs[name] = traced(kwargs[name])
        return function(*given, **kwargs)

    return run if places else function
