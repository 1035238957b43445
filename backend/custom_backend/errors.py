"""Failures of the device, as Python exceptions."""


class DeviceError(RuntimeError):
    """OpenCL is missing, or it refused a request."""


class SmallerGroupError(DeviceError):
    """A kernel runs only in work-groups of up to `group`, so the work must be laid out anew."""

    def __init__(self, text: str, group: int) -> None:
        super().__init__(text)
        self.group = group


class UnsupportedError(NotImplementedError):
    """The request is beyond a stated limit of the device."""


class TooManyDimensionsError(UnsupportedError):
    """Their sizes and strides do not fit among a kernel's arguments."""


# A binding swaps in the type that its users already catch.
out_of_memory_type: type[Exception] = MemoryError
