// The operands of a correlation, which every convolution and gradient comes down to:
//
//   dense[image, channel, p] = sum of weight[channel, k] * patch[k, image, p]
//   patch[(c, tap), image, p] = input[image, c, p * step + tap * dilation + start], or 0 outside
//
// A pixel counts (image, p). With CHANNELS_LAST, k counts (tap, c). The im2col matrix, `patch`, is never stored.
// To the epilogue, `dense` is a matrix of pixels by channels with CHANNELS_LAST, and otherwise its transpose.
#include "matmul/epilogue.cl"
#include "matmul/launch_chunk.cl"
#include "matmul/micro_kernel.cl"
#include "matmul/packed_weights.cl"

typedef struct {
  long at, image, channel, axis[3];  // an offset, and strides
} Strides;

// correlation.py keeps counts and coordinates within an int. Axes run depth, height, width.
typedef struct {
  long groups, inputs, outputs;  // the last two count one group's channels
  long taps, pixels;
  long length[3], size[3], extent[3], step[3], dilation[3], start[3];
  Strides input, dense;
  long input_end;
  long weight_at, weight_group, weight_row, weight_step;
  long tile_rows, tile_columns, split_length, splits;
} ConvParams;

#define FIRST_AXIS (3 - AXES)
#define FOR_EACH_AXIS(a) UNROLL for (int a = FIRST_AXIS; a < 3; a++)
#define CHANNEL_STRIDE(strides) (CHANNELS_LAST ? 1 : (strides).channel)

// A pixel or a tap. `outer` is the image or the channel.
typedef struct { int outer, axis[3]; } Coords;

INLINE Coords coords_of(uint number, const long *counts) {
  Coords place = {0};
  UNROLL for (int a = 2; a >= FIRST_AXIS; a--) {
    place.axis[a] = number % (uint)counts[a];
    number /= (uint)counts[a];
  }
  place.outer = number;
  return place;
}

// Moves on by `count`, which stays within a row or reaches its end.
INLINE void advance(Coords *place, int count, const long *counts) {
  place->axis[2] += count;
  UNROLL for (int a = 2; a >= FIRST_AXIS; a--) {
    if (place->axis[a] < counts[a]) return;
    place->axis[a] = 0;
    if (a > FIRST_AXIS) place->axis[a - 1]++;
  }
  place->outer++;
}

INLINE Coords tap_of(const ConvParams *params, uint k) {
  if (!CHANNELS_LAST) return coords_of(k, params->extent);
  Coords tap = coords_of(k / (uint)params->inputs, params->extent);
  tap.outer = k % (uint)params->inputs;
  return tap;
}

INLINE long dense_at(const ConvParams *params, Coords pixel, long channel) {
  long at = params->dense.at + pixel.outer * params->dense.image + channel * CHANNEL_STRIDE(params->dense);
  FOR_EACH_AXIS(a) at += pixel.axis[a] * params->dense.axis[a];
  return at;
}

// Where the tap of a pixel lies in an input channel, or -1 in the padding.
INLINE long input_at(const ConvParams *params, Coords pixel, Coords tap, long channel) {
  long at = params->input.at + pixel.outer * params->input.image + channel * CHANNEL_STRIDE(params->input);
  bool inside = true;
  FOR_EACH_AXIS(a) {
    const int place = pixel.axis[a] * (int)params->step[a] + tap.axis[a] * (int)params->dilation[a] +
                      (int)params->start[a];
    inside &= (uint)place < (uint)params->size[a];
    at += place * params->input.axis[a];
  }
  return inside ? at : -1;
}

INLINE void store_dense(const Epilogue *epilogue, global STORAGE(OUT) *to, long channel, long pixel, Value acc) {
  store_element(epilogue, to, CHANNELS_LAST ? pixel : channel, CHANNELS_LAST ? channel : pixel, acc);
}

#if CPU_SCHEDULE
#if LANES > 1
#define WIDE(name) PASTE(name, LANES)
typedef WIDE(int) Ints;
#define AS_UINTS WIDE(as_uint)
#define LANE_NUMBERS WIDE(vload)(0, lane_numbers)
constant int lane_numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#define LOAD_ANYWHERE(pointer) WIDE(vload)(0, pointer)
#define STORE_ANYWHERE(vector, pointer) WIDE(vstore)(vector, 0, pointer)
#else
typedef int Ints;
#define AS_UINTS as_uint
#define LANE_NUMBERS 0
#endif

// A whole last vector that overlaps the one before it is faster than a loop over what is left.
#define FOR_EACH_VECTOR(i, count) \
  for (int next = 0, i; i = min(next, (count) - LANES), next < (count); next += LANES)

INLINE void read_run(Value *to, global const STORAGE(T) *from, int count) {
#if LANES > 1
  if (count >= LANES) {
    FOR_EACH_VECTOR(i, count) STORE_ANYWHERE(read_vector(from + i), to + i);
    return;
  }
#endif
  VECTOR_LOOP for (int i = 0; i < count; i++) to[i] = DECODE(T, from[i]);
}

// One to three vectors long, with no loop.
INLINE void read_short_run(Value *to, global const STORAGE(T) *from, int count) {
#if LANES > 1
  STORE_ANYWHERE(read_vector(from), to);
  if (count > 2 * LANES) STORE_ANYWHERE(read_vector(from + LANES), to + LANES);
  STORE_ANYWHERE(read_vector(from + count - LANES), to + count - LANES);
#else
  read_run(to, from, count);
#endif
}

INLINE void prefetch_bytes(global const void *start, long bytes) {
  _Pragma("nounroll") for (long i = 0; i < bytes; i += CACHE_LINE) PREFETCH((global const char *)start + i);
}
#define prefetch_run(start, count) prefetch_bytes(start, (count) * sizeof *(start))

#if CHANNELS_LAST
#define PIXELS_AHEAD 12

// Whether `count` pixels lie in one row, and no tap of theirs reaches beyond its ends.
INLINE bool is_clear_of_sides(const ConvParams *params, Coords pixel, int count) {
  const int left = pixel.axis[2] * params->step[2] + params->start[2], reach = (params->extent[2] - 1) * params->dilation[2];
  return pixel.axis[2] + count <= params->length[2] && left + min(reach, 0) >= 0 &&
         left + (count - 1) * params->step[2] + max(reach, 0) < params->size[2];
}

// lines[p * pitch + i] = patch[k + i, pixel + p], where `tap` is k's place. Several pixels must be clear of the sides.
INLINE void im2col_rows(const ConvParams *params, global const STORAGE(T) *input, long group, Coords pixel, int pixels,
                        Coords tap, Value *lines, int pitch, int count) {
  // A row of taps that lies inside is one run, which matters where channels are few.
  const bool whole_rows = params->dilation[2] * params->input.axis[2] == params->inputs && params->groups == 1 &&
                          is_clear_of_sides(params, pixel, 1);
  const long apart = params->step[2] * params->input.axis[2];
  for (int done = 0, channel = tap.outer; done < count; channel = 0) {
    const int taps = whole_rows ? params->extent[2] - tap.axis[2] : 1;
    const int run = min(count - done, taps * (int)params->inputs - channel);
    const long at = input_at(params, pixel, tap, group * params->inputs + channel);
    if (at < 0) {
      for (int p = 0; p < pixels; p++) VECTOR_LOOP for (int i = 0; i < run; i++) lines[p * pitch + done + i] = 0;
    } else if (run >= LANES && run <= 3 * LANES) {
      PREFETCH(input + at + PIXELS_AHEAD * apart);
      OUTER_LOOP for (int p = 0; p < pixels; p++) read_short_run(lines + p * pitch + done, input + at + p * apart, run);
    } else for (int p = 0; p < pixels; p++) {
      read_run(lines + p * pitch + done, input + at + p * apart, run);
      prefetch_run(input + at + (p + PIXELS_AHEAD) * apart, run);
    }
    done += run;
    advance(&tap, taps, params->extent);
  }
}

#else
#define MAX_PIXELS (DEPTH > TILE_COLUMNS ? DEPTH : TILE_COLUMNS)
#define FAR_OUTSIDE (-1 << 30)

// The lanes of one vector of pixels whose inputs lie evenly spaced: one load serves them, for any
// tap. Where rows of the input and of the output are equally long, a piece runs across rows.
typedef struct {
  Ints place[AXES];  // of the first tap; other lanes are far outside
} Piece;

// Consecutive pixels, worked out once for all channels and taps.
typedef struct {
  Piece pieces[MAX_PIXELS];
  long piece_at[MAX_PIXELS];  // of lane 0
  int pieces_end[MAX_PIXELS / LANES];  // for each vector
  long lowest, highest;  // of piece_at
  int vectors, runs;
  struct { long at; int first, count; } run[MAX_PIXELS];  // evenly spaced in the dense operand
} Pixels;

INLINE long lane_step(const ConvParams *params) {
  return LANE_STEP ? LANE_STEP : params->step[2] * params->input.axis[2];
}

INLINE void locate_pixels(const ConvParams *params, Pixels *pixels, long first, int count) {
  Coords pixel = coords_of(first, params->length);
  int pieces = 0, runs = 0;
  pixels->lowest = LONG_MAX;
  pixels->highest = LONG_MIN;
  for (int done = 0, length; done < count; done += length, advance(&pixel, length, params->length)) {
    const int lane = done % LANES;
    length = min(min(count - done, LANES - lane), (int)params->length[2] - pixel.axis[2]);
    int place[3];
    long at = params->input.at + pixel.outer * params->input.image - lane * lane_step(params);
    FOR_EACH_AXIS(a) {
      place[a] = pixel.axis[a] * params->step[a] + params->start[a];
      at += place[a] * params->input.axis[a];
    }
    if (!lane || pixels->piece_at[pieces - 1] != at) {
      FOR_EACH_AXIS(a) pixels->pieces[pieces].place[a - FIRST_AXIS] = FAR_OUTSIDE;
      pixels->piece_at[pieces++] = at;
      pixels->lowest = min(pixels->lowest, at);
      pixels->highest = max(pixels->highest, at);
    }
    const Ints along = LANE_NUMBERS - lane, is_mine = along >= 0 && along < length;
    FOR_EACH_AXIS(a) {
      Ints *held = pixels->pieces[pieces - 1].place + a - FIRST_AXIS;
      const Ints slide = select((Ints)0, along, is_mine) * (a == 2 ? (int)params->step[2] : 0);
      *held = select(*held, place[a] + slide, is_mine);
    }
    pixels->pieces_end[done / LANES] = pieces;

    const long target = dense_at(params, pixel, 0);
    if (runs && target == pixels->run[runs - 1].at + pixels->run[runs - 1].count * params->dense.axis[2]) {
      pixels->run[runs - 1].count += length;
    } else {
      pixels->run[runs].at = target;
      pixels->run[runs].first = done;
      pixels->run[runs++].count = length;
    }
  }
  pixels->vectors = (count + LANES - 1) / LANES;
  pixels->runs = runs;
}

// One channel and tap, ready to be read for any vector of pixels.
typedef struct {
  long at;
  int shift[3];
} Line;

INLINE Line line_of(const ConvParams *params, Coords tap, long first_channel) {
  Line line = {(first_channel + tap.outer) * params->input.channel};
  FOR_EACH_AXIS(a) {
    line.shift[a] = tap.axis[a] * params->dilation[a];
    line.at += line.shift[a] * params->input.axis[a];
  }
  return line;
}

// Kept out of line: it is rare, and would crowd the loops that call it.
static __attribute__((noinline)) void gather_lanes(global const STORAGE(T) *input, long at, long step,
                                                   const int *inside, Value *lanes) {
  for (int lane = 0; lane < LANES; lane++) {
    if (inside[lane]) lanes[lane] = DECODE(T, input[at + lane * step]);
  }
}

// Whether whole vectors of the line at `at` stay within the input.
INLINE bool has_margins(const ConvParams *params, const Pixels *pixels, long at) {
  return LANES > 1 && LANE_STEP && at + pixels->lowest >= params->input.at &&
         at + pixels->highest + LANES * LANE_STEP <= params->input_end;
}

INLINE Ints lanes_inside(const ConvParams *params, const Pixels *pixels, Line line, int piece) {
  Ints inside = -1;
  FOR_EACH_AXIS(a) {
    inside &= AS_UINTS(pixels->pieces[piece].place[a - FIRST_AXIS] + line.shift[a]) < (uint)params->size[a];
  }
  return inside;
}

// `so_far`, with the lanes that are inside read from the input.
INLINE Vector with_lanes(const ConvParams *params, global const STORAGE(T) *input, long at, Ints inside,
                         bool reads_whole, Vector so_far) {
#if LANES > 1
  if (reads_whole) {
    Vector loaded = read_vector(input + at);
    if (LANE_STEP == 2) loaded = (Vector)(loaded.even, read_vector(input + at + LANES).even);
#if T_BYTES == 8
    return select(so_far, loaded, WIDE(convert_long)(inside));
#else
    return select(so_far, loaded, inside);
#endif
  }
#endif
  Value lanes[LANES] ALIGNED;
  STORE_VECTOR(so_far, lanes);
  gather_lanes(input, at, lane_step(params), (const int *)&inside, lanes);
  return LOAD_VECTOR(lanes);
}

INLINE Vector with_piece(const ConvParams *params, global const STORAGE(T) *input, const Pixels *pixels,
                         Line line, bool reads_whole, int piece, Vector so_far) {
  const Ints inside = lanes_inside(params, pixels, line, piece);
  return with_lanes(params, input, line.at + pixels->piece_at[piece], inside, reads_whole, so_far);
}

// Runs the statement for each vector `v` of the line, with its values in `patch`.
#define FOR_EACH_PATCH_VECTOR_(params, input, pixels, line, reads_whole, statement)           \
  for (int v = 0, piece = 0, vectors = (pixels)->vectors; v < vectors; v++) {               \
    Vector patch = with_piece(params, input, pixels, line, reads_whole, piece++, (Vector)0);  \
    _Pragma("nounroll") while (piece < (pixels)->pieces_end[v]) {                           \
      patch = with_piece(params, input, pixels, line, reads_whole, piece++, patch);           \
    }                                                                                       \
    statement;                                                                              \
  }
#define FOR_EACH_PATCH_VECTOR(params, input, pixels, line, statement)        \
  if (has_margins(params, pixels, (line).at)) {                              \
    FOR_EACH_PATCH_VECTOR_(params, input, pixels, line, true, statement)     \
  } else {                                                                 \
    FOR_EACH_PATCH_VECTOR_(params, input, pixels, line, false, statement)    \
  }

INLINE void prefetch_line(global const STORAGE(T) *input, const Pixels *pixels, long at) {
  for (int piece = 0, end = pixels->pieces_end[pixels->vectors - 1]; piece < end; piece++) {
    PREFETCH(input + at + pixels->piece_at[piece]);
    if (LANE_STEP == 2) PREFETCH(input + at + pixels->piece_at[piece] + LANES);
  }
}

// Only results of dtype T come here.
INLINE void prefetch_dense(const ConvParams *params, global const void *memory, const Pixels *pixels, long channel) {
  global const STORAGE(T) *dense = memory;
  for (int r = 0; r < pixels->runs; r++) {
    prefetch_run(dense + pixels->run[r].at + channel * params->dense.channel,
                 pixels->run[r].count * min(params->dense.axis[2], 4L));
  }
}

INLINE void read_dense(const ConvParams *params, global const STORAGE(T) *dense, const Pixels *pixels,
                       long channel, Value *line) {
  for (int r = 0; r < pixels->runs; r++) {
    read_run(line + pixels->run[r].first, dense + pixels->run[r].at + channel * params->dense.channel,
             pixels->run[r].count);
  }
}

// Nothing is fused into this layout, so there are no columns to prepare.
INLINE void write_pixels(const Epilogue *epilogue, global STORAGE(OUT) *to, long step, long channel, const Value *accs, int count) {
  if (step == 1) store_run(epilogue, 0, to, 1, channel, 0, accs, count);
  else _Pragma("unroll 4") for (int i = 0; i < count; i++) store_element(epilogue, to + i * step, channel, 0, accs[i]);
}

INLINE void write_dense(const ConvParams *params, const Epilogue *epilogue, global STORAGE(OUT) *dense, const Pixels *pixels,
                        long channel, const Value *line) {
  for (int r = 0; r < pixels->runs; r++) {
    write_pixels(epilogue, dense + pixels->run[r].at + channel * params->dense.channel, params->dense.axis[2], channel,
                 line + pixels->run[r].first, pixels->run[r].count);
  }
}
#endif
#endif
