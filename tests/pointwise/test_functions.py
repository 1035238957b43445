"""What OpInfo's samples lack for the pointwise tables: special values, long rows and edge cases."""

import math

import pytest
import torch
from torch.nn import functional

from agreement import COMPLEX, WHOLE_FLOATS, agree, follows, noise, same_error
from samples import EDGES
from torch_custom import readback

ORDINARY = noise((150,), torch.float32)
NOT_FINITE = (math.inf, -math.inf, math.nan)
CLOSE = {"rtol": 2e-6, "atol": 1e-6}


@pytest.mark.kernels
@pytest.mark.parametrize("op", [torch.exp, torch.tanh, torch.relu, torch.cos])
def test_whole_and_partial_vectors(op):
    agree(lambda x: op(x[::2]), torch.cat([EDGES, ORDINARY]), **CLOSE)


@pytest.mark.parametrize(
    "op",
    [
        *(torch.log, torch.sqrt, torch.rsqrt, torch.sigmoid, torch.erf, torch.abs, torch.sign),
        *(torch.round, torch.frac, torch.nan_to_num, torch.logit, functional.silu),
        *(functional.softplus, functional.logsigmoid, functional.hardtanh, functional.elu),
        *(lambda x, power=power: x**power for power in (0, 2, -1, 1.5)),
    ],
)
def test_special_values(op):
    agree(op, EDGES, **CLOSE)


@pytest.mark.parametrize(
    "op", [torch.fmax, torch.copysign, torch.logaddexp, torch.xlogy, torch.clamp]
)
def test_pairs_of_special_values(op):
    agree(op, EDGES[:, None], EDGES, **CLOSE)


@pytest.mark.parametrize(
    "op",
    [
        *(torch.exp, torch.log, torch.sqrt, torch.sin, torch.cos, torch.tan),
        *(torch.sinh, torch.cosh, torch.tanh, torch.asin, torch.acos, torch.atan),
        *(torch.asinh, torch.acosh, torch.atanh),
    ],
)
def test_complex_functions_at_the_ends_of_the_range(op):
    parts = torch.tensor([0, -0.0, 1e-30, 0.5, 1, -2, 88.9, -501, 1e20, -3e38, 3e38, *NOT_FINITE])
    z = torch.complex(*torch.meshgrid(parts, parts, indexing="ij"))
    agree(lambda z: torch.view_as_real(op(z)), z, **CLOSE)


@pytest.mark.parametrize("op", [torch.pow, torch.logaddexp])
def test_pairs_of_complex_infinities(op):
    parts = torch.tensor([2, *NOT_FINITE])
    z = torch.complex(*torch.meshgrid(parts, parts, indexing="ij")).flatten()
    agree(lambda a, b: torch.view_as_real(op(a, b)), z[:, None], z, **CLOSE)


@pytest.mark.parametrize("dtype", COMPLEX)
def test_half_a_turn_is_minus_one(dtype):
    turn = torch.tensor([1j * math.pi], dtype=dtype, device="custom")
    assert turn.exp().real.item() == turn.cosh().real.item() == -1


@pytest.mark.parametrize("out_dtype", [*COMPLEX, torch.float16, torch.int64])
def test_the_dtypes_that_may_hold_a_modulus(out_dtype):
    for x in (torch.tensor([3 + 4j, -1j]), torch.tensor([-3.0, 1.0])):
        follows(lambda x, out: torch.abs(x, out=out), x, torch.zeros(2, dtype=out_dtype))


@pytest.mark.parametrize("dtype", WHOLE_FLOATS)
def test_bessel_functions_of_the_largest_float(dtype):
    x = torch.tensor([-1, 1], dtype=dtype) * torch.finfo(dtype).max
    agree(lambda x: (torch.i0(x), torch.special.i1e(x)), x, rtol=2e-6, atol=0)


def test_refused_dtypes_have_the_cpus_words():
    x, mask = torch.ones(2), torch.tensor([True, False])
    assert "two bool tensors" in same_error(torch.sub, mask, mask)
    assert "invert a mask" in same_error(lambda mask: 1 - mask, mask)
    assert "different dtypes" in same_error(torch.heaviside, mask, x)
    assert "complex" in same_error(lambda x, out: torch.heaviside(x, x, out=out), x, x.cfloat())
    assert "non-boolean" in same_error(lambda x, out: torch.isposinf(x, out=out), x, x.clone())
    assert "complex inputs" in same_error(torch.isneginf, x.cfloat())
    error = agree(lambda x, out: torch.nonzero_static(x, size=1, out=out), x, x, raises=True)
    assert "scalar type Long" in str(error)
    for culprit, out in (("mantissa", (x.half(), x.int())), ("exponent", (x.clone(), x.long()))):
        error = agree(lambda x, out: torch.frexp(x, out=tuple(out)), x, out, raises=True)
        assert f"expects {culprit} to have" in str(error)


@pytest.mark.kernels
def test_integer_division_rounds_as_asked_and_never_traps():
    a = torch.tensor([-7, 7, 0, 2**62, -(2**63) + 1])[:, None]
    b = torch.tensor([-2, 2, -1, 1, 7])
    agree(lambda a, b: (a // b, a % b, a.div(b, rounding_mode="trunc")), a, b)
    lowest = torch.tensor([-(2**63)], device="custom")
    assert (lowest // -1).item() == -(2**63) and (lowest % -1).item() == 0
    agree(lambda a, b: a.floor_divide_(b - 1), b.clone(), b, raises=True)
    agree(lambda a: a % 0, a, raises=True)


def test_shifts_beyond_the_width():
    a, counts = torch.tensor([-5, 5], dtype=torch.int8)[:, None], torch.tensor([0, 3, 7, 8, 40, -1])
    agree(lambda a, counts: (a << counts, a >> counts), a, counts.to(torch.int8))


def test_an_assertion_keeps_the_users_text():
    with pytest.raises(RuntimeError) as caught:
        torch._assert_async(torch.zeros((), device="custom"), "a {value} b")
    assert str(caught.value) == "a {value} b"


def test_numbers_are_checked_against_the_promoted_dtype():
    small = torch.tensor([1, 2], dtype=torch.int8)
    agree(lambda x: x.clamp(0.5, 300), small)
    agree(lambda x: x.add(x, alpha=300), small, raises=True)
    agree(lambda x: x**300, small, raises=True)


def test_the_gradient_of_mish_at_a_masks_fill():
    lowest = torch.tensor([torch.finfo(torch.float32).min])
    agree(lambda x: torch.ops.aten.mish_backward(torch.ones_like(x), x), lowest, **CLOSE)


def test_the_cosine_reaches_its_peaks():
    angles = torch.arange(40, device="custom") * math.pi
    assert angles.cos().tolist() == [1, -1] * 20


def test_a_distance_in_one_dimension_is_exact():
    x = torch.cat([ORDINARY, torch.tensor([1e30])])[:, None]
    assert torch.cdist(x.to("custom"), x.to("custom"), 3).cpu().equal((x - x.T).abs())


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_mantissas_and_exponents(dtype):
    agree(torch.frexp, torch.cat([EDGES, ORDINARY]).to(dtype), rtol=0, atol=0)


def test_erf_and_gelu_are_right_to_two_ulps():
    x = torch.cat([torch.linspace(-7, 7, 50_001), torch.logspace(-30, 0, 301)])
    for op, size in ((torch.erf, x.erf().abs()), (functional.gelu, x.abs())):
        error = op(x.custom()).cpu() - op(x.double())
        assert (error.abs() <= 2.0**-22 * size).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_floor_division_rounds_each_step_of_a_narrow_float(dtype):
    a, b = noise((999,), dtype) * 40, noise((999,), dtype, 1)
    agree(torch.floor_divide, a, b, rtol=0, atol=0)


@pytest.mark.parametrize("op", [functional.silu, functional.mish, functional.gelu])
def test_an_activations_gradient_is_one_launch(op):
    x = ORDINARY.custom().requires_grad_()
    y, grad = op(x), torch.ones_like(x)
    with readback.track() as used:
        torch.autograd.grad(y, x, grad)
    assert used.launches == 1
