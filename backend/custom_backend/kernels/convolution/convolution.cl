// Correlations as matrix products whose operands are gathered while they are packed.
//
//                             C                      A                      B
//   correlate                 dense(channel, pixel)  weight(channel, k)     patch(k, pixel)
//   correlate, channels last  dense(pixel, channel)  patch(pixel, k)        weight(k, channel)
//   weight_gradient           weight(channel, k)     dense(channel, pixel)  patch(pixel, k)
#include "convolution/correlation.cl"

#define PLANAR_CPU (CPU_SCHEDULE && !CHANNELS_LAST)
#ifndef DENSE
#define DENSE T
#endif

typedef struct {
  const Plan *plan;
  global const STORAGE(T) *input, *bias;
  global STORAGE(DENSE) *dense;
  global STORAGE(WEIGHT) *weight;  // of the group
  long group, first_output;
  bool takes_bias;
#if PLANAR_CPU
  Pixels *pixels;
#endif
} Problem;

INLINE Value patch_of(const Problem *problem, long k, long pixel) {
  const Plan *plan = problem->plan;
  const Place tap = tap_of(plan, k);
  const long at = input_at(plan, place_of(pixel, plan->length), tap, problem->group * plan->inputs + tap.outer);
  const Value found = DECODE(T, problem->input[max(at, 0L)]);  // with no branch, so that loads overlap
  return at < 0 ? 0 : found;
}

INLINE global STORAGE(DENSE) *dense_of(const Problem *problem, long channel, long pixel) {
  const Plan *plan = problem->plan;
  return problem->dense + dense_at(plan, place_of(pixel, plan->length), problem->first_output + channel);
}

INLINE global STORAGE(WEIGHT) *weight_of(const Problem *problem, long channel, long k) {
  const Plan *plan = problem->plan;
  return problem->weight + (WEIGHT_ALONG_K ? channel * plan->weight_row + k : channel + k * plan->weight_step);
}

#ifdef BUILD_correlate
INLINE void store_dense(const Problem *problem, long channel, long pixel, Value total) {
  const Value bias = bias_of(problem->plan, problem->bias, problem->first_output + channel);
  *dense_of(problem, channel, pixel) = ENCODE(DENSE, problem->takes_bias ? add(total, bias) : total);
}
#define OWN_STORE_ROW
#if CHANNELS_LAST
#define A_ALONG_K 1
#define B_ALONG_K WEIGHT_ALONG_K
#define OWN_PACK_A
#define load_a(problem, m, k) patch_of(problem, k, m)
#define load_b(problem, k, n) DECODE(T, *weight_of(problem, n, k))
#define store_c(problem, m, n, total) store_dense(problem, n, m, total)
#else
#define A_ALONG_K WEIGHT_ALONG_K
#define B_ALONG_K 0
#define OWN_PACK_B
#if WEIGHT_ALONG_K
#define OWN_PACK_A
#endif
#define load_a(problem, m, k) DECODE(T, *weight_of(problem, m, k))
#define load_b patch_of
#define store_c store_dense
#endif
#else
#define A_ALONG_K !CHANNELS_LAST
#define B_ALONG_K !CHANNELS_LAST
#define OWN_PACK_A
#define OWN_PACK_B
#define load_a(problem, m, k) DECODE(T, *dense_of(problem, m, k))
#define load_b(problem, k, n) patch_of(problem, n, k)
#define store_c(problem, m, n, total) (*weight_of(problem, m, n) = ENCODE(WEIGHT, total))
#endif

#include "matmul/gemm.cl"

#if CPU_SCHEDULE
#define LINES_AHEAD 4  // channels, when prefetching

#if defined(BUILD_correlate) && !CHANNELS_LAST
#if WEIGHT_ALONG_K
INLINE void pack_a(const Problem *problem, Value *block, long m, int rows, long k, int depth) {
  for (int r = 0; r < rows; r++) {
    read_run(block + r * A_ROW, weight_of(problem, m + r, k), depth);
    prefetch_run(weight_of(problem, m + r + ROWS, k), depth);
  }
}
#endif

INLINE void pack_b(const Problem *problem, Value (*panels)[DEPTH * PANEL], long k, int depth, long n,
                   int columns) {
  const Plan *plan = problem->plan;
  Place tap = tap_of(plan, k);
  for (int d = 0; d < depth; d++, move_on(&tap, 1, plan->extent)) {
    const Line line = line_of(plan, tap, problem->group * plan->inputs);
    if (!tap.axis[2]) prefetch_line(problem->input, problem->pixels, line.at + LINES_AHEAD * plan->input.channel);
    FOR_EACH_PATCH_VECTOR(plan, problem->input, problem->pixels, line,
                          STORE_VECTOR(patch, panels[(uint)v / VECTORS] + d * PANEL + (uint)v % VECTORS * LANES))
  }
}

INLINE void store_row(const Problem *problem, long m, long n, int width, const Value *totals) {
  const long channel = problem->first_output + m;
  write_dense(problem->plan, problem->dense, problem->pixels, channel, totals,
              bias_of(problem->plan, problem->bias, channel));
  prefetch_dense(problem->plan, problem->dense, problem->pixels, channel + ROWS);
}

#elif defined(BUILD_correlate)
INLINE void pack_a(const Problem *problem, Value *block, long m, int rows, long k, int depth) {
  const Plan *plan = problem->plan;
  const Place tap = tap_of(plan, k);
  Place pixel = place_of(m, plan->length);
  for (int r = 0; r < rows; r++, move_on(&pixel, 1, plan->length)) {
    gather_patch(plan, problem->input, problem->group, pixel, tap, block + r * A_ROW, depth);
  }
}

INLINE void store_row(const Problem *problem, long m, long n, int width, const Value *totals) {
  write_channels(problem->plan, dense_of(problem, n, m), totals, problem->bias, problem->first_output + n, width);
}

#elif !CHANNELS_LAST
INLINE void pack_a(const Problem *problem, Value *block, long m, int rows, long k, int depth) {
  for (int r = 0; r < rows; r++) {
    const long channel = problem->first_output + m + r;
    read_dense(problem->plan, problem->dense, problem->pixels, channel, block + r * A_ROW);
    prefetch_dense(problem->plan, problem->dense, problem->pixels, channel + ROWS);
  }
}

// Also finds the block's pixels for pack_a, which follows.
INLINE void pack_b(const Problem *problem, Value (*panels)[DEPTH * PANEL], long k, int depth, long n,
                   int columns) {
  const Plan *plan = problem->plan;
  Value lines[LANES * DEPTH] ALIGNED;
  Place tap = tap_of(plan, n);
  locate_pixels(plan, problem->pixels, k, depth);
  for (int j = 0; j < columns; j += LANES) {
    for (int lane = 0; lane < LANES; lane++, move_on(&tap, 1, plan->extent)) {
      Value *row = lines + lane * DEPTH;
      if (j + lane < columns) {
        const Line line = line_of(plan, tap, problem->group * plan->inputs);
        if (!tap.axis[2]) prefetch_line(problem->input, problem->pixels, line.at + LINES_AHEAD * plan->input.channel);
        FOR_EACH_PATCH_VECTOR(plan, problem->input, problem->pixels, line, STORE_VECTOR(patch, row + v * LANES))
      } else {
        for (int d = 0; d < depth; d += LANES) STORE_VECTOR((Vector)0, row + d);
      }
    }
    for (int d = 0; d < depth; d += LANES) {
      transpose_square(lines + d, DEPTH, panels[j / PANEL] + d * PANEL + j % PANEL, PANEL);
    }
  }
}

#else
INLINE void pack_a(const Problem *problem, Value *block, long m, int rows, long k, int depth) {
  const Plan *plan = problem->plan;
  Place pixel = place_of(k, plan->length);
  for (int d = 0; d < depth; d++, move_on(&pixel, 1, plan->length)) {
    global const STORAGE(T) *row = problem->dense + dense_at(plan, pixel, problem->first_output + m);
    read_run(block + d * A_STEP, row, rows);
    prefetch_run(row + 2 * PIXELS_AHEAD * plan->dense.axis[2], rows);
  }
}

INLINE void pack_b(const Problem *problem, Value (*panels)[DEPTH * PANEL], long k, int depth, long n,
                   int columns) {
  const Plan *plan = problem->plan;
  for (int j = 0; j < columns; j += PANEL) {
    const Place tap = tap_of(plan, n + j);
    Place pixel = place_of(k, plan->length);
    for (int d = 0; d < depth; d++, move_on(&pixel, 1, plan->length)) {
      gather_patch(plan, problem->input, problem->group, pixel, tap, panels[j / PANEL] + d * PANEL,
                   min(columns - j, PANEL));
    }
  }
}
#endif
#endif

// Where the sums are cut into parts, each part has a result of its own.
#ifdef BUILD_correlate
KERNEL correlate(
#else
KERNEL weight_gradient(
#endif
    Plan plan, global const STORAGE(T) *input, global STORAGE(DENSE) *dense, global STORAGE(WEIGHT) *weight,
    global const STORAGE(T) *bias, global const int *is_done, long may_be_done, Portion portion) {
  GEMM_WORKSPACE(workspace);
  if (CPU_SCHEDULE && may_be_done && *is_done) return;
#ifdef BUILD_correlate
  const long rows = CHANNELS_LAST ? plan.pixels : plan.outputs;
  const long columns = CHANNELS_LAST ? plan.outputs : plan.pixels, depth = plan.inputs * plan.taps;
#else
  const long rows = plan.outputs, columns = plan.inputs * plan.taps, depth = plan.pixels;
#endif
  const long down = (rows + plan.tile_rows - 1) / plan.tile_rows;
  const long across = (columns + plan.tile_columns - 1) / plan.tile_columns;
  FOR_EACH_TILE(number, portion) {
    const long matrix = number / (down * across), part = matrix / plan.groups, group = matrix % plan.groups;
    const long m = number % down * plan.tile_rows, n = number / down % across * plan.tile_columns;
    const Tile tile = {m, n, min(plan.tile_rows, rows - m), min(plan.tile_columns, columns - n),
                       part * plan.part_length, min((part + 1) * plan.part_length, depth)};
#ifdef BUILD_correlate
    const long own_dense = part * plan.groups * plan.outputs * plan.pixels, own_weight = group * plan.weight_group;
#else
    const long own_dense = 0, own_weight = matrix * plan.weight_group;
#endif
    Problem problem = {&plan, input, bias, dense + own_dense, weight + plan.weight_at + own_weight,
                       group, group * plan.outputs, !part};
#if PLANAR_CPU
    Pixels pixels;
    problem.pixels = &pixels;
#ifdef BUILD_correlate
    locate_pixels(&plan, &pixels, n, tile.columns);
#endif
#endif
    multiply_tile(&problem, tile, &workspace);
  }
}
