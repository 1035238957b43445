// The pointwise table's functions of integers and real numbers, with PyTorch's meaning.
#include "pointwise/pointwise_values.cl"

#if T_IS_INT || T_IS_UINT
// No divisor may trap: zero is reported apart, and the lowest integer over -1 wraps.
INLINE bool is_minus_one(Value b) { return b < 0 && b == (Value)-1; }
INLINE Value safe_divisor(Value b) { return b == 0 || is_minus_one(b) ? 1 : b; }
INLINE Value scalar_remainder(Value a, Value b) { return a % safe_divisor(b); }
#if DIVIDES_IN_FLOAT64 && (T_IS_INT || T_BYTES < 4)
INLINE Value truncated_quotient(Value a, Value b) {
  if (T_BYTES == 8) return int64_quotient(a, b ? b : 1);
  return is_minus_one(b) ? negate(a) : (int)((double)a / safe_divisor(b));
}
INLINE Value truncated_remainder(Value a, Value b) { return add(a, negate(multiply(truncated_quotient(a, b), b ? b : 1))); }
#else
INLINE Value truncated_quotient(Value a, Value b) { return is_minus_one(b) ? negate(a) : a / safe_divisor(b); }
#define truncated_remainder scalar_remainder
#endif

INLINE bool rounds_down(Value a, Value b) { return (truncated_remainder(a, b) != 0) & ((a < 0) != (b < 0)); }
INLINE Value floored_quotient(Value a, Value b) { return truncated_quotient(a, b) - rounds_down(a, b); }
INLINE Value floored_remainder(Value a, Value b) { return truncated_remainder(a, b) + (rounds_down(a, b) ? b : 0); }

INLINE Value magnitude(Value a) { return a < 0 ? negate(a) : a; }

INLINE Value power(Value base, Value exponent) {
  if (exponent < 0) return is_minus_one(base) ? (exponent & 1 ? -1 : 1) : base == 1;
  Value result = 1;
  for (; exponent; exponent >>= 1, base = multiply(base, base)) {
    if (exponent & 1) result = multiply(result, base);
  }
  return result;
}

INLINE Value common_divisor(Value a, Value b) {
  for (a = magnitude(a), b = magnitude(b); a != 0;) {
    const Value rest = scalar_remainder(b, a);
    b = a;
    a = rest;
  }
  return b;
}

INLINE Value common_multiple(Value a, Value b) {
  const Value divisor = common_divisor(a, b);
  const Wrapping product = (Wrapping)truncated_quotient(a, divisor) * (Wrapping)b;
  return T_BYTES < 4 ? abs((int)product) : magnitude(product);
}

// OpenCL takes a shift's count modulo the width. PyTorch shifts everything out.
INLINE bool shifts_out(Value count) { return count < 0 || count >= 8 * T_BYTES; }
INLINE Value shifted_left(Value a, Value count) { return shifts_out(count) ? 0 : (Wrapping)a << count; }
INLINE Value shifted_right(Value a, Value count) { return shifts_out(count) ? -(a < 0) : a >> count; }

#elif T_IS_FLOAT
#if T_BYTES < 4
#define stored(a) DECODE(T, ENCODE(T, a))
#else
#define stored(a) (a)
#endif

#if T_BYTES < 4 && USES_VECTORS
INLINE Lanes stored_lanes(Lanes a) {
  Value lanes[16];
  vstore16(a, 0, lanes);
  LANE_LOOP for (int lane = 0; lane < 16; lane++) lanes[lane] = stored(lanes[lane]);
  return vload16(0, lanes);
}
#else
#define stored_lanes stored
#endif

INLINE Lanes floored_remainder(Lanes a, Lanes b) {
  const Lanes rest = fmod(a, b);
  return rest != 0 && (b < 0) != (rest < 0) ? rest + b : rest;
}

// As Python divides. The CPU rounds a narrow float at each step, unless the divisor is a number.
#define DEFINE_FLOORED_QUOTIENT(name, step)                                                         \
  INLINE Lanes name(Lanes a, Lanes b) {                                                             \
    const Lanes rest = step(fmod(a, b)), truncated = step(QUOTIENT(step(a - rest), b));             \
    const Lanes quotient = rest != 0 && (b < 0) != (rest < 0) ? step(truncated - 1) : truncated;    \
    const Lanes whole = floor(quotient), nearest = quotient - whole > 0.5f ? whole + 1 : whole;     \
    return b == 0 ? a / b : quotient == 0 ? copysign((Lanes)0, a / b) : nearest;                    \
  }
DEFINE_FLOORED_QUOTIENT(floored_quotient, stored_lanes)
DEFINE_FLOORED_QUOTIENT(wide_floored_quotient, )

INLINE Value next_after(Value a, Value b) {
#if T_BYTES == 2
  if (a != a || b != b || a == b) return a != a ? a : b;
  const ushort bits = a == 0 ? (b < 0) << 15 | 1 : ENCODE(T, a) + ((a < b) == (a > 0) ? 1 : -1);
  return DECODE(T, bits);
#elif T_BYTES == 4 && NATIVE_CPU  // a call would keep the loop scalar
  const uint bits = a == 0 ? (uint)(b < 0) << 31 | 1 : as_uint(a) + ((a < b) == (a > 0) ? 1 : -1);
  return a != a ? a : b != b || a == b ? b : as_float(bits);
#else
  return nextafter(a, b);
#endif
}

INLINE Value split_exponent(Value a, int *exponent) {
#if T_BYTES <= 4 && NATIVE_CPU  // a call would keep the loop scalar
  const bool is_subnormal = fabs(a) < FLT_MIN, has_none = (a == 0) | !(fabs(a) < INFINITY);
  const uint bits = as_uint(is_subnormal ? a * 0x1p24f : a);
  *exponent = has_none ? 0 : (int)(bits >> 23 & 0xff) - (is_subnormal ? 150 : 126);
  return has_none ? a : as_float((bits & 0x807fffff) | 0x3f000000);
#else
  const Value mantissa = frexp(a, exponent);
  if (!isfinite(a)) *exponent = 0;
  return mantissa;
#endif
}

INLINE Value mantissa_of(Value a) {
  int exponent;
  return split_exponent(a, &exponent);
}

INLINE int exponent_of(Value a) {
  int exponent;
  split_exponent(a, &exponent);
  return exponent;
}

// A runtime's cosine may miss its peaks by an ULP, which shows at the ends of a window.
INLINE Lanes cosine_of(Lanes a) {
  Lanes c;
  const Lanes s = sincos(a, &c);
  return fabs(s) < 0.25f ? copysign(1 - s * s / (1 + fabs(c)), c) : c;
}

INLINE Lanes sigmoid_of(Lanes a) { return 1 / (1 + exp(-a)); }
INLINE Lanes softplus_of(Lanes a) { return log1p(exp(a)); }
INLINE Lanes logit_of(Lanes a) { return log(a / (1 - a)); }
INLINE Lanes clamped(Lanes a, Lanes low, Lanes high) { return a < low ? low : a > high ? high : a; }
INLINE Lanes times_logarithm(Lanes a, Lanes logarithm, Lanes of) { return a == 0 && of == of ? 0 : a * logarithm; }

// log(e^a + e^b). `unit` is the natural logarithm of another base.
INLINE Lanes log_add_exp(Lanes a, Lanes b, Value unit) {
  const Lanes sum = (a < b ? b : a) + log1p(exp(-fabs(a - b) * unit)) / unit;
  return isinf(a) && a == b ? a : sum;
}

// From 1 on it is 1 - erfc, whose error hardly shows. In float32, minimax polynomials give erf - a and log(erfc).
INLINE Lanes erf_of(Lanes a) {
#if T_BYTES == 8 || USES_VECTORS
  return fabs(a) < 1 ? erf(a) : copysign(1 - erfc(fabs(a)), a);
#else
  const float near_terms[] = {7.80690316e-05f, -0.00079978531f, 0.0051871622f, -0.0268533472f, 0.112835787f, -0.37612626f, 0.128379166f};
  const float far_terms[] = {0.000104254337f, -0.00153238664f, 0.00951754395f, -0.041296836f, -0.843164921f, -2.63896322f, -1.84960556f};
  const Lanes square = a * a, beyond = (fabs(a) > 4 ? 4 : fabs(a)) - 1;
  Lanes near = near_terms[0], far = far_terms[0];
  UNROLL for (int k = 1; k < 7; k++) {
    near = fma(near, square, near_terms[k]);
    far = fma(far, beyond, far_terms[k]);
  }
  return square < 1 ? fma(near, a, a) : copysign(1 - softmax_term(far), a);
#endif
}

#define SQRT_HALF ((Value)0.70710678118654752440)
#define SQRT_TWO_OVER_PI ((Value)0.79788456080286535588)
#define GELU_CUBIC ((Value)0.044715)

// The CPU forms these gates as (1 + erf) / 2 and (1 + tanh) / 2, which magnifies the last bit of
// erf or tanh for negative inputs. So they are worked out accurately, and then rounded as it does.
INLINE Lanes rounded_near_one(Lanes twice) { return 0.5f * (1 + (twice - 1)); }
INLINE Lanes normal_cdf(Lanes a) {
#if T_BYTES == 8 || USES_VECTORS
  return rounded_near_one(erfc(-a * SQRT_HALF));
#else
  // Only its absolute error counts, so one minimax polynomial gives log(erfc) throughout.
  const float terms[] = {-2.44333496e-08f, 6.93239031e-07f, -8.46379771e-06f, 5.68759133e-05f, -0.000203334755f,
                         1.2201659e-05f, 0.00480830669f, -0.0363492928f, -0.318306595f, -0.797884822f};
  const float size = fabs(a) > 6 ? 6 : fabs(a);
  float slope = terms[0];
  UNROLL for (int k = 1; k < 10; k++) slope = fma(slope, size, terms[k]);
  int power;
  const float series = reduced_exp(slope * size, &power);
  return 0.5f + copysign(fma(series, -as_float(((uint)power + 126) << 23), 0.5f), a);
#endif
}
#if T_BYTES == 8 || !USES_VECTORS
INLINE Lanes gelu_derivative(Lanes a) { return normal_cdf(a) + a * (0.5f * SQRT_TWO_OVER_PI) * exp_of(-0.5f * a * a); }
#endif
INLINE Lanes gelu_logit(Lanes a) { return 2 * SQRT_TWO_OVER_PI * (a + GELU_CUBIC * (a * a * a)); }
INLINE Lanes gelu_gate(Lanes a) { return rounded_near_one(2 * sigmoid_of(gelu_logit(a))); }

INLINE Lanes gelu_tanh_derivative(Lanes a) {
  const Lanes small = exp(-fabs(gelu_logit(a))), larger = 1 / (1 + small), smaller = small * larger;
  return (a < 0 ? smaller : larger) + a * larger * smaller * (2 * SQRT_TWO_OVER_PI) * (1 + 3 * GELU_CUBIC * (a * a));
}

INLINE Lanes silu_derivative(Lanes a) {
  const Lanes s = sigmoid_of(a);
  return s * (1 + a * (1 - s));
}

// tanh(softplus(a)) = n / (n + 2), where n = e^a (e^a + 2). It has reached 1 by a = 20.
INLINE Lanes mish_gate(Lanes a) {
  const Lanes e = exp(a > 20 ? 20 : a), n = e * (e + 2);
  return n / (n + 2);
}

INLINE Lanes mish_derivative(Lanes a) {
  const Lanes e = exp(a > 20 ? 20 : a), n = e * (e + 2);
  return a > 20 ? 1 : (n + 4 * (a * e) * (e + 1) / (n + 2)) / (n + 2);
}

INLINE Lanes log_sigmoid_derivative(Lanes a) {
  const Lanes small = exp(-fabs(a)), ratio = small / (1 + small);
  return a < 0 ? 1 - ratio : ratio;
}

// A driver's pow may fall just short of an integer's power, which a cast would turn into the integer below.
INLINE Lanes power_to_truncate(Lanes a, Lanes b) { return a == trunc(a) && b == trunc(b) && b >= 0 ? rint(pow(a, b)) : pow(a, b); }

INLINE Value unfused(Value a, Value b, Value c) { return a * b + c; }

// Exact at both ends.
INLINE Value interpolated(Value from, Value to, Value weight) {
  const bool near_start = weight < 0.5f && weight > -0.5f;
  return fma(near_start ? weight : weight - 1, to - from, near_start ? from : to);
}
#endif
