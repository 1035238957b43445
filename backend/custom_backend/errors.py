"""Failures of the device, as Python exceptions."""


class DeviceError(RuntimeError):
    """OpenCL is missing, or it refused a request."""


class UnsupportedError(NotImplementedError):
    """The request is beyond a stated limit of the device."""


# A binding swaps in the type that its users already catch.
out_of_memory_type: type[Exception] = MemoryError
