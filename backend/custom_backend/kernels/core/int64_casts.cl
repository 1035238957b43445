// Casts between int64 and floats. Intel's CPU runtime turns each into a call, which leaves its loop scalar.
// There they are spelled out, with the results of x86's instructions.
#include "core/common.cl"

#if NATIVE_CPU && defined(cl_intel_vec_len_hint)
// Each half lies in the significand of a constant, so only the last sum rounds.
INLINE double float64_from_int64(long x) {
  const double high = as_double(((ulong)x >> 32) ^ 0x4530000080000000), low = as_double((x & 0xffffffff) | 0x4330000000000000);
  return (high - (0x1p84 + 0x1p63 + 0x1p52)) + low;
}

// Bits that a double could not hold are first folded into a sticky one, so that it rounds only once.
INLINE float float32_from_int64(long x) {
  const long folded = (x | ((x & 0x7ff) + 0x7ff)) & ~0x7ffL;
  return float64_from_int64((ulong)x + (1UL << 53) >> 54 ? folded : x);
}

INLINE long int64_from_float64(double x) {
  const int exponent = (as_ulong(x) >> 52 & 0x7ff) - 1023;
  const ulong magnitude = exponent < 0 ? 0 : (as_ulong(x) << 11 | 1UL << 63) >> (63 - exponent);
  return exponent > 62 ? LONG_MIN : x < 0 ? -magnitude : magnitude;
}
#define int64_from_float32 int64_from_float64
#else
#define float64_from_int64(x) ((double)(x))
#define float32_from_int64(x) ((float)(x))
#define int64_from_float64(x) ((long)(x))
#define int64_from_float32(x) ((long)(x))
#endif
