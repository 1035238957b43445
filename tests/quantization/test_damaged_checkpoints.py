"""Whatever is done to a checkpoint, it either opens or raises CheckpointError."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import damage
from torch_custom import quant

WHOLE = Path(__file__).with_name("data").joinpath("version-1.safetensors").read_bytes()
END = 8 + int.from_bytes(WHOLE[:8], "little")
HEADER = json.loads(WHOLE[8:END])
OURS = json.loads(HEADER["__metadata__"]["torch_custom.quant"])
FOREIGN_NAMES = [
    ("p_blocks", "p_scales"),
    ("weight", "weight_scale"),
    ("weight", "weight_scale_inv"),
    ("weight", "weight_scale", "weight_scale_2"),
    ("weight_packed", "weight_scale"),
    ("weight_packed", "weight_scale", "weight_global_scale"),
]


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + WHOLE[END:]


def with_description(ours):
    return with_header(HEADER | {"__metadata__": {"torch_custom.quant": json.dumps(ours)}})


def opens_or_is_refused(path):
    with suppress(quant.CheckpointError):
        for value in quant.load(path).values():
            if isinstance(value, quant.ScaledTensor):
                assert value.dequantize().shape == value.shape


@settings(max_examples=600)
@given(
    damage.documents(HEADER).map(with_header)
    | damage.documents(OURS).map(with_description)
    | damage.bytes_of(WHOLE)
)
def test_our_own_file(tmp_path, content):
    (tmp_path / "m.safetensors").write_bytes(content)
    opens_or_is_refused(tmp_path)


@settings(max_examples=150)
@given(damage.documents({"weight_map": dict.fromkeys(sorted(HEADER)[1:], "m.safetensors")}))
def test_an_index(tmp_path, index):
    (tmp_path / "m.safetensors").write_bytes(WHOLE)
    (tmp_path / "m.safetensors.index.json").write_text(json.dumps(index))
    opens_or_is_refused(tmp_path)


PARTS = st.builds(
    lambda shape, dtype: torch.ones(shape).to(dtype),
    st.lists(st.sampled_from([1, 2, 16, 24, 32, 0]), max_size=3),
    st.sampled_from([torch.uint8, torch.float8_e4m3fn, torch.float32, torch.int32, torch.cfloat]),
)


@settings(max_examples=600)
@given(st.sampled_from(FOREIGN_NAMES), st.tuples(PARTS, PARTS, PARTS))
def test_other_libraries_layouts(tmp_path, names, parts):
    save_file(dict(zip(names, parts, strict=False)), tmp_path / "m.safetensors")
    opens_or_is_refused(tmp_path)
    with suppress(quant.CheckpointError):
        quant.load_(torch.nn.Linear(32, 2, bias=False), tmp_path)
