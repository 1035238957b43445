// What the integer matmuls share: blocks of activations as signed bytes, and weights as unsigned
// ones. A weight's byte is its value in steps of WEIGHT_STEP, plus WEIGHT_OFFSET.
// Under WIDENS, where no instruction multiplies whole bytes, both are signed shorts instead, with no offset.
#include "quantization/scaled_rules.cl"
#include "matmul/tile_grid.cl"
#include "matmul/micro_kernel.cl"

#define BLOCK 32
#define WIDENS (DOTS == 16)
#define BLOCK_BYTES BYTE_OF(BLOCK)  // of weights

// Beside 4-bit weights the even elements come first, as their nibbles do. So they do under WIDENS.
typedef struct {
  uint words[DOTS];  // one for each dot instruction
  float scale;  // of a product of codes, but for the weights' own scale
  int start;    // cancels WEIGHT_OFFSET
} Activations;

typedef struct {
  long blocks;  // in a row
  long x, x_row, out, elements, scales;  // offsets
} IntegerGemmParams;

#define INTEGER_PARAMETERS \
  IntegerGemmParams params, global STORAGE(OUT) *out, global const uchar *elements, global const uchar *scales
#define OUT_AT(m, column) (out + params.out + (m) * grid.n + (column))

INLINE void quantize_block(Activations *block, global const Stored *x) {
  Floats values[BLOCK / SPAN];
  Uints most = 0;
  UNROLL for (int i = 0; i < BLOCK / SPAN; i++) {
    values[i] = load_values(x + i * SPAN, 1, SPAN);
    most = max(most, magnitudes(values[i]));
  }
  const uint largest = largest_lane(most);
#if MX_ACTIVATIONS
  const float step = as_float(max(largest & INFINITE_BITS, 0x400000u)) / 64;
#else
  const float step = QUOTIENT(as_float(largest), 127);
#endif
  union { WIDE(char) spans[BLOCK / SPAN]; char16 halves[2]; } codes;
  Ints sums = 0;
  UNROLL for (int i = 0; i < BLOCK / SPAN; i++) {
    // Adding a number whose ULP is 1 makes the hardware round.
    const Ints rounded = AS_INTS(QUOTIENTS(values[i], step > 0 ? step : 1) + 0x1.8p23f) - as_int(0x1.8p23f);
    const Ints code = min(max(rounded, (Ints)(-127 - MX_ACTIVATIONS)), (Ints)127);
    codes.spans[i] = WIDE(convert_char)(code);
    sums += code;
  }
  const char16 low = codes.halves[0], high = codes.halves[1];
#if WIDENS
  vstore8(as_uint8(convert_short16((char16)(low.even, high.even))), 0, block->words);
  vstore8(as_uint8(convert_short16((char16)(low.odd, high.odd))), 1, block->words);
#else
  vstore4(as_uint4(CODE_BITS == 4 ? (char16)(low.even, high.even) : low), 0, block->words);
  vstore4(as_uint4(CODE_BITS == 4 ? (char16)(low.odd, high.odd) : high), 1, block->words);
  block->start = -WEIGHT_OFFSET * (int)sum_of_uints(AS_UINTS(sums));
#endif
  block->scale = largest < INFINITE_BITS ? step * WEIGHT_STEP : NAN;
}

#if WIDENS
#define WORDS_PER_CODE_WORD 2
#define DOT_WEIGHTS dot_shorts
#define weight_bytes widened_bytes
#elif CODE_BITS == 4
#define WORDS_PER_CODE_WORD 2  // words of bytes in a word of codes
#define DOT_WEIGHTS dot_small_quads
INLINE Words weight_bytes(Words codes, int part) { return look_up_bytes(WEIGHT_TABLE, codes >> 4 * part & EACH_BYTE(15)); }
#else
#define WORDS_PER_CODE_WORD 1
#define DOT_WEIGHTS dot_quads
INLINE Words weight_bytes(Words codes, int part) { return codes ^ EACH_BYTE(128); }
#endif

// From E8M0 bytes that lie in the exponent field. The last step turns infinity into NaN.
INLINE FloatAcc weight_scales(Words exponents) {
  const FloatAcc powers = AS_FLOAT_ACC(max(exponents, (Words)0x400000));
  return fma(powers, (FloatAcc)0, powers);
}
