// x w^T from integer dot products, for any number of rows. `quantize_activations` runs first.
#include "matmul/portion.cl"
#include "quantization/integer_blocks.cl"

#ifdef BUILD_quantize_activations
KERNEL quantize_activations(Plan plan, global const Stored *x, global Activations *blocks) {
#if CPU_SCHEDULE
  FOR_EACH_TASK(m, plan.m) for (long b = 0; b < plan.blocks; b++) {
#else
  FOR_EACH_TASK(task, plan.m * plan.blocks) {
    const long m = task / plan.blocks, b = task % plan.blocks;
#endif
    Activations block;
    quantize_block(&block, x + plan.x + m * plan.x_row + b * BLOCK);
    blocks[m * plan.blocks + b] = block;
  }
}
#endif

#ifdef BUILD_integer_matmul
#define BLOCK_WORDS (BLOCK_BYTES / 4)

#if CPU_SCHEDULE
// Each block has integer sums of its own, which then join the totals. Both stay in registers.
#define TILE_HEIGHT (VECTORS > 2 ? 6 : 2)
#define TILE_VECTORS 2
#define STRIP (TILE_VECTORS * LANES)

typedef struct {
  Words bytes[8][TILE_VECTORS];
  FloatTotals scales[TILE_VECTORS];
} Weights;

// Turns `count` blocks of a strip of rows round, so that each row has a lane. They fill a vector at least.
INLINE void stage_weights(Weights *staged, const Plan *plan, global const uchar *elements, global const uchar *scales,
                          long n, long first, int count) {
  for (int v = 0; v < TILE_VECTORS; v++) {
    long rows[LANES];
    for (int lane = 0; lane < LANES; lane++) rows[lane] = min(n + v * LANES + lane, plan->n - 1) * plan->blocks + first;
    for (int next = 0; next < count * BLOCK_WORDS; next += LANES) {
      const int word = min(next, count * BLOCK_WORDS - LANES);
      float square[LANES * LANES] ALIGNED;
      UNROLL for (int lane = 0; lane < LANES; lane++) {
        global const uchar *codes = elements + rows[lane] * BLOCK_BYTES + 4 * word;
        PREFETCH(codes + LANES * plan->blocks * BLOCK_BYTES);
        STORE_VECTOR(AS_FLOAT_TOTALS(load_words(codes)), square + lane * LANES);
      }
      transpose_square(square, LANES, square, LANES);
      Weights *block = staged + word / BLOCK_WORDS;
      UNROLL for (int i = 0; i < LANES; i++) UNROLL for (int part = 0; part < WEIGHT_PARTS; part++) {
        block[i / BLOCK_WORDS].bytes[part * 4 + i % BLOCK_WORDS][v] = weight_bytes(AS_WORDS(LOAD_VECTOR(square + i * LANES)), part);
      }
    }
    for (int lane = 0; lane < LANES; lane++) {
      PREFETCH(scales + rows[lane] + LANES * plan->blocks);
      for (int b = 0; b < count; b++) ((uint *)&staged[b].scales[v])[lane] = (uint)scales[rows[lane] + b] << 23;
    }
    for (int b = 0; b < count; b++) staged[b].scales[v] = weight_scales(AS_WORDS(staged[b].scales[v]));
  }
}

INLINE void multiply_blocks(float *totals, bool is_first, global const Activations *x, long x_row, int rows,
                            const Weights *weights, int count) {
  FloatTotals total[TILE_HEIGHT][TILE_VECTORS];
  global const Activations *line[TILE_HEIGHT];
  UNROLL for (int r = 0; r < TILE_HEIGHT; r++) {
    line[r] = x + min(r, rows - 1) * x_row;
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
      total[r][v] = is_first ? (FloatTotals)0 : LOAD_VECTOR(totals + r * STRIP + v * LANES);
    }
  }
  for (int b = 0; b < count; b++) {
    IntTotals sums[TILE_HEIGHT][TILE_VECTORS];
    UNROLL for (int r = 0; r < TILE_HEIGHT; r++) UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = line[r][b].start;
    UNROLL for (int i = 0; i < 8; i++) UNROLL for (int r = 0; r < TILE_HEIGHT; r++) {
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        sums[r][v] = DOT_WEIGHTS(sums[r][v], weights[b].bytes[i][v], (Words)line[r][b].words[i]);
      }
    }
    UNROLL for (int r = 0; r < TILE_HEIGHT; r++) UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
      total[r][v] = fma(TO_FLOAT_TOTALS(sums[r][v]), weights[b].scales[v] * line[r][b].scale, total[r][v]);
    }
  }
  UNROLL for (int r = 0; r < TILE_HEIGHT; r++) UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
    STORE_VECTOR(total[r][v], totals + r * STRIP + v * LANES);
  }
}

KERNEL integer_matmul(INTEGER_PARAMETERS, global const Activations *x) {
  Weights staged[MOST_BLOCKS];
  float totals[(MOST_ROWS + TILE_HEIGHT) * STRIP] ALIGNED;
  const long across = (plan.n + plan.tile_columns - 1) / plan.tile_columns;
  const long top = get_global_id(0) / across * plan.tile_rows, left = get_global_id(0) % across * plan.tile_columns;
  const int rows = min(plan.m - top, plan.tile_rows);
  const long parts = (plan.blocks + MOST_BLOCKS - 1) / MOST_BLOCKS;
  for (long n = left; n < min(left + plan.tile_columns, plan.n); n += STRIP) for (long part = 0; part < parts; part++) {
    const long first = part * plan.blocks / parts;
    const int count = (part + 1) * plan.blocks / parts - first, width = min(plan.n - n, (long)STRIP);
    stage_weights(staged, &plan, elements + plan.elements, scales + plan.scales, n, first, count);
    for (int r = 0; r < rows; r += TILE_HEIGHT) {
      const int height = min(rows - r, TILE_HEIGHT);
      for (int i = 0; i < height; i++) prefetch_row(out + plan.out + (top + r + i) * plan.n + n, STRIP * T_BYTES);
      multiply_blocks(totals + r * STRIP, !part, x + (top + r) * plan.blocks + first, plan.blocks, height, staged, count);
      for (int i = r; part == parts - 1 && i < r + height; i++) {
        VECTOR_LOOP for (int j = 0; j < width; j++) store_result(&plan, out, bias, top + i, n + j, totals[i * STRIP + j]);
      }
    }
  }
}

#else
// SLICES neighbouring items share out the blocks of a row of w, for MOST_ROWS rows of x.
#define SLICES (GROUP < 16 ? GROUP : 16)

KERNEL integer_matmul(INTEGER_PARAMETERS, global const Activations *x, Portion portion) {
  local float partial[MOST_ROWS][GROUP];
  const int me = get_local_id(0), slice = me % SLICES;
  const long down = (plan.m + MOST_ROWS - 1) / MOST_ROWS;
  FOR_EACH_TILE(tile, portion) {
    const long top = tile % down * MOST_ROWS, n = tile / down * (GROUP / SLICES) + me / SLICES;
    const int rows = n < plan.n ? min(plan.m - top, (long)MOST_ROWS) : 0;
    float total[MOST_ROWS] = {0};
    for (long b = slice; rows && b < plan.blocks; b += SLICES) {
      const long at = n * plan.blocks + b;
      const float scale = weight_scales((uint)scales[plan.scales + at] << 23);
      uint bytes[8];
      UNROLL for (int i = 0; i < 8; i++) {
        bytes[i] = weight_bytes(load_words(elements + plan.elements + at * BLOCK_BYTES + i % BLOCK_WORDS * 4), i / BLOCK_WORDS);
      }
      UNROLL for (int r = 0; r < MOST_ROWS; r++) {
        if (r >= rows) continue;
        global const Activations *block = x + (top + r) * plan.blocks + b;
        int sum = block->start;
        UNROLL for (int i = 0; i < 8; i++) sum = DOT_WEIGHTS(sum, bytes[i], block->words[i]);
        total[r] = fma((float)sum, scale * block->scale, total[r]);
      }
    }
    UNROLL for (int r = 0; r < MOST_ROWS; r++) partial[r][me] = total[r];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int r = slice; r < rows; r += SLICES) {
      float sum = 0;
      for (int other = 0; other < SLICES; other++) sum += partial[r][me - slice + other];
      store_result(&plan, out, bias, top + r, n, sum);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
#endif
#endif
