"""Block-scaled formats, byte for byte: against the reference, worked examples and other libraries."""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from custom_gate.suite import Case, Unit
from custom_gate.suites import _scaled_oracles as oracles
from custom_gate.suites._scaled_examples import EXAMPLES, Example

_FAMILY = "quantization"
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_IN_CI = (
    ("mxfp4", torch.float32),
    ("mxfp8_e4m3", torch.bfloat16),
    ("mxint8", torch.float16),
    ("nvfp4", torch.float32),
    ("hif4", torch.float32),
)


def _quant() -> Any:
    """Loaded only for our own device. No other has these ops, so for them there are no units."""
    return sys.modules.get("torch_custom.quant")


def units() -> Iterator[Unit]:
    if _quant() is None:
        return

    def unit(
        op: str, dtype: torch.dtype | None, cases: Any, *arguments: Any, in_ci: bool = True
    ) -> Unit:
        made = partial(cases, *arguments)
        return Unit(
            op, dtype, _FAMILY, made, by_default=oracles.is_expected_to_run(op), in_ci=in_ci
        )

    for format in _quant().FORMATS:
        for dtype in _DTYPES:
            in_ci = (format, dtype) in _IN_CI
            yield unit(f"quantize.{format}", dtype, _values, format, dtype, in_ci=in_ci)
            yield unit(f"dequantize.{format}", dtype, _codes, format, dtype, in_ci=in_ci)
            in_ci = (format, dtype) == _IN_CI[0]
            yield unit(f"quantize.{format}.layouts", dtype, _layouts, format, dtype, in_ci=in_ci)
        yield unit(f"quantize.{format}.examples", None, _examples, format)
    for format, element in oracles.ELEMENTS.items():
        for name, known, oracle in (
            ("gfloat", element.gfloat, oracles.from_gfloat),
            ("ml_dtypes", element.ml_dtypes, oracles.from_ml_dtypes),
            ("torchao", element.torchao, oracles.from_torchao),
        ):
            if known:
                in_ci = format in ("mxfp4", "mxfp8_e4m3")
                yield unit(f"quantize.{format}.{name}", None, _answers, oracle, format, in_ci=in_ci)
    yield unit("quantize.nvfp4.torchao", None, _answers, oracles.nvfp4_from_torchao, "nvfp4")
    for format in oracles.COMPRESSED_TENSORS:
        oracle = oracles.from_compressed_tensors
        yield unit(f"quantize.{format}.compressed_tensors", None, _answers, oracle, format)
    yield unit("quantize.mxfp4.gguf", None, _answers, oracles.from_gguf, "mxfp4")
    yield unit("ScaledTensor.examples", None, _layout_examples)
    yield unit("ScaledTensor.scales_as.torchao", None, _swizzles)


def _parts(format: str, options: dict[str, Any], x: Tensor) -> list[Tensor]:
    scaled = _quant().quantize(x, format, **options)
    whole = [] if scaled.tensor_scale is None else [scaled.tensor_scale]
    return [scaled.elements, scaled.block_scales, *whole]


def _known(function: Callable[..., Any], arguments: tuple[Any, ...], answer: Any) -> Case:
    """The device is compared with `answer`, in place of the CPU's own result."""
    return Case(
        lambda *placed: answer if placed[0].is_cpu else function(*placed), arguments, exact=True
    )


def _recipes(format: str) -> Iterator[dict[str, Any]]:
    yield {}
    if format == "nvfp4":
        yield from ({"tensor_scale": given} for given in (1.0, 0.37, 2.0**-140, 1e30))
    if not format.startswith("mx"):
        return
    yield from ({"rounding": mode} for mode in ("round", "floor", "truncate"))
    yield from ({"scale": "ceil"}, {"scale": "rceil"}, {"scale": "rceil", "lower_bound": 1e-12})
    if format != "mxint8":
        yield {"scale": "even"}
    if format == "mxfp4":
        yield from ({"scale": "dynamic_range", "target_max": top} for top in (6, 7, 9.3, 12))


def _boundaries(octaves: range) -> Tensor:
    """Every number of 8 significant bits, so each code and tie, and the float32 on either side."""
    grid = torch.arange(octaves.start + 127 << 7, octaves.stop + 127 << 7).int() << 16
    bits = (grid[:, None] + torch.tensor([-1, 0, 1]).int()).flatten().clamp_min(0)
    return torch.cat([bits.view(torch.float32), -bits.view(torch.float32)])


def _values(format: str, dtype: torch.dtype) -> Iterator[Case]:
    element = oracles.ELEMENTS.get(format, oracles.ELEMENTS["mxfp4"])
    largest = {"mxfp4_e1m2": 1.75, "hif4": 7}.get(format, element.largest)
    if dtype == torch.float32:
        values = _boundaries(range(-19, 17))
        octaves = [range(-127, -109), range(-1, 2), range(126, 129)]
        maxima = torch.cat([_boundaries(part).abs().unique() for part in octaves])
    else:
        values = oracles.every_value(dtype)
        maxima = values[2**15 :: 7]
    inputs = [
        values.view(-1, 64),
        values[torch.randperm(len(values))].view(-1, 64),
        oracles.under_unit_scales(values, largest),
        maxima[:, None] * torch.tensor([1, -0.3], dtype=dtype),  # each sets a short block's scale
        values[values.isfinite()][::3],  # which keeps a computed tensor scale finite
    ]
    for options in _recipes(format):
        for x in inputs:
            yield Case(partial(_parts, format, options), (x,), exact=True)


def _layouts(format: str, dtype: torch.dtype) -> Iterator[Case]:
    def noise(*shape: int) -> Tensor:
        return (torch.randn(shape) * torch.randint(-6, 6, shape).float().exp2()).to(dtype)

    def with_values(x: Tensor, **options: Any) -> list[Tensor]:
        scaled = _quant().quantize(x, format, **options)
        return [*_parts(format, options, x), scaled.dequantize(dtype)]

    special = noise(70, 70)
    special[3], special[:, 3], special[40, 40], special[69, 1] = 0, -0.0, math.inf, math.nan
    inputs = [
        noise(1),
        noise(2, 2081),
        noise(3, 64, 1),
        noise(67, 4, 6),
        noise(2, 3, 35, 5).permute(1, 3, 0, 2),
        noise(9, 200)[1::2, 3::3],
        noise(1, 33).expand(65, 33),
        special,
        noise(2, 131, 259).mT,
        noise(96, 1056),
        noise(0, 5),
    ]
    for x in inputs:
        for axis in range(x.dim()):
            yield Case(partial(with_values, axis=axis), (x,), exact=True)
    for block in (64, 96, 1024) if format.startswith("mx") else ():
        for axis, shape in enumerate([(1100, 19), (3, 2100)]):
            function = partial(with_values, axis=axis, block_size=block)
            yield Case(function, (noise(*shape),), exact=True)


def _codes(format: str, dtype: torch.dtype) -> Iterator[Case]:
    """Every byte of elements under every scale byte."""

    def decoded(elements: Tensor, scales: Tensor, axis: int) -> Tensor:
        whole = 0.37 if format == "nvfp4" else None
        scaled = _quant().ScaledTensor(elements, scales, format, tensor_scale=whole, axis=axis)
        return scaled.dequantize(dtype)

    elements = (torch.arange(256) % (64 if "fp6" in format else 256)).byte().expand(256, 256)
    for axis in (0, 1):
        like = _quant().quantize(
            torch.zeros(256, 256 if "fp6" in format or "8" in format else 512), format, axis=axis
        )
        scales = torch.arange(256).roll(1).repeat_interleave(like.block_scales.numel() // 256)
        if format == "hif4":
            scales = scales | torch.randint(1 << 24, scales.shape) << 8
        scales = (scales % 128 if format == "nvfp4" else scales).to(like.block_scales.dtype)
        yield Case(decoded, (elements, scales.view(like.block_scales.shape), axis), exact=True)


def _answers(oracle: Callable[[str], Iterator[oracles.Answer]], format: str) -> Iterator[Case]:
    for x, options, *answer in oracle(format):
        yield _known(lambda x, options=options: _parts(format, options, x)[:2], (x,), answer)


def _bytes(text: str) -> Tensor:
    return torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8)


def _examples(format: str) -> Iterator[Case]:
    return (_example(example) for example in EXAMPLES if example.format == format)


def _example(example: Example) -> Case:
    x = torch.zeros(example.length)
    x[list(example.values)] = torch.tensor(list(example.values.values()), dtype=torch.float32)
    answer = [_bytes(example.scales)]
    if example.tensor_scale:
        answer.append(_bytes(example.tensor_scale).flip(0))
    if example.elements is not None:
        is_packed = "fp4" in example.format or example.format == "hif4"
        answer.append(torch.zeros(example.length >> is_packed, dtype=torch.uint8))
        for offset, text in example.elements.items():
            answer[-1][offset : offset + len(_bytes(text))] = _bytes(text)

    def encoded(x: Tensor) -> list[Tensor]:
        elements, *scales = _parts(example.format, example.options, x)
        return [part.reshape(-1).view(torch.uint8) for part in (*scales, elements)][: len(answer)]

    return _known(encoded, (x,), answer)


def _layout_examples() -> Iterator[Case]:
    quantize, scaled = _quant().quantize, _quant().ScaledTensor

    def block(*values: float, length: int = 32) -> Tensor:
        return torch.tensor([*values] + [0.0] * (length - len(values)))

    def numkong(x: Tensor, format: str) -> list[Tensor]:
        elements, scales, _ = quantize(x, format).to_numkong()
        return [scales, elements[:4]]

    ties = block(6, 0.25, 0.75, 1.25, -1.75, 2.5, -3.5, 5)
    yield _known(numkong, (ties, "mxfp4"), [_bytes("7F"), _bytes("70 22 C4 E6")])
    integers = block(-127 / 64, 1, 0.5078125, -0.0234375)
    yield _known(numkong, (integers, "mxint8"), [_bytes("79"), _bytes("81 40 20 FE")])

    def ascend(x: Tensor, axis: int) -> Tensor:
        return quantize(x, "mxfp4", axis=axis).scales_as("ascend")

    ragged = torch.zeros(70, 2)
    ragged[::32] = torch.tensor([[4.0, 8], [16, 32], [64, 128]])
    yield _known(ascend, (ragged, 0), _bytes("7F 81 80 82 83 00 84 00").view(2, 2, 2))
    yield _known(ascend, (ragged.T, 1), _bytes("7F 81 83 00 80 82 84 00").view(2, 2, 2))
    yield _known(
        lambda x: quantize(x, "mxfp4", axis=0).elements[::32, 0], (ragged,), _bytes("666666")
    )

    scales, swizzled = torch.zeros(130, 5, dtype=torch.uint8), torch.zeros(2048, dtype=torch.uint8)
    marks = torch.arange(1, 8, dtype=torch.uint8)
    scales[[0, 1, 32, 127, 0, 128, 129], [1, 0, 0, 3, 4, 0, 4]] = marks
    swizzled[[1, 16, 4, 511, 512, 1024, 1552]] = marks
    yield _known(_in_cublas_layout, (scales,), swizzled)

    yield _known(
        lambda *parts: scaled(*parts, "mxfp4").dequantize(),
        (_bytes("A7 31"), _bytes("7D")),
        torch.tensor([1.5, -0.25, 0.125, 0.375]),
    )
    sparse = block(10, -3, length=64).index_fill(0, torch.tensor(63), 4)
    decoded = block(10.5, -3, length=64).index_fill(0, torch.tensor(63), 3.75)
    yield _known(lambda x: quantize(x, "hif4").dequantize(), (sparse,), decoded)


def _in_cublas_layout(scales: Tensor) -> Tensor:
    elements = scales.new_zeros(len(scales), scales.shape[1] * 32)
    return _quant().ScaledTensor(elements, scales, "mxint8").scales_as("cublas").flatten()


def _swizzles() -> Iterator[Case]:
    for shape in ((1, 1), (128, 4), (130, 5), (300, 17)):
        scales = torch.randint(256, shape, dtype=torch.uint8)
        yield _known(_in_cublas_layout, (scales,), oracles.swizzled_by_torchao(scales))
