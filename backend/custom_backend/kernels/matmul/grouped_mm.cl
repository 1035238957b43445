// One product for each group, where `ends` cuts the RAGGED dimension (m, n or k) into groups.
// Rows or columns beyond the last group are stored as zeros. It follows grouped_strided.cl or
// grouped_scaled.cl, which define OPERAND_PARAMETERS and PROBLEM_OF(group).
// A launch has a portion of the tiles, or with RAGGED_K the same portion of each group's.
#include "core/status.cl"
#include "matmul/portion.cl"

#define RAGGED_M 0
#define RAGGED_N 1
#define RAGGED_K 2

typedef struct {
  long m, n, k;
  long tile_rows, tile_columns;
  long groups, ends_offset, ends_stride;
} Plan;

#define GROUPED_PARAMETERS \
  Plan plan, OPERAND_PARAMETERS, global const int *ends, global long *lengths, global Status *status, \
      Portion portion

INLINE long ragged_size(const Plan *plan) {
  return RAGGED == RAGGED_M ? plan->m : RAGGED == RAGGED_N ? plan->n : plan->k;
}

// Where a group ends. Group -1 ends at 0, and the one after the last holds what is left over.
INLINE long end_of(const Plan *plan, global const int *ends, long group, bool valid) {
  if (group == plan->groups) return ragged_size(plan);
  return group < 0 || !valid ? 0 : ends[plan->ends_offset + group * plan->ends_stride];
}

// Each work-group decides for itself, which saves a launch. The first leaves the groups' lengths
// for the error message.
INLINE bool check_ends(const Plan *plan, global const int *ends, global long *lengths, global Status *status,
                       local int *faults) {
  if (get_local_id(0) == 0) *faults = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (long group = get_local_id(0); group < plan->groups; group += GROUP) {
    const long end = end_of(plan, ends, group, true), length = end - end_of(plan, ends, group - 1, true);
    if (length < 0 || end > ragged_size(plan)) atomic_or(faults, 1);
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
  const bool valid = check_ends(&plan, ends, lengths, status, &faults);
  const long count = portion.end - portion.first;
  FOR_EACH_TASK(task, (RAGGED == RAGGED_K ? plan.groups : 1) * count) {
    const long element = portion.first + task % count, n = element % plan.n, m = element / plan.n;
    long group = task / count, k_begin = 0, k_end = plan.k;
    if (RAGGED == RAGGED_K) {
      k_begin = end_of(&plan, ends, group - 1, valid);
      k_end = end_of(&plan, ends, group, valid);
    } else {
      for (long last = plan.groups; group < last;) {
        const long middle = (group + last) / 2;
        if (end_of(&plan, ends, middle, valid) > (RAGGED == RAGGED_M ? m : n)) last = middle;
        else group = middle + 1;
      }
      if (group == plan.groups) k_end = 0;
    }
    const Problem problem = PROBLEM_OF(group);
    Value total = 0;
    for (long first = k_begin; first < k_end; first += 64) {  // short partial sums are accurate
      Value partial = 0;
      for (long k = first; k < min(first + 64, k_end); k++) {
        partial = fma(load_a(&problem, m, k), load_b(&problem, k, n), partial);
      }
      total += partial;
    }
    store_c(&problem, m, n, total);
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

// The groups' tiles are numbered one after another, and dealt out to the work-groups in turn.
KERNEL tiled(GROUPED_PARAMETERS) {
  GEMM_WORKSPACE(workspace);
#if FEW_ROWS
  MATVEC_WORKSPACE(small_workspace);
#endif
  local int faults;
  const bool valid = check_ends(&plan, ends, lengths, status, &faults);
  long number = portion.first + first_tile(), last = portion.end;  // counted from the group's first tile
  for (long group = 0; group < plan.groups + (RAGGED != RAGGED_K); group++) {
    const long begin = end_of(&plan, ends, group - 1, valid), end = end_of(&plan, ends, group, valid);
    const long m = RAGGED == RAGGED_M ? begin : 0, rows = RAGGED == RAGGED_M ? end - begin : plan.m;
    const long n = RAGGED == RAGGED_N ? begin : 0, columns = RAGGED == RAGGED_N ? end - begin : plan.n;
    const long down = (rows + plan.tile_rows - 1) / plan.tile_rows;
    const long tiles = down * ((columns + plan.tile_columns - 1) / plan.tile_columns);
    const Problem problem = PROBLEM_OF(group);
    for (; number < min(tiles, last); number += get_num_groups(0)) {
      const long height = (rows + down - 1) / down;  // even shares, with no sliver at the end
      const long top = number % down * height, left = number / down * plan.tile_columns;
      const Tile tile = {m + top, n + left, min(height, rows - top), min(plan.tile_columns, columns - left),
                         RAGGED == RAGGED_K ? begin : 0,
                         RAGGED == RAGGED_K ? end : group == plan.groups ? 0 : plan.k};
#if FEW_ROWS
      if (tile.rows <= FEW_ROWS && tile.k_end) {
        multiply_few_rows(&problem, tile, small_workspace);
        continue;
      }
#endif
      multiply_tile(&problem, tile, &workspace);
    }
    if (RAGGED == RAGGED_K) number -= portion.end - portion.first;
    else number -= tiles, last -= tiles;
  }
}
#endif
