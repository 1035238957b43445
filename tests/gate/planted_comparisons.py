"""Each place where a comparison is wider than equality, with what passes there and what must not."""

import math
from dataclasses import replace
from functools import partial

import mpmath
import pytest
import torch
from torch.nn import functional

from custom_gate.comparing import repeats
from custom_gate.comparing.operands import leaves_of, scattered
from custom_gate.comparing.outcome import CPU, Outcome
from custom_gate.comparing.trial import try_case
from custom_gate.comparing.wide_functions import FUNCTIONS
from custom_gate.comparing.wide_oracle import WideOracle, _attempt
from custom_gate.suite import Case
from custom_gate.suites import _database, gradients, grouped

DEVICE = torch.device("custom")


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def planted(right, fault):
    """On the device, `fault` is given copies on the CPU."""

    def run(first, *rest, **options):
        if first.device.type != DEVICE.type:
            return right(first, *rest, **options)
        result = fault(first.cpu(), *rest, **options)
        moved = [leaf.to(DEVICE) for leaf in leaves_of(result)]
        return moved[0] if isinstance(result, torch.Tensor) else tuple(moved)

    return run


def aspects(case, repeat=None):
    torch.manual_seed(0)
    finding = try_case(case, DEVICE, set(), 100, repeat)
    assert (finding.verdict == "agrees") != bool(finding.differences)
    return {difference.aspect for difference in finding.differences}


def judged(right, fault, *arguments, **options):
    return aspects(Case(planted(right, fault), arguments, **options))


def with_op(name, fault):
    """The OpInfo entry, with a fault on the device."""
    op = next(info for info in _database.ops() if info.full_name == name)
    changed = object.__new__(type(op))
    vars(changed).update(vars(op), op=planted(op.op, fault))
    return changed


def sampled(name, fault, first, *args, **kwargs):
    sample = _database.Sample(first, args=args, kwargs=kwargs)
    return aspects(_database.case_of(with_op(name, fault), sample))


@pytest.mark.parametrize(
    "function, x",
    [
        (torch.exp, noise(50)),
        (torch.exp, noise(50, dtype=torch.float64)),
        (torch.exp, noise(50, dtype=torch.complex64)),
        (torch.sqrt, torch.arange(50)),  # the default dtype is widened
        (partial(torch.sum, dtype=torch.float32), noise(50).abs()),  # and so is this one
        (torch.sum, noise(50).abs()),
    ],
)
def test_rounding_passes_and_thirty_last_places_fail(function, x):
    eps = torch.finfo(function(x).dtype).eps
    assert not judged(function, lambda x: function(x) * (1 + 2 * eps), x)
    assert judged(function, lambda x: function(x) * (1 + 30 * eps), x) == {"rounding"}


def test_a_large_value_does_not_hide_a_fault_in_a_small_one():
    x = torch.tensor([30.0, -30])
    assert judged(torch.exp, lambda x: x.exp() + 1e-15, x) == {"rounding"}


def test_a_sum_that_cancels_may_be_reordered_but_not_lose_a_term():
    x = torch.cat([noise(500) * 100, noise(500).flip(0) * -100, torch.tensor([0.1])])
    assert not judged(torch.sum, lambda x: x.sort().values.double().sum().float(), x)
    assert judged(torch.sum, lambda x: x[:-1].sum(), x) == {"rounding"}


def test_a_step_is_not_excused_by_a_disturbed_input():
    halves = torch.tensor([0.5, 1.5, 2.5, 0.1], dtype=torch.bfloat16)
    assert sampled("round", lambda x: (x + 0.5).floor(), halves) == {"values"}


@pytest.mark.parametrize("wrong", [(0, math.inf, 1), (math.nan, -math.inf, 1), (math.nan,) * 3])
def test_only_a_nan_stands_for_a_nan(wrong):
    right = partial(torch.mul, other=2)
    x = torch.tensor([math.nan, math.inf, 0.5])
    assert not judged(right, lambda x: torch.tensor([-math.nan, math.inf, 1]), x)
    assert judged(right, lambda x: torch.tensor(wrong), x) == {"non-finite"}


def test_disturbed_cotangents_do_not_hide_a_wrong_gradient():
    op = with_op("sin", lambda x: x.sin() * 1.0001)
    assert "rounding" in aspects(next(gradients._cases(op, torch.float32)))


@pytest.mark.parametrize("fill", [torch.Tensor.uniform_, lambda x: x.copy_(torch.empty_like(x))])
def test_an_op_whose_values_are_free_may_not_write_between_them(fill):
    def stray(x):
        if not x.is_cpu:
            x.as_strided((1,), (1,), 0).zero_()
        return fill(x)

    case = Case(fill, (scattered(noise(40)),), uninitialised=fill is not torch.Tensor.uniform_)
    assert not aspects(case)
    assert aspects(replace(case, function=stray)) == {"values"}


def test_the_blur_of_a_steady_statistic_hides_only_rounding():
    def shuffled(x):
        return x[torch.randperm(len(x))]

    x = 1 + noise(50) / 1000
    assert not judged(shuffled, lambda x: shuffled(x) * (1 + 2**-23), x)
    assert judged(shuffled, lambda x: shuffled(x) * 1.00001, x) == {"distribution"}


def test_the_limits_of_grouped_products_fail_a_lost_term():
    def products(x, w, grad, ends):
        exact = grouped._references(*(tensor.cpu() for tensor in (x, w, grad, ends)))
        exact["the result"] -= 0 if x.is_cpu else (x[:, :1] * w[0, :, 0]).cpu()
        return [tensor.to(x.dtype) for tensor in exact.values()]

    for dtype in grouped.LIMITS:
        torch.manual_seed(0)
        assert aspects(next(grouped._cases(products, [([17], 400, 27)], dtype))) == {"error"}


TIED = torch.tensor([2.0, 1, 2, 1, 2])


@pytest.mark.parametrize(
    "indices, options, expected",
    [
        ([3, 1, 4, 2, 0], {}, set()),
        ([3, 1, 4, 2, 0], {"stable": True}, {"values"}),
        ([1, 1, 0, 2, 4], {}, {"values"}),
        ([1, 0, 3, 2, 4], {}, {"values"}),
    ],
)
def test_ties_in_a_sort(indices, options, expected):
    def fault(x, **_):
        return x.sort().values, torch.tensor(indices)

    assert sampled("sort", fault, TIED, **options) == expected


@pytest.mark.parametrize(
    "indices, expected",
    [([3, 1, 4, 2, 0], set()), ([1, 1, 0, 2, 4], {"values"}), ([1, 0, 3, 2, 4], {"values"})],
)
def test_ties_in_the_gradient_of_a_sort(indices, expected):
    op = with_op("sort", lambda x: (x[indices], torch.tensor(indices)))
    op.sample_inputs_func = lambda *_: [_database.Sample(TIED.bfloat16().requires_grad_())]
    torch.manual_seed(0)
    assert aspects(next(gradients._cases(op, torch.bfloat16))) == expected


def test_the_devices_own_gradient_of_a_sort_with_ties_agrees():
    op = next(info for info in _database.ops() if info.name == "sort")
    torch.manual_seed(0)
    assert not any(map(aspects, list(gradients._cases(op, torch.bfloat16))[:8]))


def test_strides_count_only_where_the_cpu_and_the_meta_function_agree():
    x = noise(4, 5).T
    assert judged(torch.neg, lambda x: x.neg().contiguous(), x) == {"strides"}
    assert not judged(torch.neg, lambda x: x.neg().contiguous(), x[:, :1])

    def by_accident(x):
        return x.neg().contiguous() if x.is_meta else x.neg()

    assert not judged(by_accident, lambda x: x.neg().contiguous(), x)


def test_in_float64_the_cpus_own_error_is_allowed_and_ten_times_it_is_not():
    x, trigamma = noise(20, dtype=torch.float64).abs() + 1, partial(torch.polygamma, 1)
    truth = torch.tensor(
        [float(mpmath.polygamma(1, element)) for element in x.tolist()], dtype=x.dtype
    )
    own_error = trigamma(x) - truth
    assert (own_error / truth).abs().max() > 1e-13
    assert not judged(trigamma, lambda x: truth - own_error, x)
    assert judged(trigamma, lambda x: truth - 10 * own_error, x) == {"rounding"}


def test_the_wide_oracle_keeps_what_float64_loses():
    x = torch.tensor([1, 2.0**-60, -1], dtype=torch.float64)
    with WideOracle():
        assert x.cumsum(0)[-1] == x.dot(torch.ones_like(x)) == 2.0**-60


def test_every_wide_function_is_the_same_function_as_its_op():
    agreed, disagreed = set(), set()

    class Comparing(WideOracle):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            name = op.overloadpacket.__name__.strip("_").removeprefix("special_")
            exact = _attempt(FUNCTIONS[name], op, args, kwargs or {}) if name in FUNCTIONS else None
            result = op(*args, **kwargs or {})
            if exact is not None:
                first = leaves_of(result)[0].resolve_conj().cdouble().reshape(-1)
                wide = torch.from_numpy(exact.astype(complex).reshape(-1))
                (agreed if first.allclose(wide, 1e-7, 1e-7) else disagreed).add(name)
            return result

    x = torch.tensor([0.3, 0.8], dtype=torch.float64)
    b, z = noise(3, 3, dtype=torch.float64), noise(3, 3, dtype=torch.complex128)
    with Comparing():
        for name in FUNCTIONS:
            if op := getattr(torch.special, name, None) or getattr(torch, name, None):
                for arguments in (
                    [x + (name == "acosh")],
                    [x + 1, x + 2],
                    [2, x],
                    [x, 0],
                    [b, b],
                    [b, b[0]],
                    [b, b, b],
                    [b[0], b, b[0]],
                    [b[None]] * 2,
                    [b[None]] * 3,
                ):
                    if isinstance(result_if_accepted(op, arguments), torch.Tensor):
                        break
        for a in (b, z):
            torch.fft.ifft2(torch.fft.fft(a, norm="ortho")), torch.fft.irfft2(torch.fft.rfft2(b))
            (
                torch.linalg.solve(a, a[0]),
                torch.linalg.solve(a, a.T, left=False),
                a.inverse(),
                a.det(),
            )
            torch.linalg.solve_triangular(a, a, upper=True, unitriangular=True)
            torch.linalg.cholesky(a @ a.mH, upper=True), torch.linalg.eigh(a, "U")
            torch.linalg.lstsq(a[:, :2], a), torch.linalg.lstsq(a[:2], a[0, :2]), a.matrix_exp()
    assert (agreed, disagreed) == (set(FUNCTIONS), set())


def result_if_accepted(op, arguments):
    try:
        return op(*arguments)
    except (TypeError, RuntimeError, IndexError):
        return None


def other_signs(u, s, vh):
    return -u, s, -vh


def other_pivots(a):
    order, lower, upper = torch.linalg.lu(a * torch.tensor([[1.0], [4], [0.25], [1]]))
    scales = (torch.tensor([1.0, 4, 0.25, 1]) @ order)[:, None]
    return order, lower / scales * scales.T, upper / scales


@pytest.mark.parametrize(
    "name, other_answer",
    [
        ("linalg.svd", lambda a: other_signs(*torch.linalg.svd(a))),
        ("svd", lambda a: other_signs(*torch.svd(a))),
        ("linalg.eigh", lambda a: (torch.linalg.eigvalsh(a), -torch.linalg.eigh(a)[1])),
        ("linalg.eig", lambda a: [factor.flip(-1) for factor in torch.linalg.eig(a)]),
        ("linalg.eigvals", lambda a: torch.linalg.eigvals(a).flip(0)),
        ("linalg.qr", lambda a: [-factor for factor in torch.linalg.qr(a)]),
        ("linalg.lu", other_pivots),
    ],
)
def test_a_result_that_is_not_unique_is_judged_by_its_residual(name, other_answer):
    a = noise(4, 4)
    assert not sampled(name, other_answer, a) - {"strides"}
    assert "residual" in sampled(name, lambda a: other_answer(a + noise(4, 4).T / 1000), a)


@pytest.mark.parametrize(
    "name, fault",
    [
        (
            "linalg.svd",
            lambda a: [
                factor * k for factor, k in zip(torch.linalg.svd(a), (2, 1, 0.5), strict=True)
            ],
        ),
        ("linalg.eigh", lambda a: [factor.flip(-1) for factor in torch.linalg.eigh(a)]),
        ("linalg.eigvals", lambda a: torch.linalg.eigvals(a)[[0, 1, 2, 2]]),
        ("linalg.qr", lambda a: (torch.eye(4), a)),
        ("linalg.lu_factor", lambda a: (torch.linalg.lu_factor(a)[0], torch.zeros(4).int())),
        ("linalg.ldl_factor", lambda a: (torch.linalg.ldl_factor(a)[0], torch.ones(4).int())),
        ("geqrf", lambda a: (torch.geqrf(a)[0], torch.geqrf(a)[1] * 1.001)),
    ],
)
def test_a_product_that_fits_is_not_enough(name, fault):
    assert "residual" in sampled(name, fault, noise(4, 4))


def test_the_order_of_eigenvalues_is_open_in_a_gradient_too():
    def gradient_aspects(fault):
        op = with_op("linalg.eigvals", fault)
        op.sample_inputs_func = lambda *_: [_database.Sample(noise(4, 4).requires_grad_())]
        return aspects(next(gradients._cases(op, torch.float32)))

    assert not gradient_aspects(lambda a: torch.linalg.eigvals(a).flip(0)) - {"strides"}
    assert "rounding" in gradient_aspects(lambda a: torch.linalg.eigvals(a).flip(0) * 1.001)


def test_the_signs_of_a_random_factorisation_are_open():
    def fault(scale, a, b, q):
        u, s, v = torch.svd_lowrank(a @ b.cpu().mT, q)
        return -u, s, -v * scale

    operands = noise(6, 4), noise(5, 4)
    assert not sampled("svd_lowrank", partial(fault, 1), *operands, q=4) - {"strides"}
    assert "distribution" in sampled("svd_lowrank", partial(fault, -1), *operands, q=4)


def test_a_float32_result_is_allowed_the_error_of_the_cpus_float64_function():
    x = torch.linspace(5.1, 9, 50)
    true = torch.tensor([float(mpmath.bessely(1, element)) for element in x.tolist()])
    assert not judged(torch.special.bessel_y1, lambda x: true, x)
    assert judged(torch.special.bessel_y1, lambda x: true + 1e-4, x) == {"rounding"}


def test_singular_values_alone_are_compared_by_value():
    def fault(a, **options):
        u, s, v = torch.svd(a, **options)
        return u, s * 1.001, v

    assert "rounding" in sampled("svd", fault, noise(4, 4), compute_uv=False)


def second_arguments(case, redrawn):
    return repeats.with_other_values(redrawn, Outcome(case, CPU)).case.arguments


def test_a_second_call_has_other_values_and_the_same_signature():
    x = noise(4, 6)[1:, ::2]
    case, redrawn = Case(functional.relu, (x,)), Case(functional.relu, ((-noise(4, 6))[1:, ::2],))
    assert second_arguments(case, redrawn)[0].equal(-x)
    for unsuited in (None, case, Case(functional.relu, (-x,))):
        (second,) = second_arguments(case, unsuited)
        assert second.equal(x * 0.75) and (second.stride(), second.storage_offset()) == ((6, 2), 6)


def test_a_stored_answer_is_not_held_against_other_values():
    x = noise(5)
    case = Case(lambda given: x + 1 if given.is_cpu else given + 1, (x,))
    assert not aspects(case, partial(repeats.with_other_values, None))


def test_ci_repeats_a_quarter_of_the_cases_and_at_least_one():
    counts = [
        sum(repeats.is_repeated_in_ci("add", n, size) for n in range(size)) for size in (1, 3, 40)
    ]
    assert counts == [1, 1, 10]
