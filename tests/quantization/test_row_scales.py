"""nvfp4 with a tensor scale for each row, which is how experts with scales of their own are held."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from agreement import agree, assert_same, noise
from torch_custom import grouped, quant

ROWS = [
    quant.quantize(row * 2.0 ** (number % 5), "nvfp4")
    for number, row in enumerate(noise((18, 45), torch.float32) / 16)
]
PLAIN = torch.stack([row.dequantize() for row in ROWS]).view(2, 9, 45)
PACKED = quant.ScaledTensor(
    torch.stack([row.elements for row in ROWS]).view(2, 9, -1),
    torch.stack([row.block_scales for row in ROWS]).view(2, 9, -1),
    "nvfp4",
    tensor_scale=torch.stack([row.tensor_scale for row in ROWS]).view(2, 9, 1),
    shape=PLAIN.shape,
)


@pytest.mark.parametrize("device", ["cpu", "custom"])
def test_decoding_slicing_and_pickling(device):
    packed = pickle.loads(pickle.dumps(PACKED.to(device)))
    assert_same(packed.dequantize(), PLAIN)
    assert_same(packed[1, 2::3, 16:].dequantize(torch.bfloat16), PLAIN[1, 2::3, 16:].bfloat16())
    ids = torch.tensor([8, 0, 3])
    assert_same(functional.embedding(ids.to(device), packed[1]), PLAIN[1][ids])


@pytest.mark.kernels
def test_matmuls_and_gradients():
    def function(x, ends):
        w = PLAIN if x.is_cpu else PACKED.to(x.device)
        y = grouped.matmul_nt(x.requires_grad_(), w, ends)
        return y, *torch.autograd.grad(y, x, y), functional.linear(x[:2], w[1])

    ends = torch.tensor([30, 32], dtype=torch.int32)  # a tile, and few rows
    agree(function, noise((32, 45), torch.float32), ends, rtol=1e-4, atol=1e-3)


def test_scales_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"floats that expand to \[2, 9, 1\]"):
        quant.ScaledTensor(PACKED.elements, PACKED.block_scales, "nvfp4", tensor_scale=PLAIN[0, 0])
    with pytest.raises(ValueError, match="NumKong has one tensor scale"):
        PACKED.to_numkong()


def test_version_3():
    stored = quant.load(Path(__file__).with_name("data") / "version-3.safetensors")
    assert stored["w"].dequantize().tolist() == [[3, -1.5], [12, -6]]
