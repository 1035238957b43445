"""Each check must notice a fault that is put in on purpose. `make test-gpus` runs this file alone,
since it needs the compilers and turns the process's device into one on paper.
"""

import pytest
import torch

import compile_kernels
from benchmark_calls import on
from compilers import TARGETS
from custom_backend.kernels.indexing import segments
from custom_backend.kernels.matmul import partition
from list_launches import offences
from paper_gpu import PaperGpu, Program

SOURCE = """
#if {wide}
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
kernel void planted(global float *x, int n) {{ {body} }}
"""
PRIVATE_ROW = """float row[2048];
  for (int i = 0; i < n; i++) row[i] = x[i + get_global_id(0)];
  x[get_global_id(0)] = row[(int)x[0]];"""
SHARED_ROW = """local float row[512];
  row[get_local_id(0)] = x[get_global_id(0)];
  barrier(CLK_LOCAL_MEM_FENCE);
  x[get_global_id(0)] = row[n];"""


@pytest.fixture(scope="module")
def gpu():
    return PaperGpu()


def faults(body, target, recorded=None, wide=0):
    program = Program("indexing/planted.cl planted", SOURCE.format(body=body, wide=wide))
    uses = {program: compile_kernels.Use("a test", False, {target})}
    limits = recorded and {program.kernel: {target: recorded}}
    return "\n".join(compile_kernels.faults_of(compile_kernels.compiled(uses, [target], 1), limits))


@pytest.mark.parametrize("target", TARGETS)
def test_errors_scratch_and_growth_are_faults(target):
    assert "does not compile" in faults("x[0] = missing;", target)
    assert "scratch memory" in faults(PRIVATE_ROW, target)
    assert faults(SHARED_ROW, target, [128, 0, 0, 2048]) == ""
    assert "local rose from 2044 to 2048" in faults(SHARED_ROW, target, [128, 0, 0, 2044])


@pytest.mark.parametrize("target", ["gfx90a", "gfx1100", "sm_80", "dg2"])
def test_float64_in_a_float32_program_is_a_fault(target):
    expected = "does not compile" if target == "dg2" else "float64 instructions"
    assert expected in faults("x[0] = (double)x[1] * x[2] + 0.1;", target, wide=1)


@pytest.mark.parametrize("target", TARGETS)
def test_a_form_without_its_instruction_is_a_fault(target):
    assert "none of their instructions" in faults("\n#define UNIT_ISA MMA\nx[0] = n;", target)


def test_a_product_in_one_launch_is_listed(gpu, monkeypatch):
    calls = {"mm": on(torch.mm, (8192, 8192), (8192, 8192))}
    assert offences(gpu, calls) == []
    monkeypatch.setattr(partition, "_LONGEST_LAUNCH", 1 << 40)
    assert [offence.kind for offence in offences(gpu, calls)] == ["too long"]


def test_a_launch_of_one_group_is_listed(gpu, monkeypatch):
    def listed(size):
        return [
            (offence.kernel, offence.kind)
            for offence in offences(gpu, {"exp": on(torch.exp, (size,))})
        ]

    assert listed(1 << 20) == listed(1 << 27) == []
    launch = gpu.device.launch
    monkeypatch.setattr(gpu.device, "launch", lambda kernel, _, *rest: launch(kernel, 1, *rest))
    assert listed(1 << 20) == [("pointwise/pointwise.cl pointwise", "too few items")]
    assert ("pointwise/pointwise.cl pointwise", "too long") in listed(1 << 27)


def test_a_long_chain_of_writes_is_listed(gpu, monkeypatch):
    calls = {"add": on(lambda x: x.index_add_(0, x.long(), x + 1), (1 << 22,))}
    assert offences(gpu, calls) == []
    monkeypatch.setitem(segments.LAUNCH_CHUNK, "gpu", 1 << 20)
    assert [offence.kind for offence in offences(gpu, calls)] == ["too long"]
