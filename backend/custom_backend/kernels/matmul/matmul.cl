// Batched matrix products. Where k is cut into parts, each part's product goes to a matrix of its
// own, and matmul.py adds them up.
#include "matmul/strided_product.cl"
#include "matmul/gemm.cl"

typedef struct {
  Matrix a, b, out, bias;
  long batch, m, n, k;
  long tile_rows, tile_columns;
  long part_length;
} Plan;

#define PRODUCT_PARAMETERS                                                                  \
  Plan plan, global const STORAGE(A) *a, global const STORAGE(B) *b, global STORAGE(OUT) *out, \
      global const STORAGE(T) *bias, Value alpha, Value beta

INLINE long tiles_down(const Plan *plan) { return (plan->m + plan->tile_rows - 1) / plan->tile_rows; }
INLINE long tiles_across(const Plan *plan) {
  return (plan->n + plan->tile_columns - 1) / plan->tile_columns;
}

INLINE Tile locate(long number, Problem *problem, PRODUCT_PARAMETERS) {
  const long down = tiles_down(&plan), across = tiles_across(&plan);
  const long matrix = number / (down * across), part = matrix / plan.batch, item = matrix % plan.batch;
  const long m = number % down * plan.tile_rows, n = number / down % across * plan.tile_columns;
  *problem = (Problem){
      a + plan.a.offset + item * plan.a.batch,
      b + plan.b.offset + item * plan.b.batch,
      out + plan.out.offset + matrix * plan.out.batch,
      part ? 0 : bias + plan.bias.offset + item * plan.bias.batch,
      plan.a, plan.b, plan.out, plan.bias, alpha, beta};
  return (Tile){m, n, min(plan.tile_rows, plan.m - m), min(plan.tile_columns, plan.n - n),
                part * plan.part_length, min((part + 1) * plan.part_length, plan.k)};
}

#ifdef BUILD_matmul
KERNEL matmul(PRODUCT_PARAMETERS, Portion portion) {
  GEMM_WORKSPACE(workspace);
  FOR_EACH_TILE(number, portion) {
    Problem problem;
    const Tile tile = locate(number, &problem, plan, a, b, out, bias, alpha, beta);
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

KERNEL matvec(PRODUCT_PARAMETERS, Portion portion) {
  MATVEC_WORKSPACE(workspace);
  FOR_EACH_TILE(number, portion) {
    Problem problem;
    const Tile tile = locate(number, &problem, plan, a, b, out, bias, alpha, beta);
    multiply_few_rows(&problem, tile, workspace);
  }
}
#endif
