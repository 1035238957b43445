import re
import sys

import pytest
import torch

import processes


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="GPyTorch imports only with TorchScript"
)
def test_the_example_learns_its_function_and_its_noise(tmp_path):
    example = processes.ROOT / "examples" / "gaussian_process.py"
    result = processes.run([sys.executable, example, "--points", "200"], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    noise, error = map(float, re.findall(r"(?:noise|error): ([\d.]+)", result.stdout))
    assert 0.15 < noise < 0.25 and error < 0.15
    assert (tmp_path / "gaussian_process.png").read_bytes().startswith(b"\x89PNG")
