// The product of a plain matrix and one block-scaled matrix. Where k is cut into parts, each has a
// result of its own.
#include "quantization/scaled_matvec.cl"

typedef struct {
  long m, n, k, tile_rows, tile_columns, part_length;
} Plan;

KERNEL scaled_matmul(Plan plan, PRODUCT_PARAMETERS, Portion portion) {
#if FEW_ROWS
  MATVEC_WORKSPACE(workspace);
#else
  GEMM_WORKSPACE(workspace);
#endif
  const long down = (plan.m + plan.tile_rows - 1) / plan.tile_rows;
  const long across = (plan.n + plan.tile_columns - 1) / plan.tile_columns;
  FOR_EACH_TILE(number, portion) {
    const long m = number % down * plan.tile_rows, n = number / down % across * plan.tile_columns;
    const long part = CPU_SCHEDULE ? 0 : number / down / across;
    Problem problem = problem_of(0, PRODUCT_ARGUMENTS);
    if (part) problem.out += part * plan.m * plan.n, problem.bias = 0;
    const Tile tile = {m, n, min(plan.tile_rows, plan.m - m), min(plan.tile_columns, plan.n - n),
                       part * plan.part_length, min((part + 1) * plan.part_length, plan.k)};
#if FEW_ROWS
    multiply_few_rows(&problem, tile, workspace);
#else
    multiply_tile(&problem, tile, &workspace);
#endif
  }
}
