// One matmul for each group, where `ends` cuts the RAGGED dimension (m, n or k) into groups.
// Rows or columns beyond the last group are stored as zeros. It follows grouped_strided.cl or
// grouped_scaled.cl, which define OPERAND_PARAMETERS and PROBLEM_OF(group).
// A launch has a chunk of the tiles, or with RAGGED_K the same chunk of each group's.
#include "core/status.cl"
#include "matmul/launch_chunk.cl"

#define RAGGED_M 0
#define RAGGED_N 1
#define RAGGED_K 2

typedef struct {
  long m, n, k;
  long tile_rows, tile_columns;
  long groups, ends_offset, ends_stride;
} GroupedGemmParams;

#define GROUPED_PARAMETERS \
  GroupedGemmParams params, OPERAND_PARAMETERS, global const int *ends, global long *lengths, global Status *status, \
      LaunchChunk chunk

INLINE long ragged_size(const GroupedGemmParams *params) {
  return RAGGED == RAGGED_M ? params->m : RAGGED == RAGGED_N ? params->n : params->k;
}

// Where a group ends. Group -1 ends at 0, and the one after the last holds what is left over.
INLINE long end_of(const GroupedGemmParams *params, global const int *ends, long group, bool valid) {
  if (group == params->groups) return ragged_size(params);
  return group < 0 || !valid ? 0 : ends[params->ends_offset + group * params->ends_stride];
}

// Each work-group decides for itself, which saves a launch. The first leaves the groups' lengths
// for the error message.
INLINE bool check_ends(const GroupedGemmParams *params, global const int *ends, global long *lengths, global Status *status,
                       local int *faults) {
  if (get_local_id(0) == 0) *faults = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (long group = get_local_id(0); group < params->groups; group += GROUP) {
    const long end = end_of(params, ends, group, true), length = end - end_of(params, ends, group - 1, true);
    if (length < 0 || end > ragged_size(params)) atomic_or(faults, 1);
    if (get_group_id(0) == 0) lengths[group] = length;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (*faults && get_global_id(0) == 0) raise_flag(status);
  return !*faults;
}

#ifdef BUILD_simple
// The reference: one dot product for each element.
KERNEL simple(GROUPED_PARAMETERS) {
  local int faults;
  const bool valid = check_ends(&params, ends, lengths, status, &faults);
  const long count = chunk.end - chunk.first;
  FOR_EACH_TASK(task, (RAGGED == RAGGED_K ? params.groups : 1) * count) {
    const long element = chunk.first + task % count, n = element % params.n, m = element / params.n;
    long group = task / count, k_begin = 0, k_end = params.k;
    if (RAGGED == RAGGED_K) {
      k_begin = end_of(&params, ends, group - 1, valid);
      k_end = end_of(&params, ends, group, valid);
    } else {
      for (long last = params.groups; group < last;) {
        const long middle = (group + last) / 2;
        if (end_of(&params, ends, middle, valid) > (RAGGED == RAGGED_M ? m : n)) last = middle;
        else group = middle + 1;
      }
      if (group == params.groups) k_end = 0;
    }
    const Problem problem = PROBLEM_OF(group);
    Value acc = 0;
    for (long first = k_begin; first < k_end; first += 64) {  // short partial sums are accurate
      Value partial = 0;
      for (long k = first; k < min(first + 64, k_end); k++) {
        partial = fma(load_a(&problem, m, k), load_b(&problem, k, n), partial);
      }
      acc += partial;
    }
    store_c(&problem, m, n, acc);
  }
}
#endif

#ifdef BUILD_tiled
#include "matmul/gemm.cl"
#if ROW_DOTS
#include "matmul/row_dots.cl"
#endif

// A CPU runtime gives each core a range of work-groups, and large groups often lie together. So pairs
// of tiles go to each eighth of that range in turn.
INLINE long first_tile(void) {
  const long id = get_group_id(0), eighth = get_num_groups(0) / 16 * 2;
  if (!CPU_SCHEDULE || id >= 8 * eighth) return id;
  return id % eighth / 2 * 16 + id / eighth * 2 + id % 2;
}

// The groups' tiles are numbered consecutively, and assigned to work-groups round-robin.
KERNEL tiled(GROUPED_PARAMETERS) {
  GEMM_WORKSPACE(workspace);
#if FEW_ROWS
  MATVEC_WORKSPACE(small_workspace);
#endif
  local int faults;
  const bool valid = check_ends(&params, ends, lengths, status, &faults);
  long number = chunk.first + first_tile(), last = chunk.end;  // counted from the group's first tile
  for (long group = 0; group < params.groups + (RAGGED != RAGGED_K); group++) {
    const long begin = end_of(&params, ends, group - 1, valid), end = end_of(&params, ends, group, valid);
    const long m = RAGGED == RAGGED_M ? begin : 0, rows = RAGGED == RAGGED_M ? end - begin : params.m;
    const long n = RAGGED == RAGGED_N ? begin : 0, columns = RAGGED == RAGGED_N ? end - begin : params.n;
    const long down = (rows + params.tile_rows - 1) / params.tile_rows;
    const long tiles = down * ((columns + params.tile_columns - 1) / params.tile_columns);
    const Problem problem = PROBLEM_OF(group);
    for (; number < min(tiles, last); number += get_num_groups(0)) {
      const long height = (rows + down - 1) / down;  // even shares, with no sliver at the end
      const long top = number % down * height, left = number / down * params.tile_columns;
      const Tile tile = {m + top, n + left, min(height, rows - top), min(params.tile_columns, columns - left),
                         RAGGED == RAGGED_K ? begin : 0,
                         RAGGED == RAGGED_K ? end : group == params.groups ? 0 : params.k};
#if FEW_ROWS
      if (tile.rows <= FEW_ROWS && tile.k_end) {
        multiply_few_rows(&problem, tile, small_workspace);
        continue;
      }
#endif
      multiply_tile(&problem, tile, &workspace);
    }
    if (RAGGED == RAGGED_K) number -= chunk.end - chunk.first;
    else number -= tiles, last -= tiles;
  }
}
#endif
