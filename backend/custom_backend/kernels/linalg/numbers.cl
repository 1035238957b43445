// Real and complex numbers under one set of names, so that each algorithm is written once.
#include "core/arithmetic.cl"

#if T_IS_COMPLEX
INLINE Value from_real(Real x) { return (Value)(x, 0); }
INLINE Real real_part(Value a) { return a.x; }
INLINE Real imaginary_part(Value a) { return a.y; }
INLINE Value conjugate(Value a) { return (Value)(a.x, -a.y); }
INLINE Real squared(Value a) { return fma(a.x, a.x, a.y * a.y); }
INLINE Real modulus(Value a) { return hypot(a.x, a.y); }
// Within a factor of the modulus, and cheaper. LAPACK picks its pivots by it.
INLINE Real abs1(Value a) { return fabs(a.x) + fabs(a.y); }
INLINE Value plus_product(Value acc, Value a, Value b) {
  return (Value)(fma(a.x, b.x, fma(-a.y, b.y, acc.x)), fma(a.x, b.y, fma(a.y, b.x, acc.y)));
}
#else
typedef Value Real;
INLINE Value from_real(Real x) { return x; }
INLINE Real real_part(Value a) { return a; }
INLINE Real imaginary_part(Value a) { return 0; }
INLINE Value conjugate(Value a) { return a; }
INLINE Real squared(Value a) { return a * a; }
INLINE Real modulus(Value a) { return fabs(a); }
INLINE Real abs1(Value a) { return fabs(a); }
INLINE Value plus_product(Value acc, Value a, Value b) { return fma(a, b, acc); }
#endif

INLINE Value minus_product(Value acc, Value a, Value b) { return plus_product(acc, -a, b); }
INLINE bool is_zero(Value a) { return abs1(a) == 0; }
INLINE Real larger(Real a, Real b) { return b > a ? b : a; }

// unit_scale is the power of two that brings a size nearest to [1, 2). Products with it are exact.
#if USES_FLOAT64
#define REALS(count) PASTE(double, count)
#define EPSILON DBL_EPSILON
#define SMALLEST DBL_MIN
INLINE Real unit_scale(Real size) { return as_double((2046 - min(max(as_long(size) >> 52, 1L), 2045L)) << 52); }
#else
#define REALS(count) PASTE(float, count)
#define EPSILON FLT_EPSILON
#define SMALLEST FLT_MIN
INLINE Real unit_scale(Real size) { return as_float((254 - min(max(as_int(size) >> 23, 1), 253)) << 23); }
#endif
#define NEGLIGIBLE (SMALLEST / EPSILON)  // beside a matrix whose size is 1

// A vector of neighbouring numbers. packet_fma rounds as plus_product does.
typedef REALS(16) Packet;
#define PACKET_SIZE (int)(sizeof(Packet) / sizeof(Value))
#define LOAD_PACKET(place) vload16(0, (global const Real *)(place))
#define STORE_PACKET(place, numbers) vstore16(numbers, 0, (global Real *)(place))
#define SWAPPED_PARTS(numbers) (numbers).s1032547698badcfe

INLINE Packet packet_fma(Packet acc, Value a, Packet b) {
#if T_IS_COMPLEX
  const Value of_swapped = (Value)(-a.y, a.y);
  acc = fma(of_swapped.s0101010101010101, SWAPPED_PARTS(b), acc);
#endif
  return fma((Packet)real_part(a), b, acc);
}
