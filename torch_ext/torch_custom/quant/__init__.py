"""Block-scaled quantization: the MX formats, NVFP4, HiF4, and other libraries' integers. See docs/quantization.md."""

from custom_backend import formats as _formats
from torch_custom.quant._models import dequantize_, quantize_, quantize_activations_
from torch_custom.quant.checkpoints._files import CheckpointError
from torch_custom.quant.checkpoints._save_load import load, load_, save
from torch_custom.quant.layers._modules import QuantizedLinear
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor, fake_quantize, quantize

FORMATS = _formats.ENCODED_FORMATS

__all__ = [
    "FORMATS",
    "CheckpointError",
    "QuantizedLinear",
    "ScaledTensor",
    "dequantize_",
    "fake_quantize",
    "load",
    "load_",
    "quantize",
    "quantize_",
    "quantize_activations_",
    "save",
]
