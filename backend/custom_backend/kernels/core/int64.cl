// Casts between int64 and floats, and integer division, in forms that leave a loop free to be vectorised.
// Intel's CPU runtime turns each cast into a call. There they are spelled out, with the results of x86's instructions.
#include "core/common.cl"

// Folds the bits that a double could not hold into one. A cast to float that goes through a double then rounds only once.
INLINE long with_sticky_bit(long x) { return ((ulong)x + (1UL << 53)) >> 54 ? (x | ((x & 0x7ff) + 0x7ff)) & ~0x7ffL : x; }

#if NATIVE_CPU && defined(cl_intel_vec_len_hint)
// Each half lies in the significand of a constant, so only the last sum rounds.
INLINE double float64_from_int64(long x) {
  const double high = as_double(((ulong)x >> 32) ^ 0x4530000080000000), low = as_double((x & 0xffffffff) | 0x4330000000000000);
  return (high - (0x1p84 + 0x1p63 + 0x1p52)) + low;
}

#define float32_from_int64(x) ((float)float64_from_int64(with_sticky_bit(x)))

INLINE long int64_from_float64(double x) {
  const int exponent = (as_ulong(x) >> 52 & 0x7ff) - 1023;
  const ulong magnitude = exponent < 0 ? 0 : (as_ulong(x) << 11 | 1UL << 63) >> (63 - exponent);
  return exponent > 62 ? LONG_MIN : x < 0 ? -magnitude : magnitude;
}
#define int64_from_float32 int64_from_float64

// a / b for a divisor that is not zero, since x86 has no vector instruction for it. The lowest integer over -1 wraps.
// Both estimates fall short: the first by 2^-49 of itself, the second by at most 1.
INLINE long int64_quotient(long a, long b) {
  const double inverse = (1 - 0x1p-50) / float64_from_int64(b);
  ulong quotient = int64_from_float64(float64_from_int64(a) * inverse);
  quotient += (int)(float64_from_int64(a - quotient * b) * inverse);
  const ulong rest = a - quotient * b;
  const bool is_short = (a < 0 ? -rest : rest) >= (b < 0 ? -(ulong)b : b);
  return quotient + (is_short ? ((a ^ b) < 0 ? -1 : 1) : 0);
}
#define DIVIDES_IN_FLOAT64 1
#else
#define float64_from_int64(x) ((double)(x))
#define float32_from_int64(x) ((float)with_sticky_bit(x))
#define int64_from_float64(x) ((long)(x))
#define int64_from_float32(x) ((long)(x))
#endif
