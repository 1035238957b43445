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
  FloatAcc scale, sum;
} Step;

INLINE void fill_step(Step *step, global const Stored *row, long first_block, long overlap) {
  uint words[PARTS][LANES] ALIGNED;
  float factors[LANES] ALIGNED;
  UNROLL for (int b = 0; b < STEP_BLOCKS; b++) {
    Activations block;
    quantize_block(&block, row + (first_block + b) * BLOCK);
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
  step->sum = TO_FLOAT_ACC(sums) * step->scale;
}

// Each run's value, in all its lanes.
INLINE FloatAcc by_lane(const float *runs) {
  float lanes[LANES] ALIGNED;
  UNROLL for (int i = 0; i < LANES; i++) lanes[i] = runs[i / RUN_LANES];
  return LOAD_VECTOR(lanes);
}

// `factors` and `offsets` are those of the `lines` rows at `elements`.
INLINE void multiply_lines(float *results, const Step *steps, long blocks, global const uchar *elements, const float *factors,
                           const float *offsets, int lines) {
  long starts[B_LINES];  // in blocks
  FloatAcc accs[B_LINES];
  UNROLL for (int s = 0; s < B_LINES; s++) starts[s] = min(s, lines - 1) * blocks, accs[s] = 0;
  // The next rows follow these in memory, so they are prefetched as one run.
  global const uchar *ahead = elements + max(ROW_BYTES(B_LINES * blocks), (long)AHEAD);
  for (long next = 0; next < blocks; next += STEP_BLOCKS, steps++, ahead += ROW_BYTES(B_LINES * STEP_BLOCKS)) {
    const long first = min(next, blocks - STEP_BLOCKS);
    UNROLL for (int line = 0; line < ROW_BYTES(B_LINES * STEP_BLOCKS); line += CACHE_LINE) PREFETCH(ahead + line);
    UNROLL for (int s = 0; s < B_LINES; s++) {
      global const uchar *row = elements + ROW_BYTES(starts[s]);
      const Words codes = load_words(row + first * BLOCK_BYTES), high = high_words(row, blocks, first * BLOCK_WORDS, 0);
      IntAcc sums = WEIGHT_OFFSET ? steps->start : (IntAcc)0;
      UNROLL for (int part = 0; part < PARTS; part++) sums = DOT_WEIGHTS(sums, weight_part(codes, high, part), steps->codes[part]);
      const long run = (starts[s] + first) * RUNS;
      if (HAS_OFFSET) accs[s] = fma(by_lane(offsets + run), steps->sum, accs[s]);
      accs[s] = fma(TO_FLOAT_ACC(sums), by_lane(factors + run) * steps->scale, accs[s]);
    }
  }
  UNROLL for (int s = 0; s < B_LINES; s++) results[s] = sum_of_lanes(accs[s]);
}

KERNEL integer_matvec(INTEGER_PARAMETERS, global const Stored *x, GRID_PARAMETERS) {
  const Epilogue epilogue = EPILOGUE_OF(0, 0);
  Step steps[MAX_STEPS];
  float accs[FEW_ROWS][STRIP] ALIGNED;
  float factors[B_LINES * MAX_STEPS * STEP_BLOCKS * RUNS] ALIGNED, offsets[HAS_OFFSET ? B_LINES * MAX_STEPS * STEP_BLOCKS : 1] ALIGNED;
  const long count = (params.blocks + STEP_BLOCKS - 1) / STEP_BLOCKS;
  const long first_column = (chunk.first + get_group_id(0)) * grid.tile_columns;
  const long line_scales = SCALE_INDEX(&params, B_LINES * params.blocks);
  elements += params.elements;
  scales += params.scales;
  for (int line = 0; line < AHEAD; line += CACHE_LINE) PREFETCH(elements + ROW_BYTES(first_column * params.blocks) + line);
  prefetch_row(scales + first_column / B_LINES * line_scales, 2 * line_scales * sizeof *scales);
  for (long m = 0; m < grid.m; m++) for (long i = 0; i < count; i++) {
    const long first = min(i * STEP_BLOCKS, params.blocks - STEP_BLOCKS);
    fill_step(steps + m * count + i, x + params.x + m * params.x_row, first, i * STEP_BLOCKS - first);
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
        for (long m = 0; m < grid.m; m++) {
          multiply_lines(accs[m] + j, steps + m * count, params.blocks, elements + ROW_BYTES(block), factors, offsets, lines);
        }
      }
      Columns columns;
      prepare_columns(&columns, &epilogue, n, width);
      for (long m = 0; m < grid.m; m++) store_run(&epilogue, &columns, OUT_AT(m, n), 1, m, n, accs[m], width);
    }
  }
}
