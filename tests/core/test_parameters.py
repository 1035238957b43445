import re
from pathlib import Path

import pytest

import custom_backend
from custom_backend.kernels.core import library
from custom_backend.kernels.core.parameters import block
from custom_backend.runtime import devices

FOLDER = Path(custom_backend.__file__).with_name("kernels")
SIZES = {"OPERANDS": 3, "RANK": 4, "TENSORS": 2, "DOTS": 8, "RUNS": 2, "Value": "float"}


def declared_blocks():
    launchers = "".join(path.read_text() for path in FOLDER.glob("*/*.py"))
    return sorted(set(re.findall(r'block\(\s*"([\w/]+\.cl)", "(\w+)"', launchers)))


@pytest.mark.runtime
def test_the_compiler_lays_out_every_block_as_the_host_does():
    device, blocks = devices.get(0), declared_blocks()
    assert len(blocks) > 20
    source = "".join(f"#define {name} {value}\n" for name, value in SIZES.items())
    expected, functions = [], []
    for file, name in blocks:
        text, layout = library.with_includes(file, set()), block(file, name, **SIZES)
        structs = {
            struct: whole
            for whole, struct in re.findall(r"(typedef struct \{[^{}]*\} (\w+);)", text)
        }
        inner = [struct for struct in structs if re.search(rf"\b{struct} \w", structs[name])]
        lines = [*(structs[struct] for struct in inner), structs[name], f"{name} one;"]
        lines += [f"*out++ = (char *)&one.{field} - (char *)&one;" for field in layout.spans]
        functions.append("{\n" + "\n".join(lines) + "\n*out++ = sizeof one; }")
        expected += [*(span.start for span in layout.spans.values()), layout.size]
    source += "kernel void k(global long *out) { if (get_global_id(0)) return;\n"
    out, host = device.allocate(8 * len(expected)), bytearray(8 * len(expected))
    device.launch(device.build(source + "\n".join(functions) + "}", "k"), 1, out)
    device.download(memoryview(host), out, 0, "explicit")
    assert memoryview(host).cast("q").tolist() == expected


def test_a_field_that_one_side_lacks_is_named():
    stream = block("random/philox.cl", "PhiloxState")
    assert stream.unpack(stream.pack(offset=2, seed=1)) == {"seed": 1, "offset": 2}
    with pytest.raises(TypeError, match="offset"):
        stream.pack(seed=1)
    with pytest.raises(TypeError, match="step"):
        stream.pack(seed=1, offset=2, step=3)
    with pytest.raises(TypeError, match=r"Layouts\.a takes 32 bytes"):
        block("matmul/grouped_strided.cl", "Layouts").pack(a=bytes(24), b=bytes(32), out=bytes(32))
