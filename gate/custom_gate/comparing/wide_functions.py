"""aten ops on arrays of long doubles, by NumPy or else mpmath. Each gives its op's first result."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import mpmath  # type: ignore[import-untyped]
import numpy

Array: TypeAlias = Any

_BITS = 100
# Beyond these, one op would take many seconds.
_MOST_POINTS, _MOST_MATRIX_STEPS, _MOST_PRODUCTS = 20_000, 100_000, 10**9


class TooLarge(Exception):
    pass


def _limit(work: int, most: int) -> None:
    if work > most:
        raise TooLarge


def _plain(array: Array) -> Array:
    """The operands were float64, so nothing is lost."""
    return array.astype(complex if numpy.iscomplexobj(array) else float)


def _pointwise(function: Callable[..., Any]) -> Callable[..., Array]:
    def at(*point: Any) -> complex:
        try:
            is_finite = all(map(mpmath.isfinite, point))
            return complex(function(*map(mpmath.mpmathify, point))) if is_finite else math.nan
        except (ArithmeticError, ValueError, mpmath.libmp.NoConvergence):  # as at a pole
            return math.nan

    def over(*operands: Array) -> Array:
        arrays = numpy.broadcast_arrays(*(_plain(numpy.asarray(operand)) for operand in operands))
        _limit(arrays[0].size, _MOST_POINTS)
        with mpmath.workprec(_BITS):
            return numpy.vectorize(at, otypes=[complex])(*arrays)

    return over


def _each_matrix(function: Callable[[Any], Any], a: Array) -> Array:
    _limit(a.size * max(a.shape[-2:]), _MOST_MATRIX_STEPS)
    with mpmath.workprec(_BITS):
        matrices = _plain(a).reshape(-1, *a.shape[-2:]).tolist()
        found = [function(mpmath.matrix(rows)) for rows in matrices]
        listed = [item.tolist() if isinstance(item, mpmath.matrix) else item for item in found]
        return numpy.array(listed, dtype=complex)


def _product(a: Array, b: Array) -> Array:
    _limit(a.size * (b.shape[-1] if b.ndim > 1 else 1), _MOST_PRODUCTS)
    return a @ b


def _added_product(start: Array, a: Array, b: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    return beta * start + alpha * _product(a, b)


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, dim: Any = None, keepdim: bool = False) -> Array:
        return function(x, axis=dim if isinstance(dim, int) else tuple(dim or range(x.ndim)))

    return reduce


def _log_softmax(x: Array, dim: int, _: bool) -> Array:
    shifted = x - x.max(dim, keepdims=True)
    return shifted - numpy.log(numpy.exp(shifted).sum(dim, keepdims=True))


def _scaled(x: Array, length: int, normalization: int) -> Array:
    return x / (1, numpy.sqrt(numpy.longdouble(length)), length)[normalization]


def _complex_transform(x: Array, dims: list[int], normalization: int, forward: bool) -> Array:
    transform = numpy.fft.fftn if forward else partial(numpy.fft.ifftn, norm="forward")
    return _scaled(transform(x, axes=dims), math.prod(x.shape[dim] for dim in dims), normalization)


def _from_real(x: Array, dims: list[int], normalization: int, onesided: bool) -> Array:
    whole = _complex_transform(x, dims, normalization, True)
    return whole.take(range(x.shape[dims[-1]] // 2 + 1), dims[-1]) if onesided else whole


def _to_real(x: Array, dims: list[int], normalization: int, last: int) -> Array:
    sizes = [*(x.shape[dim] for dim in dims[:-1]), last]
    return _scaled(numpy.fft.irfftn(x, sizes, dims, "forward"), math.prod(sizes), normalization)


def _solve(a: Array, b: Array, left: bool = True, check_errors: bool = False) -> Array:
    """Iterative refinement: only the residual needs the wide type."""
    if not left:
        return _solve(a.swapaxes(-1, -2), b.swapaxes(-1, -2)).swapaxes(-1, -2)
    b = b[..., None] if b.ndim == 1 or b.shape == a.shape[:-1] else b
    x = numpy.linalg.solve(_plain(a), _plain(b)).astype(numpy.result_type(a, b))
    for _ in range(2):
        x += numpy.linalg.solve(_plain(a), _plain(b - _product(a, x)))
    return x


def _identity_for(a: Array) -> Array:
    return numpy.broadcast_to(numpy.eye(a.shape[-1], dtype=a.dtype), a.shape)


def _solve_triangular(
    a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    part = numpy.triu(a, int(unitriangular)) if upper else numpy.tril(a, -int(unitriangular))
    part = part + unitriangular * _identity_for(a)
    return _solve(part, b[(None,) * max(a.ndim - b.ndim, 0)], left)


def _hermitian(a: Array, upper: bool) -> Array:
    half = numpy.triu(a, 1) if upper else numpy.tril(a, -1)
    return half + half.conj().swapaxes(-1, -2) + a.real * _identity_for(a)


def _cholesky(a: Array, upper: bool = False, check_errors: bool = False) -> Array:
    lower = _each_matrix(mpmath.cholesky, _hermitian(a, upper))
    return lower.conj().swapaxes(-1, -2) if upper else lower


def _eigenvalues(a: Array, half: str = "L", compute_v: bool = True) -> Array:
    return _each_matrix(partial(mpmath.eigh, eigvals_only=True), _hermitian(a, half == "U"))


def _least_squares(a: Array, b: Array, rcond: Any = None, driver: Any = None) -> Array:
    """For full rank, by the normal equations, which long doubles refine."""
    b = b[..., None] if b.ndim == 1 or b.shape == a.shape[:-1] else b
    adjoint = a.conj().swapaxes(-1, -2)
    if a.shape[-2] < a.shape[-1]:
        return _product(adjoint, _solve(_product(a, adjoint), b))
    gram = _product(adjoint, a)
    x = _solve(gram, _product(adjoint, b))
    return x + _solve(gram, _product(adjoint, b - _product(a, x)))


def _incomplete_gamma(is_upper: bool, a: Any, x: Any) -> Any:
    limits = (x, mpmath.inf) if is_upper else (0, x)
    # Outside PyTorch's domain, mpmath may take minutes.
    return mpmath.gammainc(a, *limits, regularized=True) if a > 0 and x > 0 else math.nan


def _chebyshev(kind: str, is_shifted: bool, x: Any, n: Any) -> Any:
    x, n = 2 * x - 1 if is_shifted else x, int(n)
    if kind == "t":
        return mpmath.chebyt(n, x)
    return mpmath.chebyu(n, x) + ("vuw".index(kind) - 1) * mpmath.chebyu(n - 1, x)


_BY_NUMPY = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh hypot logaddexp"
_BY_MPMATH: dict[str, Callable[..., Any]] = {
    "erf": mpmath.erf,
    "erfc": mpmath.erfc,
    "erfinv": mpmath.erfinv,
    "erfcx": lambda x: mpmath.exp(x * x) * mpmath.erfc(x),
    "ndtri": lambda x: mpmath.sqrt(2) * mpmath.erfinv(2 * x - 1),
    "log_ndtr": lambda x: mpmath.log(mpmath.ncdf(x)),
    "lgamma": lambda x: mpmath.loggamma(x).real,
    "digamma": mpmath.digamma,
    "polygamma": mpmath.polygamma,
    "zeta": mpmath.zeta,
    "igamma": partial(_incomplete_gamma, False),
    "igammac": partial(_incomplete_gamma, True),
    "sinc": mpmath.sincpi,
    "airy_ai": mpmath.airyai,
    "i0": partial(mpmath.besseli, 0),
    "i1": partial(mpmath.besseli, 1),
    "i0e": lambda x: mpmath.besseli(0, x) * mpmath.exp(-abs(x)),
    "i1e": lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x)),
    **{
        f"{prefix}bessel_{kind}{order}": partial(getattr(mpmath, f"bessel{kind}"), order)
        for prefix, kinds in (("", "jy"), ("modified_", "ik"))
        for kind in kinds
        for order in (0, 1)
    },
    **{
        f"{prefix}chebyshev_polynomial_{kind}": partial(_chebyshev, kind, bool(prefix))
        for prefix in ("", "shifted_")
        for kind in "tuvw"
    },
    "hermite_polynomial_h": lambda x, n: mpmath.hermite(int(n), x),
    "laguerre_polynomial_l": lambda x, n: mpmath.laguerre(int(n), 0, x),
    "legendre_polynomial_p": lambda x, n: mpmath.legendre(int(n), x),
}

# By the op's name, without underscores at its ends or the prefix `special_`.
FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(numpy, name) for name in _BY_NUMPY.split()},
    **{
        f"a{name}": getattr(numpy, f"arc{name}")
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    "pow": numpy.power,
    "rsqrt": lambda x: 1 / numpy.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + numpy.exp(-x)),
    **{name: _pointwise(function) for name, function in _BY_MPMATH.items()},
    **{name: _reduction(getattr(numpy, name)) for name in ("sum", "mean", "prod")},
    "cumsum": numpy.cumsum,
    "cumprod": numpy.cumprod,
    "log_softmax": _log_softmax,
    "softmax": lambda *arguments: numpy.exp(_log_softmax(*arguments)),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _product),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _added_product),
    "fft_c2c": _complex_transform,
    "fft_r2c": _from_real,
    "fft_c2r": _to_real,
    "linalg_solve_ex": _solve,
    "linalg_solve_triangular": _solve_triangular,
    "linalg_inv_ex": lambda a, check_errors=False: _solve(a, _identity_for(a)),
    "linalg_det": partial(_each_matrix, mpmath.det),
    "linalg_cholesky_ex": _cholesky,
    "linalg_eigh": _eigenvalues,
    "linalg_lstsq": _least_squares,
    "linalg_matrix_exp": partial(_each_matrix, mpmath.expm),
}
