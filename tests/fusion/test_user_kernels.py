import pytest
import torch

from agreement import agree, noise
from compiling import compiled, tracked, with_gradients

pytestmark = pytest.mark.xdist_group("compiler")
SOURCE = """
kernel void scaled(global float *out, global const float *x, float factor, uchar shift) {
  out[get_global_id(0)] = x[get_global_id(0)] * factor + shift;
}

kernel __attribute__((reqd_work_group_size(4, 1, 1))) void reversed_fours(global int *x) {
  local int shared[4];
  const size_t at = get_global_id(1) * get_global_size(0) + get_global_id(0);
  shared[get_local_id(0)] = x[at];
  barrier(CLK_LOCAL_MEM_FENCE);
  x[at] = shared[3 - get_local_id(0)];
}
"""


@pytest.fixture(scope="module")
def library():
    return torch.custom.compile_shader(SOURCE)


def ones(count=4):
    return torch.ones(count, device="custom")


@pytest.mark.kernels
def test_views_are_read_and_written_in_row_major_order(library):
    def through_kernel(out, x):
        library.scaled(out[1:, ::2], x.T, 0.5, 3)

    def by_hand(out, x):
        out[1:, ::2] = x.T * 0.5 + 3

    agree(
        through_kernel, noise((4, 6), torch.float32), noise((3, 3), torch.float32), oracle=by_hand
    )


@pytest.mark.kernels
def test_grids_groups_and_local_memory(library):
    x = torch.arange(24, dtype=torch.int32, device="custom").view(3, 8)
    library.reversed_fours(x, threads=(8, 3))
    assert torch.equal(x.cpu(), torch.arange(24, dtype=torch.int32).view(6, 4).flip(1).view(3, 8))
    library.reversed_fours(x[:0])
    with pytest.raises(ValueError, match=r"group_size \[4\] does not divide threads \[6\]"):
        library.reversed_fours(x, threads=6)


def test_a_repeated_call_has_a_plan_and_can_be_captured(library):
    out, x, graph = ones(), ones(), torch.custom.Graph()
    library.scaled(out, x, 2.0, 0)
    assert tracked(library.scaled, out, x, 3.0, 0).hits == 1 and out.tolist() == [3] * 4
    with torch.custom.graph(graph):
        library.scaled(out, out, 2.0, 1)
    graph.replay(), graph.replay()
    assert out.tolist() == [15] * 4


def test_autograd_custom_ops_and_torch_compile(library):
    def tripled(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        library.scaled(out, x, 3.0, 0)
        return out

    op = torch.library.custom_op("tests::tripled", tripled, mutates_args=())
    op.register_fake(torch.empty_like)
    op.register_autograd(lambda _, grad: op(grad))
    x, expected = noise((5,), torch.float32), with_gradients(lambda x: x * 3 + 1)
    agree(with_gradients(lambda x: op(x) + 1), x, oracle=expected)
    agree(with_gradients(compiled(lambda x: op(x) + 1)), x, oracle=expected)
    direct = compiled(lambda x: tripled(x + 1) - 1, mode="reduce-overhead", dynamic=True)
    agree(direct, x, oracle=lambda x: (x + 1) * 3 - 1)


def test_autograd_notices_a_write(library):
    x = ones().requires_grad_()
    saved = x.exp()
    library.scaled(saved.detach(), ones(), 1.0, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@pytest.mark.parametrize(
    "change, error, text",
    [
        ({1: torch.ones(4)}, ValueError, "scaled: x takes a dense tensor on the custom device"),
        ({1: 2.0}, TypeError, "scaled: x takes a tensor, but got float"),
        ({2: "2"}, TypeError, "scaled: factor takes a number of type float, but got str"),
        ({3: 0.5}, TypeError, "scaled: shift takes a number of type uchar"),
        ({3: 256}, ValueError, "scaled: shift is of type uchar, which cannot hold 256"),
        ({4: 1}, TypeError, r"scaled takes 4 arguments \(out, x, factor, shift\), not 5"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(library, change, error, text):
    arguments = dict(enumerate([ones(), ones(), 2.0, 1])) | change
    with pytest.raises(error, match=text):
        library.scaled(*arguments.values())
    assert arguments[0].tolist() == [1] * 4


@pytest.mark.runtime
def test_a_build_error_has_the_users_line_number():
    with pytest.raises(RuntimeError, match=r":3:\d+:.*undeclared identifier 'missing'"):
        torch.custom.compile_shader("\nkernel void f(global int *x) {\n  x[0] = missing;\n}")
