// The operands of grouped_mm.cl, where each group of rows has a block-scaled matrix.
#include "quantization/scaled_matvec.cl"

#define OPERAND_PARAMETERS GEMM_PARAMETERS
#define PROBLEM_OF(group) problem_of(group, (Epilogue)EPILOGUE_OF(group, 0), GEMM_ARGUMENTS)
