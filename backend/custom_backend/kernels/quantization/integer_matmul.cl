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
#define BLOCK_WORDS (BLOCK_BYTES / 4)

#if CPU_SCHEDULE
// Each block has integer sums of its own, in registers, which are then scaled into the accumulators.
#define TILE_HEIGHT (VECTORS > 2 || WIDENS ? 6 : 4)
#define TILE_VECTORS 2
#define STRIP (TILE_VECTORS * LANES)

typedef struct {
  Words bytes[DOTS][TILE_VECTORS];
  FloatAcc scales[TILE_VECTORS];
} Weights;

// Transposes `count` blocks of a strip of rows, so that each row has a lane. They fill a vector at
// least.
INLINE void stage_weights(Weights *staged, const IntegerGemmParams *params, global const uchar *elements, global const uchar *scales,
                          long n, long last_n, long first, int count) {
  for (int v = 0; v < TILE_VECTORS; v++) {
    long rows[LANES];
    for (int lane = 0; lane < LANES; lane++) rows[lane] = min(n + v * LANES + lane, last_n) * params->blocks + first;
    for (int next = 0; next < count * BLOCK_WORDS; next += LANES) {
      const int word = min(next, count * BLOCK_WORDS - LANES);
      float square[LANES * LANES] ALIGNED;
      UNROLL for (int lane = 0; lane < LANES; lane++) {
        global const uchar *codes = elements + rows[lane] * BLOCK_BYTES + 4 * word;
        PREFETCH(codes + LANES * params->blocks * BLOCK_BYTES);
        STORE_VECTOR(AS_FLOAT_ACC(load_words(codes)), square + lane * LANES);
      }
      transpose_square(square, LANES, square, LANES);
      Weights *block = staged + word / BLOCK_WORDS;
      UNROLL for (int i = 0; i < LANES; i++) UNROLL for (int part = 0; part < WORDS_PER_CODE_WORD; part++) {
        block[i / BLOCK_WORDS].bytes[part * BLOCK_WORDS + i % BLOCK_WORDS][v] = weight_bytes(AS_WORDS(LOAD_VECTOR(square + i * LANES)), part);
      }
    }
    for (int lane = 0; lane < LANES; lane++) {
      PREFETCH(scales + rows[lane] + LANES * params->blocks);
      for (int b = 0; b < count; b++) ((uint *)&staged[b].scales[v])[lane] = (uint)scales[rows[lane] + b] << 23;
    }
    for (int b = 0; b < count; b++) staged[b].scales[v] = weight_scales(AS_WORDS(staged[b].scales[v]));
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
#define FOR_EACH_ACC UNROLL for (int r = 0; r < TILE_HEIGHT; r++) UNROLL for (int v = 0; v < TILE_VECTORS; v++)

INLINE void multiply_blocks(float *accs, bool is_first, global const Activations *x, long x_row, int rows,
                            const Weights *weights, int count) {
  FloatAcc held[TILE_HEIGHT][TILE_VECTORS];
  global const Activations *line[TILE_HEIGHT];
  UNROLL for (int r = 0; r < TILE_HEIGHT; r++) line[r] = x + min(r, rows - 1) * x_row;
  FOR_EACH_ACC ACC_OF(r, v) = is_first ? (FloatAcc)0 : LOAD_VECTOR(accs + r * STRIP + v * LANES);
  for (int b = 0; b < count; b++) {
    IntAcc sums[TILE_HEIGHT][TILE_VECTORS];
    FOR_EACH_ACC sums[r][v] = DOT_WEIGHTS(WIDENS ? (IntAcc)0 : (IntAcc)line[r][b].start, weights[b].bytes[0][v], (Words)line[r][b].words[0]);
    BLOCK_LOOP for (int i = 1; i < DOTS; i++) {
      FOR_EACH_ACC sums[r][v] = DOT_WEIGHTS(sums[r][v], weights[b].bytes[i][v], (Words)line[r][b].words[i]);
    }
    FOR_EACH_ACC {
      const FloatAcc acc = ACC_OF(r, v);
      ACC_OF(r, v) = fma(TO_FLOAT_ACC(sums[r][v]), weights[b].scales[v] * line[r][b].scale, acc);
    }
  }
  if (VECTORS > 2) FOR_EACH_ACC STORE_VECTOR(ACC_OF(r, v), accs + r * STRIP + v * LANES);
}

KERNEL integer_matmul(INTEGER_PARAMETERS, global const Activations *x, GRID_PARAMETERS) {
  const Epilogue epilogue = EPILOGUE_OF(0, 0);
  Weights staged[MAX_BLOCKS];
  float accs[(MAX_ROWS + TILE_HEIGHT) * STRIP] ALIGNED;
  const long parts = (params.blocks + MAX_BLOCKS - 1) / MAX_BLOCKS;
  FOR_EACH_TILE(number, chunk) {
    const Tile tile = tile_at(&grid, number);
    for (long n = tile.n; n < tile.n + tile.columns; n += STRIP) for (long part = 0; part < parts; part++) {
      const long first = part * params.blocks / parts;
      const int count = (part + 1) * params.blocks / parts - first, width = min(grid.n - n, (long)STRIP);
      stage_weights(staged, &params, elements + params.elements, scales + params.scales, n, grid.n - 1, first, count);
      Columns columns;
      prepare_columns(&columns, &epilogue, n, width);
      for (int r = 0; r < tile.rows; r += TILE_HEIGHT) {
        const long m = tile.m + r;
        const int height = min(tile.rows - r, TILE_HEIGHT);
        global STORAGE(OUT) *targets[TILE_HEIGHT];
        for (int i = 0; i < height; i++) prefetch_for_store(&epilogue, targets[i] = OUT_AT(m + i, n), m + i, n, STRIP);
        multiply_blocks(accs + r * STRIP, !part, x + m * params.blocks + first, params.blocks, height, staged, count);
        if (part == parts - 1) store_block(&epilogue, &columns, targets, 1, m, n, accs + r * STRIP, STRIP, height, width);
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
    float acc[MAX_ROWS] = {0};
    for (long b = slice; rows && b < params.blocks; b += SLICES) {
      const long at = n * params.blocks + b;
      const float scale = weight_scales((uint)scales[params.scales + at] << 23);
      uint bytes[8];
      UNROLL for (int i = 0; i < 8; i++) {
        bytes[i] = weight_bytes(load_words(elements + params.elements + at * BLOCK_BYTES + i % BLOCK_WORDS * 4), i / BLOCK_WORDS);
      }
      UNROLL for (int r = 0; r < MAX_ROWS; r++) {
        if (r >= rows) continue;
        global const Activations *block = x + (top + r) * params.blocks + b;
        int sum = block->start;
        UNROLL for (int i = 0; i < 8; i++) sum = DOT_WEIGHTS(sum, bytes[i], block->words[i]);
        acc[r] = fma((float)sum, scale * block->scale, acc[r]);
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
