// Every dtype has a storage type (_stored), a value type for arithmetic (_v), _decode and _encode.
#include "core/common.cl"
#include "core/int64.cl"

#define STORAGE(dtype) PASTE(dtype, _stored)
#define VALUE(dtype) PASTE(dtype, _v)
#define DECODE(dtype, stored) PASTE(dtype, _decode)(stored)
#define ENCODE(dtype, value) PASTE(dtype, _encode)(value)

#define DTYPE(name, storage, value, decoded, encoded)          \
  typedef storage name##_stored;                               \
  typedef value name##_v;                                      \
  INLINE value name##_decode(storage x) { return decoded; }    \
  INLINE storage name##_encode(value x) { return encoded; }

#if CASTS_HALF
INLINE float from_half(ushort bits) { return as_half(bits); }
INLINE ushort to_half(float x) { return as_ushort((half)x); }
#else
INLINE float from_half(ushort bits) { return vload_half(0, (const half *)&bits); }

INLINE ushort to_half(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (half *)&bits);
  return bits;
}
#endif

// Drops the low `bits` bits of x, rounding to nearest, ties to even.
INLINE uint round_off(uint x, uint bits) {
  return (x + (1u << (bits - 1)) - 1 + ((x >> bits) & 1)) >> bits;
}

// The magnitude of a float8 code, as if the format had no special values.
INLINE float from_minifloat(uint code, uint mantissa, int bias) {
  const uint exponent = code >> mantissa;
  const float unit = as_float((uint)(128 - bias - mantissa) << 23);
  return exponent ? as_float((code << (23 - mantissa)) + ((uint)(127 - bias) << 23)) : code * unit;
}

// The code of |x|, as if the exponent had no upper limit.
INLINE uint to_minifloat(float x, uint mantissa, int bias) {
  const uint bits = as_uint(x) & 0x7fffffff;
  if (bits >= (uint)(128 - bias) << 23) {
    return round_off(bits - ((uint)(127 - bias) << 23), 23 - mantissa);
  }
  // Adding a number whose ULP is the subnormal step makes the hardware round.
  const uint anchor = (uint)(151 - bias - mantissa) << 23;
  return as_uint(as_float(bits) + as_float(anchor)) - anchor;
}

INLINE uint sign_code(float x) { return as_uint(x) >> 31 << 7; }
INLINE float with_sign(float magnitude, uint code) { return code & 0x80 ? -magnitude : magnitude; }

INLINE float from_e5m2(uint code) {
  const uint magnitude = code & 0x7f;
  if (magnitude > 0x7c) return NAN;
  return with_sign(magnitude == 0x7c ? INFINITY : from_minifloat(magnitude, 2, 15), code);
}

// The fnuz formats have no infinity and no negative zero, whose code is their NaN.
INLINE float from_fnuz(uint code, uint mantissa, int bias) {
  return code == 0x80 ? NAN : with_sign(from_minifloat(code & 0x7f, mantissa, bias), code);
}

INLINE uchar to_fnuz(float x, uint mantissa, int bias) {
  const uint code = to_minifloat(x, mantissa, bias);
  return code > 0x7f ? 0x80 : code ? code | sign_code(x) : 0;
}

DTYPE(bool, uchar, uchar, x != 0, x)
DTYPE(uint8, uchar, uchar, x, x)
DTYPE(uint16, ushort, ushort, x, x)
DTYPE(uint32, uint, uint, x, x)
DTYPE(uint64, ulong, ulong, x, x)
DTYPE(int8, char, char, x, x)
DTYPE(int16, short, short, x, x)
DTYPE(int32, int, int, x, x)
DTYPE(int64, long, long, x, x)
DTYPE(bits128, ulong2, ulong2, x, x)
DTYPE(float16, ushort, float, from_half(x), to_half(x))
DTYPE(bfloat16, ushort, float, as_float((uint)x << 16), x != x ? 0x7fc0 : round_off(as_uint(x), 16))
DTYPE(float32, float, float, x, x)
DTYPE(complex32, ushort2, float2, (float2)(from_half(x.x), from_half(x.y)),
      (ushort2)(to_half(x.x), to_half(x.y)))
DTYPE(bcomplex32, ushort2, float2, (float2)(bfloat16_decode(x.x), bfloat16_decode(x.y)),
      (ushort2)(bfloat16_encode(x.x), bfloat16_encode(x.y)))
DTYPE(complex64, float2, float2, x, x)

#ifdef E4M3_OVERFLOW  // set for kernels that name a float8 dtype
// A bare exponent. Halfway cases round up. Where the lowest code ends is a convention.
INLINE uchar to_e8m0(float x) {
  const uint bits = as_uint(x) & 0x7fffffff;
  return bits < E8M0_LEAST_HALFWAY ? 0 : min((bits + 0x400000) >> 23, 255u);
}

DTYPE(float8_e4m3fn, uchar, float,
      (x & 0x7f) == 0x7f ? NAN : with_sign(from_minifloat(x & 0x7f, 3, 7), x),
      (x != x ? 0x7f : min(to_minifloat(x, 3, 7), (uint)E4M3_OVERFLOW)) | sign_code(x))
DTYPE(float8_e5m2, uchar, float, from_e5m2(x),
      (x != x ? 0x7f : min(to_minifloat(x, 2, 15), 0x7cu)) | sign_code(x))
DTYPE(float8_e4m3fnuz, uchar, float, from_fnuz(x, 3, 8), to_fnuz(x, 3, 8))
DTYPE(float8_e5m2fnuz, uchar, float, from_fnuz(x, 2, 16), to_fnuz(x, 2, 16))
DTYPE(float8_e8m0fnu, uchar, float, x == 255 ? NAN : as_float(x ? (uint)x << 23 : 0x400000u),
      to_e8m0(x))
#endif

#if USES_FLOAT64
DTYPE(float64, double, double, x, x)
DTYPE(complex128, double2, double2, x, x)
#endif
