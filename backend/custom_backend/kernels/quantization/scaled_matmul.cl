// GEMM of a plain matrix and a block-scaled one. With split-K, each split has a result of its own.
#include "quantization/scaled_matvec.cl"

typedef struct {
  long m, n, k, tile_rows, tile_columns, split_length;
} ScaledGemmParams;

KERNEL scaled_matmul(ScaledGemmParams params, GEMM_PARAMETERS, LaunchChunk chunk) {
#if FEW_ROWS
  MATVEC_WORKSPACE(workspace);
#else
  GEMM_WORKSPACE(workspace);
#endif
  const long down = (params.m + params.tile_rows - 1) / params.tile_rows;
  const long across = (params.n + params.tile_columns - 1) / params.tile_columns;
  FOR_EACH_TILE(number, chunk) {
    const long m = number % down * params.tile_rows, n = number / down % across * params.tile_columns;
    const long split = CPU_SCHEDULE ? 0 : number / down / across;
    Problem problem = problem_of(0, GEMM_ARGUMENTS);
    if (split) problem.out += split * params.m * params.n, problem.bias = 0;
    const Tile tile = {m, n, min(params.tile_rows, params.m - m), min(params.tile_columns, params.n - n),
                       split * params.split_length, min((split + 1) * params.split_length, params.k)};
#if FEW_ROWS
    multiply_few_rows(&problem, tile, workspace);
#else
    multiply_tile(&problem, tile, &workspace);
#endif
  }
}
