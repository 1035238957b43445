// Arithmetic on values of dtype T, with PyTorch's meaning. Every family shares it.
#include "core/types.cl"

typedef VALUE(T) Value;

#if T_IS_COMPLEX
#if T_BYTES == 16
typedef double Real;
#else
typedef float Real;
#endif

INLINE Value add(Value a, Value b) { return a + b; }
INLINE Value negate(Value a) { return -a; }
INLINE Value multiply(Value a, Value b) { return (Value)(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }
INLINE Value add_scaled(Value a, Value b, Value scale) { return a + multiply(b, scale); }
INLINE bool equal(Value a, Value b) { return a.x == b.x && a.y == b.y; }

// Smith's method: dividing through by the larger part avoids needless overflow.
INLINE Value divide(Value a, Value b) {
  if (b.x == 0 && b.y == 0) return a / fabs(b);
  if (fabs(b.x) >= fabs(b.y)) {
    const Real ratio = b.y / b.x, scale = 1 / (b.x + b.y * ratio);
    return (Value)(a.x + a.y * ratio, a.y - a.x * ratio) * scale;
  }
  const Real ratio = b.x / b.y, scale = 1 / (b.y + b.x * ratio);
  return (Value)(a.x * ratio + a.y, a.y * ratio - a.x) * scale;
}

#elif T_IS_FLOAT
INLINE Value add(Value a, Value b) { return a + b; }
INLINE Value negate(Value a) { return -a; }
INLINE Value multiply(Value a, Value b) { return a * b; }
INLINE Value add_scaled(Value a, Value b, Value scale) { return fma(b, scale, a); }
INLINE Value divide(Value a, Value b) { return QUOTIENT(a, b); }

#elif T_IS_BOOL
INLINE Value add(Value a, Value b) { return a | b; }
INLINE Value multiply(Value a, Value b) { return a & b; }
INLINE Value add_scaled(Value a, Value b, Value scale) { return a | (b & scale); }

#elif T_IS_INT || T_IS_UINT
// Signed overflow is undefined in C, and PyTorch's integers wrap.
#if T_BYTES == 8
typedef ulong Wrapping;
#else
typedef uint Wrapping;
#endif
INLINE Value add(Value a, Value b) { return (Wrapping)a + (Wrapping)b; }
INLINE Value negate(Value a) { return -(Wrapping)a; }
INLINE Value multiply(Value a, Value b) { return (Wrapping)a * (Wrapping)b; }
INLINE Value add_scaled(Value a, Value b, Value scale) { return add(a, multiply(b, scale)); }
#endif

#if !T_IS_COMPLEX && !T_IS_OPAQUE
INLINE bool equal(Value a, Value b) { return a == b; }
// NaN wins, and a tie keeps the first.
INLINE Value maximum(Value a, Value b) { return b != b || a < b ? b : a; }
INLINE Value minimum(Value a, Value b) { return b != b || b < a ? b : a; }
#endif

// A sum over its positive count. Integers round down.
#if T_IS_COMPLEX
INLINE Value mean_of(Value sum, long count) { return divide(sum, (Value)((Real)count, 0)); }
#elif T_IS_FLOAT
// The CPU rounds the sum and the count to T before it divides. Follow it, unless that overflows.
INLINE Value rounded_if_finite(Value x) {
  const Value rounded = DECODE(T, ENCODE(T, x));
  return isinf(rounded) ? x : rounded;
}
INLINE Value mean_of(Value sum, long count) { return divide(rounded_if_finite(sum), rounded_if_finite(count)); }
#elif T_IS_INT
INLINE Value mean_of(Value sum, long count) { return sum / count - (sum % count < 0); }
#elif T_IS_UINT
INLINE Value mean_of(Value sum, long count) { return sum / (ulong)count; }
#endif
