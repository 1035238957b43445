// Batched GEMM. With split-K, each split's result goes to a matrix of its own, and matmul.py adds them
// up.
#include "matmul/strided_gemm.cl"
#include "matmul/gemm.cl"

typedef struct {
  Matrix a, b, out, bias;
  long batch, m, n, k;
  long tile_rows, tile_columns;
  long split_length;
} GemmParams;

#define GEMM_PARAMETERS                                                                  \
  GemmParams params, global const STORAGE(A) *a, global const STORAGE(B) *b, global STORAGE(OUT) *out, \
      global const STORAGE(T) *bias, Value alpha, Value beta

INLINE long tiles_down(const GemmParams *params) { return (params->m + params->tile_rows - 1) / params->tile_rows; }
INLINE long tiles_across(const GemmParams *params) {
  return (params->n + params->tile_columns - 1) / params->tile_columns;
}

INLINE Tile locate(long number, Problem *problem, GEMM_PARAMETERS) {
  const long down = tiles_down(&params), across = tiles_across(&params);
  const long matrix = number / (down * across), split = matrix / params.batch, item = matrix % params.batch;
  const long m = number % down * params.tile_rows, n = number / down % across * params.tile_columns;
  *problem = (Problem){
      a + params.a.offset + item * params.a.batch,
      b + params.b.offset + item * params.b.batch,
      out + params.out.offset + matrix * params.out.batch,
      split ? 0 : bias + params.bias.offset + item * params.bias.batch,
      params.a, params.b, params.out, params.bias, alpha, beta};
  return (Tile){m, n, min(params.tile_rows, params.m - m), min(params.tile_columns, params.n - n),
                split * params.split_length, min((split + 1) * params.split_length, params.k)};
}

#ifdef BUILD_matmul
KERNEL matmul(GEMM_PARAMETERS, LaunchChunk chunk) {
  GEMM_WORKSPACE(workspace);
  FOR_EACH_TILE(number, chunk) {
    Problem problem;
    const Tile tile = locate(number, &problem, params, a, b, out, bias, alpha, beta);
    multiply_tile(&problem, tile, &workspace);
  }
}
#endif

#ifdef BUILD_matvec
#if ROW_DOTS
#include "matmul/row_dots.cl"
#else
#include "matmul/matvec.cl"
#endif

KERNEL matvec(GEMM_PARAMETERS, LaunchChunk chunk) {
  MATVEC_WORKSPACE(workspace);
  FOR_EACH_TILE(number, chunk) {
    Problem problem;
    const Tile tile = locate(number, &problem, params, a, b, out, bias, alpha, beta);
    multiply_few_rows(&problem, tile, workspace);
  }
}
#endif
