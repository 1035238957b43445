// The pointwise table's functions of integers and real numbers, with PyTorch's meaning.
#include "pointwise/pointwise_values.cl"

#if T_IS_INT || T_IS_UINT
// No divisor may trap: zero is reported apart, and the lowest integer over -1 wraps.
INLINE bool is_minus_one(Value b) { return b < 0 && b == (Value)-1; }
INLINE Value safe_divisor(Value b) { return b == 0 || is_minus_one(b) ? 1 : b; }
INLINE Value truncated_quotient(Value a, Value b) { return is_minus_one(b) ? negate(a) : a / safe_divisor(b); }
INLINE Value truncated_remainder(Value a, Value b) { return a % safe_divisor(b); }

INLINE bool rounds_down(Value a, Value b) { return truncated_remainder(a, b) != 0 && (a < 0) != (b < 0); }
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
    const Value rest = truncated_remainder(b, a);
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
#if T_BYTES >= 4 || !USES_VECTORS
DEFINE_FLOORED_QUOTIENT(floored_quotient, stored)
#endif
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

INLINE Value mantissa_of(Value a) {
  int exponent;
  return frexp(a, &exponent);
}

INLINE int exponent_of(Value a) {
  int exponent;
  frexp(a, &exponent);
  return isfinite(a) ? exponent : 0;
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

#define SQRT_HALF ((Value)0.70710678118654752440)
#define SQRT_TWO_OVER_PI ((Value)0.79788456080286535588)
#define GELU_CUBIC ((Value)0.044715)

// The CPU forms these gates as (1 + erf) / 2 and (1 + tanh) / 2, which magnifies the last bit of
// erf or tanh for negative inputs. So they are worked out accurately, and then rounded as it does.
INLINE Lanes rounded_near_one(Lanes twice) { return 0.5f * (1 + (twice - 1)); }
INLINE Lanes normal_cdf(Lanes a) { return rounded_near_one(erfc(-a * SQRT_HALF)); }
INLINE Lanes gelu_derivative(Lanes a) { return normal_cdf(a) + a * (0.5f * SQRT_TWO_OVER_PI) * exp(-0.5f * a * a); }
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
