"""Block-scaled conversions against a copy and torchao, and packed layers against plain ones."""

import argparse
import copy
from functools import partial

import torch
from torch import nn

import harness
from torch_custom import quant, readback

SIZE = 4096
LAYERS = 8
TORCHAO_ELEMENTS = {
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}


def torchao_functions(x, format, axis):
    """Its quantization and dequantization on the CPU. It takes only contiguous rows."""
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    def encode():
        rows = x.movedim(axis, -1).contiguous()
        if format == "nvfp4":
            scale = per_tensor_amax_to_scale(rows.abs().max())
            return NVFP4Tensor.to_nvfp4(rows, per_tensor_scale=scale)
        return MXTensor.to_mx(rows, TORCHAO_ELEMENTS[format], 32)

    return [encode, partial(encode().dequantize, x.dtype)]


def checked(x, placed, format, axis):
    scaled = quant.quantize(placed, format, axis=axis)
    corner = (slice(128), slice(128))
    wanted = quant.quantize(x[corner], format, axis=axis, tensor_scale=scaled.tensor_scale)
    if not torch.equal(scaled[corner].elements.cpu(), wanted.elements):
        raise SystemExit(f"{format} disagrees with the reference")
    return scaled


def conversions(formats, rounds, with_torchao):
    source, target = torch.randn(SIZE, SIZE), torch.zeros(SIZE, SIZE)
    print(
        f"\n{SIZE} x {SIZE}, in ms. The share is of the speed of a CPU copy of the float32 input.\n"
    )
    print("| Format | Input | Axis | Copy | Quantize | Share | torchao | Dequantize | torchao |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for format in formats:
        for dtype in (torch.float32, torch.bfloat16):
            x = source.to(dtype)
            placed = x.to("custom")
            for axis in (1, 0):
                scaled = checked(x, placed, format, axis)
                functions = [
                    partial(target.copy_, source),
                    partial(quant.quantize, placed, format, axis=axis),
                    partial(scaled.dequantize, dtype),
                ]
                copying, encode, decode = harness.alternate(functions, rounds)
                theirs = ["", ""]
                if with_torchao and format in (*TORCHAO_ELEMENTS, "nvfp4"):
                    times = harness.alternate(torchao_functions(x, format, axis), 3)
                    theirs = [f"{time * 1e3:.0f}" for time in times]
                print(
                    f"| {format} | {str(dtype)[6:]} | {axis} | {copying * 1e3:.1f} | {encode * 1e3:.1f} "
                    f"| {copying / encode:.2f} | {theirs[0]} | {decode * 1e3:.1f} | {theirs[1]} |"
                )


@torch.inference_mode()
def layers(formats, row_counts, rounds):
    plain = nn.Sequential(*(nn.Linear(SIZE, SIZE, bias=False) for _ in range(LAYERS)))
    narrow = copy.deepcopy(plain).bfloat16()
    plain.to("custom")
    print(f"\n{LAYERS} layers of {SIZE} x {SIZE}, in ms.\n")
    print("| Format | Rows | Packed | CPU bfloat16 | Speed-up | Device float32 | Speed-up |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for format in formats:
        packed = quant.quantize_(copy.deepcopy(plain), format)
        for rows in row_counts:
            x = torch.randn(rows, SIZE)
            placed = x.to("custom")
            wanted = x @ packed[0].weight.dequantize().cpu().T
            torch.testing.assert_close(packed[0](placed).cpu(), wanted, rtol=1e-4, atol=1e-4)
            functions = [
                partial(packed, placed),
                partial(narrow, x.bfloat16()),
                partial(plain, placed),
            ]
            ours, cpu, dense = harness.alternate(
                functions, rounds if rows < 64 else max(rounds // 3, 1)
            )
            print(
                f"| {format} | {rows} | {ours * 1e3:.1f} | {cpu * 1e3:.1f} | {cpu / ours:.2f}x "
                f"| {dense * 1e3:.1f} | {dense / ours:.2f}x |"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    common = ["mxfp4", "mxfp8_e4m3", "nvfp4", "hif4"]
    parser.add_argument("--formats", nargs="+", choices=quant.FORMATS, default=common)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 256])
    parser.add_argument("--only", choices=["conversions", "layers"])
    parser.add_argument("--no-torchao", action="store_true")
    options = parser.parse_args()
    harness.restart_with_warm_malloc()
    print(harness.machine())
    with readback.strict():
        if options.only != "layers":
            conversions(options.formats, options.rounds, not options.no_torchao)
        if options.only != "conversions":
            layers(options.formats, options.rows, options.rounds)


if __name__ == "__main__":
    main()
