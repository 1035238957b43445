// QUOTIENT(a, b) is rounded correctly. OpenCL lets a device be 2.5 places out, and 41 / 41 then truncates to 0.
#if ROUGH_DIVISION
// Scales a finite magnitude that is not zero to 24 bits.
INLINE uint significand_of(uint bits, int *exponent) {
  const int shift = bits >> 23 ? 0 : clz(bits) - 8;
  *exponent = max((int)(bits >> 23), 1) - shift;
  return (bits << shift & 0x7fffff) | 0x800000;
}

// The device's quotient is only a guess, which an integer remainder corrects. So neither fma nor subnormals are needed.
INLINE float exact_quotient(float a, float b) {
  const uint infinite = 0x7f800000, sign = (as_uint(a) ^ as_uint(b)) & 0x80000000;
  const uint top = as_uint(a) & 0x7fffffff, bottom = as_uint(b) & 0x7fffffff;
  if (top > infinite || bottom > infinite || (top == bottom && top % infinite == 0)) return as_float(0x7fc00000);
  if (top == 0 || bottom == infinite) return as_float(sign);
  if (top == infinite || bottom == 0) return as_float(sign | infinite);

  int exponent, bottom_exponent;
  uint dividend = significand_of(top, &exponent);
  const int divisor = significand_of(bottom, &bottom_exponent), is_less = dividend < divisor;
  dividend <<= is_less;
  exponent += 127 - bottom_exponent - is_less;
  uint digits = (float)dividend / (float)divisor * 0x1p24f;  // 25 of them
  int rest = as_int((dividend << 24) - digits * divisor);
  for (; rest < 0; rest += divisor) digits--;
  for (; rest >= divisor; rest -= divisor) digits++;

  const int dropped = clamp(2 - exponent, 1, 26);
  const uint rounded = ((digits << 1 | (rest != 0)) + (1u << dropped) - 1 + (digits >> dropped & 1)) >> (dropped + 1);
  return as_float(sign | (exponent > 254 ? infinite : (max(exponent - 1, 0) << 23) + rounded));
}
#define QUOTIENT(a, b) (sizeof((a) / (b)) == sizeof(float) ? exact_quotient(a, b) : (a) / (b))
#else
#define QUOTIENT(a, b) ((a) / (b))
#endif
