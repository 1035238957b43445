// How gemm.py cuts a batch of GEMMs into tiles and splits, which are numbered down, across, by matrix and by split.
#include "matmul/epilogue.cl"
#include "matmul/launch_chunk.cl"

typedef struct {
  long batch, m, n, k;
  long tile_rows, tile_columns, split_length;
  long split_stride;  // each split has a result of its own
} TileGrid;

typedef struct {
  long m, n;  // the first row and column
  int rows, columns;  // at most TILE_ROWS and TILE_COLUMNS
  long k_begin, k_end;  // an empty range stores zeros
  long item, split;
} Tile;

// The last parameters of each kernel that gemm.py launches.
#define GRID_PARAMETERS TileGrid grid, LaunchChunk chunk, EPILOGUE_PARAMETERS

INLINE Tile tile_at(const TileGrid *grid, long number) {
  const long down = (grid->m + grid->tile_rows - 1) / grid->tile_rows;
  const long across = (grid->n + grid->tile_columns - 1) / grid->tile_columns;
  const long matrix = number / (down * across), split = matrix / grid->batch;
  const long m = number % down * grid->tile_rows, n = number / down % across * grid->tile_columns;
  return (Tile){m, n, min(grid->tile_rows, grid->m - m), min(grid->tile_columns, grid->n - n),
                split * grid->split_length, min((split + 1) * grid->split_length, grid->k), matrix % grid->batch, split};
}
