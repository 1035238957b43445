// A tile of up to FEW_ROWS rows on the cpu schedule, where both operands are contiguous along k.
// Nothing is packed: B_LINES lines of B come from memory once, and meet each row of A from cache.
// It needs strided_gemm.cl and gemm.cl.

#define B_LINES 4
#define PASS_ROWS (VECTORS > 2 ? 6 : 3)  // whose accumulators fill the registers
#define STRIP 64                         // columns that are stored together
#define MATVEC_WORKSPACE(name) Value name[(FEW_ROWS + PASS_ROWS) * STRIP] ALIGNED

// The ragged end of a line, then zeros.
static __attribute__((noinline)) void widen_end(Value *to, global const STORAGE(T) *from, int count) {
  for (int i = 0; i < PACK * LANES; i++) to[i] = i < count ? DECODE(T, from[i]) : 0;
}

typedef struct {
  global const STORAGE(T) *a[PASS_ROWS], *b[B_LINES];
  global const STORAGE(T) *ahead[B_LINES];  // fetched meanwhile
} Lines;

INLINE void multiply_lines(const Lines *lines, long length, Value *finished, const int rows) {
  Vector acc[PASS_ROWS * B_LINES];
  UNROLL for (int i = 0; i < PASS_ROWS * B_LINES; i++) acc[i] = 0;
  for (long k = 0; k + PACK * LANES <= length; k += PACK * LANES) {
    Vector a[PASS_ROWS];
    UNROLL for (int r = 0; r < PASS_ROWS; r++) {
      if (r < rows) a[r] = vector_at(lines->a[r] + k);
    }
    UNROLL for (int s = 0; s < B_LINES; s++) {
      PREFETCH_FAR(lines->ahead[s] + k);
      const Vector b = vector_at(lines->b[s] + k);
      UNROLL for (int r = 0; r < PASS_ROWS; r++) {
        if (r < rows) acc[r * B_LINES + s] = MULTIPLY_ADD(a[r], b, acc[r * B_LINES + s]);
      }
    }
  }
  horizontal_sums(acc, rows * B_LINES);
  Value sums[PASS_ROWS * B_LINES + LANES] ALIGNED;
  UNROLL for (int i = 0; i < PASS_ROWS * B_LINES; i += LANES) {
    if (i < rows * B_LINES) STORE_VECTOR(acc[i / LANES], sums + i);
  }
  UNROLL for (int r = 0; r < PASS_ROWS; r++) {
    if (r < rows) vstore4(vload4(r, sums), 0, finished + r * STRIP);
  }
}

INLINE void add_ends(const Lines *lines, long first, int count, Value *finished, int rows) {
  Value a[PACK * LANES] ALIGNED, b[B_LINES][PACK * LANES] ALIGNED;
  for (int s = 0; s < B_LINES; s++) widen_end(b[s], lines->b[s] + first, count);
  for (int r = 0; r < rows; r++) {
    widen_end(a, lines->a[r] + first, count);
    for (int s = 0; s < B_LINES; s++) {
      Vector products = LOAD_VECTOR(a) * LOAD_VECTOR(b[s]);
      if (PACK == 2) products += LOAD_VECTOR(a + (PACK - 1) * LANES) * LOAD_VECTOR(b[s] + (PACK - 1) * LANES);
      finished[r * STRIP + s] += sum_of_lanes(products);
    }
  }
}

INLINE void multiply_few_rows(const Problem *problem, Tile tile, Value *finished) {
  const long length = tile.k_end - tile.k_begin, a_row = problem->a_layout.row, b_line = problem->b_layout.column;
  const int passes = (tile.rows + PASS_ROWS - 1) / PASS_ROWS, spare = length % (PACK * LANES);
  const int third = PASS_ROWS / 3, height = (tile.rows + passes * third - 1) / (passes * third) * third;
  const long lines_ahead = B_LINES * (1 + 1024 / (length * T_BYTES + 1));
  for (int left = 0; left < tile.columns; left += STRIP) {
    const int width = min(tile.columns - left, STRIP);
    for (int j = 0; j < width; j += B_LINES) for (int top = 0, pass = 0; top < tile.rows; top += height, pass++) {
      const int rows = min(tile.rows - top, height);
      Lines lines;
      UNROLL for (int r = 0; r < PASS_ROWS; r++) {
        lines.a[r] = problem->a + (tile.m + top + min(r, rows - 1)) * a_row + tile.k_begin;
      }
      UNROLL for (int s = 0; s < B_LINES; s++) {
        lines.b[s] = problem->b + (tile.n + left + min(j + s, width - 1)) * b_line + tile.k_begin;
        // The passes share out the fetching, which keeps memory busy throughout.
        lines.ahead[s] = lines.b[s] + (s * passes / B_LINES == pass ? lines_ahead * b_line : 0);
      }
      Value *results = finished + top * STRIP + j;
      if (rows == 1) multiply_lines(&lines, length, results, 1);
      else if (third > 1 && rows <= third) multiply_lines(&lines, length, results, third);
      else if (rows <= 2 * third) multiply_lines(&lines, length, results, 2 * third);
      else multiply_lines(&lines, length, results, PASS_ROWS);
      if (spare) add_ends(&lines, length - spare, spare, results, rows);
    }
    Columns columns;
    prepare_columns(&columns, &problem->epilogue, tile.n + left, width);
    for (int r = 0; r < tile.rows; r += MR) {
      store_rows(problem, &columns, tile.m + r, tile.n + left, finished + r * STRIP, STRIP, min(tile.rows - r, MR), width);
    }
  }
}
