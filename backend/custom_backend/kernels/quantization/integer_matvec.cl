// A few rows of x w^T on the cpu schedule, in one launch: each work-item quantizes x for itself.
// A step takes one vector of codes from each of B_LINES rows of w. The last step ends with the
// rows, and so may overlap the one before.
#include "quantization/integer_blocks.cl"

#define B_LINES 4
#define STEP_BYTES (4 * LANES)
#define STEP_BLOCKS (STEP_BYTES / BLOCK_BYTES)
#define BLOCK_LANES (LANES / STEP_BLOCKS)
#define SHARE (LANES / B_LINES)  // lanes for each row of w, once the rows' sums are in one vector
#define STRIP 64                 // results that are stored together
#define AHEAD 4096               // bytes

typedef struct {
  Words codes[WORDS_PER_CODE_WORD];
  IntAcc start;  // these two are for that vector
  FloatAcc scale;
} Step;

#define PAIRWISE_SUMS(a, b) ((IntAcc)((a).even, (b).even) + (IntAcc)((a).odd, (b).odd))

// Adds up each four lanes, which lie in one block, and puts the rows' sums side by side.
INLINE IntAcc joined(IntAcc a, IntAcc b, IntAcc c, IntAcc d) {
  const IntAcc first = PAIRWISE_SUMS(a, b), second = PAIRWISE_SUMS(c, d);
  return PAIRWISE_SUMS(first, second);
}

INLINE void fill_step(Step *step, global const Stored *row, long first_block, long overlap) {
  uint words[WORDS_PER_CODE_WORD][LANES] ALIGNED;
  float factors[SHARE];
  UNROLL for (int b = 0; b < STEP_BLOCKS; b++) {
    Activations block;
    quantize_block(&block, row + (first_block + b) * BLOCK);
    UNROLL for (int i = 0; i < 8; i++) words[i / BLOCK_LANES][b * BLOCK_LANES + i % BLOCK_LANES] = block.words[i];
    UNROLL for (int i = 0; i < BLOCK_LANES / 4; i++) factors[b * BLOCK_LANES / 4 + i] = b < overlap ? 0 : block.scale;
  }
  IntAcc compensation = 0;
  UNROLL for (int part = 0; part < WORDS_PER_CODE_WORD; part++) {
    step->codes[part] = *(const Words *)words[part];
    compensation = DOT_WEIGHTS(compensation, EACH_BYTE(WEIGHT_OFFSET), step->codes[part]);
  }
  step->start = -joined(compensation, compensation, compensation, compensation);
  UNROLL for (int lane = 0; lane < LANES; lane++) ((float *)&step->scale)[lane] = factors[lane % SHARE];
}

// The scale byte for each lane of those sums.
INLINE Words step_scales(global const uchar *scales, const long *rows) {
#if STEP_BLOCKS == 4
#define OF(s) as_uint(vload4(0, scales + rows[s]))
  return convert_uint16(as_uchar16((uint4)(OF(0), OF(1), OF(2), OF(3))));
#elif STEP_BLOCKS == 2
#define OF(s) as_ushort(vload2(0, scales + rows[s]))
  const uchar8 bytes = as_uchar8((ushort4)(OF(0), OF(1), OF(2), OF(3)));
#if LANES == 16
  return convert_uint16(bytes.s0011223344556677);
#else
  return convert_uint8(bytes);
#endif
#else
  return (uint4)(scales[rows[0]], scales[rows[1]], scales[rows[2]], scales[rows[3]]).xxyyzzww;
#endif
}

INLINE FloatAcc multiply_lines(const Step *steps, long blocks, global const uchar *elements,
                                    global const uchar *scales, int lines) {
  long rows[B_LINES];  // in blocks
  UNROLL for (int s = 0; s < B_LINES; s++) rows[s] = min(s, lines - 1) * blocks;
  // The next rows follow these in memory, so they are prefetched as one run.
  const long ahead = max(B_LINES * blocks, (long)AHEAD / BLOCK_BYTES);
  FloatAcc acc = 0;
  for (long next = 0; next < blocks; next += STEP_BLOCKS, steps++) {
    const long first = min(next, blocks - STEP_BLOCKS);
    IntAcc sums[B_LINES];
    PREFETCH(scales + 4 * ahead + B_LINES * first);
    UNROLL for (int s = 0; s < B_LINES; s++) {
      PREFETCH(elements + (ahead + B_LINES * first) * BLOCK_BYTES + s * STEP_BYTES);
      const Words codes = load_words(elements + (rows[s] + first) * BLOCK_BYTES);
      sums[s] = 0;
      UNROLL for (int part = 0; part < WORDS_PER_CODE_WORD; part++) {
        sums[s] = DOT_WEIGHTS(sums[s], weight_bytes(codes, part), steps->codes[part]);
      }
    }
    const FloatAcc factor = weight_scales(step_scales(scales + first, rows) << 23) * steps->scale;
    acc = fma(TO_FLOAT_ACC(joined(sums[0], sums[1], sums[2], sums[3]) + steps->start), factor, acc);
  }
  return acc;
}

KERNEL integer_matvec(INTEGER_PARAMETERS, global const Stored *x, GRID_PARAMETERS) {
  const Epilogue epilogue = EPILOGUE_OF(0, 0);
  Step steps[MAX_STEPS];
  float lane_sums[FEW_ROWS][STRIP * SHARE] ALIGNED;
  const long count = (params.blocks + STEP_BLOCKS - 1) / STEP_BLOCKS;
  const long first_column = (chunk.first + get_group_id(0)) * grid.tile_columns;
  elements += params.elements;
  scales += params.scales;
  for (int line = 0; line < AHEAD; line += CACHE_LINE) PREFETCH(elements + first_column * params.blocks * BLOCK_BYTES + line);
  for (int line = 0; line < 4 * AHEAD / BLOCK_BYTES; line += CACHE_LINE) PREFETCH(scales + first_column * params.blocks + line);
  for (long m = 0; m < grid.m; m++) for (long i = 0; i < count; i++) {
    const long first = min(i * STEP_BLOCKS, params.blocks - STEP_BLOCKS);
    fill_step(steps + m * count + i, x + params.x + m * params.x_row, first, i * STEP_BLOCKS - first);
  }
  FOR_EACH_TILE(number, chunk) {
    const Tile tile = tile_at(&grid, number);
    for (long n = tile.n; n < tile.n + tile.columns; n += STRIP) {
      const int width = min(tile.n + tile.columns - n, (long)STRIP);
      for (int j = 0; j < width; j += B_LINES) for (long m = 0; m < grid.m; m++) {
        const long at = (n + j) * params.blocks;
        STORE_VECTOR(multiply_lines(steps + m * count, params.blocks, elements + at * BLOCK_BYTES, scales + at, width - j),
                     lane_sums[m] + j * SHARE);
      }
      Columns columns;
      prepare_columns(&columns, &epilogue, n, width);
      for (long m = 0; m < grid.m; m++) {
        float accs[STRIP];
        VECTOR_LOOP for (int j = 0; j < width; j++) {
          accs[j] = 0;
          UNROLL for (int i = 0; i < SHARE; i++) accs[j] += lane_sums[m][j * SHARE + i];
        }
        store_run(&epilogue, &columns, OUT_AT(m, n), 1, m, n, accs, width);
      }
    }
  }
}
