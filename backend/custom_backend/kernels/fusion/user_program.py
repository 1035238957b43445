"""OpenCL C that a user wrote, and what its kernels take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyopencl as cl

from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.device import Device

_INFO, _SPACES = cl.kernel_arg_info, cl.kernel_arg_address_qualifier


class Parameter(NamedTuple):
    name: str
    type: str  # without its star
    space: str  # "global" or "local" for a pointer, else "private"
    is_written: bool


class UserProgram:
    def __init__(self, source: str) -> None:
        self._source = source
        self._built: dict[Device, dict[str, cl.Kernel]] = {}

    def kernels(self, device: Device) -> dict[str, cl.Kernel]:
        if device not in self._built:
            self._built[device] = device.build_described(self._source)
        return self._built[device]

    def parameters(self, device: Device, name: str) -> tuple[Parameter, ...]:
        kernel = self.kernels(device)[name]
        return tuple(_parameter(kernel, position) for position in range(kernel.num_args))

    def launch(
        self,
        device: Device,
        name: str,
        arguments: Sequence[Argument],
        threads: Sequence[int],
        group: Sequence[int],
    ) -> None:
        """Without a `group`, the kernel's own is used, or else the runtime's choice."""
        kernel, ask = self.kernels(device)[name], cl.kernel_work_group_info
        required = kernel.get_work_group_info(ask.COMPILE_WORK_GROUP_SIZE, device.info.handle)
        if not group and any(required):
            group = required[: len(threads)]
        if group and (
            len(group) != len(threads)
            or any(size % part for size, part in zip(threads, group, strict=True))
        ):
            raise ValueError(
                f"{name}: group_size {list(group)} does not divide threads {list(threads)}."
            )
        if 0 not in threads:
            device.launch_grid(kernel, threads, group, arguments)


def _parameter(kernel: cl.Kernel, position: int) -> Parameter:
    fields = _INFO.NAME, _INFO.TYPE_NAME, _INFO.ADDRESS_QUALIFIER, _INFO.TYPE_QUALIFIER
    found: Any = [kernel.get_arg_info(position, field) for field in fields]
    name, kind, space, qualifiers = found
    is_written = space == _SPACES.GLOBAL and not qualifiers & cl.kernel_arg_type_qualifier.CONST
    place = {_SPACES.PRIVATE: "private", _SPACES.LOCAL: "local"}.get(space, "global")
    return Parameter(name, kind.rstrip("* "), place, is_written)
