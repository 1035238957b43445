import os

import pytest

import op_programs
import processes

CALLS_OF_EACH_OP = 40
FIELDS = ["shape", "dtype", "strides", "value", "overlap", "mode"]  # as in signature.h


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_PROGRAMS", "2"))))
def test_first_calls_repeated_calls_and_the_cpu_agree(seed):
    hits = []
    assert next(op_programs.differences_in(seed, CALLS_OF_EACH_OP, hits), None) is None
    assert sum(map(bool, hits)) > len(hits) / 2


def test_it_catches_a_key_that_leaves_out_any_field():
    """In a process of its own, since a wrong plan may touch memory that is not its operands'."""
    code = f"""
        import sys
        sys.path.insert(0, {str(processes.ROOT / "tests")!r})
        import op_programs
        from torch_custom._shim import library as shim
        for field in range({len(FIELDS)}):
            shim.reset_plans(fields_left_out=1 << field)
            print(next(op_programs.differences_in(0, {CALLS_OF_EACH_OP}), None) is not None)
    """
    assert dict(
        zip(FIELDS, processes.output_of(code, TORCH_CUSTOM_REPLAY=1).split(), strict=True)
    ) == dict.fromkeys(FIELDS, "True")
