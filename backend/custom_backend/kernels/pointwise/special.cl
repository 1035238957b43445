// Special functions, from their series, integrals and recurrences. They run in float64 where that is
// fast, which makes them accurate to an ULP of a narrower type. special_narrow.cl has quicker forms of some.
#include "pointwise/bernoulli.cl"

#define EPSILON (T_BYTES == 8 ? 0x1p-53f : 0x1p-24f)
#define SQRT_PI ((Value)1.77245385090551602730)
#define SQRT_2 ((Value)1.41421356237309504880)
#define EULER ((Value)0.57721566490153286061)
#define MAX_TERMS 4000

INLINE Value digamma(Value a) {
  if (a == 0) return copysign((Value)INFINITY, -a);
  Value shift = 0, series = 0;
  if (a < 0) {
    if (a == floor(a)) return NAN;
    shift = -PI / tan(PI * (a - rint(a)));
    a = 1 - a;
  }
  for (; a < 10; a += 1) shift -= 1 / a;
  for (int k = 8; k > 0; k--) series = (series + bernoulli(k) / (2 * k)) / (a * a);
  return shift + (log(a) - 0.5f / a - series);
}

// Hurwitz's, by the Euler-Maclaurin formula.
INLINE Value zeta(Value s, Value q) {
  if (s <= 1) return s == 1 ? INFINITY : NAN;
  if (q <= 0 && (q == floor(q) || s != floor(s))) return q == floor(q) ? INFINITY : NAN;
  if (s != s) return s;
  Value sum = 0;
  for (int k = 0; k < 9 || q < 10; k++, q += 1) {
    const Value term = pow(q, -s);
    sum += term;
    if (q > 0 && !(fabs(term) > EPSILON * fabs(sum) * (s - 1) / q)) return sum;
  }
  const Value first = pow(q, -s);
  Value factor = first * s / (2 * q), tail = first / 2;
  for (int k = 1; k <= 10; k++) {
    tail += bernoulli(k) * factor;
    factor *= (s + 2 * k - 1) * (s + 2 * k) / ((2 * k + 1) * (2 * k + 2) * q * q);
  }
  return sum + (tail + first * q / (s - 1));
}

INLINE Value polygamma(Value order, Value a) {
  if (order == 0) return digamma(a);
  if (order == 1 && a < 0) {
    const Value ratio = PI / sin(PI * a);  // so, as on the CPU, huge but finite at the poles
    return ratio * ratio - zeta(2, 1 - a);
  }
  Value factor = -1;
  for (int k = 1; k <= order && !isinf(factor); k++) factor *= -k;
  return factor * zeta(order + 1, a);
}

// exp(a^2) erfc(a)
INLINE Value scaled_erfc(Value a) {
  if (a < 5) {
    const Value square = a * a, result = exp(square) * erfc(a);
    return isinf(result) ? result : fma(result, exact_fma(a, a, -square), result);
  }
  Value fraction = a;
  for (int k = 24; k > 0; k--) fraction = a + 0.5f * k / fraction;
  return 1 / (SQRT_PI * fraction);
}

// For 0 <= tail <= 1/2, by Newton's method on the logarithm, which is concave.
INLINE Value inverse_erfc(Value tail) {
  if (tail == 0) return INFINITY;
  const Value target = log(tail);
  Value x = sqrt(-target);
  for (int step = 0; step < 6; step++) {
    const Value scaled = scaled_erfc(x);
    x += (x < 5 ? log(erfc(x) / tail) : log(scaled) - x * x - target) * scaled * SQRT_PI / 2;
  }
  return x;
}

INLINE Value inverse_erf(Value a) {
  if (!(fabs(a) < 0.5f)) return copysign(inverse_erfc(1 - fabs(a)), a);
  Value x = a * SQRT_PI / 2;
  for (int step = 0; step < 4; step++) x -= (erf(x) - a) * exp(x * x) * SQRT_PI / 2;
  return x;
}

INLINE Value normal_quantile(Value p) {
  return SQRT_2 * (p < 0.25f ? -inverse_erfc(2 * p) : inverse_erf(2 * p - 1));
}

INLINE Value log_normal_cdf(Value a) {
  const Value t = a / SQRT_2;
  return a < -1 ? log(scaled_erfc(-t) / 2) - t * t : log1p(-erfc(t) / 2);
}

// The modified Bessel function I of order 0 or 1. `scaled` divides it by exp |a|.
INLINE Value bessel_i(int order, Value a, bool scaled) {
  const Value x = fabs(a), sign = order && a < 0 ? -1 : 1;
  Value term = 1, sum = 1;
  if (x < (T_BYTES == 8 ? 25 : 10)) {
    // Term k has k times the error of the square, and gradients subtract nearly equal results.
    const Value square = x * x, error = exact_fma(x, x, -square);
    Value compensation = 0;
    for (int k = 1; term > EPSILON * sum; k++) {
      const Value before = sum, per_square = term / (4 * k * (k + order));
      sum += term = per_square * square;
      compensation += (before - sum) + term + k * per_square * error;
    }
    return (sum + compensation) * (order ? a / 2 : 1) * (scaled ? exp(-x) : 1);
  }
  for (int k = 1; k < 25; k++) sum += term *= ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * x);
  return sign * sum / (4 * sqrt(PI / 8 * x)) * (scaled ? 1 : exp(x));  // 2 pi x may overflow
}

// exp(a) K(a), by the trapezoid rule on the integral of exp(-a (cosh t - 1)) cosh(order t).
INLINE Value scaled_bessel_k(Value order, Value a) {
  if (!(a > 0) || isinf(a)) return a == 0 ? INFINITY : a > 0 ? 0 : NAN;
  if (order == 1 && a < 1e-20f) return 1 / a;  // where the integrand may overflow
  const Value step = fmin((Value)0.1875f, 0.5f / sqrt(a));
  Value sum = 0.5f, compensation = 0, decay = 0;
  for (int k = 1; k < MAX_TERMS && decay < 50; k++) {
    const Value s = sinh(k * step / 2);
    decay = 2 * a * s * s;
    const Value growth = order == 0 ? 1 : order == 1 ? 1 + 2 * s * s : cosh(order * k * step);
    const Value term = exp(-decay) * growth - compensation, next = sum + term;
    compensation = (next - sum) - term;
    sum = next;
  }
  return sum * step;
}

// The Bessel functions J and Y of one order.
typedef struct {
  Value j, y;
} Bessels;

// Hankel's expansion, for x over 20, without its factor 1 / sqrt(pi x) and with the phase of order 0.
INLINE Bessels hankel_expansion(Value order, Value x) {
  Value term = 1, p = 0, q = 0;
  for (int k = 1; k < 28; k += 2) {
    q += term *= (4 * order * order - (2 * k - 1) * (2 * k - 1)) / (8 * k) / x;
    p += term *= ((2 * k + 1) * (2 * k + 1) - 4 * order * order) / (8 * k + 8) / x;
  }
  const Value along = cos(x) + sin(x), across = sin(x) - cos(x);
  return (Bessels){along + (p * along - q * across), across + (p * across + q * along)};
}

INLINE Bessels bessels_by_series(int order, Value x) {
  Value term = order ? x / 2 : 1, weight = order / (Value)2, j = 0, weighted = 0;
  for (int k = 1; k < 15; k++) {
    j += term, weighted += weight * term;
    term *= -x * x / (4 * k * (k + order));
    weight += (Value)(2 * k + order) / (2 * k * (k + order));
  }
  const Value y = (log(x) - (Value)0.11593151565841244881) * j - weighted - (order ? 1 / x : 0);  // ln 2 - EULER
  return (Bessels){j, x == 0 ? -INFINITY : 2 / PI * y};
}

// Miller's recurrence gives J of every order, down from one where it is negligible. Y is Neumann's series in those.
INLINE Bessels bessels_by_recurrence(int order, Value x) {
  Value even = 1, odd = 0, norm = 0, series = 0;
  for (int k = 0.85f * x + 11; k > 0; k--) {
    const Value lower = 4 * k * even / x - odd;
    norm += 2 * even;
    series += (order ? lower - odd : -2 * even) / (k % 2 ? -k : k);
    odd = lower;
    even = (4 * k - 2) * odd / x - even;
  }
  const Value j = order ? odd : even, y = (log(x / 2) + EULER) * j + series - (order ? even / x : 0);
  return (Bessels){j / (norm + even), 2 / PI * y / (norm + even)};
}

// Of order 0 or 1.
INLINE Bessels bessels(int order, Value a) {
  const Value x = fabs(a);
  Bessels found;
  if (x < 25) {
    found = x < 2 ? bessels_by_series(order, x) : bessels_by_recurrence(order, x);
  } else {
    const Bessels waves = hankel_expansion(order, x);
    const Value size = SQRT_PI * sqrt(x);
    found = (Bessels){(order ? waves.y : waves.j) / size, (order ? -waves.j : waves.y) / size};
  }
  return (Bessels){order && a < 0 ? -found.j : found.j, a < 0 ? NAN : found.y};
}

INLINE Value airy_ai(Value a) {
  const Value root = sqrt(fabs(a)), phase = 2 * fabs(a) * root / 3;
  if (!isfinite(a)) return NAN;
  if (a > 1) return root / (PI * sqrt((Value)3)) * scaled_bessel_k((Value)1 / 3, phase) * exp(-phase);
  if (a < -10) return hankel_expansion((Value)1 / 3, phase).j / (SQRT_PI * sqrt(2 * root));
  // Taylor's series for y'' = x y, in steps from 0 that are short beside a wave.
  Value y = 0.35502805388781723926, slope = -0.25881940379280679841;
  for (Value x = 0; x != a;) {
    const Value step = fmax(a - x, (Value)-0.5f);
    Value older = 0, old = y, term = slope * step, rise = term, steepening = 0;
    for (int k = 2; k < 28; k++) {
      const Value next = (x * old + step * older) * step * step / (k * (k - 1));
      older = old, old = term, term = next;
      rise += term, steepening += k * term;
    }
    y += rise, slope += steepening / step;
    x = step == a - x ? a : x + step;
  }
  return y;
}

// The regularised incomplete gamma function, or its complement.
INLINE Value incomplete_gamma(Value a, Value x, bool upper) {
  if (!(a >= 0 && x >= 0) || (a == 0 && x == 0) || (isinf(a) && isinf(x))) return NAN;
  if (a == 0 || isinf(x)) return !upper;
  if (x == 0 || isinf(a)) return upper;
  const Value scale = a < 30 && x < 80 ? pow(x, a) * exp(-x) / tgamma(a) : exp(a * log(x) - x - lgamma(a));
  const int max_terms = 200 + 10 * sqrt(fmin(a, (Value)1e10f));
  if (upper && a < 0.5f && x < 0.5f) {  // where 1 minus the lower function would cancel
    Value term = 1, sum = 0;
    for (int k = 1; k < 18; k++) term *= -x / k, sum += term / (a + k);
    const Value rounded = 1 + a, power = a * log(x) - (lgamma(rounded) + (a - (rounded - 1)) * digamma(rounded));
    return -expm1(power) - exp(power) * a * sum;
  }
  if (x < (upper ? fmax(a, (Value)0.5f) : a + 0.5f)) {
    int terms = 1;
    for (Value term = 1; terms < max_terms && term > EPSILON / 4; terms++) term *= x / (a + terms);
    Value sum = 1;
    for (int k = terms; k > 0; k--) sum = fma(sum, x / (a + k), 1);
    sum /= a;
    return upper ? 1 - sum * scale : sum * scale;
  }
  Value fraction = 0;
  // Its error falls as exp(-4 sqrt(terms x)).
  for (int k = max_terms - 190 + 110 / x; k > 0; k--) fraction = k * (k - a) / (x + 2 * k + 1 - a - fraction);
  const Value tail = scale / (x + 1 - a - fraction);
  return upper ? tail : 1 - tail;
}

// Orthogonal polynomials of degree n: p(0) = 1, p(1) = first, and p(k + 1) = next(p(k), p(k - 1)).
#define DEFINE_POLYNOMIAL(name, next)                                    \
  INLINE Lanes name(Lanes a, Lanes degree, Lanes first) {                \
    Lanes before = 1, now = first;                                       \
    for (Value k = 1; IN_ANY_LANE(k + 1 <= degree && now == now) && k + 1 > k; k++) { \
      const Lanes after = k + 1 <= degree ? next : now;                  \
      before = now;                                                      \
      now = after;                                                       \
    }                                                                    \
    return degree >= 1 ? now : degree > -1 ? (Lanes)1 : 0;               \
  }
DEFINE_POLYNOMIAL(chebyshev, 2 * a * now - before)
DEFINE_POLYNOMIAL(hermite, 2 * a * now - 2 * k * before)
DEFINE_POLYNOMIAL(probabilists_hermite, a * now - k * before)
DEFINE_POLYNOMIAL(laguerre, ((2 * k + (1 - a)) * now - k * before) / (k + 1))
DEFINE_POLYNOMIAL(legendre, ((2 * k + 1) * a * now - k * before) / (k + 1))
