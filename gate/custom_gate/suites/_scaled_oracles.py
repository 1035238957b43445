"""Other libraries' bytes for the block-scaled formats, on the inputs for which each is sound.

A library that is not installed raises ImportError here, which leaves its units unverified.
"""

import os
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Answer(NamedTuple):
    x: Tensor
    options: dict[str, Any]
    elements: Tensor
    block_scales: Tensor


class _Element(NamedTuple):
    bits: int
    largest: float
    ml_dtypes: str | None
    torchao: Any
    gfloat: str


ELEMENTS = {
    "mxfp8_e4m3": _Element(8, 448, "float8_e4m3fn", torch.float8_e4m3fn, "mxfp8_e4m3"),
    "mxfp8_e5m2": _Element(8, 57344, "float8_e5m2", torch.float8_e5m2, "mxfp8_e5m2"),
    "mxfp6_e2m3": _Element(6, 7.5, "float6_e2m3fn", "fp6_e2m3", "mxfp6_e2m3"),
    "mxfp6_e3m2": _Element(6, 28, "float6_e3m2fn", "fp6_e3m2", "mxfp6_e3m2"),
    "mxfp4": _Element(4, 6, "float4_e2m1fn", torch.float4_e2m1fn_x2, "mxfp4_e2m1"),
    "mxint8": _Element(8, 127 / 64, None, None, "mxint8"),
}
# Its name for each format, and our rule that gives its scales.
COMPRESSED_TENSORS = {
    "nvfp4": ("NVFP4A16", "floor"),
    "mxfp4": ("MXFP4A16", "even"),
    "mxfp6_e2m3": ("MXFP6A16", "even"),
    "mxfp8_e4m3": ("MXFP8A16", "rceil"),
}
_GFLOAT_MODES = {
    "rint": "TiesToEven",
    "round": "TiesToAway",
    "floor": "TowardNegative",
    "truncate": "TowardZero",
}


def every_value(dtype: torch.dtype) -> Tensor:
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def under_unit_scales(values: Tensor, largest: float) -> Tensor:
    """Rows of 32 that start with the format's largest value, so that nothing is rescaled."""
    values = values[~values.isnan()].clamp(-largest, largest)
    rows = torch.cat([values, values.new_zeros(-len(values) % 31)]).view(-1, 31)
    return torch.cat([rows.new_full((len(rows), 1), largest), rows], 1)


def _stored(codes: Tensor, format: str) -> Tensor:
    return codes[:, 0::2] | codes[:, 1::2] << 4 if ELEMENTS[format].bits == 4 else codes


def _spread(rows: int, octaves: int) -> Tensor:
    return torch.randn(rows, 32) * torch.randint(-octaves, octaves, (rows, 1)).float().exp2()


def from_ml_dtypes(format: str) -> Iterator[Answer]:
    """Element codes only, rounded to even and clamped first."""
    element = ELEMENTS[format]
    narrow = getattr(import_module("ml_dtypes"), str(element.ml_dtypes))
    for dtype in (torch.bfloat16, torch.float16):
        x = under_unit_scales(every_value(dtype), element.largest)
        codes = torch.from_numpy(x.float().numpy().astype(narrow).view("uint8"))
        yield Answer(x, {}, _stored(codes, format), codes.new_full((len(x), 1), 127))


def from_gfloat(format: str) -> Iterator[Answer]:
    """The floor scale in every rounding, with tiny and short blocks. It is slow."""
    gfloat = import_module("gfloat")
    info = getattr(import_module("gfloat.formats"), f"format_info_{ELEMENTS[format].gfloat}")
    ties = (torch.randint(-64, 65, (12, 32)) / 16).float()
    tiny = torch.randn(4, 32) * 2.0**-130
    for rounding, mode in _GFLOAT_MODES.items():
        for x in (torch.cat([_spread(16, 100), ties, tiny]), _spread(4, 10)[:, :10]):
            rows = []
            for block in x.double().numpy():
                scale = gfloat.compute_scale_amax(info.etype.emax, block)
                coded = gfloat.encode_block(info, scale, block / scale, gfloat.RoundMode[mode])
                rows.append(list(coded))
            both = torch.tensor(rows, dtype=torch.uint8)
            yield Answer(x, {"rounding": rounding}, _stored(both[:, 1:], format), both[:, :1])


def from_torchao(format: str) -> Iterator[Answer]:
    """Not tiny or non-finite blocks, nor rceil on float32, whose logarithm is inexact."""
    to_mx = import_module("torchao.prototype.mx_formats.mx_tensor").to_mx
    modes = import_module("torchao.prototype.mx_formats.config").ScaleCalculationMode
    ordered = every_value(torch.bfloat16).view(-1, 32)
    largest = ordered.float().abs().amax(1)
    ordinary = ordered[(largest > 2.0**-100) & (largest < 2.0**120)]
    rules = {name: name.upper() for name in ("floor", "rceil", "ceil", "even")}
    if format == "mxfp4":
        rules["dynamic_range"] = "RCEIL"
    for x in (ordinary, _spread(512, 90).bfloat16(), _spread(512, 90)):
        for scale, mode in rules.items():
            if mode != "RCEIL" or x.dtype == torch.bfloat16:
                scales, codes = to_mx(x, ELEMENTS[format].torchao, 32, modes[mode])
                yield Answer(x, {"scale": scale}, codes.view(torch.uint8), scales.view(torch.uint8))


def nvfp4_from_torchao(format: str) -> Iterator[Answer]:
    """Its order of operations is not ours, but the two differ only at ties and tiny scales."""
    library = import_module("torchao.prototype.mx_formats.nvfp4_tensor")
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    scales, codes = library.nvfp4_quantize(x, 16, library.per_tensor_amax_to_scale(x.abs().max()))
    yield Answer(x, {}, codes.view(torch.uint8), scales.view(torch.uint8))


def from_compressed_tensors(format: str) -> Iterator[Answer]:
    """Its own compressor, on ordinary float32 values."""
    preset, scale = COMPRESSED_TENSORS[format]
    library = import_module("compressed_tensors.quantization")
    utilities = import_module("compressed_tensors.quantization.utils")
    scheme = library.preset_name_to_scheme(preset, ["Linear"])
    x = _spread(256, 2 if format == "nvfp4" else 20)
    whole = utilities.generate_gparam(*x.aminmax()) if format == "nvfp4" else None
    ranges = x.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=-1)
    scales, _ = utilities.calculate_qparams(*ranges, scheme.weights, whole)
    state = {"weight": x, "weight_scale": scales} | (
        {"weight_global_scale": whole} if whole else {}
    )
    compressors = import_module("compressed_tensors.compressors")
    name = "mxfp8-quantized" if format == "mxfp8_e4m3" else f"{format[:5]}-pack-quantized"
    stored = compressors.BaseCompressor.get_value_from_registry(name).compress(state, scheme)
    codes = stored.get("weight_packed", stored.get("weight")).view(torch.uint8)
    if format == "mxfp6_e2m3":  # four codes in every three bytes
        words = (codes.view(len(x), -1, 3).int() << torch.tensor([0, 8, 16])).sum(-1, keepdim=True)
        codes = (words >> torch.tensor([0, 6, 12, 18]) & 63).flatten(1).byte()
    yield Answer(x, {"scale": scale}, codes, stored["weight_scale"].view(torch.uint8))


def from_gguf(format: str) -> Iterator[Answer]:
    """Not values that round to -0, for which it writes +0, nor ties, which it takes towards zero."""
    gguf = import_module("gguf")
    x = _spread(256, 20)
    x = x.where(x.abs() > x.abs().amax(1, keepdim=True) / 15, x.abs())
    blocks = torch.from_numpy(gguf.quantize(x.numpy(), gguf.GGMLQuantizationType.MXFP4))
    codes = torch.cat([blocks[:, 1:] & 15, blocks[:, 1:] >> 4], 1)
    yield Answer(x, {}, _stored(codes, format), blocks[:, :1])


def swizzled_by_torchao(scales: Tensor) -> Tensor:
    swizzled: Tensor = import_module("torchao.prototype.mx_formats.utils").to_blocked(scales)
    return swizzled.flatten()


def is_expected_to_run(op: str) -> bool:
    """A unit that is named after a library needs it. CI must have them all."""
    library = op.rpartition(".")[2]
    needs_one = library in ("compressed_tensors", "gfloat", "gguf", "ml_dtypes", "torchao")
    return not needs_one or bool(os.environ.get("CI") or find_spec(library))
