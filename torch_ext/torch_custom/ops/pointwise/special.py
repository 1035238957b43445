"""The pointwise table for special functions."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_custom._dispatch.outputs import output
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.pointwise._elementwise import PointwiseSpec, compute, register


def _special(expression: str, inputs: str = "a", narrow: str = "") -> PointwiseSpec:
    return PointwiseSpec(
        expression,
        "float",
        "float",
        inputs,
        header="pointwise/special.cl",
        in_float64=True,
        narrow=narrow,
    )


def _polynomial(expression: str) -> PointwiseSpec:
    return replace(_special(expression, "a b"), on_vectors=True)


_DIGAMMA = _special("digamma(a)", narrow="digamma(a)")
# The four kinds differ only in their polynomial of degree 1.
_CHEBYSHEV_KINDS = {"t": "{a}", "u": "2 * {a}", "v": "2 * {a} - 1", "w": "2 * {a} + 1"}
_MODIFIED_BESSELS = [
    (
        "special_i{n}.out special_modified_bessel_i{n}.out",
        "bessel_i({n}, a, false)",
        "scaled_bessel_i({n}, a) * exp(fabs(a))",
    ),
    ("special_i{n}e.out", "bessel_i({n}, a, true)", "scaled_bessel_i({n}, a)"),
    (
        "special_modified_bessel_k{n}.out",
        "scaled_bessel_k({n}, a) * exp(-a)",
        "bessel_k({n}, a, false)",
    ),
    (
        "special_scaled_modified_bessel_k{n}.out",
        "scaled_bessel_k({n}, a)",
        "bessel_k({n}, a, true)",
    ),
]
TABLE = [
    ("digamma.out", _DIGAMMA),
    ("special_zeta.out", _special("zeta(a, b)", "a b", narrow="zeta(a, b)")),
    ("erfinv.out", _special("inverse_erf(a)", narrow="inverse_erf(a, (1 - a) * (1 + a))")),
    ("special_erfcx.out", _special("scaled_erfc(a)", narrow="scaled_erfc(a)")),
    ("special_ndtri.out", _special("normal_quantile(a)", narrow="normal_quantile(a)")),
    ("special_log_ndtr.out", _special("log_normal_cdf(a)", narrow="log_normal_cdf(a)")),
    (
        "igamma.out",
        _special("incomplete_gamma(a, b, false)", "a b", narrow="incomplete_gamma(a, b, false)"),
    ),
    (
        "igammac.out",
        _special("incomplete_gamma(a, b, true)", "a b", narrow="incomplete_gamma(a, b, true)"),
    ),
    *(
        (
            names.format(n=n).replace("special_i0.", "i0."),
            _special(exact.format(n=n), narrow=narrow.format(n=n)),
        )
        for names, exact, narrow in _MODIFIED_BESSELS
        for n in (0, 1)
    ),
    *(
        (
            f"special_bessel_{kind}{order}.out",
            _special(
                f"bessels({order}, a).{kind}", narrow=f"bessel({order}, a, {int(kind == 'y')})"
            ),
        )
        for kind in "jy"
        for order in (0, 1)
    ),
    ("special_airy_ai.out", _special("airy_ai(a)", narrow="airy_ai(a)")),
    ("special_spherical_bessel_j0.out", _special("a == 0 ? 1 : isinf(a) ? 0 : sin(a) / a")),
    ("special_hermite_polynomial_h.out", _polynomial("hermite(a, b, 2 * a)")),
    ("special_hermite_polynomial_he.out", _polynomial("probabilists_hermite(a, b, a)")),
    ("special_laguerre_polynomial_l.out", _polynomial("laguerre(a, b, 1 - a)")),
    ("special_legendre_polynomial_p.out", _polynomial("legendre(a, b, a)")),
    *(
        (
            f"special_{prefix}chebyshev_polynomial_{kind}.out",
            _polynomial(f"chebyshev({a}, b, {first.format(a=a)})"),
        )
        for prefix, a in (("", "a"), ("shifted_", "(2 * a - 1)"))
        for kind, first in _CHEBYSHEV_KINDS.items()
    ),
]
for _names, _spec in TABLE:
    register(_names, _spec)

_POLYGAMMA = _special("polygamma(b, a)", "a b:setting", narrow="polygamma(b, a)")
_LOW_ORDERS = {0: _DIGAMMA, 1: _special("polygamma(1, a)", narrow="trigamma(a)")}


@kernel("polygamma.out")
def polygamma(n: int, self: Tensor, *, out: Tensor) -> Tensor:
    if n < 0:
        raise RuntimeError("polygamma(n, x) does not support negative n.")
    if n in _LOW_ORDERS:
        return compute("polygamma", _LOW_ORDERS[n], [self], out)
    return compute("polygamma", _POLYGAMMA, [self, n], out)


@kernel("mvlgamma.out")
def mvlgamma(self: Tensor, p: int, *, out: Tensor) -> Tensor:
    result = torch.mvlgamma(self, p)
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"mvlgamma: result type {result.dtype} can't be cast to {out.dtype}")
    return output(out, tuple(result.shape), out.dtype, self.device).copy_(result)
