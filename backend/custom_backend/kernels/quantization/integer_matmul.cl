// x w^T from integer dot products, for any number of rows. `quantize_activations` runs first.
#include "quantization/integer_blocks.cl"

#ifdef BUILD_quantize_activations
KERNEL quantize_activations(IntegerGemmParams params, long rows, global const Stored *x, global Activations *blocks) {
#if CPU_SCHEDULE
  FOR_EACH_TASK(m, rows) for (long b = 0; b < params.blocks; b++) {
#else
  FOR_EACH_TASK(task, rows * params.blocks) {
    const long m = task / params.blocks, b = task % params.blocks;
#endif
    Activations block;
    quantize_block(&block, x + params.x + m * params.x_row + b * BLOCK);
    blocks[m * params.blocks + b] = block;
  }
}
#endif

#ifdef BUILD_integer_matmul
#define RUN_DOTS (DOTS / RUNS)

#if CPU_SCHEDULE
// Each run has integer sums of its own, in registers, which are then scaled into the accumulators.
#define TILE_HEIGHT (VECTORS > 2 || WIDENS || SUMS_IN_SHORTS ? 6 : 4)
#define LAST_HEIGHT 2
#define TILE_VECTORS 2
#define STRIP (TILE_VECTORS * LANES)
#if SUMS_IN_SHORTS
#define ADD_DOT dot_byte_pairs
#define TOTAL_OF(sums) dot_shorts((IntAcc)0, AS_WORDS(sums), (Words)0x00010001)
#else
#define ADD_DOT DOT_WEIGHTS
#define TOTAL_OF(sums) (sums)
#endif

// For a strip of rows, each of which has a lane.
typedef struct {
  Words words[MAX_BLOCKS * DOTS][TILE_VECTORS];
  FloatAcc scales[MAX_BLOCKS * RUNS][TILE_VECTORS], offsets[HAS_OFFSET ? MAX_BLOCKS : LANES][TILE_VECTORS];
} Weights;

// Transposes `count` blocks, which fill a vector at least.
INLINE void stage_weights(Weights *staged, const IntegerGemmParams *params, global const uchar *elements, global const Scale *scales,
                          long n, long last_n, long first, int count) {
  const long row_bytes = ROW_BYTES(params->blocks);
  for (int v = 0; v < TILE_VECTORS; v++) {
    long rows[LANES];
    for (int lane = 0; lane < LANES; lane++) rows[lane] = min(n + v * LANES + lane, last_n);
    for (int next = 0; next < count * BLOCK_WORDS; next += LANES) {
      const int word = min(next, count * BLOCK_WORDS - LANES);
      float low[LANES * LANES] ALIGNED, high[LANES * LANES] ALIGNED;
      UNROLL for (int lane = 0; lane < LANES; lane++) {
        global const uchar *row = elements + rows[lane] * row_bytes, *codes = row + first * BLOCK_BYTES + 4 * word;
        PREFETCH(codes + STRIP * row_bytes);
        STORE_VECTOR(AS_FLOAT_ACC(load_words(codes)), low + lane * LANES);
        STORE_VECTOR(AS_FLOAT_ACC(high_words(row, params->blocks, first * BLOCK_WORDS + word, 0)), high + lane * LANES);
      }
      transpose_square(low, LANES, low, LANES);
      if (HIGH_BITS) transpose_square(high, LANES, high, LANES);
      UNROLL for (int i = 0; i < LANES; i++) UNROLL for (int part = 0; part < PARTS; part++) {
        const Words codes = AS_WORDS(LOAD_VECTOR(low + i * LANES));
        staged->words[(word + i) * PARTS + part][v] = weight_part(codes, AS_WORDS(LOAD_VECTOR(high + i * LANES)), part);
      }
    }
    float factors[LANES][MAX_BLOCKS * RUNS] ALIGNED, offsets[LANES][MAX_BLOCKS] ALIGNED;
    for (int lane = 0; lane < LANES; lane++) {
      const long block = rows[lane] * params->blocks + first;
      prefetch_row(scales + SCALE_INDEX(params, block + STRIP * params->blocks), (SCALE_INDEX(params, count) + 1) * sizeof *scales);
      if (HIGH_BITS) prefetch_row(elements + (rows[lane] + STRIP) * row_bytes + params->blocks * BLOCK_BYTES + first * 4 * HIGH_BITS, count * 4 * HIGH_BITS);
      decode_factors(factors[lane], offsets[lane], params, scales, block, count);
    }
    for (int run = 0; run < count * RUNS; run += LANES) {
      transpose_square(factors[0] + run, MAX_BLOCKS * RUNS, (float *)&staged->scales[run][v], STRIP);
      if (HAS_OFFSET) transpose_square(offsets[0] + run, MAX_BLOCKS, (float *)&staged->offsets[run][v], STRIP);
    }
  }
}

// With 16 registers, the accumulators stay in memory, and a whole block unrolled would spill.
#if VECTORS > 2
#define ACC_OF(r, v) held[r][v]
#define BLOCK_LOOP UNROLL
#else
#define ACC_OF(r, v) ((volatile FloatAcc *)accs)[(r) * TILE_VECTORS + (v)]
#define BLOCK_LOOP _Pragma("nounroll")
#endif
#define FOR_EACH_ACC UNROLL for (int r = 0; r < TILE_HEIGHT; r++) UNROLL for (int v = 0; v < TILE_VECTORS; v++) if (r < height)

// The loops cover `height` rows, and repeat the last of `rows` to fill up.
INLINE void multiply_blocks(float *accs, bool is_first, global const Activations *x, long x_row, int rows, const int height,
                            const Weights *weights, int count) {
  FloatAcc held[TILE_HEIGHT][TILE_VECTORS];
  global const Activations *line[TILE_HEIGHT];
  UNROLL for (int r = 0; r < TILE_HEIGHT; r++) line[r] = x + min(r, rows - 1) * x_row;
  FOR_EACH_ACC ACC_OF(r, v) = is_first ? (FloatAcc)0 : LOAD_VECTOR(accs + r * STRIP + v * LANES);
  for (int b = 0; b < count; b++) UNROLL for (int run = 0; run < RUNS; run++) {
    IntAcc sums[TILE_HEIGHT][TILE_VECTORS];
#define ADD_DOTS(from, i) FOR_EACH_ACC sums[r][v] = ADD_DOT(from, weights->words[b * DOTS + (i)][v], (Words)line[r][b].words[i])
    ADD_DOTS((IntAcc)(WEIGHT_OFFSET ? line[r][b].starts[run] : 0), run * RUN_DOTS);
    BLOCK_LOOP for (int i = 1; i < RUN_DOTS; i++) ADD_DOTS(sums[r][v], run * RUN_DOTS + i);
    FOR_EACH_ACC {
      FloatAcc acc = ACC_OF(r, v);
      if (HAS_OFFSET) acc = fma(weights->offsets[b][v], (FloatAcc)line[r][b].sum, acc);
      ACC_OF(r, v) = fma(TO_FLOAT_ACC(TOTAL_OF(sums[r][v])), weights->scales[b * RUNS + run][v] * line[r][b].scale, acc);
    }
  }
  if (VECTORS > 2) FOR_EACH_ACC STORE_VECTOR(ACC_OF(r, v), accs + r * STRIP + v * LANES);
}

KERNEL integer_matmul(INTEGER_PARAMETERS, global const Activations *x, GRID_PARAMETERS) {
  const Epilogue epilogue = EPILOGUE_OF(0, 0);
  Weights staged;
  float accs[(MAX_ROWS + TILE_HEIGHT) * STRIP] ALIGNED;
  // Stages are even, and start at multiples of 8 blocks.
  const long stages = (params.blocks + MAX_BLOCKS - 1) / MAX_BLOCKS, eighths = (params.blocks + 7) / 8;
  FOR_EACH_TILE(number, chunk) {
    const Tile tile = tile_at(&grid, number);
    for (long n = tile.n; n < tile.n + tile.columns; n += STRIP) for (long stage = 0; stage < stages; stage++) {
      const long first = stage * eighths / stages * 8;
      const int count = min((stage + 1) * eighths / stages * 8, params.blocks) - first, width = min(grid.n - n, (long)STRIP);
      stage_weights(&staged, &params, elements + params.elements, scales + params.scales, n, grid.n - 1, first, count);
      Columns columns;
      prepare_columns(&columns, &epilogue, n, width);
      for (int r = 0, rows; r < tile.rows; r += rows) {
        const long m = tile.m + r;
        rows = min(tile.rows - r, TILE_HEIGHT);
        global STORAGE(OUT) *targets[TILE_HEIGHT];
        for (int i = 0; i < rows; i++) prefetch_for_store(&epilogue, targets[i] = OUT_AT(m + i, n), m + i, n, STRIP);
#define MULTIPLY(height) multiply_blocks(accs + r * STRIP, !stage, x + m * params.blocks + first, params.blocks, rows, height, &staged, count)
        if (rows > LAST_HEIGHT) MULTIPLY(TILE_HEIGHT);
        else MULTIPLY(LAST_HEIGHT);
        if (stage == stages - 1) store_block(&epilogue, &columns, targets, 1, m, n, accs + r * STRIP, STRIP, rows, width);
      }
    }
  }
}

#else
// SLICES neighbouring items share out the blocks of a row of w, for MAX_ROWS rows of x.
#define SLICES (GROUP < 16 ? GROUP : 16)

KERNEL integer_matmul(INTEGER_PARAMETERS, global const Activations *x, GRID_PARAMETERS) {
  local float partial[MAX_ROWS][GROUP];
  const Epilogue epilogue = EPILOGUE_OF(0, 0);
  const int lid = get_local_id(0), slice = lid % SLICES;
  FOR_EACH_TILE(number, chunk) {
    const Tile tile = tile_at(&grid, number);
    const long top = tile.m, n = tile.n + lid / SLICES;
    const int rows = n < grid.n ? tile.rows : 0;
    global const uchar *row = elements + params.elements + n * ROW_BYTES(params.blocks);
    float acc[MAX_ROWS] = {0};
    for (long b = slice; rows && b < params.blocks; b += SLICES) UNROLL for (int run = 0; run < RUNS; run++) {
      const float2 factors = run_factors(scales + params.scales, (n * params.blocks + b) * RUNS + run, params.group_blocks);
      uint words[RUN_DOTS];
      UNROLL for (int i = 0; i < RUN_DOTS; i++) {
        const int word = (run * RUN_DOTS + i) / PARTS;
        words[i] = weight_part(load_words(row + b * BLOCK_BYTES + 4 * word), high_words(row, params.blocks, b * BLOCK_WORDS, word), i % PARTS);
      }
      UNROLL for (int r = 0; r < MAX_ROWS; r++) {
        if (r >= rows) continue;
        global const Activations *block = x + (top + r) * params.blocks + b;
        int sum = block->starts[run];
        UNROLL for (int i = 0; i < RUN_DOTS; i++) sum = DOT_WEIGHTS(sum, words[i], block->words[run * RUN_DOTS + i]);
        if (HAS_OFFSET) acc[r] = fma(factors.y, block->sum, acc[r]);
        acc[r] = fma((float)sum, factors.x * block->scale, acc[r]);
      }
    }
    UNROLL for (int r = 0; r < MAX_ROWS; r++) partial[r][lid] = acc[r];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int r = slice; r < rows; r += SLICES) {
      float sum = 0;
      for (int other = 0; other < SLICES; other++) sum += partial[r][lid - slice + other];
      store_element(&epilogue, OUT_AT(top + r, n), top + r, n, sum);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
#endif
#endif
