// A tile of few rows of x w^T, over the whole of k. Weights go from memory straight to registers.
#include "quantization/scaled_gemm.cl"

#define X_ROWS 4  // that share each decoded weight

INLINE Floats x_from(const Problem *problem, long m, long first, long count) {
  return load_values(problem->x + m * problem->x_row + first, 1, count);
}

INLINE float sum_of_span(Floats lanes) {
#if CPU_SCHEDULE
  const float8 eight = lanes.lo + lanes.hi;
#else
  const float8 eight = lanes;
#endif
  const float4 four = eight.lo + eight.hi;
  return (four.x + four.z) + (four.y + four.w);
}

#if CPU_SCHEDULE
#define B_LINES 4  // rows of w that are read side by side
#define STEP_LENGTH (2 * SPAN)

// The value of each scale byte, for a kernel that has GEMM_PARAMETERS.
#define MATVEC_WORKSPACE(name) \
  float name[256];             \
  fill_scale_table(name, SHARED_TENSOR_SCALE)

INLINE void fill_scale_table(float *table, float tensor_scale) {
  for (uint byte = 0; !SCALING && byte < 256; byte += SPAN) {
    WIDE(vstore)(scale_values(LANE_NUMBERS + byte, (Uints)0, tensor_scale), 0, table + byte);
  }
}

// The entries of `table` that the low four bits of each code name. One instruction with AVX-512.
#if NATIVE_CPU && defined(__clang__) && LANES == 16
#define LOOKS_UP 1
#define LOOK_UP(table, codes) __builtin_shufflevector(table, codes)
#endif

// STEP_LENGTH elements. Where 4-bit floats are packed, the even ones come first, which saves interleaving them.
typedef struct {
  Floats first, second;
} Step;

INLINE Step x_step(const Problem *problem, long m, long k) {
  const Floats low = x_from(problem, m, k, SPAN), high = x_from(problem, m, k + SPAN, SPAN);
  if (CODE_BITS != 4 || SCALING) return (Step){low, high};
  return (Step){(Floats)(low.even, high.even), (Floats)(low.odd, high.odd)};
}

INLINE Step weight_step(Row row, const float *scale_table, Floats code_table, ulong k) {
  if (SCALING) return (Step){row_values(row, k, SPAN), row_values(row, k + SPAN, SPAN)};
  global const uchar *codes = row.elements;
  global const Scale *scales = row.scales;
  const ulong b = k / BLOCK_SIZE(row.block);
#if HIF4
  const Floats scale = scale_values((Uints)scales[b], 2 * LANE_NUMBERS + (uint)k, 1);
#elif NVFP4
  const Floats scale = LANE_NUMBERS < 8 ? (Floats)scale_table[scales[b]] : (Floats)scale_table[scales[b + 1]];
#else
  const Floats scale = scale_table[scales[b]];
#endif
  const Uints bytes = TO_UINTS(vload16(0, codes + BYTE_OF(k)));
#if CODE_BITS != 4
  return (Step){element_values(bytes) * scale, element_values(TO_UINTS(vload16(1, codes + k))) * scale};
#elif !defined(LOOKS_UP)
  return (Step){element_values(bytes & 15) * scale, element_values(bytes >> 4) * scale};
#elif HIF4 || NVFP4
  return (Step){LOOK_UP(code_table, bytes) * scale, LOOK_UP(code_table, bytes >> 4) * scale};
#else
  const Floats table = code_table * scale;
  return (Step){LOOK_UP(table, bytes), LOOK_UP(table, bytes >> 4)};
#endif
}

// `rows` x `streams` results. The loops cover `max_rows` x B_LINES, and repeat the last to fill up.
INLINE void multiply_lines(const Problem *problem, const float *scale_table, long m, int rows, long n,
                             int lines, const int max_rows) {
  const Floats code_table = element_values(LANE_NUMBERS);
  const long length = problem->w.length, whole = length / STEP_LENGTH * STEP_LENGTH;
  Row w_rows[B_LINES];
  Floats acc[X_ROWS][B_LINES];
  UNROLL for (int s = 0; s < B_LINES; s++) {
    w_rows[s] = row_of(problem, n + min(s, lines - 1));
    UNROLL for (int r = 0; r < X_ROWS; r++) acc[r][s] = 0;
  }
  global const uchar *next_codes = codes_of(problem, n + B_LINES);
  global const Scale *next_scales = scales_of(problem, n + B_LINES);
  for (ulong k = 0; k < whole; k += STEP_LENGTH) {
    // The next rows follow these in memory, so they are prefetched as one run.
    prefetch_row(next_codes + B_LINES * BYTE_OF(k), B_LINES * BYTE_OF(STEP_LENGTH));
    PREFETCH(next_scales + B_LINES * SCALE_WORDS * k / BLOCK_SIZE(problem->w.block));
    Step w[B_LINES];
    UNROLL for (int s = 0; s < B_LINES; s++) w[s] = weight_step(w_rows[s], scale_table, code_table, k);
    UNROLL for (int r = 0; r < X_ROWS; r++) {
      if (r >= max_rows) break;
      const Step x = x_step(problem, m + min(r, rows - 1), k);
      UNROLL for (int s = 0; s < B_LINES; s++) {
        acc[r][s] = fma(x.second, w[s].second, fma(x.first, w[s].first, acc[r][s]));
      }
    }
  }
  float sums[X_ROWS][B_LINES];
  UNROLL for (int r = 0; r < X_ROWS; r++) UNROLL for (int s = 0; s < B_LINES; s++) {
    if (r < max_rows) sums[r][s] = sum_of_span(acc[r][s]);
  }
  for (int r = 0; r < rows; r++) for (int s = 0; s < lines; s++) {
    if (ROW_SCALES) sums[r][s] *= tensor_scale_of(problem, n + s);  // which the table leaves out
    for (long k = whole; k < length; k += SPAN) {
      sums[r][s] += sum_of_span(x_from(problem, m + r, k, length - k) * weights_from(problem, n + s, k));
    }
    store_c(problem, m + r, n + s, sums[r][s]);
  }
}

INLINE void multiply_few_rows(const Problem *problem, Tile tile, const float *scale_table) {
  for (int j = 0; j < tile.columns; j += B_LINES) for (int i = 0; i < tile.rows; i += X_ROWS) {
    const int rows = min(tile.rows - i, X_ROWS), lines = min(tile.columns - j, B_LINES);
    if (rows == 1) multiply_lines(problem, scale_table, tile.m + i, 1, tile.n + j, lines, 1);
    else multiply_lines(problem, scale_table, tile.m + i, rows, tile.n + j, lines, X_ROWS);
  }
}

#else
// SLICES neighbouring items share a row of w.
#define MATVEC_WORKSPACE(name) local float name[X_ROWS * GROUP]
#define SLICES (GROUP < 32 ? GROUP : 32)

INLINE void multiply_few_rows(const Problem *problem, Tile tile, local float *partial) {
  const int lid = get_local_id(0), slice = lid % SLICES;
  const long length = problem->w.length;
  for (int j = 0; j < tile.columns; j += GROUP / SLICES) for (int i = 0; i < tile.rows; i += X_ROWS) {
    const int column = j + lid / SLICES, rows = column < tile.columns ? min(tile.rows - i, X_ROWS) : 0;
    float acc[X_ROWS] = {0};
    for (long k = slice * SPAN; rows && k < length; k += SLICES * SPAN) {
      const Floats w = weights_from(problem, tile.n + column, k);
      UNROLL for (int r = 0; r < X_ROWS; r++) {
        if (r < rows) acc[r] += sum_of_span(x_from(problem, tile.m + i + r, k, length - k) * w);
      }
    }
    UNROLL for (int r = 0; r < X_ROWS; r++) partial[r * GROUP + lid] = acc[r];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int r = slice; r < rows; r += SLICES) {
      float sum = 0;
      for (int other = 0; other < SLICES; other++) sum += partial[r * GROUP + lid - slice + other];
      store_c(problem, tile.m + i + r, tile.n + column, sum);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
#endif
