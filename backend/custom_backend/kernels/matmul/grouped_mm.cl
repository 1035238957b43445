// One matmul for each group of the grid's batch, where `ends` cuts the RAGGED dimension (m, n or k) into groups.
// Rows or columns beyond the last group are stored as zeros. It follows grouped_strided.cl or
// grouped_scaled.cl, which define OPERAND_PARAMETERS and PROBLEM_OF(group).
// A launch has a chunk of the tiles, or with RAGGED_K the same chunk of each group's.
#include "core/status.cl"
#include "matmul/tile_grid.cl"

#define RAGGED_M 0
#define RAGGED_N 1
#define RAGGED_K 2

typedef struct {
  global const int *first;
  long stride, groups, size;  // the last is that of the ragged dimension
} Ends;

// Where a group ends. Group -1 ends at 0, and the one after the last holds what is left over.
INLINE long end_of(const Ends *ends, long group, bool valid) {
  if (group == ends->groups) return ends->size;
  return group < 0 || !valid ? 0 : ends->first[group * ends->stride];
}

// Each work-group decides for itself, which saves a launch. The first leaves the groups' lengths
// for the error message.
INLINE bool check_ends(const Ends *ends, global long *lengths, global Status *status, local int *faults) {
  if (get_local_id(0) == 0) *faults = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (long group = get_local_id(0); group < ends->groups; group += GROUP) {
    const long end = end_of(ends, group, true), length = end - end_of(ends, group - 1, true);
    if (length < 0 || end > ends->size) atomic_or(faults, 1);
    if (get_group_id(0) == 0) lengths[group] = length;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (*faults && get_global_id(0) == 0) raise_flag(status);
  return !*faults;
}

#if IS_TILED
#include "matmul/gemm.cl"
#if ROW_DOTS
#include "matmul/row_dots.cl"
#endif
#endif

// The "simple" strategy: one dot product for each element of a row, with no local memory.
INLINE void multiply_row(const Problem *problem, Tile tile) {
  for (long n = tile.n + get_local_id(0); n < tile.n + tile.columns; n += GROUP) {
    Value acc = 0;
    for (long first = tile.k_begin; first < tile.k_end; first += 64) {  // short partial sums are accurate
      Value partial = 0;
      for (long k = first; k < min(first + 64, tile.k_end); k++) {
        partial = fma(load_a(problem, tile.m, k), load_b(problem, k, n), partial);
      }
      acc += partial;
    }
    store_c(problem, tile.m, n, acc);
  }
}

// A CPU runtime gives each core a range of work-groups, and large groups often lie together. So pairs
// of tiles go to each eighth of that range in turn.
INLINE long first_tile(void) {
  const long id = get_group_id(0), eighth = get_num_groups(0) / 16 * 2;
  if (!CPU_SCHEDULE || id >= 8 * eighth) return id;
  return id % eighth / 2 * 16 + id / eighth * 2 + id % 2;
}

// The groups' tiles are numbered consecutively, and assigned to work-groups round-robin.
KERNEL grouped_matmul(OPERAND_PARAMETERS, global const int *group_ends, long ends_offset, long ends_stride,
                      global long *lengths, global Status *status, GRID_PARAMETERS) {
#if IS_TILED
  GEMM_WORKSPACE(workspace);
#if FEW_ROWS
  MATVEC_WORKSPACE(small_workspace);
#endif
#endif
  local int faults;
  const Ends ends = {group_ends + ends_offset, ends_stride, grid.batch,
                     RAGGED == RAGGED_M ? grid.m : RAGGED == RAGGED_N ? grid.n : grid.k};
  const bool valid = check_ends(&ends, lengths, status, &faults);
  long number = chunk.first + first_tile(), last = chunk.end;  // counted from the group's first tile
  for (long group = 0; group < grid.batch + (RAGGED != RAGGED_K); group++) {
    const long begin = end_of(&ends, group - 1, valid), end = end_of(&ends, group, valid);
    const long m = RAGGED == RAGGED_M ? begin : 0, rows = RAGGED == RAGGED_M ? end - begin : grid.m;
    const long n = RAGGED == RAGGED_N ? begin : 0, columns = RAGGED == RAGGED_N ? end - begin : grid.n;
    const long down = (rows + grid.tile_rows - 1) / grid.tile_rows;
    const long tiles = down * ((columns + grid.tile_columns - 1) / grid.tile_columns);
    const Problem problem = PROBLEM_OF(group);
    for (; number < min(tiles, last); number += get_num_groups(0)) {
      const long height = (rows + down - 1) / down;  // even shares, with no sliver at the end
      const long top = number % down * height, left = number / down * grid.tile_columns;
      const Tile tile = {m + top, n + left, min(height, rows - top), min(grid.tile_columns, columns - left),
                         RAGGED == RAGGED_K ? begin : 0,
                         RAGGED == RAGGED_K ? end : group == grid.batch ? 0 : grid.k};
#if !IS_TILED
      multiply_row(&problem, tile);
#else
#if FEW_ROWS
      if (tile.rows <= FEW_ROWS && tile.k_end) {
        multiply_few_rows(&problem, tile, small_workspace);
        continue;
      }
#endif
      multiply_tile(&problem, tile, &workspace);
#endif
    }
    if (RAGGED == RAGGED_K) number -= chunk.end - chunk.first;
    else number -= tiles, last -= tiles;
  }
}
