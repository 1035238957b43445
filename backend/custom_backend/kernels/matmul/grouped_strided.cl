// The operands of grouped_mm.cl, as plain strided matrices.
#include "matmul/strided_gemm.cl"

typedef struct {
  Matrix a, b, out;  // `batch` is the stride between groups, and 0 for the operands that are cut
} Layouts;

#define OPERAND_PARAMETERS \
  Layouts layouts, global const STORAGE(A) *a, global const STORAGE(B) *b, global STORAGE(OUT) *out

#define START_OF(operand, group) operand + layouts.operand.offset + (group) * layouts.operand.batch
#define PROBLEM_OF(group) \
  {START_OF(a, group), START_OF(b, group), START_OF(out, group), layouts.a, layouts.b, layouts.out, EPILOGUE_OF(group, 0)}
