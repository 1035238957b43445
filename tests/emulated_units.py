"""Gives the device a vendor's matrix units, in software.

A form of matrix_units.cl loads and stores its fragments as it would on the real device, and only its
instruction is replaced. The lanes pool their registers in local memory, and each then looks up
what it needs by the vendor's own tables, which share no code with the form:

- NVIDIA: the PTX ISA, "Matrix Fragments for mma.m16n8k16 with floating point type"
- AMD: the element-to-register mappings that its Matrix Instruction Calculator prints
- Intel: the specification of cl_intel_subgroup_matrix_multiply_accumulate
"""

import re
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import pyopencl as cl
import pytest

from custom_backend.kernels.core import library
from custom_backend.kernels.matmul import dots
from custom_backend.runtime import devices, probe
from schedules import gpu_schedule
from torch_custom._shim import library as shim


class Unit(NamedTuple):
    """An operand is a function from a lane and one of its elements to a row and a column."""

    lanes: int
    a: tuple  # its elements in each lane, and that function
    b: tuple
    d: tuple
    instructions: dict  # for each dtype


def _mma_a(lane, i):
    group, thread = divmod(lane, 4)
    return group + (0 if i < 2 or 4 <= i < 6 else 8), thread * 2 + (i & 1) + (8 if i >= 4 else 0)


def _mma_b(lane, i):
    group, thread = divmod(lane, 4)
    return thread * 2 + (i & 1) + (8 if i >= 2 else 0), group


def _mma_d(lane, i):
    group, thread = divmod(lane, 4)
    return group + (8 if i >= 2 else 0), thread * 2 + (i & 1)


def _xmx(lanes):
    each = 16 // lanes  # elements of every row of A in a lane
    names = {dtype: f"intel_sub_group_{dtype}_{dtype}_matrix_mad_k16" for dtype in ("f16", "bf16")}
    return Unit(
        lanes,
        (8 * each, lambda lane, i: (i // each, lane * each + i % each)),
        (16, lambda lane, i: (i, lane)),
        (8, lambda lane, i: (i, lane)),
        names,
    )


_AMD = "__builtin_amdgcn_"
UNITS = {
    "mma": Unit(32, (8, _mma_a), (4, _mma_b), (4, _mma_d), {}),
    "mfma": Unit(
        64,
        (4, lambda lane, i: (lane % 16, 4 * (lane // 16) + i)),
        (4, lambda lane, i: (4 * (lane // 16) + i, lane % 16)),
        (4, lambda lane, i: (4 * (lane // 16) + i, lane % 16)),
        {"f16": f"{_AMD}mfma_f32_16x16x16f16", "bf16": f"{_AMD}mfma_f32_16x16x16bf16_1k"},
    ),
    "wmma": Unit(
        32,
        (16, lambda lane, i: (lane % 16, i)),
        (16, lambda lane, i: (i, lane % 16)),
        (8, lambda lane, i: (2 * i + lane // 16, lane % 16)),
        {dtype: f"{_AMD}wmma_f32_16x16x16_{dtype}_w32" for dtype in ("f16", "bf16")},
    ),
    "xmx8": _xmx(8),
    "xmx16": _xmx(16),
}

_INSTRUCTION = """
#define A_WORDS {a_words}
#define B_WORDS {b_words}
#define POOL_WORDS (GROUP * (A_WORDS + B_WORDS))
constant short a_places[] = {{{a_places}}}, b_places[] = {{{b_places}}};
constant uchar d_rows[] = {{{d_rows}}}, d_columns[] = {{{d_columns}}};

INLINE float element_at(local const uint *wave, int place, const bool is_bfloat16) {{
  const ushort bits = wave[place / 2] >> place % 2 * 16;
  return is_bfloat16 ? as_float((uint)bits << 16) : from_half(bits);
}}

INLINE float{accs} emulated(local uint *pool, const bool is_bfloat16, uint{a_words} a, uint{b_words} b,
                            float{accs} c) {{
  const int me = get_local_id(0), lane = me % {lanes};
  local const uint *wave = pool + (me - lane) * (A_WORDS + B_WORDS);
  float d[{accs}];
  vstore{accs}(c, 0, d);
  vstore{a_words}(a, 0, pool + me * (A_WORDS + B_WORDS));
  vstore{b_words}(b, 0, pool + me * (A_WORDS + B_WORDS) + A_WORDS);
  barrier(CLK_LOCAL_MEM_FENCE);
  _Pragma("nounroll") for (int step = 0; step < {accs} * 16; step++) {{
    const int i = step / 16, k = step % 16, at = lane * {accs} + i;
    d[i] += element_at(wave, a_places[d_rows[at] * 16 + k], is_bfloat16) *
            element_at(wave, b_places[d_columns[at] * 16 + k], is_bfloat16);
  }}
  barrier(CLK_LOCAL_MEM_FENCE);
  return vload{accs}(0, d);
}}
#define EMULATED(is_bfloat16, a, b, c) \\
  emulated(pool, is_bfloat16, as_uint{a_words}(a), as_uint{b_words}(b), c)
#define get_sub_group_local_id() (get_local_id(0) % {lanes})
#define get_sub_group_id() (get_local_id(0) / {lanes})
"""


def _instruction(unit):
    (in_a, a), (in_b, b), (accs, d) = unit.a, unit.b, unit.d
    lanes, both = range(unit.lanes), in_a + in_b
    # Where lanes hold copies, A is read from the last and B from the first.
    of_a = {a(lane, i): lane * both + i for lane in lanes for i in range(in_a)}
    of_b = {b(lane, i)[::-1]: lane * both + in_a + i for lane in lanes[::-1] for i in range(in_b)}
    rows, columns = zip(*(d(lane, i) for lane in lanes for i in range(accs)), strict=True)
    tables = {"d_rows": rows, "d_columns": columns}
    tables |= {"a_places": map(of_a.get, sorted(of_a)), "b_places": map(of_b.get, sorted(of_b))}
    text = _INSTRUCTION.format(
        lanes=unit.lanes, accs=accs, a_words=in_a // 2, b_words=in_b // 2,
        **{name: ", ".join(map(str, values)) for name, values in tables.items()},
    )  # fmt: skip
    for dtype, name in unit.instructions.items():
        modifiers = ", cbsz, abid, blgp" if "mfma" in name else ""
        text += f"#define {name}(a, b, c{modifiers}) EMULATED({int(dtype == 'bf16')}, a, b, c)\n"
    return text


def _as_call(assembly):
    """The statement that an inline `mma` stands for, whose operands are d, a, b and c."""
    operands = re.findall(r'"[+=]?[fr]"\(([^)]*)\)', assembly[0])
    d, a, b, c = (
        [operands[int(number)] for number in re.findall(r"%(\d+)", group)]
        for group in re.findall(r"\{([^}]*)\}", assembly[0])
    )
    a, b, c = (", ".join(registers) for registers in (a, b, c))
    call = f"emulated(pool, MMA_TYPES[4] == 'b', (uint4)({a}), (uint2)({b}), (float4)({c}))"
    return f"const float4 d = {call};" + "".join(f"{to} = d.s{i};" for i, to in enumerate(d))


def _replaced(text, *changes):
    for old, new in changes:
        text, count = re.subn(old, new, text, flags=re.S)
        assert count, f"the source no longer has {old}"
    return text


def _sources(isa, fault):
    units = library._read("matmul/matrix_units.cl")
    if fault:
        assert units.count(fault[0]) == 1
        units = units.replace(*fault)
    units = _replaced(
        units,
        (r"#define MMA 1", lambda found: _instruction(UNITS[isa]) + found[0]),
        (r"void multiply_fragments\(", r"\g<0>local uint *pool, "),
        (r'__asm__ volatile\("mma.sync.aligned.m16n8k16.row.col.".*?\)\);', _as_call),
        (r"#if SUB_GROUP\n", "#if 0\n"),
        (r"#ifndef cl_intel_subgroup_matrix_multiply_accumulate", "#if 0"),
        (r"#pragma OPENCL EXTENSION cl_khr_fp16 : enable", ""),
        (r"as_half(\d+)", r"as_short\1"),
    )
    tile = _replaced(
        library._read("matmul/group_tile.cl"),
        (r"\} Stage;", "uint pool[UNIT_ISA ? POOL_WORDS : 1];\n} Stage;"),
        (r"multiply_fragments\(", r"\g<0>stage->pool, "),
    )
    units += "\n#ifndef UNIT_ISA\n#define UNIT_ISA 0\n#endif\n"
    return {"matmul/matrix_units.cl": units, "matmul/group_tile.cl": tile}


_portable_results = {}


def probed_here(info, source, memory, group):
    """As `probe.result_of`, without the wait for a child. The simulator then watches it too."""
    is_portable = "#define UNIT_ISA " not in source
    if is_portable and memory in _portable_results:
        return _portable_results[memory]
    device, result = devices.get(0), bytearray(memory)
    queue = cl.CommandQueue(device.context)
    buffer = cl.Buffer(device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=result)
    device.build(source, "probe")(queue, (group,), (group,), buffer)
    cl.enqueue_copy(queue, result, buffer)
    return _portable_results.setdefault(memory, bytes(result)) if is_portable else bytes(result)


@contextmanager
def emulating(isa, fault=None, group=64, prober=None):
    """`fault` is a piece of matrix_units.cl, and what to put in its place.

    Without a `prober` to run it, the self-test is taken as passed.
    """
    sources, read = _sources(isa, fault), library._read
    with pytest.MonkeyPatch.context() as patch, gpu_schedule(group=group) as device:
        patch.setattr(library, "_read", lambda file: sources.get(file) or read(file))
        patch.setattr(library, "_kernels", {})
        patch.setattr(library, "_generated", {})
        patch.setattr(dots, "_claimed_unit", lambda _: isa)
        works = cache(dots._unit_works.__wrapped__) if prober else lambda *_: True
        patch.setattr(dots, "_unit_works", works)
        patch.setattr(probe, "result_of", prober or probe.result_of)
        try:
            yield device
        finally:
            shim.reset_plans()
