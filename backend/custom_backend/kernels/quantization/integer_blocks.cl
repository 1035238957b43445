// What the integer matmuls share: blocks of activations as signed bytes, and weights as unsigned
// ones. A weight's byte is its value in steps of WEIGHT_STEP, plus WEIGHT_OFFSET.
// Under WIDENS both are shorts instead: for 16-bit activations, or where no instruction multiplies whole bytes.
//
// A word of codes gives PARTS words for the dot instructions. Part p has its codes p, p + PARTS and so on.
#include "quantization/scaled_rules.cl"
#include "matmul/tile_grid.cl"
#include "matmul/micro_kernel.cl"

#define BLOCK 32
#define BLOCK_BYTES BYTE_OF(BLOCK)  // of weights, without their high bits
#define BLOCK_WORDS (BLOCK_BYTES / 4)
#define ROW_BYTES(blocks) ((blocks) * (BLOCK_BYTES + 4 * HIGH_BITS))
#define WIDENS (DOTS == 16)
#define PARTS (DOTS / BLOCK_WORDS)

// A block has RUNS runs of weights, each with a scale of its own.
typedef struct {
  uint words[DOTS];  // one for each dot instruction
  float scale;  // of a product of codes, but for the weights' own scale
  int starts[RUNS];  // cancel WEIGHT_OFFSET. Under SUMS_IN_SHORTS, each is two shorts
  float sum;  // of its values, which the weights' offset multiplies
} Activations;

typedef struct {
  long blocks;  // in a row
  long group_blocks;  // that share the weights' scale words
  long x, x_row, out, elements, scales;  // offsets
} IntegerGemmParams;

#define INTEGER_PARAMETERS \
  IntegerGemmParams params, global STORAGE(OUT) *out, global const uchar *elements, global const Scale *scales
#define OUT_AT(m, column) (out + params.out + (m) * grid.n + (column))

#if PARTS == 1
#define IN_PARTS(codes) (codes)
#elif PARTS == 4
#define IN_PARTS(codes) (codes).s041526378c9daebf
#elif WIDENS
#define IN_PARTS(codes) (codes).s021346578a9bcedf
#else
#define IN_PARTS(codes) (codes).s024613578ace9bdf
#endif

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
  const float step = QUOTIENT(as_float(largest), LARGEST_CODE);
#endif
  union { Ints spans[BLOCK / SPAN]; int16 halves[2]; } codes;
  UNROLL for (int i = 0; i < BLOCK / SPAN; i++) {
    // Adding a number whose ULP is 1 makes the hardware round.
    const Ints rounded = AS_INTS(QUOTIENTS(values[i], step > 0 ? step : 1) + 0x1.8p23f) - as_int(0x1.8p23f);
    codes.spans[i] = min(max(rounded, (Ints)(-LARGEST_CODE - MX_ACTIVATIONS)), (Ints)LARGEST_CODE);
  }
  int2 sums[RUNS];  // of the low and the high halves of the words
  UNROLL for (int run = 0; run < RUNS; run++) sums[run] = 0;
  UNROLL for (int i = 0; i < 2; i++) {
    const int16 ordered = IN_PARTS(codes.halves[i]);
    if (WIDENS) vstore8(as_uint8(convert_short16(ordered)), i, block->words);
    else vstore4(as_uint4(convert_char16(ordered)), i, block->words);
    const int8 eight = ordered.lo + ordered.hi;
    const int4 four = eight.lo + eight.hi;
    sums[i % RUNS] += four.even + four.odd;
  }
  block->scale = largest < INFINITE_BITS ? step * WEIGHT_STEP : NAN;
  block->sum = (sums[0].x + sums[0].y) * block->scale;
  UNROLL for (int run = 0; run < RUNS; run++) {
    const int2 start = -WEIGHT_OFFSET * sums[run];
    block->starts[run] = SUMS_IN_SHORTS ? as_int(convert_ushort2(start)) : start.x + start.y;
  }
}

#if WIDENS
#define DOT_WEIGHTS dot_shorts
#define EACH_CODE(code) ((Words)(0x00010001u * (code)))
#elif CODE_BITS == 4
#define DOT_WEIGHTS dot_small_quads
#define EACH_CODE EACH_BYTE
#else
#define DOT_WEIGHTS dot_quads
#define EACH_CODE EACH_BYTE
#endif

// Of a row, from its word of codes `first` + `next`, lined up with those. `first` starts a block.
INLINE Words high_words(global const uchar *row, long blocks, long first, const int next) {
  union { Words all; uint each[LANES]; } words = {0}, shifts = {0};
#if HIGH_BITS
  global const uchar *from = high_bits_of(row, blocks * BLOCK) + first * HIGH_BITS;
  UNROLL for (int i = 0; i < LANES; i++) words.each[i] = high_word(from, next + i), shifts.each[i] = HIGH_SHIFT(next + i);
#endif
  return words.all >> shifts.all;
}

INLINE Words weight_part(Words codes, Words high, int part) {
#if CODE_BITS == 8
  return WIDENS ? widened_bytes(codes, part) : codes ^ EACH_BYTE(128);
#else
  Words bytes = codes >> part % 2 * 4 & EACH_BYTE(15);
#if HIGH_BITS
  bytes |= (part % 2 ? high : high << 4) & EACH_BYTE(HIGH_MASK << 4);
#elif defined(WEIGHT_TABLE)
  bytes = look_up_bytes(WEIGHT_TABLE, bytes);
#endif
  return !WIDENS ? bytes : part / 2 ? widened_bytes(bytes, 1) : bytes & 0x00ff00ff;
#endif
}

// The scale and offset of one run, where the runs of all rows are counted together.
INLINE float2 run_factors(global const Scale *scales, ulong run, long group_blocks) {
#if SCALING
  return scale_and_offset(scales, run * (BLOCK / RUNS), group_blocks * BLOCK);
#else
  const float power = as_float(max((uint)scales[run] << 23, 0x400000u));
  return (float2)(fma(power, 0, power), 0);  // which turns the infinity of byte FF into NaN
#endif
}

#if CPU_SCHEDULE
#define SCALE_INDEX(params, block) ((ulong)(block) / (BLOCK_SIZE((params)->group_blocks * BLOCK) / BLOCK) * SCALE_WORDS)

// x86 loads a single half into a register's old contents, which would chain a loop's iterations.
#define FOUR_HALVES(words) vload_half4(0, (global const half *)(words))

// The same for the runs of `count` blocks. In the K formats, they are whole blocks of 256 weights.
INLINE void decode_factors(float *factors, float *offsets, const IntegerGemmParams *params, global const Scale *scales, long first,
                           int count) {
  scales += SCALE_INDEX(params, first);
#if SCALING == Q_K
  for (int b = 0; b < count; b += 8, scales += SCALE_WORDS) {
    global const uchar *bytes = (global const uchar *)(scales + 2);
    const float4 halves = FOUR_HALVES(scales);
    vstore8(halves.x * convert_float8(vload8(0, bytes)), 0, factors + b);
    vstore8(-halves.y * convert_float8(vload8(1, bytes)), 0, offsets + b);
  }
#elif SCALING == Q6_K
  for (int b = 0; b < count; b += 8, scales += SCALE_WORDS) {
    vstore16(FOUR_HALVES(scales + 5).w * convert_float16(vload16(0, (global const char *)scales)), 0, factors + 2 * b);
  }
#elif SCALING == GROUPED
  for (int b = 0, left = params->group_blocks - first % params->group_blocks; b < count; b++) {
    factors[b] = as_float(scales[0]), offsets[b] = as_float(scales[1]);
    if (!--left) left = params->group_blocks, scales += SCALE_WORDS;
  }
#else
  VECTOR_LOOP for (int b = 0; b < count; b++) factors[b] = run_factors(scales, b, 1).x;
#endif
}
#endif
