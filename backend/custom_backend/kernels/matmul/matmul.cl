// Batched GEMM of strided matrices. Under PACKS_B or SEPARATE_B, the batch is up to three matrices of B that lie anywhere.
#include "matmul/packed_weights.cl"
#include "matmul/strided_gemm.cl"
#include "matmul/gemm.cl"

typedef struct {
  Matrix a, b, out;
} Layouts;

#if PACKS_B
#define B_PARAMETERS
#define SOURCE(item) ((global const STORAGE(B) *)((item) == 0 ? first_source : (item) == 1 ? second_source : third_source))
#define B_OF(item) (SOURCE(item) + packing.offsets[item])
#elif SEPARATE_B
#define B_PARAMETERS \
  global const STORAGE(B) *b, global const STORAGE(B) *second, long second_offset, global const STORAGE(B) *third, long third_offset,
#define B_OF(item) ((item) == 0 ? b + layouts.b.offset : (item) == 1 ? second + second_offset : third + third_offset)
#else
#define B_PARAMETERS global const STORAGE(B) *b,
#define B_OF(item) (b + layouts.b.offset + (item) * layouts.b.batch)
#endif

#define MATMUL_PARAMETERS \
  PACKED_PARAMETERS Layouts layouts, global const STORAGE(A) *a, global STORAGE(OUT) *out, B_PARAMETERS GRID_PARAMETERS

#define PROBLEM_OF(tile)                                                                    \
  {a + layouts.a.offset + tile.item * layouts.a.batch, B_OF(tile.item),                     \
   out + layouts.out.offset + tile.item * layouts.out.batch + tile.split * grid.split_stride, \
   layouts.a, layouts.b, layouts.out, EPILOGUE_OF(tile.item, tile.split), PACKED_MATRIX(tile.item, grid.k)}

#ifdef BUILD_matmul
KERNEL matmul(MATMUL_PARAMETERS) {
  GEMM_WORKSPACE(workspace);
  FOR_EACH_TILE(number, chunk) {
    const Tile tile = tile_at(&grid, number);
    const Problem problem = PROBLEM_OF(tile);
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

KERNEL matvec(MATMUL_PARAMETERS) {
  MATVEC_WORKSPACE(workspace);
  FOR_EACH_TILE(number, chunk) {
    const Tile tile = tile_at(&grid, number);
    const Problem problem = PROBLEM_OF(tile);
    multiply_few_rows(&problem, tile, workspace);
  }
}
#endif
