"""The rules of the layout that `lint-imports` cannot see."""

import ast
import re
import tomllib

import pytest

import lint_ops
from processes import ROOT
from torch_custom import _patches

BINDING = ROOT / "torch_ext" / "torch_custom"
KERNELS = ROOT / "backend" / "custom_backend" / "kernels"
ARCHITECTURE = (ROOT / "docs" / "architecture.md").read_text()
CONTRACTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"][
    "contracts"
]
LEVELS = {
    family: level
    for level, row in enumerate(
        next(contract for contract in CONTRACTS if "families" in contract["name"])["layers"]
    )
    for family in re.findall(r"\w+", row)
}


def folders_of(parent):
    return {file.parent.name for file in parent.glob("*/*.py")}


def sources_outside(*folders):
    files = [file for file in BINDING.rglob("*.py") if not {*file.parts} & {*folders}]
    assert len(files) > 100
    return [(file, node) for file in files for node in ast.walk(ast.parse(file.read_text()))]


def test_a_family_has_one_name_everywhere():
    assert folders_of(BINDING / "ops") == set(LEVELS)
    assert folders_of(KERNELS) == set(LEVELS)
    assert folders_of(ROOT / "tests") == {*LEVELS, "backend", "gate", "gpus", "torch_ext"}
    assert all(f"`{family}`" in ARCHITECTURE for family in LEVELS)
    assert [file.name for file in (*KERNELS.glob("*.*"), *BINDING.glob("ops/*.*"))] == [
        "__init__.py"
    ] * 2


def test_kernels_include_only_their_own_family_and_lower_ones():
    includes = [
        (file.parent.name, family)
        for file in KERNELS.glob("*/*.cl")
        for family in re.findall(r'#include "(\w+)/', file.read_text())
    ]
    assert len(includes) > 100
    assert [
        header
        for header in includes
        if header[0] != header[1] and LEVELS[header[0]] >= LEVELS[header[1]]
    ] == []


def test_every_patch_is_listed_and_documented():
    listed = {f"{name.replace('.', '/')}.py" for name in _patches.PATCHES}
    folder = BINDING / "_patches"
    assert listed == {str(file.relative_to(folder)) for file in folder.rglob("[a-z]*.py")}
    section = ARCHITECTURE.partition("## Patches")[2].partition("\n## ")[0]
    assert listed == set(re.findall(r"^\| `([\w/]+\.py)`", section, re.M))


def test_only_the_private_layer_the_compiler_and_the_patches_use_private_api():
    def names_used(node):
        if isinstance(node, ast.ImportFrom):
            return [f"{node.module}.{alias.name}" for alias in node.names]
        return [ast.unparse(node)] if isinstance(node, ast.Attribute | ast.Import) else []

    is_private = re.compile(
        r"^(import )?(torch|distributed)\.(?!ops\b)([\w.]*\.)?_(?!_)|\._(schema|cdata|op_dk|is_zerotensor)$"
    ).search
    assert is_private("torch._C._is_alias_of") and is_private("torch.utils._pytree.tree_map")
    uses = sources_outside("_compat", "_inductor", "_patches")
    assert [
        (file.name, name) for file, node in uses for name in names_used(node) if is_private(name)
    ] == []


def test_only_the_route_registers_kernels():
    calls = [(file, node.func) for file, node in sources_outside() if isinstance(node, ast.Call)]
    makers = {
        file.name for file, called in calls if ast.unparse(called).endswith("library.Library")
    }
    assert makers == {"registration.py", "callbacks.py"}  # the shim's callbacks take no tensors


@pytest.mark.parametrize(
    "line",
    [
        "torch.is_grad_enabled()",
        "torch.get_float32_matmul_precision()",
        "torch.are_deterministic_algorithms_enabled()",
        "torch.backends.mkldnn.enabled",
        "torch._C._current_graph_task_id()",
        "import torch.autograd.forward_ad as dual; dual._current_level",
        "from torch import is_inference_mode_enabled as inferring",
        "from torch_custom._compat import private; private.is_in_backward_pass()",
        "from os import environ",
        "x.storage_offset()",
        "warnings.warn('')",
    ],
)
def test_lint_refuses_what_a_repeated_plan_would_miss(line):
    assert lint_ops.problems_in(line)
    assert not lint_ops.problems_in("ambient.read('grad_mode') and x.is_contiguous()")
    assert BINDING / "ops" / "matmul" / "matmul.py" in lint_ops.op_files()
