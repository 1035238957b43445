// 3 x 3 correlations on the cpu schedule, by Winograd's F(DOWN x ACROSS, 3 x 3). An output takes 4 multiplications in
// place of 9 in a tile of 2 x 2, 3 in one of 2 x 4, and 2.25 in one of 4 x 4. The parameters describe each tile as one
// pixel, whose taps are all its inputs.
//
// The transforms turn an infinity into NaN, and multiply every input of a window by every tap before
// terms cancel. A side of 4 does so with the inputs of the whole tile. So these clear `is_done`: a result that is
// not finite, weights that mask some inputs, and such a tile whose outputs differ much in size. convolution.cl then
// computes the output again.
#include "convolution/correlation.cl"

#define HEIGHT (DOWN + 2)
#define WIDTH (ACROSS + 2)
#define POINTS (HEIGHT * WIDTH)
#define LONGEST 6
#define BLOCK 64  // input channels that are transformed at once
// A side of 4 evaluates at 0, infinity and plus or minus these, which lose less precision than 1 and 2.
#define NEAR 0.625f
#define FAR 1.5f

// The transformed weights are a packed copy: see Note [Packed weights]. They start with this.
typedef struct {
  int masks[64];    // for each of the PACKER_ITEMS, whether it has met weights that mask some inputs
  float zeros[64];  // a BLOCK of them
} Header;

// `outer` and `inner` are the inputs and the outputs with CHANNELS_LAST, and otherwise the reverse.
typedef struct {
  long bytes, at;
  long outer, inner, outer_stride, inner_stride, down, across;
  long point_stride, row_stride;  // of the points, without CHANNELS_LAST
} Filters;

// Blocks of input channels are even, so none is shorter than a vector.
#define BLOCKS_OF(inputs) (((inputs) + BLOCK - 1) / BLOCK)
#define BLOCK_START(inputs, block) ((inputs) * (block) / BLOCKS_OF(inputs))
// With CHANNELS_LAST, points lie in the order in which they are read: by block, panel of outputs, point and input.
#define PANEL_AT(outputs, low, depth, column) (((low) * (((outputs) + NR - 1) / NR) + (column) / NR * (depth)) * POINTS * NR)

#ifdef BUILD_transform_weights
INLINE void transform_taps(Vector a, Vector b, Vector c, Vector *points, const int side) {
  if (side == 2) {
    points[0] = a, points[1] = (a + c + b) / 2, points[2] = (a + c - b) / 2, points[3] = c;
    return;
  }
  points[0] = a / (NEAR * NEAR * FAR * FAR), points[5] = c;
  UNROLL for (int i = 0; i < 2; i++) {
    const float x = i ? FAR : NEAR, other = i ? NEAR : FAR, divisor = 2 * x * x * (x * x - other * other);
    const Vector even = fma((Vector)(x * x), c, a);
    points[1 + 2 * i] = fma((Vector)x, b, even) / divisor;
    points[2 + 2 * i] = fma((Vector)-x, b, even) / divisor;
  }
}

#define MAGNITUDE(x) ((x) < 0 ? -(x) : (x))

// Whether one filter has a tap that is negligible beside its others, or all have one that is small.
INLINE bool masks_inputs(Value (*taps)[3][3][LANES], int rows) {
  Vector accs[9], masked = 0;
  UNROLL for (int t = 0; t < 9; t++) accs[t] = 0;
  for (int r = 0; r < rows; r++) {
    Vector most = 0, least = INFINITY;
    UNROLL for (int t = 0; t < 9; t++) {
      const Vector size = MAGNITUDE(LOAD_VECTOR(taps[r][t / 3][t % 3]));
      most = size > most ? size : most;
      least = size < least ? size : least;
      accs[t] += size;
    }
    masked = least * 0x1p26f < most ? 1 : masked;
  }
  Vector most = 0, least = INFINITY;
  UNROLL for (int t = 0; t < 9; t++) {
    most = accs[t] > most ? accs[t] : most;
    least = accs[t] < least ? accs[t] : least;
  }
  if (rows == LANES) masked = least * 0x1p8f < most ? 1 : masked;
  return sum_of_lanes(masked) != 0;
}

INLINE long place_of(const Filters *filters, int point, long row, long column) {
  if (!CHANNELS_LAST) return point * filters->point_stride + row * filters->row_stride + column;
  const long block = ((row + 1) * BLOCKS_OF(filters->outer) - 1) / filters->outer, low = BLOCK_START(filters->outer, block);
  const long depth = BLOCK_START(filters->outer, block + 1) - low;
  return PANEL_AT(filters->inner, low, depth, column) + (point * depth + row - low) * NR + column % NR;
}

// A task takes LANES of both kinds of channels. Without CHANNELS_LAST, the result is (POINTS, outputs, inputs) in padded rows.
KERNEL transform_weights(global Header *header, Filters filters, global const STORAGE(T) *weight) {
  global Value *out = (global Value *)(header + 1);
  const long outer = filters.outer, inner = filters.inner, padded = CHANNELS_LAST ? (inner + NR - 1) / NR * NR : inner;
  const long across = (padded + LANES - 1) / LANES;
  bool masks = false;
  FOR_EACH_TASK(task, (outer + LANES - 1) / LANES * across) {
    const long top = task / across * LANES, left = task % across * LANES;
    const int rows = min(outer - top, (long)LANES);
    Value taps[LANES][3][3][LANES] ALIGNED;
    for (int lane = 0; lane < LANES; lane++) {
      global const STORAGE(T) *filter =
          weight + filters.at + top * filters.outer_stride + min(left + lane, inner - 1) * filters.inner_stride;
      _Pragma("nounroll") for (int r = 0; r < rows; r++, filter += filters.outer_stride) {
        PREFETCH(filter + LANES * filters.inner_stride);
        UNROLL for (int t = 0; t < 9; t++) {
          taps[r][t / 3][t % 3][lane] = DECODE(T, filter[t / 3 * filters.down + t % 3 * filters.across]);
        }
      }
    }
    masks |= masks_inputs(taps, rows);
    for (int r = 0; r < rows; r++) {
      global Value *to = out + place_of(&filters, 0, top + r, left);
      const long apart = out + place_of(&filters, 1, top + r, left) - to;
      Vector columns[3][LONGEST], row[LONGEST];
      UNROLL for (int w = 0; w < 3; w++) {
        transform_taps(LOAD_VECTOR(taps[r][0][w]), LOAD_VECTOR(taps[r][1][w]), LOAD_VECTOR(taps[r][2][w]), columns[w], DOWN);
      }
      UNROLL for (int h = 0; h < HEIGHT; h++) {
        transform_taps(columns[0][h], columns[1][h], columns[2][h], row, ACROSS);
        UNROLL for (int w = 0; w < WIDTH; w++, to += apart) {
          STORE_ANYWHERE(row[w], to);
          PREFETCH(to + LANES);
        }
      }
    }
  }
  header->masks[get_global_id(0)] = masks;
  for (int i = get_global_id(0); i < BLOCK; i += PACKER_ITEMS) header->zeros[i] = 0;
}
#else

#define PLUS_TIMES(sum, factor, vector) fma((Vector)(factor), vector, sum)

// Along one axis, from inputs to points.
INLINE void transform_line(const Vector *d, Vector *points, const int side) {
  if (side == 2) {
    points[0] = d[0] - d[2], points[1] = d[1] + d[2], points[2] = d[2] - d[1], points[3] = d[1] - d[3];
    return;
  }
  UNROLL for (int i = 0; i < 2; i++) {
    const float x = i ? FAR : NEAR, other = i ? NEAR : FAR;
    const Vector even = PLUS_TIMES(d[4], -other * other, d[2]), odd = PLUS_TIMES(d[3], -other * other, d[1]);
    points[1 + 2 * i] = PLUS_TIMES(even, x, odd);
    points[2 + 2 * i] = PLUS_TIMES(even, -x, odd);
    points[5 * i] = PLUS_TIMES(PLUS_TIMES(d[4 + i], -NEAR * NEAR - FAR * FAR, d[2 + i]), NEAR * NEAR * FAR * FAR, d[i]);
  }
}

// And from products to outputs.
INLINE void untransform_line(const Vector *p, Vector *outputs, const int side) {
  if (side == 2) {
    outputs[0] = p[0] + p[1] + p[2], outputs[1] = p[1] - p[2] - p[3];
    return;
  }
  const Vector near_sum = p[1] + p[2], near_difference = p[1] - p[2], far_sum = p[3] + p[4], far_difference = p[3] - p[4];
  outputs[0] = p[0] + near_sum + far_sum;
  outputs[1] = PLUS_TIMES(NEAR * near_difference, FAR, far_difference);
  outputs[2] = PLUS_TIMES(NEAR * NEAR * near_sum, FAR * FAR, far_sum);
  outputs[3] = PLUS_TIMES(PLUS_TIMES(p[5], NEAR * NEAR * NEAR, near_difference), FAR * FAR * FAR, far_difference);
}

// Both axes. `input` is an expression of h and w, and the points lie `apart`.
#define STORE_POINTS(input, points, apart)                                                                   \
  {                                                                                                          \
    Vector halfway[WIDTH][LONGEST], line[LONGEST], found[LONGEST];                                           \
    UNROLL for (int w = 0; w < WIDTH; w++) {                                                                 \
      UNROLL for (int h = 0; h < HEIGHT; h++) line[h] = input;                                               \
      transform_line(line, halfway[w], DOWN);                                                                \
    }                                                                                                        \
    UNROLL for (int h = 0; h < HEIGHT; h++) {                                                                \
      UNROLL for (int w = 0; w < WIDTH; w++) line[w] = halfway[w][h];                                        \
      transform_line(line, found, ACROSS);                                                                   \
      UNROLL for (int w = 0; w < WIDTH; w++) STORE_ANYWHERE(found[w], (points) + (WIDTH * h + w) * (apart)); \
    }                                                                                                        \
  }

// The products of a tile lie NR apart.
INLINE void untransform(const Value *products, Vector (*outputs)[LONGEST]) {
  Vector halfway[WIDTH][LONGEST], line[LONGEST];
  UNROLL for (int w = 0; w < WIDTH; w++) {
    UNROLL for (int h = 0; h < HEIGHT; h++) line[h] = LOAD_VECTOR(products + (WIDTH * h + w) * NR);
    untransform_line(line, halfway[w], DOWN);
  }
  UNROLL for (int h = 0; h < DOWN; h++) {
    UNROLL for (int w = 0; w < WIDTH; w++) line[w] = halfway[w][h];
    untransform_line(line, outputs[h], ACROSS);
  }
}

#define FOR_EACH_INPUT_BLOCK(params, low, depth)                                                       \
  for (int blocks = BLOCKS_OF((params)->inputs), block = 0, low, depth;                                \
       low = BLOCK_START((params)->inputs, block), depth = BLOCK_START((params)->inputs, block + 1) - low, \
       block < blocks; block++)

// The parameters' dense strides step from tile to tile; the output is `height` x `width`.
#define ROW_STRIDE(params) ((params)->dense.axis[1] / DOWN)

#define TASK_PARAMETERS                                                                                            \
  const ConvParams *params, const Epilogue *epilogue, global const STORAGE(T) *input, global STORAGE(OUT) *dense,  \
      global const Header *header, long m, int outputs, long first, int count, int height, int width

#if !CHANNELS_LAST
#define APART (BLOCK * NR + LANES)  // a power of two would put all the points in one cache set

INLINE void copy_vectors(Value *to, global const Value *from, int count) {
  FOR_EACH_VECTOR(i, count) STORE_ANYWHERE(LOAD_ANYWHERE(from + i), to + i);
}

INLINE Vector zip_halves(Vector left, Vector right, const int high) {
  Vector both;
  both.even = high ? left.hi : left.lo;
  both.odd = high ? right.hi : right.lo;
  return both;
}

INLINE void transform_inputs(const ConvParams *params, global const STORAGE(T) *input, const Pixels *output_tiles,
                             long channel, Value *points) {
  Vector taps[VECTORS][4][4];
  for (int h = 0; h < 4; h++) {
    prefetch_line(input, output_tiles, line_of(params, (Coords){2, {0, h, 0}}, channel).at);
    for (int w = 0; w < 4; w++) {
      const Line line = line_of(params, (Coords){0, {0, h, w}}, channel);
      FOR_EACH_PATCH_VECTOR(params, input, output_tiles, line, taps[v][h][w] = patch)
    }
  }
  for (int v = 0; v < VECTORS; v++) {
    if (v < output_tiles->vectors) STORE_POINTS(taps[v][h][w], points + v * LANES, APART)
    else for (int point = 0; point < POINTS; point++) STORE_VECTOR((Vector)0, points + v * LANES + point * APART);
  }
}

// Returns whether the results can be trusted.
INLINE bool multiply_tiles(TASK_PARAMETERS) {
  global const Value *weight = (global const Value *)(header + 1);
  Value points[POINTS * APART] ALIGNED, factors[MR * BLOCK] ALIGNED;
  Value products[MR][POINTS * NR + LANES] ALIGNED;
  Vector accs[MAX_OUTPUTS][2][2 * VECTORS], nonfinite = 0;
  Pixels output_tiles;
  locate_pixels(params, &output_tiles, first, count);
  FOR_EACH_INPUT_BLOCK(params, low, depth) {
    for (int c = 0; c < depth; c++) transform_inputs(params, input, &output_tiles, low + c, points + c * NR);
    for (int top = 0; top < outputs; top += MR) {
      const int rows = min(outputs - top, MR);
      for (int point = 0; point < POINTS; point++) {
        for (int r = 0; r < MR; r++) {
          const long row = m + top + min(r, rows - 1);
          global const Value *from = weight + point * params->weight_group + row * params->weight_row + low;
          copy_vectors(factors + r * BLOCK, from, depth);
          from += point < POINTS - 1 ? params->weight_group : MR * params->weight_row - point * params->weight_group;
          for (int c = 0; c < depth; c += CACHE_LINE / sizeof(Value)) PREFETCH(from + c);
        }
        const Panels panels = {factors, BLOCK, 1, points + point * APART, NR, 0, 0,
                               products[0] + point * NR, POINTS * NR + LANES};
        multiply_panels(&panels, depth, count);
      }
      for (int r = 0; r < rows; r++) {
        for (int v = 0; v < output_tiles.vectors; v++) {
          Vector found[2][LONGEST];
          untransform(products[r] + v * LANES, found);
          UNROLL for (int h = 0; h < 2; h++) {
            Vector *acc = accs[top + r][h] + 2 * v;
            nonfinite += (found[h][0] + found[h][1]) * 0;
            UNROLL for (int i = 0; i < 2; i++) acc[i] = (block ? acc[i] : (Vector)0) + zip_halves(found[h][0], found[h][1], i);
          }
        }
        if (block < blocks - 1) continue;
        Coords output_tile = coords_of(first, params->length);
        for (int done = 0, run; done < count; done += run, advance(&output_tile, run, params->length)) {
          run = min(count - done, (int)params->length[2] - output_tile.axis[2]);
          for (int h = 0; h < 2 && 2 * output_tile.axis[1] + h < height; h++) {
            global STORAGE(OUT) *row = dense + dense_at(params, output_tile, m + top + r) + h * ROW_STRIDE(params);
            write_pixels(epilogue, row, 1, m + top + r, (const Value *)accs[top + r][h] + 2 * done,
                         min(2 * run, width - 2 * output_tile.axis[2]));
            for (int i = 0; i <= 2 * run; i += LANES) PREFETCH(row + MR * params->dense.channel + i);
          }
        }
      }
    }
  }
  return sum_of_lanes(nonfinite) == 0;
}

#else
#define APART (MAX_TILES * BLOCK + LANES)
#define MAX_SPREAD 32  // between the largest and the smallest output of a tile with a side of 4, summed over channels

// Channels go a vector at a time, and the last vector overlaps the one before it.
INLINE void transform_inputs(const ConvParams *params, global const STORAGE(T) *input, global const STORAGE(T) *zeros,
                             Coords output_tile, int depth, Value *points) {
  global const STORAGE(T) *taps[HEIGHT][WIDTH];
  UNROLL for (int h = 0; h < HEIGHT; h++) UNROLL for (int w = 0; w < WIDTH; w++) {
    const long at = input_at(params, output_tile, (Coords){0, {0, h, w}}, 0);
    taps[h][w] = at < 0 ? zeros : input + at;
  }
  const long ahead = ACROSS * params->input.axis[2];
  FOR_EACH_VECTOR(c, depth) {
    UNROLL for (int h = 0; h < HEIGHT; h++) UNROLL for (int w = 2; w < WIDTH; w++) {
      if (c % (CACHE_LINE / T_BYTES) < LANES) PREFETCH(taps[h][w] + ahead + c);
    }
    STORE_POINTS(read_vector(taps[h][w] + c), points + c, APART)
  }
}

// Returns whether the results can be trusted.
INLINE bool multiply_tiles(TASK_PARAMETERS) {
  Value points[POINTS * APART] ALIGNED, products[MAX_TILES][POINTS * NR + LANES] ALIGNED;
  Vector accs[MAX_TILES][DOWN][ACROSS][MAX_OUTPUTS / LANES + 1];
  const int passes = (count + MR - 1) / MR, pace = (NR * sizeof(Value) + passes - 1) / passes;
  for (int point = 0; point < POINTS; point++) for (int i = count * BLOCK; i < passes * MR * BLOCK; i += LANES) {
    STORE_VECTOR((Vector)0, points + point * APART + i);
  }
  FOR_EACH_INPUT_BLOCK(params, low, depth) {
    Coords output_tile = coords_of(first, params->length);
    for (int s = 0; s < count; s++, advance(&output_tile, 1, params->length)) {
      transform_inputs(params, input + low, (global const STORAGE(T) *)header->zeros, output_tile, depth, points + s * BLOCK);
    }
    global const Value *weight = (global const Value *)(header + 1) + PANEL_AT(params->outputs, (long)low, depth, m);
    for (int j = 0; j < outputs; j += NR) {
      const int columns = min(outputs - j, NR);
      for (int point = 0; point < POINTS; point++, weight += depth * NR) for (int s = 0; s < count; s += MR) {
        const Panels panels = {points + point * APART + s * BLOCK, BLOCK, 1, 0, 0, 0, 0, products[s] + point * NR,
                               POINTS * NR + LANES, 0, (global const char *)weight,
                               (global const char *)(weight + 2 * depth * NR) + s / MR * depth * pace, pace};
        multiply_packed_panels(&panels, depth, count - s, columns, false);
      }
      for (int s = 0; s < count; s++) for (int i = 0; i < columns; i += LANES) {
        Vector found[DOWN][LONGEST];
        untransform(products[s] + i, found);
        UNROLL for (int h = 0; h < DOWN; h++) UNROLL for (int w = 0; w < ACROSS; w++) {
          Vector *acc = accs[s][h][w] + (j + i) / LANES;
          *acc = block ? *acc + found[h][w] : found[h][w];
        }
      }
    }
  }
  Columns columns;
  prepare_columns(&columns, epilogue, m, outputs);
  bool is_trusted = true;
  Coords output_tile = coords_of(first, params->length);
  for (int s = 0; s < count; s++, advance(&output_tile, 1, params->length)) {
    const int top = DOWN * output_tile.axis[1], left = ACROSS * output_tile.axis[2];
    Value least = INFINITY, most = 0;
    OUTER_LOOP for (int h = 0; h < DOWN && top + h < height; h++) {
      const int pixels = min(width - left, ACROSS);
      global STORAGE(OUT) *targets[ACROSS];
      OUTER_LOOP for (int w = 0; w < pixels; w++) {
        Vector magnitudes = 0;
        for (int v = 0; v * LANES < outputs; v++) magnitudes += AS_FLOAT_ACC(AS_WORDS(accs[s][h][w][v]) & 0x7fffffff);
        const Value size = sum_of_lanes(magnitudes);
        is_trusted &= size < INFINITY;
        least = min(least, size), most = max(most, size);
        targets[w] = dense + dense_at(params, output_tile, m) + h * ROW_STRIDE(params) + w * (params->dense.axis[2] / ACROSS);
        prefetch_run(targets[w] + params->dense.axis[2], outputs);
      }
      const long pixel = ((long)output_tile.outer * height + top + h) * width + left;
      store_block(epilogue, &columns, targets, 1, pixel, m, (const Value *)accs[s][h], sizeof ***accs / sizeof(Value), pixels, outputs);
    }
    is_trusted &= ACROSS == 2 || most <= MAX_SPREAD * least;
  }
  return is_trusted;
}
#endif

KERNEL correlate(global const Header *header, Filters filters, global const STORAGE(T) *source, ConvParams params,
                 global const STORAGE(T) *input, global STORAGE(OUT) *dense, global const STORAGE(T) *unpacked,
                 global int *is_done, long height, long width, EPILOGUE_PARAMETERS) {
  const Epilogue epilogue = EPILOGUE_OF(0, 0);
  int masks = 0;
  for (int i = 0; i < PACKER_ITEMS; i++) masks |= header->masks[i];
  if (masks) atomic_and(is_done, 0);
  if (!atomic_or(is_done, 0)) return;
  const long down = (params.outputs + params.tile_rows - 1) / params.tile_rows;
  for (long task = get_global_id(0), first; first = task / down * params.tile_columns, first < params.pixels;
       task += get_global_size(0)) {
    const long m = task % down * params.tile_rows;
    const int outputs = min(params.tile_rows, params.outputs - m), count = min(params.tile_columns, params.pixels - first);
    if (!multiply_tiles(&params, &epilogue, input, dense, header, m, outputs, first, count, height, width)) atomic_and(is_done, 0);
  }
}
#endif
