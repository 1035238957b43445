// Chooses scales and codes. A block that is not finite gets the factor NaN, which makes zero codes.
// Some choices use select(), because Oclgrind miscomputes other uses of a vector comparison.
#include "quantization/scaled_values.cl"

enum { RINT, ROUND, FLOOR, TRUNCATE };

// An MX scale is the exponent of the block's largest magnitude, after adding `carry` to its bits
// or, if there is a `reciprocal`, after multiplying by that and rounding up.
typedef struct {
  uint carry;
  float reciprocal;
  uint subnormal_limit;  // a subnormal product with bits above these rounds up
  float lower_bound;
  uint rounding;
} Recipe;

#define INFINITE_BITS 0x7f800000u

// As integers, magnitudes keep their order, and NaN is the largest.
INLINE Uints magnitudes(Floats values) { return AS_UINTS(values) & 0x7fffffff; }

#if CPU_SCHEDULE
#define REDUCE_TO_8(operation, lanes) operation((lanes).lo, (lanes).hi)
#define SWAP_1(lanes) (lanes).s1032547698badcfe
#define SWAP_2(lanes) (lanes).s23016745ab89efcd
#define SWAP_4(lanes) (lanes).s45670123cdef89ab
#else
#define REDUCE_TO_8(operation, lanes) (lanes)
#define SWAP_1(lanes) (lanes).s10325476
#define SWAP_2(lanes) (lanes).s23016745
#define SWAP_4(lanes) (lanes).s45670123
#endif
#define DEFINE_LANE_REDUCTION(name, operation)                     \
  INLINE uint name(Uints lanes) {                        \
    const uint8 eight = REDUCE_TO_8(operation, lanes);     \
    const uint4 four = operation(eight.lo, eight.hi);    \
    const uint2 two = operation(four.lo, four.hi);       \
    return operation(two.lo, two.hi);                    \
  }
#define EITHER(a, b) ((a) | (b))
DEFINE_LANE_REDUCTION(largest_lane, max)
DEFINE_LANE_REDUCTION(bits_of_any_lane, EITHER)
#define BOTH(a, b) ((a) + (b))
DEFINE_LANE_REDUCTION(sum_of_uints, BOTH)

// HiF4 is defined on bfloat16.
INLINE Floats as_input(Floats values) { return HIF4 ? AS_FLOATS(bfloat16_bits(values) << 16) : values; }

// Rounds magnitudes below 2^23 to integers.
INLINE Uints rounded_steps(Floats steps, Ints negative, uint rounding) {
  if (rounding == RINT) return AS_UINTS(steps + 0x1p23f) - as_uint(0x1p23f);
  const Ints whole = WIDE(convert_int)(steps);
  const Floats rest = steps - WIDE(convert_float)(whole);
  const Ints up = rounding == ROUND ? rest >= 0.5f : rounding == FLOOR ? negative & (rest > 0) : (Ints)0;
  return AS_UINTS(select(whole, whole + 1, up));
}

// The saturating code of each magnitude.
INLINE Uints minifloat_codes(Floats values, int mantissa, int bias, float largest, uint rounding) {
  const uint lowest = (128 - bias) << 23;
  const Uints size = min(magnitudes(values), (Uints)as_uint(largest));
  const Uints exponent = max(size & INFINITE_BITS, (Uints)lowest);
  Uints steps;
  if (rounding == RINT) {  // adding a number whose ULP is one step makes the hardware round
    const Uints anchor = exponent + ((23 - mantissa) << 23);
    steps = AS_UINTS(AS_FLOATS(size) + AS_FLOATS(anchor)) - anchor;
  } else {
    const Floats per_step = AS_FLOATS(((254u + mantissa) << 23) - exponent);
    steps = rounded_steps(AS_FLOATS(size) * per_step, values < 0, rounding);
  }
  return ((exponent - lowest) >> (23 - mantissa)) + steps;
}

INLINE Uints element_codes(Floats values, Floats factor, const Recipe *recipe) {
  const uint rounding = HIF4 ? ROUND : ROUNDS_TO_EVEN ? RINT : recipe->rounding;
  const Floats scaled = NVFP4 ? QUOTIENTS(values, factor) : values * factor;
#if INTEGER_CODES
  const Floats size = AS_FLOATS(min(magnitudes(scaled), (Uints)as_uint(2.0f)));
  const Uints steps = rounded_steps(size * 64, scaled < 0, rounding);
  const Uints codes = select(min(steps, (Uints)127), -steps & 0xff, scaled < 0);
#else
  // Only MX keeps the sign of a zero.
  const Ints negative = NVFP4 ? scaled < 0 : HIF4 ? values < 0 : AS_INTS(scaled) < 0;
  const Uints size = minifloat_codes(scaled, MANTISSA, EXPONENT_BIAS, LARGEST_VALUE, rounding);
  const Uints codes = negative ? size | 1u << (CODE_BITS - 1) : size;
#endif
  return scaled != scaled ? (Uints)0 : codes;
}

// The scales of SPAN blocks, and the factors that `element_codes` needs.
INLINE Uints choose_scales(Uints largest, const Recipe *recipe, float tensor_scale, Floats *factor) {
#if NVFP4
  const Floats wanted = QUOTIENTS(AS_FLOATS(largest), 6 * tensor_scale);
  Uints scales = max(minifloat_codes(wanted, 3, 7, 448, RINT), (Uints)1);
  scales = wanted != wanted ? (Uints)0x7f : wanted == 0 ? (Uints)0x38 : scales;
  *factor = scale_values(scales, (Uints)0, tensor_scale);
  return scales;
#else
#if HIF4
  const Uints seventh = bfloat16_bits(AS_FLOATS(largest) * 0.142578125f);
  const Uints bits = clamp(seventh, (Uints)(as_uint(0x1p-48f) >> 16), (Uints)(as_uint(49152.0f) >> 16));
  const Uints scales = ((bits + 0x0f + (bits >> 5 & 1)) >> 5) - 316;
  const Uints fraction = (Uints)0x122b4d80 >> (scales & 3) * 8 & 0xff;  // of 1/1, 1/1.25, 1/1.5, 1/1.75
  const Floats reciprocal = AS_FLOATS((0x3f00 + fraction + (48 << 7) - (scales >> 2 << 7)) << 16);
#else
  Uints scales = max((largest + recipe->carry) >> 23, (Uints)EMAX) - EMAX;
  if (recipe->reciprocal != 0) {
    const Uints bounded = largest == 0 ? largest : max(largest, (Uints)as_uint(recipe->lower_bound));
    const Uints product = AS_UINTS(AS_FLOATS(bounded) * recipe->reciprocal);
    scales = product <= recipe->subnormal_limit ? (Uints)0 : (product + 0x7fffff) >> 23;
  }
  scales = min(scales, (Uints)254);
  const Floats reciprocal = AS_FLOATS(max((254 - scales) << 23, (Uints)0x400000));
#endif
  const Ints not_finite = largest >= INFINITE_BITS;
  *factor = select(reciprocal, (Floats)NAN, not_finite);
  return select(scales, (Uints)0xff, not_finite);
#endif
}

#if HIF4
// Halves the factor for each doubling that the groups of 8 and 4 around `place` need, and gives the
// bits of the scale word that say so.
INLINE Uints choose_doublings(Uints largest_of_8, Uints largest_of_4, Uints place, Floats *factor) {
  const Ints outer = AS_FLOATS(largest_of_8) * *factor >= 4;
  *factor = select(*factor, *factor * 0.5f, outer);
  const Ints inner = AS_FLOATS(largest_of_4) * *factor >= 2;
  *factor = select(*factor, *factor * 0.5f, inner);
  return (AS_UINTS(outer) & (Uints)0x100 << (place >> 3 & 7)) | (AS_UINTS(inner) & (Uints)0x10000 << (place >> 2 & 15));
}
#endif
