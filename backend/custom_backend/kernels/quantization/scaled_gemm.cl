// The operands of out = x w^T + bias, or of out = x w under AS_STORED, for a block-scaled w whose
// blocks run along its rows. Only the part of w that a tile is staging is ever decoded.
#include "matmul/epilogue.cl"
#include "quantization/scaled_values.cl"

typedef struct {
  long rows, length;  // of one matrix
  long block, row_bytes, row_scales;
} Weights;

typedef struct {
  long x, out, elements, scales, tensor_scale;  // offsets
  long x_row, out_row;                          // within a row, both are contiguous
  Weights w;
} Layouts;

typedef struct {
  global const Stored *x;
  global STORAGE(OUT) *out;
  global const uchar *elements;
  global const Scale *scales;
  global const float *tensor_scales;  // under ROW_SCALES, one for each row of w
  float tensor_scale;
  long x_row, out_row;
  Weights w;
  Epilogue epilogue;
} Problem;

#define GEMM_PARAMETERS                                                                       \
  Layouts at, global const Stored *x, global STORAGE(OUT) *out, global const uchar *elements, \
      global const Scale *scales, global const float *tensor_scales
#define GEMM_ARGUMENTS at, x, out, elements, scales, tensor_scales
#define SHARED_TENSOR_SCALE (ROW_SCALES ? 1 : tensor_scale_at(tensor_scales, at.tensor_scale))

INLINE Problem problem_of(long matrix, Epilogue epilogue, GEMM_PARAMETERS) {
  const long row = matrix * at.w.rows;
  return (Problem){x + at.x, out + at.out,
                   elements + at.elements + row * at.w.row_bytes, scales + at.scales + row * at.w.row_scales,
                   tensor_scales + at.tensor_scale + (ROW_SCALES ? row : 0), SHARED_TENSOR_SCALE, at.x_row,
                   at.out_row, at.w, epilogue};
}

INLINE float tensor_scale_of(const Problem *problem, long row) {
  return ROW_SCALES ? problem->tensor_scales[row] : problem->tensor_scale;
}

INLINE global const uchar *codes_of(const Problem *problem, long row) {
  return problem->elements + row * problem->w.row_bytes;
}

INLINE global const Scale *scales_of(const Problem *problem, long row) {
  return problem->scales + row * problem->w.row_scales;
}

INLINE Row row_of(const Problem *problem, long row) {
  return (Row){codes_of(problem, row), scales_of(problem, row), tensor_scale_of(problem, row), problem->w.length, problem->w.block};
}

INLINE Floats weights_from(const Problem *problem, long row, long first) {
  return row_values(row_of(problem, row), first, problem->w.length - first);
}

#define A_ALONG_K 1
#define B_ALONG_K (!AS_STORED)

INLINE Value load_a(const Problem *problem, long m, long k) { return DECODE(T, problem->x[m * problem->x_row + k]); }

INLINE Value load_b(const Problem *problem, long k, long n) {
  const long row = AS_STORED ? k : n, place = AS_STORED ? n : k;
  const uint byte = codes_of(problem, row)[BYTE_OF(place)];
  const uint code = CODE_BITS == 4 ? byte >> (place & 1) * 4 & 15 : byte;
  return decoded(row_of(problem, row), (Uints)code, place, (Uints)(uint)place).s0;
}

#define address_of_c(problem, m, n) ((problem)->out + (m) * (problem)->out_row + (n))
#define CUSTOM_PACK_B
#include "matmul/gemm.cl"

#if CPU_SCHEDULE
// Tiles and blocks of k start at multiples of SPAN, and panels are a multiple of it wide.
INLINE void pack_b(const Problem *problem, Value (*panels)[DEPTH * NR], long k, int depth, long n,
                   int columns) {
#if AS_STORED
  for (int d = 0; d < depth; d++) {
    prefetch_row(codes_of(problem, k + d + 8) + BYTE_OF(n), BYTE_OF(columns));
    PREFETCH(scales_of(problem, k + d + 8) + n / BLOCK_SIZE(problem->w.block) * SCALE_WORDS);
    for (int j = 0; j < columns; j += SPAN) {
      WIDE(vstore)(weights_from(problem, k + d, n + j), 0, panels[j / NR] + d * NR + j % NR);
    }
  }
#else
  Value lines[LANES * DEPTH] ALIGNED;
  for (int j = 0; j < columns; j += LANES) {
    for (int lane = 0; lane < LANES; lane++) {
      const long row = n + min(j + lane, columns - 1);
      prefetch_row(codes_of(problem, row + LANES) + BYTE_OF(k), BYTE_OF(depth) + CACHE_LINE);
      PREFETCH(scales_of(problem, row + LANES) + k / BLOCK_SIZE(problem->w.block) * SCALE_WORDS);
      for (int d = 0; d < depth; d += SPAN) WIDE(vstore)(weights_from(problem, row, k + d), 0, lines + lane * DEPTH + d);
    }
    for (int d = 0; d < depth; d += LANES) {
      transpose_square(lines + d, DEPTH, panels[j / NR] + d * NR + j % NR, NR);
    }
  }
#endif
}
#endif
