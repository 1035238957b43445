"""Importing this package registers PyTorch's "custom" device, which runs on OpenCL.

The public interface is `torch.custom` and the modules in `__all__`. Everything else is private.
"""

from torch_custom import grouped, quant, readback
from torch_custom._register import register as _register_device

__all__ = ["grouped", "quant", "readback"]
__version__ = "0.1.0"

_register_device()
