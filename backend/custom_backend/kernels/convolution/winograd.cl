// 3 x 3 correlations on the cpu schedule, by Winograd's F(2 x 2, 3 x 3): 16 multiplications make a tile
// of 2 x 2 outputs in place of 36. The parameters describe each such tile as one pixel, with 4 x 4 taps
// and step 2.
//
// The transforms turn an infinity into NaN, and multiply every input of a window by every tap before
// terms cancel. So a result that is not finite clears `is_done`, as do weights that mask some inputs,
// and convolution.cl then computes the output again.
#include "convolution/correlation.cl"

#define POINTS 16
#define BLOCK 64  // input channels that are transformed at once
#define MAX_OUTPUTS 256

#ifdef BUILD_transform_weights
// One of the four values that three weights give along an axis.
INLINE Vector transform_taps(int point, Vector a, Vector b, Vector c) {
  return point == 0 ? a : point == 1 ? (a + c + b) / 2 : point == 2 ? (a + c - b) / 2 : c;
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

// To (POINTS, outputs, inputs), or (POINTS, inputs, outputs) with CHANNELS_LAST, in padded rows.
// `outer` and `inner` name the channels by their place there. A task takes LANES of both.
KERNEL transform_weights(global Value *out, global const STORAGE(T) *weight, global int *is_done, long at,
                         long outer, long inner, long outer_stride, long inner_stride, long down,
                         long across, long point_stride, long row_stride) {
  for (long top = get_global_id(0) * LANES; top < outer; top += get_global_size(0) * LANES) {
    const int rows = min(outer - top, (long)LANES);
    for (long left = 0; left < inner; left += LANES) {
      Value taps[LANES][3][3][LANES] ALIGNED;
      for (int lane = 0; lane < LANES; lane++) {
        global const STORAGE(T) *filter = weight + at + top * outer_stride + min(left + lane, inner - 1) * inner_stride;
        _Pragma("nounroll") for (int r = 0; r < rows; r++, filter += outer_stride) {
          PREFETCH(filter + LANES * inner_stride);
          UNROLL for (int t = 0; t < 9; t++) taps[r][t / 3][t % 3][lane] = DECODE(T, filter[t / 3 * down + t % 3 * across]);
        }
      }
      if (masks_inputs(taps, rows)) atomic_and(is_done, 0);
      for (int r = 0; r < rows; r++) UNROLL for (int h = 0; h < 4; h++) {
        Vector row[3];
        UNROLL for (int w = 0; w < 3; w++) {
          row[w] = transform_taps(h, LOAD_VECTOR(taps[r][0][w]), LOAD_VECTOR(taps[r][1][w]), LOAD_VECTOR(taps[r][2][w]));
        }
        UNROLL for (int w = 0; w < 4; w++) {
          global Value *to = out + (4 * h + w) * point_stride + (top + r) * row_stride + left;
          STORE_ANYWHERE(transform_taps(w, row[0], row[1], row[2]), to);
          PREFETCH(to + LANES);
        }
      }
    }
  }
}
#else

// 4 x 4 inputs to their points, which lie `apart`.
INLINE void store_points(Vector taps[4][4], Value *points, int apart) {
  UNROLL for (int h = 0; h < 4; h++) {
    Vector row[4];
    UNROLL for (int w = 0; w < 4; w++) {
      row[w] = h == 0 ? taps[0][w] - taps[2][w] : h == 1 ? taps[1][w] + taps[2][w]
             : h == 2 ? taps[2][w] - taps[1][w] : taps[1][w] - taps[3][w];
    }
    STORE_VECTOR(row[0] - row[2], points + (4 * h) * apart);
    STORE_VECTOR(row[1] + row[2], points + (4 * h + 1) * apart);
    STORE_VECTOR(row[2] - row[1], points + (4 * h + 2) * apart);
    STORE_VECTOR(row[1] - row[3], points + (4 * h + 3) * apart);
  }
}

// The output transform: from the products at the points, which lie `apart`, to one row of their tile.
INLINE void output_row(const Value *points, int apart, int h, Vector *left, Vector *right) {
  Vector sum[4];
  UNROLL for (int w = 0; w < 4; w++) {
    const Vector a = LOAD_VECTOR(points + (4 * h + w) * apart), b = LOAD_VECTOR(points + (4 * h + 4 + w) * apart);
    const Vector c = LOAD_VECTOR(points + (4 * h + 8 + w) * apart);
    sum[w] = h ? a - b - c : a + b + c;
  }
  *left = sum[0] + sum[1] + sum[2];
  *right = sum[1] - sum[2] - sum[3];
}

INLINE void copy_vectors(Value *to, global const Value *from, int count) {
  FOR_EACH_VECTOR(i, count) STORE_ANYWHERE(LOAD_ANYWHERE(from + i), to + i);
}

// Blocks of input channels are even, so none is shorter than a vector.
#define FOR_EACH_INPUT_BLOCK(params, low, depth)                                             \
  for (int blocks = ((params)->inputs + BLOCK - 1) / BLOCK, block = 0, low, depth;           \
       low = (params)->inputs * block / blocks, depth = (params)->inputs * (block + 1) / blocks - low, \
       block < blocks; block++)

// The parameters' dense strides step from tile to tile; the output is `height` x `width`.
#define ROW_STRIDE(params) ((params)->dense.axis[1] / 2)

#if !CHANNELS_LAST
#define APART (BLOCK * NR + LANES)  // a power of two would put all the points in one cache set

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
    if (v < output_tiles->vectors) store_points(taps[v], points + v * LANES, APART);
    else for (int point = 0; point < POINTS; point++) STORE_VECTOR((Vector)0, points + v * LANES + point * APART);
  }
}

// Returns NaN in some lane if a result is not finite.
INLINE Vector multiply_tiles(const ConvParams *params, global const STORAGE(T) *input, global STORAGE(T) *dense,
                               global const Value *weight, global const STORAGE(T) *bias, long m,
                               int outputs, long first, int count, int height, int width) {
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
        for (int v = 0; v < output_tiles.vectors; v++) UNROLL for (int h = 0; h < 2; h++) {
          Vector left, right, *acc = accs[top + r][h] + 2 * v;
          output_row(products[r] + v * LANES, NR, h, &left, &right);
          nonfinite += (left + right) * 0;
          UNROLL for (int i = 0; i < 2; i++) acc[i] = (block ? acc[i] : (Vector)0) + zip_halves(left, right, i);
        }
        if (block < blocks - 1) continue;
        const Value offset = bias_of(params, bias, m + top + r);
        Coords output_tile = coords_of(first, params->length);
        for (int done = 0, run; done < count; done += run, advance(&output_tile, run, params->length)) {
          run = min(count - done, (int)params->length[2] - output_tile.axis[2]);
          for (int h = 0; h < 2 && 2 * output_tile.axis[1] + h < height; h++) {
            global STORAGE(T) *row = dense + dense_at(params, output_tile, m + top + r) + h * ROW_STRIDE(params);
            write_run(row, 1, (const Value *)accs[top + r][h] + 2 * done, offset,
                      min(2 * run, width - 2 * output_tile.axis[2]));
            for (int i = 0; i <= 2 * run; i += LANES) PREFETCH(row + MR * params->dense.channel + i);
          }
        }
      }
    }
  }
  return nonfinite;
}

#else
#define TILES (6 * MR)
#define APART (TILES * BLOCK + LANES)

// Channels go a vector at a time, and the last vector overlaps the one before it.
INLINE void transform_inputs(const ConvParams *params, global const STORAGE(T) *input, Coords output_tile, long low,
                             int depth, Value *points) {
  long at[4][4];
  UNROLL for (int h = 0; h < 4; h++) UNROLL for (int w = 0; w < 4; w++) {
    at[h][w] = input_at(params, output_tile, (Coords){0, {0, h, w}}, low);
  }
  for (int c = 0; c < depth; c += LANES) {
    const int start = min(c, depth - LANES);
    Vector taps[4][4];
    UNROLL for (int h = 0; h < 4; h++) UNROLL for (int w = 0; w < 4; w++) {
      taps[h][w] = at[h][w] < 0 ? (Vector)0 : read_vector(input + at[h][w] + start);
      if (w >= 2) PREFETCH(input + at[h][w] + start + 4 * params->input.axis[2]);
    }
    store_points(taps, points + c, APART);
    for (int point = 0; start < c && point < POINTS; point++) {
      STORE_ANYWHERE(LOAD_VECTOR(points + point * APART + c), points + point * APART + start);
    }
  }
}

// Returns NaN in some lane if a result is not finite.
INLINE Vector multiply_tiles(const ConvParams *params, global const STORAGE(T) *input, global STORAGE(T) *dense,
                               global const Value *weight, global const STORAGE(T) *bias, long m,
                               int outputs, long first, int count, int height, int width) {
  Value points[POINTS * APART] ALIGNED, factors[BLOCK * NR] ALIGNED;
  Value products[TILES][POINTS * NR + LANES] ALIGNED;
  Vector accs[TILES][2][2][MAX_OUTPUTS / LANES], nonfinite = 0;
  for (int i = 0; i < BLOCK * NR; i += LANES) STORE_VECTOR((Vector)0, factors + i);
  FOR_EACH_INPUT_BLOCK(params, low, depth) {
    for (int s = 0; s < (count + MR - 1) / MR * MR; s++) {
      transform_inputs(params, input, coords_of(first + min(s, count - 1), params->length), low, depth, points + s * BLOCK);
    }
    for (int j = 0; j < outputs; j += NR) {
      const int columns = min(outputs - j, NR);
      for (int point = 0; point < POINTS; point++) {
        for (int c = 0; c < depth; c++) {
          global const Value *from = weight + point * params->weight_group + (low + c) * params->weight_row + m + j;
          if (columns >= LANES) copy_vectors(factors + c * NR, from, columns);
          else for (int i = 0; i < columns; i++) factors[c * NR + i] = from[i];
          UNROLL for (int v = 0; v < VECTORS; v++) PREFETCH(from + params->weight_group + v * LANES);
        }
        for (int s = 0; s < count; s += MR) {
          const Panels panels = {points + point * APART + s * BLOCK, BLOCK, 1, factors, NR, 0, 0,
                                 products[s] + point * NR, POINTS * NR + LANES};
          multiply_panels(&panels, depth, columns);
        }
      }
      for (int s = 0; s < count; s++) for (int i = 0; i < columns; i += LANES) UNROLL for (int h = 0; h < 2; h++) {
        Vector sides[2];
        output_row(products[s] + i, NR, h, sides, sides + 1);
        nonfinite += (sides[0] + sides[1]) * 0;
        UNROLL for (int w = 0; w < 2; w++) {
          Vector *acc = accs[s][h][w] + (j + i) / LANES;
          *acc = (block ? *acc : (Vector)0) + sides[w];
        }
      }
    }
  }
  for (int s = 0; s < count; s++) {
    const Coords output_tile = coords_of(first + s, params->length);
    for (int h = 0; h < 2 && 2 * output_tile.axis[1] + h < height; h++) {
      for (int w = 0; w < 2 && 2 * output_tile.axis[2] + w < width; w++) {
        const long at = dense_at(params, output_tile, m) + h * ROW_STRIDE(params) + w * (params->dense.axis[2] / 2);
        write_channels(params, dense + at, (const Value *)accs[s][h][w], bias, m, outputs);
      }
    }
  }
  return nonfinite;
}
#endif

KERNEL correlate(ConvParams params, global const STORAGE(T) *input, global STORAGE(T) *dense,
                 global const Value *weight, global const STORAGE(T) *bias, global int *is_done, long height,
                 long width) {
  if (!atomic_or(is_done, 0)) return;
  const long down = (params.outputs + params.tile_rows - 1) / params.tile_rows;
  for (long task = get_global_id(0), first; first = task / down * params.tile_columns, first < params.pixels;
       task += get_global_size(0)) {
    const long m = task % down * params.tile_rows;
    const Vector nonfinite = multiply_tiles(&params, input, dense, weight, bias, m, min(params.tile_rows, params.outputs - m),
                                            first, min(params.tile_columns, params.pixels - first), height, width);
    if (sum_of_lanes(nonfinite) != 0) atomic_and(is_done, 0);
  }
}
#endif
