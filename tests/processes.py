"""Runs programs in fresh processes, for what can happen only once in each."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SCRIPTS = Path(sys.executable).parent
PRELUDE = "import torch, torch_custom\n"


def needs(what, is_present):
    """A user's machine may lack a system package. CI installs them all, so it never skips."""
    if not is_present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def start(command, cwd=None, **environment):
    """A variable given as None is unset."""
    merged = {
        name: str(value) for name, value in (os.environ | environment).items() if value is not None
    }
    return subprocess.Popen(
        command, cwd=cwd, env=merged, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def finish(process, timeout=120):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(command, cwd=None, **environment):
    return finish(start(command, cwd, **environment))


def python(code, prelude=PRELUDE):
    return [sys.executable, "-c", prelude + textwrap.dedent(code)]


def output_of(code, prelude=PRELUDE, **environment):
    result = run(python(code, prelude), **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
