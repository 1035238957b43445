// A tile of at most FEW_ROWS rows, as in decoding. B is read once, straight from memory, so its
// bandwidth is the limit. It needs strided_gemm.cl and gemm.cl.
#include "core/functions.cl"

#if CPU_SCHEDULE
#define MATVEC_WORKSPACE(name) Value name[FEW_ROWS * MATVEC_BLOCK] ALIGNED
#define B_LINES 4  // lines of B that are read side by side

#if B_ALONG_K
#define WIDTH 16

// Each output is a dot product along a line of B.
INLINE void multiply_few_rows(const Problem *problem, Tile tile, Value *unused) {
  for (int j = 0; j < tile.columns; j += B_LINES) for (int r = 0; r < tile.rows; r++) {
    long n[B_LINES];
    Value lanes[B_LINES][WIDTH] ALIGNED;
    UNROLL for (int s = 0; s < B_LINES; s++) {
      n[s] = tile.n + min(j + s, tile.columns - 1);
      UNROLL for (int i = 0; i < WIDTH; i++) lanes[s][i] = 0;
    }
    long k = tile.k_begin;
    for (; k + WIDTH <= tile.k_end; k += WIDTH) {
      UNROLL for (int s = 0; s < B_LINES; s++) PREFETCH_B(problem, k, n[s] + B_LINES);
      VECTOR_LOOP for (int i = 0; i < WIDTH; i++) {
        const Value factor = load_a(problem, tile.m + r, k + i);
        UNROLL for (int s = 0; s < B_LINES; s++) {
          lanes[s][i] = add_scaled(lanes[s][i], factor, load_b(problem, k + i, n[s]));
        }
      }
    }
    for (int s = 0; s < min(B_LINES, tile.columns - j); s++) {
      Value acc = sum_of_16(lanes[s]);
      for (long rest = k; rest < tile.k_end; rest++) {
        acc = add_scaled(acc, load_a(problem, tile.m + r, rest), load_b(problem, rest, tile.n + j + s));
      }
      store_c(problem, tile.m + r, tile.n + j + s, acc);
    }
  }
}

#else
// Each line of B is scaled and added to the accumulators.
INLINE void multiply_few_rows(const Problem *problem, Tile tile, Value *accs) {
  for (int r = 0; r < tile.rows; r++) {
    VECTOR_LOOP for (int j = 0; j < tile.columns; j++) accs[r * MATVEC_BLOCK + j] = 0;
  }
  long k = tile.k_begin;
  for (; k + B_LINES <= tile.k_end; k += B_LINES) for (int r = 0; r < tile.rows; r++) {
    Value *row = accs + r * MATVEC_BLOCK, factor[B_LINES];
    UNROLL for (int s = 0; s < B_LINES; s++) factor[s] = load_a(problem, tile.m + r, k + s);
    for (int first = 0; first < tile.columns; first += 32) {
      UNROLL for (int s = 0; s < B_LINES; s++) {
        PREFETCH_B(problem, k + B_LINES + s, tile.n + first);
        PREFETCH_B(problem, k + B_LINES + s, tile.n + first + 16);
      }
      VECTOR_LOOP for (int j = first; j < min(first + 32, tile.columns); j++) {
        Value sum = multiply(factor[0], load_b(problem, k, tile.n + j));
        UNROLL for (int s = 1; s < B_LINES; s++) {
          sum = add_scaled(sum, factor[s], load_b(problem, k + s, tile.n + j));
        }
        row[j] = add(row[j], sum);
      }
    }
  }
  for (int r = 0; r < tile.rows; r++) {
    Value *row = accs + r * MATVEC_BLOCK;
    for (long rest = k; rest < tile.k_end; rest++) {
      const Value factor = load_a(problem, tile.m + r, rest);
      VECTOR_LOOP for (int j = 0; j < tile.columns; j++) {
        row[j] = add_scaled(row[j], factor, load_b(problem, rest, tile.n + j));
      }
    }
  }
  for (int left = 0; left < tile.columns; left += MAX_RUN) {
    const int width = min(tile.columns - left, MAX_RUN);
    Columns columns;
    prepare_columns(&columns, &problem->epilogue, tile.n + left, width);
    store_rows(problem, &columns, tile.m, tile.n + left, accs + left, MATVEC_BLOCK, tile.rows, width);
  }
}
#endif

#else
// The items form a grid of MATVEC_BLOCK columns by slices of k, with neighbours along B's memory.
#define MATVEC_WORKSPACE(name) local Value name[FEW_ROWS * GROUP]
#define SLICES (GROUP / MATVEC_BLOCK)

INLINE void multiply_few_rows(const Problem *problem, Tile tile, local Value *partial) {
  const int lid = get_local_id(0);
  const int slice = B_ALONG_K ? lid % SLICES : lid / MATVEC_BLOCK;
  const int column = B_ALONG_K ? lid / SLICES : lid % MATVEC_BLOCK;
  Value acc[FEW_ROWS];
  UNROLL for (int r = 0; r < FEW_ROWS; r++) acc[r] = 0;
  for (long k = tile.k_begin + slice; k < tile.k_end && column < tile.columns; k += SLICES) {
    const Value factor = load_b(problem, k, tile.n + column);
    UNROLL for (int r = 0; r < FEW_ROWS; r++) {
      if (r < tile.rows) acc[r] = add_scaled(acc[r], load_a(problem, tile.m + r, k), factor);
    }
  }
  UNROLL for (int r = 0; r < FEW_ROWS; r++) partial[(r * SLICES + slice) * MATVEC_BLOCK + column] = acc[r];
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int r = slice; r < tile.rows && column < tile.columns; r += SLICES) {
    Value sum = 0;
    for (int s = 0; s < SLICES; s++) sum = add(sum, partial[(r * SLICES + s) * MATVEC_BLOCK + column]);
    store_c(problem, tile.m + r, tile.n + column, sum);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}
#endif
