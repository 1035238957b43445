// The self-test of a variant of matrix_units.cl: one GEMM tile, run as a whole program.
#define OUT float32
#include "matmul/epilogue.cl"

typedef struct {
  global const STORAGE(T) *a, *b;  // lines of LENGTH elements
  global Value *c;
  Epilogue epilogue;
} Problem;

#define A_ALONG_K 1
#define B_ALONG_K 1
#define load_a(problem, m, k) DECODE(T, (problem)->a[(m) * LENGTH + (k)])
#define load_b(problem, k, n) DECODE(T, (problem)->b[(n) * LENGTH + (k)])
#define address_of_c(problem, m, n) ((problem)->c + (m) * TILE_COLUMNS + (n))
#include "matmul/gemm.cl"

KERNEL probe(global Value *memory) {
  GEMM_WORKSPACE(workspace);
  global const STORAGE(T) *lines = (global const STORAGE(T) *)(memory + TILE_ROWS * TILE_COLUMNS);
  const Problem problem = {lines, lines + TILE_ROWS * LENGTH, memory, PLAIN_EPILOGUE};
  multiply_tile(&problem, (Tile){0, 0, TILE_ROWS, TILE_COLUMNS, 0, LENGTH}, &workspace);
}
