// The product of a plain matrix and one block-scaled matrix.
#include "scaled_matvec.cl"

typedef struct {
  long x_offset, x_row, out_offset, bias_offset;  // the last is negative without a bias
  long m, n, k, tile_rows, tile_columns;
} Plan;

KERNEL scaled_matmul(Plan plan, global const Stored *x, global Stored *out, global const Stored *bias,
                     WEIGHT_PARAMETERS) {
  Problem problem = {x + plan.x_offset, out + plan.out_offset, plan.bias_offset < 0 ? 0 : bias + plan.bias_offset,
                     plan.x_row, plan.n};
  use_matrix(&problem, 0, w, elements, scales, tensor_scales);
#if FEW_ROWS
  MATVEC_WORKSPACE(workspace, problem.tensor_scale);
#else
  GEMM_WORKSPACE(workspace);
#endif
  const long down = (plan.m + plan.tile_rows - 1) / plan.tile_rows;
  FOR_EACH_TILE(number, down * ((plan.n + plan.tile_columns - 1) / plan.tile_columns)) {
    const long m = number % down * plan.tile_rows, n = number / down * plan.tile_columns;
    const Tile tile = {m, n, min(plan.tile_rows, plan.m - m), min(plan.tile_columns, plan.n - n), 0, plan.k};
#if FEW_ROWS
    multiply_few_rows(&problem, tile, workspace);
#else
    multiply_tile(&problem, tile, &workspace);
#endif
  }
}
