"""The `compiled` suite's demand that an op be generated."""

import pytest
import torch

from custom_gate.suites._database import ops
from custom_gate.suites._generated import GENERATED, requiring_generated_code

pytestmark = pytest.mark.xdist_group("compiler")


def test_every_name_is_an_entry():
    assert {op.full_name for op in ops()} >= GENERATED


@pytest.mark.parametrize(
    "function, backend, complaint",
    [
        (torch.erfinv, "inductor", "calls the eager erfinv"),
        (torch.erf, "eager", "compiled nothing"),
    ],
)
def test_an_op_that_ran_eagerly_fails(function, backend, complaint):
    torch.compiler.reset()
    x = torch.zeros(3, device="custom")
    with requiring_generated_code():
        torch.compile(lambda x: x.erf())(x)
    with pytest.raises(AssertionError, match=complaint), requiring_generated_code():
        torch.compile(lambda x: function(x), backend=backend)(x)
