// Real functions for use inside a VECTOR_LOOP, where a call to one of OpenCL's own would keep
// Intel's runtime from vectorising the loop.
#include "core/arithmetic.cl"

#if T_IS_FLOAT && T_BYTES == 8
#define exp_of exp  // of vectors too
#define softmax_term exp
#define tanh_of(a) (fabs(a) < 1 ? tanh(a) : copysign(1 - 2 / (exp(2 * fabs(a)) + 1), a))  // of vectors too
#elif T_IS_FLOAT
// e^a = 2^n e^r with |r| <= ln(2) / 2, where the series has converged by its eighth term. This gives e^r and n.
INLINE Value reduced_exp(Value a, int *power) {
  const float shifted = fma(a, M_LOG2E_F, 0x1.8p23f), n = shifted - 0x1.8p23f;
  const float r = fma(n, -0x1.7f7d1cp-20f, fma(n, -0x1.62e4p-1f, a));
  float series = 1.0f / 5040;
  series = fma(series, r, 1.0f / 720);
  series = fma(series, r, 1.0f / 120);
  series = fma(series, r, 1.0f / 24);
  series = fma(series, r, 1.0f / 6);
  series = fma(series, r, 0.5f);
  *power = as_int(as_uint(shifted) - as_uint(0x1.8p23f));
  return fma(series * r, r, r) + 1;
}

INLINE Value exp_of(Value a) {
  const bool vanishes = a < -104;
  int power;
  const float series = reduced_exp(vanishes ? 0 : a > 89 ? 89 : a, &power);
  // 2^n in two factors, since it may itself be out of range.
  const int low = power >> 1;
  const float scaled = series * as_float((uint)(low + 127) << 23) * as_float((uint)(power - low + 127) << 23);
  return vanishes ? 0 : scaled;
}

// For an `a` that is not positive, in a sum that holds a 1. What would be subnormal is zero.
INLINE Value softmax_term(Value a) {
  int power;
  const float series = reduced_exp(a < -88 ? -88 : a, &power);
  return series * as_float(((uint)power + 127) << 23);
}

// The closed form rounds well near 1, which gradients magnify. Near 0 it cancels, and a
// least-squares polynomial takes over.
INLINE Value tanh_of(Value a) {
  const float s = a * a, closed = 1 - 2 / (exp_of(2 * fabs(a)) + 1);
  const float high = fma(fma(0.00173727224f, s, -0.00765765275f), s, 0.0214521354f);
  const float tail = fma(fma(fma(high, s, -0.0538926909f), s, 0.133326924f), s, -0.33333315f);
  return a == 0 ? a : s < 0.5625f ? fma(a * s, tail, a) : a < 0 ? -closed : closed;
}
#endif

#if !T_IS_OPAQUE
// Pairwise, so that it is accurate and takes four vector steps.
INLINE Value sum_of_16(const Value *lanes) {
#if T_IS_FLOAT && T_BYTES < 8
  const float16 all = vload16(0, lanes);
  const float8 eight = all.lo + all.hi;
  const float4 four = eight.lo + eight.hi;
#else
  Value quarter[4];
  for (int i = 0; i < 4; i++) quarter[i] = add(add(lanes[i], lanes[i + 8]), add(lanes[i + 4], lanes[i + 12]));
  const struct { Value x, y, z, w; } four = {quarter[0], quarter[1], quarter[2], quarter[3]};
#endif
  return add(add(four.x, four.z), add(four.y, four.w));
}
#endif
