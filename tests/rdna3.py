"""The arithmetic of RDNA 3's matrix instruction, which is not exact even on small integers.

It follows AMD's measurements, which its emulator rocjitsu describes. Two products at a time join the
accumulator. All three are truncated to one grid, and a product of the other sign than the accumulator
is then one step of the grid too large.
"""

import numpy


def _exponents(values, least=-1000):
    return numpy.where(values == 0, -1000, numpy.maximum(numpy.frexp(values)[1] - 1, least))


def matmul(a, b, least_exponent):
    """a b^T in float32. A subnormal factor is aligned as if it had `least_exponent`."""
    padding = ((0, 0), (0, -a.shape[1] % 16))
    a, b = numpy.pad(a, padding)[:, None], numpy.pad(b, padding)[None]
    acc = numpy.zeros((a.shape[0], b.shape[1], 1))
    for k in range(0, a.shape[-1], 2):
        left, right = a[..., k : k + 2], b[..., k : k + 2]
        terms = numpy.concatenate([acc, left * right], -1)
        factors = _exponents(left, least_exponent) + _exponents(right, least_exponent)
        grid = numpy.maximum(factors.max(-1) - 24, _exponents(terms).max(-1) - 26)[..., None]
        steps = numpy.floor(numpy.ldexp(abs(terms), -grid))
        steps = numpy.where(numpy.signbit(terms) == numpy.signbit(acc), steps, -steps - 1)
        acc = numpy.ldexp(steps.sum(-1, keepdims=True), grid) * numpy.copysign(1, acc)
        acc = acc.astype(numpy.float32).astype(numpy.float64) + 0.0
    return acc[..., 0].astype(numpy.float32)
