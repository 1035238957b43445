// Special functions for results narrower than float64, computed in float64. They need only ten digits,
// so each is a polynomial, or a loop whose lanes step together, which suits vectors. special.cl has the exact forms.
#include "pointwise/bernoulli.cl"
#include "pointwise/special_fits.cl"

#if USES_VECTORS
#define ROUGH_LOG(a) convert_double16(log(convert_float16(a)))
#else
#define ROUGH_LOG(a) log(a)
#endif
#define OF_ORDER(order, prefix, suffix, a) (order ? prefix##1##suffix(a) : prefix##0##suffix(a))

// `complement` is 1 - a^2, which the caller can form without cancelling.
INLINE Lanes inverse_erf(Lanes a, Lanes complement) {
  const Lanes w = -ROUGH_LOG(complement), central = a * erfinv_central(w);
  if (!IN_ANY_LANE(w > 8)) return central;
  const Lanes root = sqrt(4 - log(complement));
  return w > 8 ? a * root * (complement == 0 ? 1 : erfinv_tail(1 / root)) : central;
}

INLINE Lanes normal_quantile(Lanes p) { return M_SQRT2 * inverse_erf(2 * p - 1, 4 * p * (1 - p)); }

// exp(a^2) erfc(a)
INLINE Lanes scaled_erfc(Lanes a) {
  const Lanes r = 0.5 / (a * a), near = a < 25 ? a : 0;
  return a < 25 ? exp(near * near) * erfc(near) : (1 - r * (1 - 3 * r * (1 - 5 * r))) * (M_2_SQRTPI / 2) / a;
}

INLINE Lanes log_normal_cdf(Lanes a) {
  const Lanes t = a * M_SQRT1_2, tail = erfc(fabs(t)) / 2;
  Lanes result = a < 0 ? log(tail) : log1p(-tail);
  if (IN_ANY_LANE(t < -25)) result = t < -25 ? log(scaled_erfc(-t) / 2) - t * t : result;
  return result;
}

// The gamma functions shift their argument to where their asymptotic series holds, and reflect a negative one.
#define SHIFT 7

// The sum of B(2k) r^(2k - 2) over the Bernoulli numbers B. Each term is divided by the first `factors` of 2k and 2k - 1.
INLINE Lanes bernoulli_series(Lanes r, int factors) {
  Lanes sum = 0;
  UNROLL for (int k = 8; k > 0; k--) {
    const int divisor = (factors > 0 ? 2 * k : 1) * (factors > 1 ? 2 * k - 1 : 1);
    sum = fma(sum, r * r, (Lanes)(bernoulli(k) / divisor));
  }
  return sum;
}

INLINE Lanes log_gamma(Lanes a) {
  const Lanes x = a < 0 ? 1 - a : a, z = x < SHIFT ? x + SHIFT : x, r = 1 / z;
  Lanes skipped = fabs(x);
  UNROLL for (int k = 1; k < SHIFT; k++) skipped *= x + k;
  skipped = x < SHIFT ? skipped : 1;
  if (IN_ANY_LANE(a < 0)) skipped = a < 0 ? skipped * PI / fabs(sinpi(a)) : skipped;
  const Lanes stirling = (z - 0.5) * log(z) - z + 0.91893853320467274178 + r * bernoulli_series(r, 2);
  const Lanes result = stirling - log(skipped);
  return fabs(a) == INFINITY ? INFINITY : a == 1 || a == 2 ? 0 : a < 0 ? -result : result;
}

INLINE Lanes digamma(Lanes a) {
  const Lanes x = a < 0 ? 1 - a : a, r = 1 / (x + SHIFT);
  Lanes numerator = 1, denominator = x;  // of the sum of 1 / (x + k)
  UNROLL for (int k = 1; k < SHIFT; k++) {
    numerator = fma(numerator, x + k, denominator);
    denominator *= x + k;
  }
  Lanes result = log(x + SHIFT) - r * (0.5 + r * bernoulli_series(r, 1)) - numerator / denominator;
  if (IN_ANY_LANE(a < 0)) result = a < 0 ? (a == floor(a) ? NAN : result - PI / tanpi(a)) : result;
  return a == INFINITY ? a : result;
}

INLINE Lanes trigamma(Lanes a) {
  const Lanes x = a < 0 ? 1 - a : a, r = 1 / (x + SHIFT);
  Lanes result = r * (1 + r * (0.5 + r * bernoulli_series(r, 0)));
  UNROLL for (int k = 0; k < SHIFT; k++) result += 1 / ((x + k) * (x + k));
  if (!IN_ANY_LANE(a < 0)) return result;
  const Lanes ratio = PI / sin(PI * a);  // so, as on the CPU, huge but finite at the poles
  return a < 0 ? ratio * ratio - result : result;
}

// x^-s, for an integer s where x is negative. It is quicker than pow, and has digits enough.
INLINE Lanes inverse_power(Lanes x, Lanes s) {
  const Lanes size = fabs(x) == 1 ? 1 : exp(-s * log(fabs(x)));
  return x < 0 && s / 2 != floor(s / 2) ? -size : size;
}

// Hurwitz's, by the Euler-Maclaurin formula. A lane stops adding terms once they no longer count.
INLINE Lanes zeta(Lanes s, Lanes q) {
  const Lanes invalid = s != s || q != q || (q < 0 && s != floor(s)) ? NAN : (Lanes)0;
  const Lanes undefined = s < 1 ? NAN : s == 1 || (q <= 0 && q == floor(q)) ? INFINITY : invalid;
  Lanes x = undefined == 0 ? q : SHIFT, sum = 0, term = inverse_power(x, s);
#define GOES_ON (undefined == 0 && (x < 0 || (x < SHIFT + s && fabs(term) * (1 + x / (s - 1)) > 0x1p-40 * fabs(sum))))
  for (; IN_ANY_LANE(GOES_ON); term = inverse_power(x, s)) {
    const Lanes step = GOES_ON ? (Lanes)1 : 0;
    sum = step != 0 ? sum + term : sum;
    x += step;
  }
#undef GOES_ON
  const Lanes r = 1 / x;
  Lanes factor = s * r / 2, series = 0.5 + x / (s - 1);
  UNROLL for (int k = 1; k <= 6; k++) {
    series += bernoulli(k) * factor;
    factor *= (s + 2 * k - 1) * (s + 2 * k) * (r * r * (1.0 / ((2 * k + 1) * (2 * k + 2))));
  }
  return undefined != 0 ? undefined : sum + (x < SHIFT + s || term == 0 ? term : term * series);
}

// For an order of 2 or more.
INLINE Lanes polygamma(Lanes order, Lanes a) {
  Lanes factor = -1;
  for (double k = 1; IN_ANY_LANE(k <= order && fabs(factor) < INFINITY); k++) factor *= -k;
  return factor * zeta(order + 1, a);
}

// The regularised incomplete gamma function, or its complement: by its series up to a little past the peak,
// and by a continued fraction beyond.
INLINE Lanes incomplete_gamma(Lanes a, Lanes x, bool upper) {
  const Lanes limit = a == 0 || x == INFINITY ? (Lanes)(upper ? 0.0 : 1.0) : x == 0 || a == INFINITY ? (Lanes)(upper ? 1.0 : 0.0) : -1;
  const Lanes known = !(a >= 0 && x >= 0) || (a == x && (a == 0 || a == INFINITY)) ? NAN : limit;
  a = known == -1 ? a : 1, x = known == -1 ? x : 1;
  const Lanes power = a * log(x), scale = exp(power - x - log_gamma(a));
  const Lanes near = x < a + 3 ? x : 0;
  Lanes term = 1, sum = 1;
  for (double k = 1; k < 1 << 20 && IN_ANY_LANE(term > 0x1p-50); k += 2) {
    const Lanes share = term * near / ((a + k) * (a + k + 1));
    sum += share * (a + k + 1) + (term = share * near);
  }
  Lanes result = upper ? 1 - sum * scale / a : sum * scale / a;
  if (upper && IN_ANY_LANE(a < 1e-4)) {  // where 1 minus the lower function would cancel
    term = 1, sum = 0;
    for (int k = 1; k < 28; k++) term *= -near / k, sum += term / (a + k);
    const Lanes exponent = power + a * (0.57721566490153286061 - a * (PI * PI / 12 - a * 0.40068563438653142847));
    result = a < 1e-4 ? -expm1(exponent) - exp(exponent) * a * sum : result;
  }
  if (IN_ANY_LANE(near == 0)) {
    // Steed's method, in which each term adds a correction to the fraction so far.
    const Lanes first = near == 0 ? x + 1 - a : INFINITY;
    Lanes ratio = 1 / first, change = ratio, fraction = ratio;
    for (double k = 1; k < 1 << 20 && IN_ANY_LANE(fabs(change) > 0x1p-38 * fraction); k++) {
      const Lanes before = k * (a - k) * ratio;
      ratio = 1 / (first + 2 * k + before);
      fraction += change *= -before * ratio;
    }
    result = near != 0 ? result : upper ? scale * fraction : 1 - scale * fraction;
  }
  return known == -1 ? result : known;
}

// The modified Bessel function I of order 0 or 1, over exp |a|.
INLINE Lanes scaled_bessel_i(int order, Lanes a) {
  const Lanes v = 1 / (fabs(a) + 4), even = OF_ORDER(order, i, _scaled, v) * sqrt(v);
  return order ? even * (v == 0 ? copysign((Lanes)1, a) : a * v) : even;
}

INLINE Lanes bessel_k(int order, Lanes a, bool is_scaled) {
  const Lanes i = OF_ORDER(order, i, _near, a * a), regular = OF_ORDER(order, k, _near, a * a);
  const Lanes near = order ? 1 / a + a * (regular + log(a) * i) : regular - log(a) * i;
  const Lanes far = OF_ORDER(order, k, _scaled, 1 / a) / sqrt(a);
  const Lanes factor = exp(is_scaled ? a : -a);
  const Lanes result = is_scaled ? (a < 2 ? near * factor : far) : (a < 2 ? near : far * factor);
  return a == 0 ? INFINITY : result;
}

// sqrt(pi x) times the Bessel function J of Hankel's form, with the phase of order 0. With `is_y`, Y.
INLINE Lanes wave(Lanes x, Lanes p, Lanes q, bool is_y) {
  Lanes cosine;
  const Lanes sine = sincos(x, &cosine), along = cosine + sine, across = sine - cosine;
  return is_y ? p * across + q * along : p * along - q * across;
}

// J or Y, of order 0 or 1.
INLINE Lanes bessel(int order, Lanes a, bool is_y) {
  const Lanes x = fabs(a), power = order ? x : 1, j = power * OF_ORDER(order, j, _near, x * x);
  Lanes result = j;
  if (is_y) result = power * OF_ORDER(order, y, _near, x * x) + 2 / PI * (log(x) * j - (order ? 1 / x : 0));
  if (IN_ANY_LANE(x > 8)) {
    const Lanes p = OF_ORDER(order, hankel, _p, 1 / x), q = OF_ORDER(order, hankel, _q, 1 / x);
    const Lanes far = wave(x, p, q, order ? !is_y : is_y) / sqrt(PI * x);
    result = x > 8 ? (order && is_y ? -far : far) : result;
  }
  if (is_y) return a < 0 ? NAN : a == 0 ? -INFINITY : result;
  return order ? (a < 0 ? -result : result) : result;
}

INLINE Lanes airy_ai(Lanes a) {
  const Lanes root = sqrt(fabs(a)), phase = 2 * fabs(a) * root / 3, v = 1 / phase;
  Lanes far = airy_scaled(v) * exp(-phase);
  if (IN_ANY_LANE(a < -4)) far = a < 0 ? wave(phase, airy_p(v), airy_q(v), false) / sqrt(2 * PI) : far;
  return fabs(a) == INFINITY ? NAN : a >= -4 && a <= 1 ? airy_near(a) : far / sqrt(root);
}
