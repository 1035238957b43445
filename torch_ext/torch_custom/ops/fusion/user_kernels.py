"""Users' own kernels, behind one op, so that plans, graphs and torch.compile treat them as they treat ours."""

import ctypes
import hashlib
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.fusion.user_program import Parameter, UserProgram
from custom_backend.runtime import devices
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.variables import number
from torch_custom._device.memory import view_of
from torch_custom._dispatch import ambient
from torch_custom._dispatch.placement import same_device, writable
from torch_custom._dispatch.registration import define, implement, kernel

_user_kernel = define(
    "_torch_custom::user_kernel(str program, str name, Tensor(a!)[] written, Tensor[] read, "
    "Scalar[] numbers, SymInt[] threads, SymInt[] group) -> ()"
)
implement(_user_kernel.name(), "Autograd", torch.library.fallthrough_kernel)
implement(_user_kernel.name(), "Meta", lambda *_: None)

_INTEGERS: dict[str, Any] = {
    "char": ctypes.c_int8, "uchar": ctypes.c_uint8, "short": ctypes.c_int16, "ushort": ctypes.c_uint16,
    "int": ctypes.c_int32, "uint": ctypes.c_uint32, "long": ctypes.c_int64, "ulong": ctypes.c_uint64,
}  # fmt: skip
_CODES = {
    "float": "f",
    "double": "d",
    "long": "q",
}  # these may change from call to call of one plan
# The dtypes that a pointer takes. Unsigned integers also hold the bits of types that OpenCL lacks.
_ELEMENTS = {
    "float": (torch.float32, torch.complex64),
    "double": (torch.float64, torch.complex128),
    "half": (torch.float16,),
    "char": (torch.int8, torch.bool),
    "short": (torch.int16,),
    "int": (torch.int32,),
    "long": (torch.int64,),
    "uchar": (
        torch.uint8,
        torch.bool,
        torch.float8_e4m3fn,
        torch.float8_e5m2,
        torch.float8_e8m0fnu,
    ),
    "ushort": (torch.uint16, torch.bfloat16, torch.float16),
    "uint": (torch.uint32,),
    "ulong": (torch.uint64,),
}
_programs: dict[str, UserProgram] = {}  # by a digest, which a cached graph can name in any process
devices.keep_in_forked_child(_programs)
_Sizes = int | Sequence[int] | None


class Library:
    """Has an attribute for each kernel."""


def compile_shader(source: str) -> Library:
    """Build OpenCL C for the current device. Its kernels are the result's attributes."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:32]
    program, device = (
        _programs.setdefault(digest, UserProgram(source)),
        devices.get(ambient.read("current_device")),
    )
    library = Library()
    for name in program.kernels(device):
        setattr(library, name, UserKernel(digest, name, program.parameters(device, name)))
    return library


class UserKernel:
    def __init__(self, program: str, name: str, parameters: Sequence[Parameter]) -> None:
        for parameter in parameters:
            if parameter.space == "local":
                raise TypeError(
                    f"{name}: {parameter.name} points to local memory. Declare it in the kernel's body instead."
                )
            if parameter.space == "private" and parameter.type not in (*_INTEGERS, *_CODES):
                raise TypeError(
                    f"{name}: {parameter.name} is a {parameter.type}, not a pointer or a single number."
                )
        self._program, self._name, self._parameters = program, name, tuple(parameters)
        self._dtypes = [
            _ELEMENTS.get(re.sub(r"\d+$", "", parameter.type)) for parameter in parameters
        ]

    def __call__(
        self, *arguments: Tensor | float, threads: _Sizes = None, group_size: _Sizes = None
    ) -> None:
        """By default there is a work-item for each element of the first tensor."""
        if len(arguments) != len(self._parameters):
            names = ", ".join([parameter.name for parameter in self._parameters])
            raise TypeError(
                f"{self._name} takes {len(self._parameters)} arguments ({names}), not {len(arguments)}."
            )
        written: list[Any] = []
        read: list[Any] = []
        numbers: list[Any] = []
        for parameter, dtypes, given in zip(self._parameters, self._dtypes, arguments, strict=True):
            self._check(parameter, dtypes, given)
            (
                numbers
                if parameter.space == "private"
                else written
                if parameter.is_written
                else read
            ).append(given)
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if not tensors:
            raise TypeError(f"{self._name} takes no tensor, so it has no device to run on.")
        grid = _listed(tensors[0].numel() if threads is None else threads)
        _user_kernel(self._program, self._name, written, read, numbers, grid, _listed(group_size))
        if not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(written)

    def _check(
        self, parameter: Parameter, dtypes: Sequence[torch.dtype] | None, given: Any
    ) -> None:
        subject = f"{self._name}: {parameter.name}"
        if parameter.space == "private":
            kinds = (
                (int, torch.SymInt)
                if parameter.type in _INTEGERS
                else (int, float, torch.SymInt, torch.SymFloat)
            )
            if not isinstance(given, kinds):
                raise TypeError(
                    f"{subject} takes a number of type {parameter.type}, but got {type(given).__name__}."
                )
        elif not isinstance(given, Tensor):
            raise TypeError(f"{subject} takes a tensor, but got {type(given).__name__}.")
        elif given.device.type != "custom" or given.layout != torch.strided:
            raise ValueError(
                f"{subject} takes a dense tensor on the custom device, not {given.layout} on {given.device}."
            )
        elif dtypes is not None and given.dtype not in dtypes:
            raise TypeError(
                f"{subject} points to {parameter.type}, but got a tensor of {given.dtype}."
            )
        elif parameter.is_written and given.requires_grad and ambient.read("grad_mode"):
            raise RuntimeError(
                f"{subject} is not const, but requires a gradient. Write it in an autograd.Function."
            )


def _listed(sizes: _Sizes) -> list[int]:
    return [] if sizes is None else list(sizes) if isinstance(sizes, list | tuple) else [sizes]  # type: ignore[list-item]


@kernel(_user_kernel.name(), parameters=["numbers"])
def _launch(
    digest: str,
    name: str,
    written: list[Tensor],
    read: list[Tensor],
    numbers: list[Any],
    threads: list[int],
    group: list[int],
) -> None:
    if not 1 <= len(threads) <= 3 or min(threads) < 0 or min(group, default=1) < 1:
        raise ValueError(
            f"{name}: threads and group_size take 1 to 3 positive sizes, not {threads} and {group}."
        )
    program, device = _programs[digest], devices.get(same_device(*written, *read).index)
    for tensor in written:
        writable(tensor)
    dense = {id(tensor): _from_the_start(tensor) for tensor in (*written, *read)}
    sources = {"written": iter(written), "read": iter(read), "number": iter(numbers)}
    arguments: list[Argument] = []
    for parameter in program.parameters(device, name):
        if parameter.space == "private":
            arguments.append(_packed(name, parameter, next(sources["number"])))
        else:
            arguments.append(
                view_of(
                    dense[id(next(sources["written" if parameter.is_written else "read"]))]
                ).buffer
            )
    program.launch(device, name, arguments, threads, group)
    for tensor in written:
        if dense[id(tensor)] is not tensor:
            tensor.copy_(dense[id(tensor)])


def _from_the_start(tensor: Tensor) -> Tensor:
    """A pointer is to the start of a buffer, and says nothing of strides."""
    is_ready = tensor.is_contiguous() and type(view_of(tensor).offset) is int
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


def _packed(name: str, parameter: Parameter, value: Any) -> Argument:
    if parameter.type in _CODES:
        return number(value, _CODES[parameter.type])
    held = _INTEGERS[parameter.type](int(value))
    if held.value != value:
        raise ValueError(
            f"{name}: {parameter.name} is of type {parameter.type}, which cannot hold {value}."
        )
    return bytes(held)
