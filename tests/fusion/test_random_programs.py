"""A few of the gate's random programs, so that each runtime and the simulator see some too."""

import os

import pytest
import torch

from custom_gate.suites.random_programs import compare
from custom_gate.suites.random_programs.generator import programs

pytestmark = [
    pytest.mark.xdist_group("compiler"),
    pytest.mark.kernels,
    pytest.mark.skipif("TEST_WITHOUT_FLOAT64" in os.environ, reason="the programs use float64"),
]
PROGRAMS = max(int(os.environ.get("TEST_EXAMPLES", "60")) // 15, 2)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program(seed):
    assert compare(programs(str(seed)), torch.device("custom")) == ""
