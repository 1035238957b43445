// Sums to about 48 bits in float32, for devices whose float64 is slow or missing. T is float32 or complex64.
#include "core/arithmetic.cl"

typedef struct {
  Value high, low;  // the second is what the first was rounded by
} Pair;

INLINE Pair exact_sum(Value a, Value b) {
  const Value sum = a + b, from_b = sum - a;
  return (Pair){sum, isfinite(sum) ? (a - (sum - from_b)) + (b - from_b) : (Value)0};
}

INLINE Pair add_pairs(Pair a, Pair b) {
  const Pair highs = exact_sum(a.high, b.high);
  return exact_sum(highs.high, highs.low + (a.low + b.low));
}

#if T_IS_FLOAT
// start + count * step
INLINE Value stepped(Pair start, Pair step, long count) {
  const float most = count, rest = count - (long)most, product = step.high * most;
  const float error = exact_fma(step.high, most, -product) + (step.high * rest + step.low * most);
  return add_pairs(start, (Pair){product, isfinite(product) ? error : 0}).high;
}
#endif
