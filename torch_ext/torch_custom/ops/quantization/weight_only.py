"""PyTorch's products with int4 and int8 weights, which torchao and gpt-fast call.

Packed int4 weights lie as CUDA's do, since checkpoints are saved after packing. There an int32 of
[n / 8, k / (16 tiles), 32 lanes, tiles / 2] holds eight of 32 consecutive codes of row 8 i + lane / 4:
those at 2 (lane % 4) + 8 j in its nibbles j = 0..3, and the code after each in the upper four.
"""

import torch
from torch import Tensor

from custom_backend.formats import FORMATS
from custom_backend.kernels.matmul.epilogue import Epilogue
from custom_backend.kernels.quantization.scaled import Scaled
from custom_backend.kernels.quantization.scaled_matmul import scaled_matmul
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _require(holds: bool, op: str, wanted: str, given: Tensor | int) -> None:
    if not holds:
        got = f"{given.dtype} of shape {list(given.shape)}" if isinstance(given, Tensor) else given
        raise RuntimeError(f"{op}: expected {wanted}, but got {got}")


@kernel("_convert_weight_to_int4pack")
def _convert_weight_to_int4pack(self: Tensor, innerKTiles: int) -> Tensor:
    """`self` has two codes in a byte, the first in the high nibble."""
    op = "_convert_weight_to_int4pack"
    _require(innerKTiles in (2, 4, 8), op, "innerKTiles to be 2, 4 or 8", innerKTiles)
    _require(self.dim() == 2 and self.dtype == torch.uint8, op, "a uint8 matrix", self)
    rows, length = self.shape[0], 2 * self.shape[1]
    fits = rows % 8 == 0 and length % (16 * innerKTiles) == 0
    _require(fits, op, f"sizes that are multiples of 8 and {8 * innerKTiles}", self)
    tiles = self.reshape(rows // 8, 8, length // (16 * innerKTiles), innerKTiles // 2, 4, 4)
    pairs = tiles.permute(0, 2, 1, 5, 3, 4)
    nibbles = torch.cat([pairs >> 4, pairs & 15], -1)
    words = (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous().view(torch.int32)
    return words.view(*words.shape[:2], 32, innerKTiles // 2)


@kernel("_weight_int4pack_mm")
def _weight_int4pack_mm(
    self: Tensor, mat2: Tensor, qGroupSize: int, qScaleAndZeros: Tensor
) -> Tensor:
    op, group, scales = "_weight_int4pack_mm", qGroupSize, qScaleAndZeros
    same_device(self, mat2, scales)
    _require(self.dim() == 2 and self.dtype in _FLOATS, op, "a matrix of floats", self)
    _require(group in (32, 64, 128, 256), op, "qGroupSize to be 32, 64, 128 or 256", group)
    count, length = self.shape
    is_packed = mat2.dtype == torch.int32 and mat2.shape[2:] in ((32, 1), (32, 2), (32, 4))
    is_packed = is_packed and mat2.shape[1] * mat2.shape[3] * 32 == length
    _require(is_packed, op, f"a weight of {length} columns from _convert_weight_to_int4pack", mat2)
    _require(length % group == 0, op, f"an input whose rows are a multiple of {group} long", self)
    wanted = [length // group, 8 * len(mat2), 2]
    fits = list(scales.shape) == wanted and scales.dtype in _FLOATS
    _require(fits, op, f"qScaleAndZeros to be floats of shape {wanted}", scales)
    # Whole words move into rows. Within each 32 codes, the input takes the weight's order.
    words = mat2.unflatten(2, (8, 4)).permute(0, 2, 1, 4, 3).contiguous()
    elements = words.view(torch.uint8).view(wanted[1], length // 2)
    x = self.reshape(count, length // 32, 4, 4, 2).permute(0, 1, 3, 4, 2).reshape(count, length)
    return _product(x, "int4", elements, group, scales.transpose(0, 1).flatten(1))


@kernel("_weight_int8pack_mm")
def _weight_int8pack_mm(self: Tensor, mat2: Tensor, scales: Tensor) -> Tensor:
    op = "_weight_int8pack_mm"
    same_device(self, mat2, scales)
    _require(self.dim() == 2 and self.dtype in _FLOATS, op, "a matrix of floats", self)
    length = self.shape[1]
    fits = mat2.dtype == torch.int8 and mat2.shape[1:] == (length,)
    _require(fits, op, f"an int8 weight of {length} columns", mat2)
    fits = scales.shape == mat2.shape[:1] and scales.dtype in _FLOATS
    _require(fits, op, f"scales to be {len(mat2)} floats", scales)
    with_offsets = torch.nn.functional.pad(scales[:, None], (0, 1))
    whole_row = max(-(-length // 32), 1) * 32
    return _product(self, "int8", mat2.contiguous().view(torch.uint8), whole_row, with_offsets)


def _product(x: Tensor, format: str, elements: Tensor, group: int, scales: Tensor) -> Tensor:
    out, words = x.new_empty(len(x), len(elements)), scales.float().contiguous().view(torch.int32)
    sizes = (len(elements), x.shape[1])
    weight = Scaled(FORMATS[format], sizes, 1, group, view_of(elements), view_of(words), None)
    scaled_matmul(view_of(out), view_of(x), weight, Epilogue(None), False)
    return out
