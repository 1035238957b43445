// A few rows of x w^T on the cpu schedule, in one launch: each work-item quantizes x for itself.
// A step takes one vector of a row's codes. The last step ends with the row, and so may overlap.
#include "quantization/integer_blocks.cl"

#define STREAMS 4
#define STEP_BYTES (4 * LANES)
#define STEP_BLOCKS (STEP_BYTES / BLOCK_BYTES)
#define BLOCK_LANES (LANES / STEP_BLOCKS)
#define AHEAD 3072  // bytes
#define FIRST_16(lanes) (lanes)
#define FIRST_8(lanes) (lanes).lo

typedef struct {
  Words codes[WEIGHT_PARTS];
  IntTotals start;
  FloatTotals scale;
} Step;

INLINE void fill_step(Step *step, global const Stored *row, long first_block, long overlap) {
  uint words[WEIGHT_PARTS][LANES] ALIGNED;
  float factors[LANES] ALIGNED;
  for (int b = 0; b < STEP_BLOCKS; b++) {
    Activations block;
    quantize_block(&block, row + (first_block + b) * BLOCK);
    UNROLL for (int i = 0; i < 8; i++) words[i / BLOCK_LANES][b * BLOCK_LANES + i % BLOCK_LANES] = block.words[i];
    UNROLL for (int i = 0; i < BLOCK_LANES; i++) factors[b * BLOCK_LANES + i] = b < overlap ? 0 : block.scale;
  }
  IntTotals excess = 0;
  UNROLL for (int part = 0; part < WEIGHT_PARTS; part++) {
    step->codes[part] = *(const Words *)words[part];
    excess = DOT_WEIGHTS(excess, EACH_BYTE(WEIGHT_OFFSET), step->codes[part]);
  }
  step->start = -excess;
  step->scale = LOAD_VECTOR(factors);
}

// Each lane's scale byte, in the exponent field.
INLINE Words step_exponents(global const uchar *scales) {
#if STEP_BLOCKS == 4
  const uint bytes = as_uint(vload4(0, scales));
#elif STEP_BLOCKS == 2
  const uint bytes = as_ushort(vload2(0, scales));
#else
  const uint bytes = *scales;
#endif
  const Words turns = 23 - 8 * (PASTE(FIRST_, LANES)(LANE_NUMBERS) / BLOCK_LANES) & 31;
  return rotate((Words)bytes, turns) & INFINITE_BITS;
}

KERNEL integer_matvec(INTEGER_PARAMETERS, global const Stored *x) {
  Step steps[MOST_STEPS];
  const long count = (plan.blocks + STEP_BLOCKS - 1) / STEP_BLOCKS, last = plan.blocks - STEP_BLOCKS;
  const long left = get_global_id(0) * plan.tile_columns, right = min(left + plan.tile_columns, plan.n);
  elements += plan.elements;
  scales += plan.scales;
  for (int line = 0; line < AHEAD; line += CACHE_LINE) PREFETCH(elements + left * plan.blocks * BLOCK_BYTES + line);
  for (long m = 0; m < plan.m; m++) for (long i = 0; i < count; i++) {
    const long first = min(i * STEP_BLOCKS, last);
    fill_step(steps + m * count + i, x + plan.x + m * plan.x_row, first, i * STEP_BLOCKS - first);
  }
  for (long n = left; n < right; n += STREAMS) for (long m = 0; m < plan.m; m++) {
    long row[STREAMS];
    FloatTotals total[STREAMS];
    UNROLL for (int s = 0; s < STREAMS; s++) {
      row[s] = min(n + s, right - 1) * plan.blocks;
      total[s] = 0;
    }
    // The next rows follow these in memory, so they are fetched as one stream.
    const long ahead = row[0] + max(STREAMS * plan.blocks, (long)AHEAD / BLOCK_BYTES);
    for (long i = 0; i < count; i++) {
      const Step *step = steps + m * count + i;
      const long first = min(i * STEP_BLOCKS, last);
      PREFETCH(scales + ahead + STREAMS * first);
      UNROLL for (int s = 0; s < STREAMS; s++) {
        PREFETCH(elements + (ahead + STREAMS * first) * BLOCK_BYTES + s * STEP_BYTES);
        const Words codes = load_words(elements + (row[s] + first) * BLOCK_BYTES);
        IntTotals sums = step->start;
        UNROLL for (int part = 0; part < WEIGHT_PARTS; part++) {
          sums = DOT_WEIGHTS(sums, weight_bytes(codes, part), step->codes[part]);
        }
        const FloatTotals factor = weight_scales(step_exponents(scales + row[s] + first)) * step->scale;
        total[s] = fma(TO_FLOAT_TOTALS(sums), factor, total[s]);
      }
    }
    float sums[LANES] ALIGNED;
    sum_each(total, STREAMS);
    STORE_VECTOR(total[0], sums);
    for (int s = 0; s < min(right - n, (long)STREAMS); s++) store_result(&plan, out, bias, m, n + s, sums[s]);
  }
}
