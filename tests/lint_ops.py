"""Part of `make lint`: op code does nothing that a repeated plan would miss.

It reads ambient state only through `ambient.read`, sees addresses only through `view_of`, and warns only
through `notices.warn`.
"""

import ast
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
BINDING = ROOT / "torch_ext" / "torch_custom"
KERNELS = ROOT / "backend" / "custom_backend" / "kernels"

_GETTER = r"_?(is|are|get|current|in|has)_\w+|\w+_(enabled|active|level|mode|id)"
RULES = {
    "ambient.read": [
        rf"torch(\.\w+)*\.({_GETTER})",
        rf"torch_custom\._(compat\.private|device\.module)\.({_GETTER})",
        r"torch\.(_C|backends|autograd\.forward_ad|_functorch|utils\.deterministic|_\w+\.config)\b.*",
        r"os\.(environb?|getenvb?)\b.*|sys\.flags.*|(time|random|contextvars)\..*|threading\.local",
        r"custom_backend\.runtime\.native\.shared.*",
    ],
    "view_of": [r".*\.(storage_offset|data_ptr|untyped_storage)"],
    "notices.warn": [r"warnings\.warn\w*"],
}
# These ask about their arguments, or about what cannot change.
PURE = re.compile(
    r"torch\.(is_tensor|is_complex|is_floating_point|is_conj|is_neg|is_nonzero|distributed\.is_available)"
    r"|torch_custom\._compat\.private\.(is_zero_tensor|is_batched|has_kernel|is_dispatched)"
    r"|torch\.compiler\.is_compiling"  # tracing runs no kernel, so it makes no plan
)
EXEMPT = {
    BINDING / "ops" / "collectives": "collectives have no plans",
    KERNELS / "core" / "bounds.py": "it owns the mode of bounds checks, which is in every key",
    KERNELS / "matmul" / "dots.py": "it reads TORCH_CUSTOM_DOTS once in a process",
}


def names_in(source):
    """Each line and dotted name, with imports resolved."""
    tree, imported = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                yield node.lineno, f"{node.module}.{alias.name}"
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            yield node.lineno, f"{imported.get(first, first)}.{rest}"


def problems_in(source):
    return [
        f"{line}: {name} is hidden from plans; use {route}"
        for line, name in names_in(source)
        for route, patterns in RULES.items()
        if re.fullmatch("|".join(patterns), name) and not PURE.fullmatch(name)
    ]


def op_files():
    files = [*(BINDING / "ops").rglob("*.py"), *KERNELS.rglob("*.py")]
    files += [file for file in BINDING.rglob("*.py") if "\n@kernel(" in file.read_text()]
    return sorted({file for file in files if not any(map(file.is_relative_to, EXEMPT))})


if __name__ == "__main__":
    found = [
        f"{file.relative_to(ROOT)}:{problem}"
        for file in op_files()
        for problem in problems_in(file.read_text())
    ]
    sys.exit("\n".join(found) or None)
