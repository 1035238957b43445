"""GGUF's formats and grouped integers: against the CPU reference, and the libraries that write them."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from custom_gate.suite import Case, Unit
from custom_gate.suites._scaled_oracles import is_expected_to_run

# Where a block of ggml's has its float16 factors.
_FACTORS = {"q8_0": [0], "q4_0": [0], "q5_0": [0], "q4_k": [0, 2], "q5_k": [0, 2], "q6_k": [208]}
_SHAPES = ((1, 256), (70, 768), (301, 1280))


def _quant() -> Any:
    return sys.modules.get("torch_custom.quant")


def units() -> Iterator[Unit]:
    if _quant() is None:  # no other device has these formats
        return
    for format in (*_FACTORS, "int4", "int8"):
        library, read = (
            ("gguf", _from_gguf)
            if format in _FACTORS
            else ("compressed_tensors", _from_compressed_tensors)
        )
        for name, cases in (("dequantize", _values), ("linear", _linear)):
            op, made = f"{name}.{format}.{library}", partial(cases, partial(read, format))
            in_ci = name == "dequantize" or format == "q4_k"
            yield Unit(
                op, None, "quantization", made, by_default=is_expected_to_run(op), in_ci=in_ci
            )
    for dtype in (torch.float32, torch.bfloat16):
        for op, pack in (("_weight_int4pack_mm", _int4pack), ("_weight_int8pack_mm", _int8pack)):
            yield Unit(
                op, dtype, "quantization", partial(pack, dtype), in_ci=dtype == torch.float32
            )


def _from_gguf(format: str, rows: int, length: int) -> tuple[Any, Tensor]:
    """Random blocks, as we load them and as the library decodes them."""
    gguf = import_module("gguf")
    kind = gguf.GGMLQuantizationType[format.upper()]
    block, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (rows * length // block, nbytes), dtype=torch.uint8)
    for place in _FACTORS[format]:
        blocks[:, place : place + 2] = (torch.randn(len(blocks), 1) / 8192).half().view(torch.uint8)
    stored = blocks.view(rows, -1).numpy()
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(Path(folder, "w.gguf"), "llama")
        writer.add_tensor("weight", stored, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        weight = _quant().load(Path(folder, "w.gguf"))["weight"]
    return weight, torch.from_numpy(gguf.dequantize(stored, kind))


def _from_compressed_tensors(format: str, rows: int, length: int) -> tuple[Any, Tensor]:
    library = import_module("compressed_tensors.quantization")
    options = {"num_bits": int(format[3:]), "group_size": 128, "symmetric": False}
    scheme = library.QuantizationScheme(targets=["Linear"], weights=options)
    values = torch.randn(rows, length) / 16
    ranges = values.unflatten(1, (-1, 128)).aminmax(dim=-1)
    scales, zeros = library.utils.calculate_qparams(*ranges, scheme.weights)
    state = {"weight": values, "weight_scale": scales.half().float(), "weight_zero_point": zeros}
    compressors = import_module("compressed_tensors.compressors").BaseCompressor
    compressor = compressors.get_value_from_registry("pack-quantized")
    stored = compressor.compress(state, scheme)
    described = {"quant_method": "compressed-tensors", "config_groups": {"": {"weights": options}}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"quantization_config": described}))
        import_module("safetensors.torch").save_file(stored, Path(folder, "model.safetensors"))
        weight = _quant().load(folder)["weight"]
    return weight, compressor.decompress(stored, scheme)["weight"]


def _values(read: Callable[[int, int], tuple[Any, Tensor]]) -> Iterator[Case]:
    def decoded(weight: Any, theirs: Tensor, like: Tensor) -> list[Tensor]:
        if like.is_cpu:
            return [theirs, theirs]
        return [weight.to(like.device).dequantize(), weight.dequantize().to(like.device)]

    for shape in _SHAPES:
        yield Case(partial(decoded, *read(*shape)), (torch.empty(0),), exact=True)


def _linear(read: Callable[[int, int], tuple[Any, Tensor]]) -> Iterator[Case]:
    def product(weight: Any, theirs: Tensor, x: Tensor) -> Tensor:
        return functional.linear(x, theirs.to(x.dtype) if x.is_cpu else weight.to(x.device))

    for shape in _SHAPES:
        function = partial(product, *read(*shape))
        for rows in (1, 7, 53):
            yield Case(function, (torch.randn(rows, shape[1]),))


def _int4pack(dtype: torch.dtype) -> Iterator[Case]:
    def product(x: Tensor, codes: Tensor, pairs: Tensor, group: int, tiles: int) -> Any:
        aten = torch.ops.aten
        if not x.is_cpu:
            packed = aten._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], tiles)
            return aten._weight_int4pack_mm(x, packed, group, pairs)
        if x.dtype == torch.float64:  # in which the gate measures the CPU's own error
            scales, zeros = pairs.repeat_interleave(group, 0).unbind(-1)
            return x @ ((codes.T.double() - 8) * scales + zeros)
        packed = aten._convert_weight_to_int4pack_for_cpu(codes.int(), tiles)
        return aten._weight_int4pack_mm_for_cpu(x.float(), packed, group, pairs.float()).to(x.dtype)

    for rows, group, tiles in ((1, 32, 2), (7, 64, 4), (53, 256, 8)):
        codes, pairs = torch.randint(16, (80, 768)).byte(), torch.randn(768 // group, 80, 2) / 64
        yield Case(
            product, (torch.randn(rows, 768).to(dtype), codes, pairs.to(dtype), group, tiles)
        )


def _int8pack(dtype: torch.dtype) -> Iterator[Case]:
    def product(x: Tensor, codes: Tensor, scales: Tensor) -> Any:
        if x.dtype == torch.float64:
            return x @ codes.T.double() * scales
        wide = torch.float32 if x.is_cpu else x.dtype
        return torch.ops.aten._weight_int8pack_mm(x.to(wide), codes, scales.to(wide)).to(x.dtype)

    for rows, length in ((1, 64), (7, 416), (53, 1024)):
        codes, scales = torch.randint(-128, 128, (70, length)).char(), torch.rand(70) / 512
        yield Case(product, (torch.randn(rows, length).to(dtype), codes, scales.to(dtype)))
