// A few rows of x w^T on the cpu schedule, in one launch: each work-item quantizes x for itself.
// A step takes one vector of codes from each of B_LINES rows of w. The last step ends with the
// rows, and so may overlap the one before.
#include "quantization/integer_blocks.cl"

#define B_LINES 4
#define STEP_BLOCKS (LANES / BLOCK_WORDS)
#define RUN_LANES (BLOCK_WORDS / RUNS)
#define STRIP 64    // results that are stored together
#define AHEAD 4096  // bytes

// As Activations, for each lane of a step.
typedef struct {
  Words codes[PARTS];
  IntAcc start;
  FloatAcc scale;
} Step;

// `block_sums` are those of the row, for the weights' offsets.
INLINE void fill_step(Step *step, float *block_sums, global const Stored *row, long first_block, long overlap) {
  uint words[PARTS][LANES] ALIGNED;
  float factors[LANES] ALIGNED;
  UNROLL for (int b = 0; b < STEP_BLOCKS; b++) {
    Activations block;
    quantize_block(&block, row + (first_block + b) * BLOCK);
    if (HAS_OFFSET) block_sums[first_block + b] = block.sum;
    UNROLL for (int i = 0; i < DOTS; i++) words[i % PARTS][b * BLOCK_WORDS + i / PARTS] = block.words[i];
    UNROLL for (int i = 0; i < BLOCK_WORDS; i++) factors[b * BLOCK_WORDS + i] = b < overlap ? 0 : block.scale;
  }
  IntAcc sums = 0;
  UNROLL for (int part = 0; part < PARTS; part++) {
    step->codes[part] = *(const Words *)words[part];
    sums = DOT_WEIGHTS(sums, EACH_CODE(1), step->codes[part]);
  }
  step->start = -WEIGHT_OFFSET * sums;
  step->scale = LOAD_VECTOR(factors);
}

#if LANES == 16
#define FIRST_LANES(sixteen) (sixteen)
#else
#define FIRST_LANES(sixteen) (sixteen).lo
#endif

// Each run's value, in all its lanes. It may read four values too many.
INLINE FloatAcc by_lane(const float *runs) {
#if RUN_LANES == 8
  return FIRST_LANES(vload2(0, runs).s0000000011111111);
#elif RUN_LANES == 4
  return FIRST_LANES(vload4(0, runs).s0000111122223333);
#else
  return FIRST_LANES(vload8(0, runs).s0011223344556677);
#endif
}

// The sum of each vector's lanes.
INLINE float4 sums_of_four(FloatAcc a, FloatAcc b, FloatAcc c, FloatAcc d) {
#if LANES == 16
  const float16 ab = (float16)(a.lo, b.lo) + (float16)(a.hi, b.hi), cd = (float16)(c.lo, d.lo) + (float16)(c.hi, d.hi);
#else
  const float16 ab = (float16)(a, b), cd = (float16)(c, d);
#endif
  const float16 fours = (float16)(ab.s012389ab, cd.s012389ab) + (float16)(ab.s4567cdef, cd.s4567cdef);
  const float8 pairs = fours.even + fours.odd;
  return pairs.even + pairs.odd;
}

constant int lane_numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

#define FOR_EACH_ACC UNROLL for (int s = 0; s < B_LINES; s++) UNROLL for (int r = 0; r < X_LINES; r++)

// X_LINES rows of x, from row `m`, by the `lines` rows of w at `elements`. The last row of each is repeated to fill up.
INLINE void multiply_lines(float (*results)[STRIP], int column, const Step *steps, long m, long rows, long blocks,
                           global const uchar *elements, const float *factors, const float *offsets, const float *block_sums,
                           int lines) {
  const long count = (blocks + STEP_BLOCKS - 1) / STEP_BLOCKS;
  long starts[B_LINES];  // in blocks
  long x_rows[X_LINES];
  FloatAcc accs[B_LINES][X_LINES];
  FOR_EACH_ACC starts[s] = min(s, lines - 1) * blocks, x_rows[r] = min(m + r, rows - 1), accs[s][r] = 0;
  if (HAS_OFFSET) for (long b = 0; b < blocks; b += LANES) {
    const IntAcc is_inside = LANES_OF(vload)(0, lane_numbers) < (int)(blocks - b);
#define INSIDE(from) select((FloatAcc)0, LANES_OF(vload)(0, from + b), is_inside)
    FOR_EACH_ACC accs[s][r] = fma(INSIDE(offsets + starts[s]), INSIDE(block_sums + x_rows[r] * blocks), accs[s][r]);
  }
  // The next rows follow these in memory, so they are prefetched as one run.
  global const uchar *ahead = elements + max(ROW_BYTES(B_LINES * blocks), (long)AHEAD);
  for (long i = 0; i < count; i++, ahead += ROW_BYTES(B_LINES * STEP_BLOCKS)) {
    const long first = min(i * STEP_BLOCKS, blocks - STEP_BLOCKS);
    UNROLL for (int line = 0; line < ROW_BYTES(B_LINES * STEP_BLOCKS); line += CACHE_LINE) PREFETCH(ahead + line);
    UNROLL for (int s = 0; s < B_LINES; s++) {
      global const uchar *row = elements + ROW_BYTES(starts[s]);
      const Words codes = load_words(row + first * BLOCK_BYTES), high = high_words(row, blocks, first * BLOCK_WORDS, 0);
      const FloatAcc factor = by_lane(factors + (starts[s] + first) * RUNS);
      UNROLL for (int r = 0; r < X_LINES; r++) {
        const Step *step = steps + x_rows[r] * count + i;
        IntAcc sums = WEIGHT_OFFSET ? step->start : (IntAcc)0;
        UNROLL for (int part = 0; part < PARTS; part++) sums = DOT_WEIGHTS(sums, weight_part(codes, high, part), step->codes[part]);
        accs[s][r] = fma(TO_FLOAT_ACC(sums), factor * step->scale, accs[s][r]);
      }
    }
  }
  UNROLL for (int r = 0; r < X_LINES; r++) {
    vstore4(sums_of_four(accs[0][r], accs[1][r], accs[2][r], accs[3][r]), 0, results[m + r] + column);
  }
}

KERNEL integer_matvec(INTEGER_PARAMETERS, global const Stored *x, GRID_PARAMETERS) {
  const Epilogue epilogue = EPILOGUE_OF(0, 0);
  Step steps[MAX_STEPS];
  float accs[FEW_ROWS][STRIP] ALIGNED, block_sums[HAS_OFFSET ? MAX_STEPS * STEP_BLOCKS + LANES : LANES] ALIGNED;
  float factors[B_LINES * MAX_STEPS * STEP_BLOCKS * RUNS + 4] ALIGNED;
  float offsets[HAS_OFFSET ? B_LINES * MAX_STEPS * STEP_BLOCKS + LANES : LANES] ALIGNED;
  const long count = (params.blocks + STEP_BLOCKS - 1) / STEP_BLOCKS;
  const long first_column = (chunk.first + get_group_id(0)) * grid.tile_columns;
  const long line_scales = SCALE_INDEX(&params, B_LINES * params.blocks);
  elements += params.elements;
  scales += params.scales;
  for (int line = 0; line < AHEAD; line += CACHE_LINE) PREFETCH(elements + ROW_BYTES(first_column * params.blocks) + line);
  prefetch_row(scales + first_column / B_LINES * line_scales, 2 * line_scales * sizeof *scales);
  for (long m = 0; m < grid.m; m++) for (long i = 0; i < count; i++) {
    const long first = min(i * STEP_BLOCKS, params.blocks - STEP_BLOCKS);
    fill_step(steps + m * count + i, block_sums + HAS_OFFSET * m * params.blocks, x + params.x + m * params.x_row, first, i * STEP_BLOCKS - first);
  }
  FOR_EACH_TILE(number, chunk) {
    const Tile tile = tile_at(&grid, number);
    for (long n = tile.n; n < tile.n + tile.columns; n += STRIP) {
      const int width = min(tile.n + tile.columns - n, (long)STRIP);
      for (int j = 0; j < width; j += B_LINES) {
        const int lines = min(width - j, B_LINES);
        const long block = (n + j) * params.blocks;
        global const Scale *later = scales + ((n + j) / B_LINES + 2) * line_scales;
        for (long at = 0; at < line_scales; at += CACHE_LINE / sizeof *scales) PREFETCH(later + at);
        decode_factors(factors, offsets, &params, scales, block, lines * params.blocks);
        for (long m = 0; m < grid.m; m += X_LINES) {
          multiply_lines(accs, j, steps, m, grid.m, params.blocks, elements + ROW_BYTES(block), factors, offsets, block_sums, lines);
        }
      }
      Columns columns;
      prepare_columns(&columns, &epilogue, n, width);
      for (long m = 0; m < grid.m; m++) store_run(&epilogue, &columns, OUT_AT(m, n), 1, m, n, accs[m], width);
    }
  }
}
