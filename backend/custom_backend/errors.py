"""Failures of the device, as Python exceptions."""


class DeviceError(RuntimeError):
    """OpenCL is missing, or it refused a request."""


class SmallerGroupError(DeviceError):
    """The device's work-groups have just been made smaller, so the work must be planned anew."""


class UnsupportedError(NotImplementedError):
    """The request is beyond a stated limit of the device."""


class TooManyDimensionsError(UnsupportedError):
    """Their sizes and strides do not fit among a kernel's arguments."""


# A binding swaps in the type that its users already catch.
out_of_memory_type: type[Exception] = MemoryError
