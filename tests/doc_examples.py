"""Runs the Python blocks of the pages named as arguments. A comment may name a statement's error."""

import ast
import re
import sys
from pathlib import Path

import pytest
import torch

import torch_custom  # noqa: F401
from custom_backend.kernels.core import library


def supplied():
    """What the examples leave to the reader."""
    model = torch.nn.Linear(4096, 8).to("custom")
    x = torch.ones(2, 4096, device="custom")
    names = {"torch": torch, "model": model, "x": x}
    return names | {"batches": [x], "train_step": lambda batch: model(batch).sum().backward()}


def run(page):
    names = supplied()
    # A block of OpenCL C names its file in its first line.
    blocks = re.findall(r"^```c\n(// (\S+\.cl).*?)^```", page.read_text(), re.S | re.M)
    files, read = {name: code for code, name in blocks}, library._read
    library._read = lambda name: files.get(name) or read(name)
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M):
        for statement in ast.parse(block).body:
            code = compile(ast.Module([statement], []), page, "exec")
            promised = re.search(r"# (\w+Error)\b", block.splitlines()[statement.end_lineno - 1])
            if promised:
                with pytest.raises((IndexError, RuntimeError, TypeError)) as raised:
                    exec(code, names)
                assert raised.typename == promised[1]
            else:
                exec(code, names)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        run(Path(name))
