// Affine quantization, for pointwise formulas: a value is (level - zero) * scale.
#include "core/arithmetic.cl"

// The CPU's fake quantizers round before they add an integer zero point, and after they add a
// float one.
INLINE Value level_of(Value x, float scale, Value zero, bool adds_first) {
  const Value inverse = QUOTIENT(1, scale);
  return adds_first ? rint((float)exact_fma(x, inverse, zero)) : zero + rint(x * inverse);
}

// NaN gives `low`.
INLINE Value saturated(Value level, Value low, Value high) { return level > high ? high : level >= low ? level : low; }
INLINE bool is_within(Value level, Value low, Value high) { return level >= low && level <= high; }

// Adding zero gives -0 the sign that a trip through an integer would.
INLINE Value fake_quantized(Value level, float scale, Value zero, Value low, Value high) {
  return (saturated(level, low, high) - zero + 0) * scale;
}

INLINE Value scale_gradient(Value x, float scale, Value zero, Value low, Value high) {
  const Value level = level_of(x, scale, zero, true);
  if (!is_within(level, low, high)) return saturated(level, low, high) - zero;
  return (fake_quantized(level, scale, zero, low, high) - x) * QUOTIENT(1, scale);
}

// A qint code. The CPU's paths differ in how they add the zero point, and in their code for NaN.
enum { FUSED, BEFORE_ROUNDING, AFTER_ROUNDING };

INLINE int code_of(float x, float scale, float zero, long low, long high, long for_nan, int adding) {
  const float inverse = QUOTIENT(1, scale), steps = x * inverse;
  const float sum = adding == FUSED ? exact_fma(x, inverse, zero) : steps + zero;
  const float level = adding == AFTER_ROUNDING ? rint(steps) + zero : rint(sum);
  return level != level ? for_nan : level >= high ? high : level <= low ? low : (int)level;
}

// An observer's choice of parameters for values in [least, most], which it widens to hold zero.
#define SMALLEST_SCALE 6.1e-5f

INLINE float unbounded_scale(float least, float most, int low, int high, bool symmetric) {
  if (symmetric && least < 0 && most > 0) {
    const int above = (high - low) / 2, below = -above - 1;
    const Value step = fmax(QUOTIENT(least, below), QUOTIENT(most, above));
    least = step * below;
    most = step * above;
  }
  const float scale = divide((Value)fmax(most, 0) - fmin(least, 0), high - low);
  return scale == 0 || isinf(1 / scale) ? 0.1f : scale;
}

INLINE float chosen_scale(float least, float most, int low, int high, bool symmetric) {
  return fmax(unbounded_scale(least, most, low, high, symmetric), SMALLEST_SCALE);
}

INLINE Value chosen_zero(float least, float most, int low, int high, bool symmetric) {
  if (symmetric && least < 0 && most > 0) return rint(((Value)low + high) / 2);
  const Value scale = unbounded_scale(least, most, low, high, false);
  const Value below = divide(-fmin(least, 0), scale), above = divide(fmax(most, 0), scale);
  const bool from_low = abs(low) + below < abs(high) + above;  // whichever sum has the smaller terms
  return rint(saturated(from_low ? low + below : high - above, low, high));
}
