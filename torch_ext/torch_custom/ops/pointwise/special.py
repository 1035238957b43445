"""The pointwise table for special functions."""

import torch
from torch import Tensor

from torch_custom._dispatch.outputs import output
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.pointwise._elementwise import PointwiseSpec, compute, register


def _special(expression: str, inputs: str = "a") -> PointwiseSpec:
    return PointwiseSpec(
        expression, "float", "float", inputs, header="pointwise/special.cl", in_float64=True
    )


# The four kinds differ only in their polynomial of degree 1.
_CHEBYSHEV_KINDS = {"t": "{a}", "u": "2 * {a}", "v": "2 * {a} - 1", "w": "2 * {a} + 1"}
TABLE = [
    ("digamma.out", _special("digamma(a)")),
    ("special_zeta.out", _special("zeta(a, b)", "a b")),
    ("erfinv.out", _special("inverse_erf(a)")),
    ("special_erfcx.out", _special("scaled_erfc(a)")),
    ("special_ndtri.out", _special("normal_quantile(a)")),
    ("special_log_ndtr.out", _special("log_normal_cdf(a)")),
    ("igamma.out", _special("incomplete_gamma(a, b, false)", "a b")),
    ("igammac.out", _special("incomplete_gamma(a, b, true)", "a b")),
    ("i0.out special_modified_bessel_i0.out", _special("bessel_i(0, a, false)")),
    ("special_i1.out special_modified_bessel_i1.out", _special("bessel_i(1, a, false)")),
    ("special_i0e.out", _special("bessel_i(0, a, true)")),
    ("special_i1e.out", _special("bessel_i(1, a, true)")),
    ("special_modified_bessel_k0.out", _special("scaled_bessel_k(0, a) * exp(-a)")),
    ("special_modified_bessel_k1.out", _special("scaled_bessel_k(1, a) * exp(-a)")),
    ("special_scaled_modified_bessel_k0.out", _special("scaled_bessel_k(0, a)")),
    ("special_scaled_modified_bessel_k1.out", _special("scaled_bessel_k(1, a)")),
    *(
        (f"special_bessel_{kind}{order}.out", _special(f"bessels({order}, a).{kind}"))
        for kind in "jy"
        for order in (0, 1)
    ),
    ("special_airy_ai.out", _special("airy_ai(a)")),
    ("special_spherical_bessel_j0.out", _special("a == 0 ? 1 : isinf(a) ? 0 : sin(a) / a")),
    ("special_hermite_polynomial_h.out", _special("hermite(a, b, 2 * a)", "a b")),
    ("special_hermite_polynomial_he.out", _special("probabilists_hermite(a, b, a)", "a b")),
    ("special_laguerre_polynomial_l.out", _special("laguerre(a, b, 1 - a)", "a b")),
    ("special_legendre_polynomial_p.out", _special("legendre(a, b, a)", "a b")),
    *(
        (
            f"special_{prefix}chebyshev_polynomial_{kind}.out",
            _special(f"chebyshev({a}, b, {first.format(a=a)})", "a b"),
        )
        for prefix, a in (("", "a"), ("shifted_", "(2 * a - 1)"))
        for kind, first in _CHEBYSHEV_KINDS.items()
    ),
]
for _names, _spec in TABLE:
    register(_names, _spec)

_POLYGAMMA = _special("polygamma(b, a)", "a b:setting")


@kernel("polygamma.out")
def polygamma(n: int, self: Tensor, *, out: Tensor) -> Tensor:
    if n < 0:
        raise RuntimeError("polygamma(n, x) does not support negative n.")
    return compute("polygamma", _POLYGAMMA, [self, n], out)


@kernel("mvlgamma.out")
def mvlgamma(self: Tensor, p: int, *, out: Tensor) -> Tensor:
    result = torch.mvlgamma(self, p)
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"mvlgamma: result type {result.dtype} can't be cast to {out.dtype}")
    return output(out, tuple(result.shape), out.dtype, self.device).copy_(result)
