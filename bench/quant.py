"""Block-scaled conversions against a copy and torchao, and packed layers against plain ones."""

import argparse
import copy
from functools import partial
from itertools import product

import torch
from torch import nn

import harness
from tables import SHARE, SPEED, TENTHS, TEXT, WHOLE, Table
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


def conversion_row(source, dtype, format, axis, rounds, with_torchao):
    x, target = source.to(dtype), torch.zeros_like(source)
    placed = x.to("custom")
    functions = [
        partial(target.copy_, source),
        partial(quant.quantize, placed, format, axis=axis),
        partial(checked(x, placed, format, axis).dequantize, dtype),
    ]
    copying, encode, decode = harness.alternate(functions, rounds)
    peer_ms = [None, None]
    if with_torchao and format in (*TORCHAO_ELEMENTS, "nvfp4"):
        peer_ms = [1e3 * time for time in harness.alternate(torchao_functions(x, format, axis), 3)]
    return 1e3 * copying, 1e3 * encode, copying / encode, peer_ms[0], 1e3 * decode, peer_ms[1]


def conversions(formats, rounds, with_torchao):
    source = torch.randn(SIZE, SIZE)
    columns = {"Format": TEXT, "Input": TEXT, "Axis": WHOLE, "CPU copy": TENTHS, "Quantize": TENTHS}
    columns |= {
        "Share": SHARE,
        "torchao quantize": WHOLE,
        "Dequantize": TENTHS,
        "torchao dequantize": WHOLE,
    }
    with Table("quantize", columns) as table:
        for format, dtype, axis in product(formats, (torch.float32, torch.bfloat16), (1, 0)):
            row = conversion_row(source, dtype, format, axis, rounds, with_torchao)
            table.add(format, harness.dtype_name(dtype), axis, *row)


@torch.inference_mode()
def layers(formats, row_counts, rounds):
    plain = nn.Sequential(*(nn.Linear(SIZE, SIZE, bias=False) for _ in range(LAYERS)))
    narrow = copy.deepcopy(plain).bfloat16()
    plain.to("custom")
    columns = {
        "Format": TEXT,
        "Rows": WHOLE,
        "Packed": TENTHS,
        "CPU bfloat16": TENTHS,
        "Speed": SPEED,
    }
    with Table("packed_layers", columns | {"Device float32": TENTHS}) as table:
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
                table.add(format, rows, 1e3 * ours, 1e3 * cpu, cpu / ours, 1e3 * dense)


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
    with readback.strict():
        if options.only != "layers":
            conversions(options.formats, options.rounds, not options.no_torchao)
        if options.only != "conversions":
            layers(options.formats, options.rows, options.rounds)


if __name__ == "__main__":
    main()
