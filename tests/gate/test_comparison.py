import sys
from pathlib import Path

import pytest

import processes


@pytest.mark.slow
def test_each_widened_comparison_still_fails_on_its_planted_fault():
    """In a process of their own: importing OpInfo changes settings of torch and of Hypothesis."""
    file = Path(__file__).with_name("planted_comparisons.py")
    finished = processes.run([sys.executable, "-m", "pytest", "-q", "--tb=short", file])
    assert finished.returncode == 0 and " passed" in finished.stdout, finished.stdout
