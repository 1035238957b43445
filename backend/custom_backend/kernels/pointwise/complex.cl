// Functions of complex numbers, on their principal branches. Infinities and NaNs give what C99's
// Annex G asks, since the CPU calls C's functions.
#include "core/arithmetic.cl"

#define ONE ((Value)(1, 0))
#define REAL_PI ((Real)3.14159265358979323846)
#define LN_2 ((Real)0.69314718055994530942)
#define LN_10 ((Real)2.30258509299404568402)
// Beyond this modulus, 1 is lost beside z * z in every precision.
#define LARGE_MODULUS 1e9f

INLINE Value conjugate(Value z) { return (Value)(z.x, -z.y); }
INLINE Value times_i(Value z) { return (Value)(-z.y, z.x); }
INLINE Value over_i(Value z) { return (Value)(z.y, -z.x); }
INLINE Value plus(Value z, Real shift) { return (Value)(z.x + shift, z.y); }
INLINE Real modulus(Value z) { return hypot(z.x, z.y); }
INLINE bool is_zero(Value z) { return z.x == 0 && z.y == 0; }

// A runtime's cosine may miss its peaks by an ULP, and 1 + exp(i pi) then has a real part.
INLINE Real cosine(Real angle) {
  Real c;
  const Real s = sincos(angle, &c);
  return 1 - s * s / 2 == 1 ? copysign((Real)1, c) : c;
}

// factor * exp(x), where exp(x) alone overflows. A zero factor stays zero.
INLINE Real times_large_exp(Real factor, Real x) {
  const Real root = exp(x / 2);
  return factor == 0 ? factor : factor * root * root;
}

INLINE Value complex_exp(Value z) {
  if (isinf(z.x) && !isfinite(z.y)) return z.x > 0 ? (Value)(z.x, NAN) : 0;
  const Real size = exp(z.x), c = cosine(z.y), s = sin(z.y);
  if (isinf(size)) return (Value)(times_large_exp(c, z.x), times_large_exp(s, z.x));
  return (Value)(size * c, z.y == 0 ? z.y : size * s);
}

// The plain formula rounds less, wherever it does not cancel.
INLINE Value complex_expm1(Value z) {
  const Real s = sin(z.y / 2), c = cosine(z.y), size = exp(z.x);
  return (Value)(size * c < 0.5f ? exact_fma(size, c, -1) : expm1(z.x) * c - 2 * s * s, size * sin(z.y));
}

INLINE Real log_modulus(Value z, Real size) { return isinf(size) ? log(modulus(z / 2)) + LN_2 : log(size); }

// Near the unit circle, |z|^2 - 1 is formed without first rounding |z|.
INLINE Value complex_log(Value z) {
  const Real size = modulus(z), larger = fmax(fabs(z.x), fabs(z.y)), smaller = fmin(fabs(z.x), fabs(z.y));
  const bool is_near = size > 0.7f && size < 1.4f;
  return (Value)(is_near ? log1p(exact_fma(larger - 1, larger + 1, smaller * smaller)) / 2 : log_modulus(z, size), atan2(z.y, z.x));
}

INLINE Value complex_log1p(Value z) {
  if (!(modulus(z) < 0.5f)) return complex_log(plus(z, 1));
  return (Value)(log1p(exact_fma(z.x, z.x + 2, z.y * z.y)) / 2, atan2(z.y, z.x + 1));
}

INLINE Value complex_sqrt(Value z) {
  if (is_zero(z) || isinf(z.y)) return (Value)(fabs(z.y), z.y);
  // Scaled so that the sum neither overflows nor rounds to zero.
  const Real extent = fmax(fabs(z.x), fabs(z.y)), scale = extent > LARGE_MODULUS ? 0.5f : extent < 1 / LARGE_MODULUS ? 0x1p27f : 1;
  const Value w = z * (scale * scale);
  const Real larger = sqrt(fabs(w.x) / 2 + modulus(w) / 2) / scale, smaller = fabs(z.y) / (2 * larger);
  return z.x >= 0 ? (Value)(larger, copysign(smaller, z.y)) : (Value)(smaller, copysign(larger, z.y));
}

// Where a value points: an infinite part outweighs any other, and a NaN counts for nothing.
INLINE Value direction(Value z) {
  if (any(isinf(z))) return copysign((Value)(isinf(z.x), isinf(z.y)), z);
  return (Value)(isnan(z.x) ? 0 : z.x, isnan(z.y) ? 0 : z.y);
}

// An infinite factor gives an infinite product, even if its other part is NaN.
INLINE Value annex_g_multiply(Value a, Value b) {
  const Value plain = multiply(a, b);
  const bool is_spurious_nan = all(isnan(plain)) && any(isinf(a) | isinf(b));
  return is_spurious_nan ? multiply(direction(a), direction(b)) * INFINITY : plain;
}

INLINE Value power(Value base, Value exponent) {
  if (is_zero(exponent)) return ONE;
  return is_zero(base) && exponent.x > 0 ? 0 : complex_exp(annex_g_multiply(exponent, complex_log(base)));
}

// (sinh(x) * by_sinh, cosh(x) * by_cosh). A zero stays zero beside an infinity or a NaN.
INLINE Value hyperbolic_products(Real x, Real by_sinh, Real by_cosh) {
  const Real c = cosh(x), odd = signbit(x) ? -by_sinh : by_sinh;
  if (isinf(c)) return (Value)(times_large_exp(odd / 2, fabs(x)), times_large_exp(by_cosh / 2, fabs(x)));
  return (Value)(by_sinh == 0 ? odd : x == 0 && isnan(by_sinh) ? x : sinh(x) * by_sinh, by_cosh == 0 ? by_cosh : c * by_cosh);
}

INLINE Value complex_sinh(Value z) {
  if (isinf(z.x) && !isfinite(z.y)) return (Value)(INFINITY, NAN);
  return hyperbolic_products(z.x, cosine(z.y), sin(z.y));
}

INLINE Value complex_cosh(Value z) {
  if (isinf(z.x) && !isfinite(z.y)) return (Value)(INFINITY, NAN);
  return hyperbolic_products(z.x, sin(z.y), cosine(z.y)).yx;
}

INLINE Value complex_tanh(Value z) {
  if (!isfinite(z.y)) return isinf(z.x) ? (Value)(copysign((Real)1, z.x), 0) : (Value)(z.x == 0 ? z.x : NAN, NAN);
  if (isnan(z.x) && z.y == 0) return z;
  const Real s = sin(z.y), c = cosine(z.y);
  if (fabs(z.x) > 20) return (Value)(copysign((Real)1, z.x), 4 * s * c * exp(-2 * fabs(z.x)));
  const Real h = sinh(z.x);
  return (Value)(h * cosh(z.x), s * c) / (h * h + c * c);
}

INLINE Value complex_sin(Value z) { return complex_sinh(z.yx).yx; }
INLINE Value complex_cos(Value z) { return complex_cosh(times_i(z)); }
INLINE Value complex_tan(Value z) { return over_i(complex_tanh(times_i(z))); }

// The inverses go through sqrt(1 - z) and sqrt(1 + z), which keeps the side of a cut (Kahan, 1987).
// Far out those products would overflow, and log(2 z) is as good.
INLINE Value complex_asin(Value z) {
  const Real size = modulus(z);
  if (size > LARGE_MODULUS) return (Value)(atan2(z.x, fabs(z.y)), copysign(log_modulus(z, size) + LN_2, z.y));
  if (z.x == 0 && isnan(z.y)) return z;
  const Value p = complex_sqrt(plus(-z, 1)), q = complex_sqrt(plus(z, 1));
  return (Value)(atan2(z.x, p.x * q.x - p.y * q.y), asinh(p.x * q.y - p.y * q.x));
}

INLINE Value complex_acosh(Value z) {
  const Real size = modulus(z);
  if (size > LARGE_MODULUS) return (Value)(log_modulus(z, size) + LN_2, atan2(z.y, z.x));
  if (z.x == 0 && isnan(z.y)) return (Value)(NAN, REAL_PI / 2);
  const Value p = complex_sqrt(plus(z, -1)), q = complex_sqrt(plus(z, 1));
  return (Value)(asinh(p.x * q.x + p.y * q.y), 2 * atan2(p.y, q.x));
}

INLINE Value complex_acos(Value z) {
  const Value w = complex_acosh(z);
  return (Value)(fabs(w.y), -copysign(w.x, z.y));
}

INLINE Value complex_atanh(Value z) {
  const Real half_size = modulus(z / 2);
  if (half_size > LARGE_MODULUS) {  // 1 / z, a quarter turn away
    const Real real = isinf(half_size) ? copysign((Real)0, z.x) : z.x / 4 / half_size / half_size;
    return (Value)(real, isnan(z.y) ? z.y : copysign(REAL_PI / 2, z.y));
  }
  if (z.x == 0 && isnan(z.y)) return z;
  const Real along = fabs(z.x), gap = 1 - along;
  const bool is_at_pole = gap == 0 && fabs(z.y) < 1 / LARGE_MODULUS;  // where y * y may underflow
  const Real real = is_at_pole ? (LN_2 - log(fabs(z.y))) / 2 : log1p(4 * along / (gap * gap + z.y * z.y)) / 4;
  return (Value)(copysign(real, z.x), atan2(2 * z.y, gap * (1 + along) - z.y * z.y) / 2);
}

INLINE Value complex_asinh(Value z) { return over_i(complex_asin(times_i(z))); }
INLINE Value complex_atan(Value z) { return over_i(complex_atanh(times_i(z))); }

INLINE Value complex_log_add_exp(Value a, Value b) {
  if (any(isnan(a) | isnan(b))) return NAN;
  const Value larger = a.x < b.x ? b : a, smaller = a.x < b.x ? a : b;
  if (smaller.x == INFINITY) return complex_log(complex_exp(a) + complex_exp(b));
  if (larger.x == -INFINITY) return smaller;
  return larger + complex_log1p(complex_exp(smaller - larger));
}

INLINE Value interpolated(Value from, Value to, Value weight) {
  const bool near_start = modulus(weight) < 0.5f;
  return add_scaled(near_start ? from : to, to - from, near_start ? weight : plus(weight, -1));
}
