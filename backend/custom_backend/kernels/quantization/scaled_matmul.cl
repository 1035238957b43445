// GEMM of a plain matrix and a block-scaled one.
#include "quantization/scaled_matvec.cl"

KERNEL scaled_matmul(GEMM_PARAMETERS, GRID_PARAMETERS) {
#if FEW_ROWS
  MATVEC_WORKSPACE(workspace);
#else
  GEMM_WORKSPACE(workspace);
#endif
  FOR_EACH_TILE(number, chunk) {
    const Tile tile = tile_at(&grid, number);
    Problem problem = problem_of(0, (Epilogue)EPILOGUE_OF(0, tile.split), GEMM_ARGUMENTS);
    problem.out += tile.split * grid.split_stride;
#if FEW_ROWS
    multiply_few_rows(&problem, tile, workspace);
#else
    multiply_tile(&problem, tile, &workspace);
#endif
  }
}
