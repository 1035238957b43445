"""What each kernel may need on each GPU: the figures of figures.json, and two rules."""

import json
import re
from pathlib import Path

PATH = Path(__file__).with_name("figures.json")
NAMES = ("registers", "spilled", "scratch", "local")
# A compiler's point release may move a few, and GPUs hand them out in eights.
_SPARE_REGISTERS = 8
_NEEDS_NO_SCRATCH = re.compile(
    r"(matmul|attention|convolution|indexing)/|quantization/\w+_matmul|fusion/flex_attention"
).match
# What may hold float64 instructions for narrower operands, and why: a kernel, or only those of its
# programs that one call is the first to build.
_REDOES = "only to redo a sum that has left float32's range"
FLOAT64_ALLOWED = {
    "fusion/loops.cl generated": f"{_REDOES}, to join and finish totals, and for prod, as in reduce.cl",
    "linalg/rounds.cl log_sweeps": "one work-item sweeps the band, where rounding errors would add up",
    "normalization/batch_norm.cl backward_coefficients": "joins each channel's parts",
    "normalization/batch_norm.cl forward_coefficients": "joins each channel's parts",
    "normalization/batch_norm.cl partial_sums": _REDOES,
    "normalization/layer_norm.cl normalize_rows": _REDOES,
    "pointwise/pointwise.cl pointwise in eigh, 20": "casts the band for log_sweeps",
    "pointwise/pointwise.cl pointwise in eigh, 300": "likewise",
    "pointwise/pointwise.cl pointwise in eigh, 300, complex": "likewise",
    "pointwise/pointwise.cl pointwise in nll_loss 60000x16": "divides a total that may be beyond float32",
    "reductions/reduce.cl reduce": f"{_REDOES}, to join the parts of a long one, and for prod",
}


def load():
    return json.loads(PATH.read_text())


def store(entries):
    lines = [f"{json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries)]
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def broken_rules(kernel, call, figures, is_float64):
    if figures.scratch and _NEEDS_NO_SCRATCH(kernel):
        yield f"uses {figures.scratch} bytes of scratch memory"
    is_allowed = is_float64 or FLOAT64_ALLOWED.keys() & {kernel, f"{kernel} in {call}"}
    if figures.float64 and not is_allowed:
        yield f"holds {figures.float64} float64 instructions"


def excesses(figures, recorded):
    """`recorded` is in the order of NAMES."""
    if recorded is None:
        yield "has no recorded figures"
        return
    for name, found, limit in zip(NAMES, figures, recorded, strict=False):
        if found > limit + _SPARE_REGISTERS * (name == "registers"):
            yield f"{name} rose from {limit} to {found}"
