// Loads, stores and decodes block-scaled formats, SPAN elements at a time. scaled.py describes the format in macros.
#include "core/types.cl"

#if CPU_SCHEDULE
#define SPAN 16
#define LANE_NUMBERS (Uints)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#define EACH_TWICE(pairs) (pairs).s0011223344556677
#define PAIRS(name) PASTE(name, 8)
#else
#define SPAN 8
#define LANE_NUMBERS (Uints)(0, 1, 2, 3, 4, 5, 6, 7)
#define EACH_TWICE(pairs) (pairs).s00112233
#define PAIRS(name) PASTE(name, 4)
#endif
#define WIDE(name) PASTE(name, SPAN)
typedef WIDE(float) Floats;
typedef WIDE(uint) Uints;
typedef WIDE(int) Ints;
#define AS_FLOATS WIDE(as_float)
#define AS_UINTS WIDE(as_uint)
#define AS_INTS WIDE(as_int)
#define TO_UINTS WIDE(convert_uint)
// Ragged ends are rare, and inlining them is what makes these kernels slow to build.
#if ROUGH_DIVISION
INLINE Floats exact_quotients(Floats a, Floats b) {
  union { Floats all; float each[SPAN]; } top = {a}, bottom = {b};
  UNROLL for (int i = 0; i < SPAN; i++) top.each[i] = exact_quotient(top.each[i], bottom.each[i]);
  return top.all;
}
#define QUOTIENTS(a, b) exact_quotients(a, (Floats)(b))
#else
#define QUOTIENTS QUOTIENT
#endif

#if CPU_SCHEDULE
#define OUT_OF_LINE static __attribute__((noinline))
#define FOR_EACH_OF_SPAN(lane) for (int lane = 0; lane < SPAN; lane++)
#else  // where a call's arrays would lie in scratch memory
#define OUT_OF_LINE INLINE
#define FOR_EACH_OF_SPAN(lane) UNROLL for (int lane = 0; lane < SPAN; lane++)
#endif

// The values of SCALING, which is 0 for the other formats.
#define Q_0 1
#define Q_K 2
#define Q6_K 3
#define GROUPED 4
#define HAS_OFFSET (SCALING == Q_K || SCALING == GROUPED)
#if SCALING
#include "quantization/float_scaled.cl"
#elif HIF4
typedef uint Scale;
#else
typedef uchar Scale;
#endif
#define BYTE_OF(element) (CODE_BITS == 4 ? (element) >> 1 : (element))

// Loaders read `count` elements if that is less than SPAN, and give zeros for the rest.
#define DEFINE_FEW(name, Stored, Lane, converted)                                \
  OUT_OF_LINE void name(Lane *lanes, global const Stored *at, long step, long count) { \
    FOR_EACH_OF_SPAN(lane) {                                                     \
      const Stored stored = lane < count ? at[lane * step] : 0;                  \
      lanes[lane] = converted;                                                   \
    }                                                                            \
  }
DEFINE_FEW(few_bytes, uchar, uint, stored)
DEFINE_FEW(few_scales, Scale, uint, stored)

INLINE Uints load_scales(global const Scale *at, long count) {
  if (count >= SPAN) return TO_UINTS(WIDE(vload)(0, at));
  uint lanes[SPAN];
  few_scales(lanes, at, 1, count);
  return WIDE(vload)(0, lanes);
}

INLINE Uints load_codes(global const uchar *at, long count) {
  uint lanes[SPAN];
#if CODE_BITS == 4
  PAIRS(uint) pairs;
  if (count >= SPAN) {
    pairs = PAIRS(convert_uint)(PAIRS(vload)(0, at));
  } else {
    few_bytes(lanes, at, 1, (count + 1) / 2);
    pairs = PAIRS(vload)(0, lanes);
  }
  return EACH_TWICE(pairs) >> (LANE_NUMBERS & 1) * 4 & 15;
#else
  if (count >= SPAN) return TO_UINTS(WIDE(vload)(0, at));
  few_bytes(lanes, at, 1, count);
  return WIDE(vload)(0, lanes);
#endif
}

#define DEFINE_STORE(name, Type)                                                   \
  OUT_OF_LINE void name##_few(const uint *lanes, global Type *at, long count) {    \
    for (int lane = 0; lane < count; lane++) at[lane] = lanes[lane];               \
  }                                                                                \
  INLINE void name(Uints numbers, global Type *at, long count) {                   \
    if (count >= SPAN) {                                                          \
      WIDE(vstore)(WIDE(PASTE(convert_, Type))(numbers), 0, at);                   \
    } else {                                                                       \
      uint lanes[SPAN];                                                           \
      WIDE(vstore)(numbers, 0, lanes);                                             \
      name##_few(lanes, at, count);                                                \
    }                                                                              \
  }
DEFINE_STORE(store_bytes, uchar)
#if HIF4
DEFINE_STORE(store_scales, uint)
#else
#define store_scales store_bytes
#endif

// Lanes past `count` were loaded as zeros, so a spare nibble is written as zero.
INLINE void store_codes(Uints codes, global uchar *at, long count) {
#if CODE_BITS == 4
  if (count >= SPAN) {
    const PAIRS(ulong) both = PAIRS(as_ulong)(codes);
    PAIRS(vstore)(PAIRS(convert_uchar)(both | both >> 28), 0, at);
  } else {
    const PAIRS(uint) pairs = codes.even | codes.odd << 4;
    store_bytes((Uints)(pairs, pairs), at, (count + 1) / 2);
  }
#else
  store_bytes(codes, at, count);
#endif
}

// Every small float is a float16 with another bias, and hardware widens those, subnormals and all.
INLINE Floats minifloat_values(Uints codes, int bits, int mantissa, int bias) {
  const WIDE(ushort) narrow = WIDE(convert_ushort)(codes);
  const ushort sign = 1 << (bits - 1);
  WIDE(ushort) halves = (narrow & (ushort)(sign - 1)) << (ushort)(10 - mantissa) | (narrow & sign) << (ushort)(16 - bits);
  if (bits == 8 && mantissa == 3) halves = (narrow & (ushort)0x7f) == (ushort)0x7f ? (WIDE(ushort))0x7e00 : halves;
  return WIDE(vload_half)(0, (const half *)&halves) * (float)(1 << (15 - bias));
}

INLINE Floats element_values(Uints codes) {
#if SCALING
  return WIDE(convert_float)(CODE_BITS == 8 ? AS_INTS(codes << 24) >> 24 : AS_INTS(codes) - ZERO);
#elif INTEGER_CODES
  return WIDE(convert_float)(AS_INTS(codes << 24) >> 24) * 0x1p-6f;
#else
  return minifloat_values(codes, CODE_BITS, MANTISSA, EXPONENT_BIAS);
#endif
}

// What each scale multiplies an element by. `place` is the element's index along the blocked axis.
INLINE Floats scale_values(Uints scales, Uints place, float tensor_scale) {
#if NVFP4
  return minifloat_values(scales, 8, 3, 7) * tensor_scale;
#elif HIF4
  const Uints base = scales & 0xff;
  const Uints doublings = (scales >> (8 + (place >> 3 & 7)) & 1) + (scales >> (16 + (place >> 2 & 15)) & 1);
  return base == 0xff ? (Floats)NAN : AS_FLOATS((base + 316 + doublings * 4) << 21);
#else
  return scales == 0xff ? (Floats)NAN : AS_FLOATS(max(scales << 23, (Uints)0x400000));
#endif
}

INLINE float tensor_scale_at(global const float *memory, long offset) { return NVFP4 ? memory[offset] : 1; }

// A row of `length` elements, whose blocks run along it.
typedef struct {
  global const uchar *elements;
  global const Scale *scales;
  float tensor_scale;
  long length;
  uint block;
} Row;

// `codes` lack any high bits, and their `places` lie within the SPAN that holds `place`.
INLINE Floats decoded(Row row, Uints codes, ulong place, Uints places) {
#if SCALING
  if (HIGH_BITS) {
    const Uints word = (Uints)high_word(high_bits_of(row.elements, row.length), place / 8);
    codes |= (word >> (places % 8 * 4 + HIGH_SHIFT(places / 8)) & HIGH_MASK) << 4;
  }
  const float2 factors = scale_and_offset(row.scales, place, row.block);
  const Floats products = element_values(codes) * factors.x;
  return HAS_OFFSET ? products + factors.y : products;
#else
  return element_values(codes) * scale_values((Uints)row.scales[place / BLOCK_SIZE(row.block)], places, row.tensor_scale);
#endif
}

// Elements `first` and on, a multiple of SPAN.
INLINE Floats row_values(Row row, long first, long count) {
  return decoded(row, load_codes(row.elements + BYTE_OF(first), count), first, LANE_NUMBERS + (uint)first);
}

// The blocked axis and the last dimension. A Walk over values, elements and scales has the others.
typedef struct {
  long length, block, blocks;
  long value_step, element_step, scale_step;  // along the axis
  long width, column_step;                    // the last dimension, where that is not the axis
  long tensor_scale_offset;
} Blocking;
