// Convolution as implicit GEMM: the loaders do im2col while they pack. See Note [GEMM hooks] in
// gemm.cl.
//
//                             C                      A                      B
//   correlate                 dense(channel, pixel)  weight(channel, k)     patch(k, pixel)
//   correlate, channels last  dense(pixel, channel)  patch(pixel, k)        weight(k, channel)
//   weight_gradient           weight(channel, k)     dense(channel, pixel)  patch(pixel, k)
#include "convolution/correlation.cl"

#define PLANAR_CPU (CPU_SCHEDULE && !CHANNELS_LAST)
#ifdef BUILD_correlate
typedef STORAGE(OUT) Dense;
typedef const STORAGE(T) Weight;
#else
typedef const STORAGE(T) Dense;
typedef STORAGE(OUT) Weight;
#endif

typedef struct {
  const ConvParams *params;
  global const STORAGE(T) *input;
  global Dense *dense;
  global Weight *weight;  // of the group
  long group, first_output;
  Epilogue epilogue;
  global const char *packed;
#if PLANAR_CPU
  Pixels *pixels;
#endif
} Problem;

INLINE Value im2col_element(const Problem *problem, long k, long pixel) {
  const ConvParams *params = problem->params;
  const Coords tap = tap_of(params, k);
  const long at = input_at(params, coords_of(pixel, params->length), tap, problem->group * params->inputs + tap.outer);
  const Value found = DECODE(T, problem->input[max(at, 0L)]);  // with no branch, so that loads overlap
  return at < 0 ? 0 : found;
}

INLINE global Dense *dense_of(const Problem *problem, long channel, long pixel) {
  const ConvParams *params = problem->params;
  return problem->dense + dense_at(params, coords_of(pixel, params->length), problem->first_output + channel);
}

INLINE global Weight *weight_of(const Problem *problem, long channel, long k) {
  const ConvParams *params = problem->params;
  return problem->weight + (WEIGHT_ALONG_K ? channel * params->weight_row + k : channel + k * params->weight_step);
}

#ifdef BUILD_correlate
#define CUSTOM_STORE_ROWS
#if CHANNELS_LAST
#define A_ALONG_K 1
#define B_ALONG_K WEIGHT_ALONG_K
#define CUSTOM_PACK_A
#define load_a(problem, m, k) im2col_element(problem, k, m)
#define load_b(problem, k, n) DECODE(T, *weight_of(problem, n, k))
#define address_of_c(problem, m, n) dense_of(problem, n, m)
#else
#define A_ALONG_K WEIGHT_ALONG_K
#define B_ALONG_K 0
#define CUSTOM_PACK_B
#if WEIGHT_ALONG_K
#define CUSTOM_PACK_A
#endif
#define load_a(problem, m, k) DECODE(T, *weight_of(problem, m, k))
#define load_b im2col_element
#define address_of_c dense_of
#endif
#else
#define A_ALONG_K !CHANNELS_LAST
#define B_ALONG_K !CHANNELS_LAST
#define CUSTOM_PACK_A
#define CUSTOM_PACK_B
#define load_a(problem, m, k) DECODE(T, *dense_of(problem, m, k))
#define load_b(problem, k, n) im2col_element(problem, n, k)
#define address_of_c weight_of
#endif

#include "matmul/gemm.cl"

#if CPU_SCHEDULE
#define LINES_AHEAD 4  // channels, when prefetching

#if defined(BUILD_correlate) && !CHANNELS_LAST
#if WEIGHT_ALONG_K
INLINE void pack_a(const Problem *problem, Value *block, long m, int rows, long k, int depth) {
  for (int r = 0; r < rows; r++) {
    read_run(block + r * A_ROW, weight_of(problem, m + r, k), depth);
    prefetch_run(weight_of(problem, m + r + MR, k), depth);
  }
}
#endif

INLINE void pack_b(const Problem *problem, Value (*panels)[DEPTH * NR], long k, int depth, long n,
                   int columns) {
  const ConvParams *params = problem->params;
  Coords tap = tap_of(params, k);
  for (int d = 0; d < depth; d++, advance(&tap, 1, params->extent)) {
    const Line line = line_of(params, tap, problem->group * params->inputs);
    if (!tap.axis[2]) prefetch_line(problem->input, problem->pixels, line.at + LINES_AHEAD * params->input.channel);
    FOR_EACH_PATCH_VECTOR(params, problem->input, problem->pixels, line,
                          STORE_VECTOR(patch, panels[(uint)v / VECTORS] + d * NR + (uint)v % VECTORS * LANES))
  }
}

INLINE void store_rows(const Problem *problem, const Columns *columns, long m, long n, const Value *accs, int pitch, int rows,
                       int width) {
  global Dense *of_group = problem->dense + problem->first_output * problem->params->dense.channel;
  for (int r = 0; r < rows; r++) {
    write_dense(problem->params, &problem->epilogue, of_group, problem->pixels, m + r, accs + r * pitch);
    prefetch_dense(problem->params, of_group, problem->pixels, m + r + MR);
  }
}

#elif defined(BUILD_correlate)
// Pixels of one row whose taps all lie inside share the work of finding them.
INLINE void pack_a(const Problem *problem, Value *block, long m, int rows, long k, int depth) {
  const ConvParams *params = problem->params;
  const Coords tap = tap_of(params, k);
  Coords pixel = coords_of(m, params->length);
  for (int r = 0, count; r < rows; r += count, advance(&pixel, count, params->length)) {
    count = is_clear_of_sides(params, pixel, min(rows - r, MR)) ? min(rows - r, MR) : 1;
    im2col_rows(params, problem->input, problem->group, pixel, count, tap, block + r * A_ROW, A_ROW, depth);
  }
}

INLINE void store_rows(const Problem *problem, const Columns *columns, long m, long n, const Value *accs, int pitch, int rows,
                       int width) {
  const ConvParams *params = problem->params;
  global STORAGE(OUT) *targets[MR];
  Coords pixel = coords_of(m, params->length);
  for (int r = 0; r < rows; r++, advance(&pixel, 1, params->length)) {
    targets[r] = problem->dense + dense_at(params, pixel, problem->first_output + n);
    prefetch_run(targets[r] + PIXELS_AHEAD * params->dense.axis[2], width);
  }
  store_block(&problem->epilogue, columns, targets, 1, m, n, accs, pitch, rows, width);
}

#elif !CHANNELS_LAST
INLINE void pack_a(const Problem *problem, Value *block, long m, int rows, long k, int depth) {
  for (int r = 0; r < rows; r++) {
    const long channel = problem->first_output + m + r;
    read_dense(problem->params, problem->dense, problem->pixels, channel, block + r * A_ROW);
    prefetch_dense(problem->params, problem->dense, problem->pixels, channel + MR);
  }
}

// Also finds the block's pixels for pack_a, which follows.
INLINE void pack_b(const Problem *problem, Value (*panels)[DEPTH * NR], long k, int depth, long n,
                   int columns) {
  const ConvParams *params = problem->params;
  Value lines[LANES * DEPTH] ALIGNED;
  Coords tap = tap_of(params, n);
  locate_pixels(params, problem->pixels, k, depth);
  for (int j = 0; j < columns; j += LANES) {
    for (int lane = 0; lane < LANES; lane++, advance(&tap, 1, params->extent)) {
      Value *row = lines + lane * DEPTH;
      if (j + lane < columns) {
        const Line line = line_of(params, tap, problem->group * params->inputs);
        if (!tap.axis[2]) prefetch_line(problem->input, problem->pixels, line.at + LINES_AHEAD * params->input.channel);
        FOR_EACH_PATCH_VECTOR(params, problem->input, problem->pixels, line, STORE_VECTOR(patch, row + v * LANES))
      } else {
        for (int d = 0; d < depth; d += LANES) STORE_VECTOR((Vector)0, row + d);
      }
    }
    for (int d = 0; d < depth; d += LANES) {
      transpose_square(lines + d, DEPTH, panels[j / NR] + d * NR + j % NR, NR);
    }
  }
}

#else
INLINE void pack_a(const Problem *problem, Value *block, long m, int rows, long k, int depth) {
  const ConvParams *params = problem->params;
  Coords pixel = coords_of(k, params->length);
  for (int d = 0; d < depth; d++, advance(&pixel, 1, params->length)) {
    global const STORAGE(T) *row = problem->dense + dense_at(params, pixel, problem->first_output + m);
    read_run(block + d * A_STEP, row, rows);
    prefetch_run(row + 2 * PIXELS_AHEAD * params->dense.axis[2], rows);
  }
}

INLINE void pack_b(const Problem *problem, Value (*panels)[DEPTH * NR], long k, int depth, long n,
                   int columns) {
  const ConvParams *params = problem->params;
  for (int j = 0; j < columns; j += NR) {
    const Coords tap = tap_of(params, n + j);
    Coords pixel = coords_of(k, params->length);
    for (int d = 0; d < depth; d++, advance(&pixel, 1, params->length)) {
      im2col_rows(params, problem->input, problem->group, pixel, 1, tap, panels[j / NR] + d * NR, 0, min(columns - j, NR));
    }
  }
}
#endif
#endif

// The batch is the groups.
#ifdef BUILD_correlate
KERNEL correlate(
#else
KERNEL weight_gradient(
#endif
    PACKED_PARAMETERS ConvParams params, global const STORAGE(T) *input, global Dense *dense, global Weight *weight,
    global const int *is_done, GRID_PARAMETERS) {
  GEMM_WORKSPACE(workspace);
  if (CPU_SCHEDULE && is_done && *is_done) return;
  FOR_EACH_TILE(number, chunk) {
    const Tile tile = tile_at(&grid, number);
    Problem problem = {&params, input, dense, weight + params.weight_at + tile.item * params.weight_group, tile.item,
                       tile.item * params.outputs, EPILOGUE_OF(0, tile.split), PACKED_MATRIX(tile.item, grid.k)};
#ifdef BUILD_correlate
    problem.dense += tile.split * grid.split_stride;
    if (CHANNELS_LAST) problem.epilogue.first_column = problem.first_output;
    else problem.epilogue.first_row = problem.first_output;
#else
    problem.weight += tile.split * grid.split_stride;
#endif
#if PLANAR_CPU
    Pixels pixels;
    problem.pixels = &pixels;
#ifdef BUILD_correlate
    locate_pixels(&params, &pixels, tile.n, tile.columns);
#endif
#endif
    multiply_tile(&problem, tile, &workspace);
  }
}
