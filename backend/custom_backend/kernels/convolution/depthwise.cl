// Correlations whose groups have too few channels for a GEMM. Weights and partial
// gradients are arrays of (channel, k), or of (k, channel) with CHANNELS_LAST.
#include "convolution/correlation.cl"

#define CHANNELS (params.groups * params.outputs)
#define PATCH (params.inputs * params.taps)
#define WEIGHT_AT(channel, k) (CHANNELS_LAST ? (k) * CHANNELS + (channel) : (channel) * PATCH + (k))
#define FIRST_INPUT(channel) (ONE_TO_ONE ? (channel) : (channel) / params.outputs * params.inputs)
#define BLOCK (CPU_SCHEDULE ? 256 : 1)  // channels that a task carries along

// Tasks are blocks of pixels by blocks of channels. Neighbours in memory are neighbouring tasks.
// A GPU has them all again for each weight of a filter, when it sums their gradients.
#define FOR_EACH_BLOCK                                                                       \
  for (long blocks = (CHANNELS + params.tile_rows - 1) / params.tile_rows,                       \
            task = chunk.first + get_global_id(0), split, first, count, low, channels;      \
       split = (CHANNELS_LAST ? task / blocks : task) % params.splits,                           \
       low = (CHANNELS_LAST ? task : task / params.splits) % blocks * params.tile_rows,           \
       first = split * params.split_length, count = min(params.split_length, params.pixels - first),  \
       channels = min(params.tile_rows, CHANNELS - low), task < chunk.end;                   \
       task += get_global_size(0))

#if CPU_SCHEDULE && !CHANNELS_LAST
// A bundle of channels shares the work of finding the padding. A short one repeats its last member.
#define TOGETHER 4
#define FOR_EACH_BUNDLE \
  for (long top = low, members; members = min(low + channels - top, (long)TOGETHER), members > 0; top += TOGETHER)
#define FOR_EACH_MEMBER(c) UNROLL for (int c = 0; c < TOGETHER; c++)
#define MEMBER(c) (top + min((long)(c), members - 1))
#define FOR_EACH_TAP \
  Coords tap = {0};   \
  for (long k = 0; k < PATCH; k++, advance(&tap, 1, params.extent))

#define WITH_MARGINS(has_margins, statement)                                                  \
  for (int v = 0, piece = 0, vectors = pixels.vectors; v < vectors; v++) {                    \
    Vector patch[TOGETHER];                                                                   \
    FOR_EACH_MEMBER(c) patch[c] = 0;                                                          \
    _Pragma("nounroll") do {                                                                  \
      const Ints inside = lanes_inside(&params, &pixels, line, piece);                          \
      const long at = pixels.piece_at[piece];                                                 \
      FOR_EACH_MEMBER(c) patch[c] = with_lanes(&params, input, from[c] + at, inside, has_margins, patch[c]); \
      PREFETCH(input + ahead + at);                                                           \
      if (LANE_STEP == 2) PREFETCH(input + ahead + at + LANES);                               \
    } while (++piece < pixels.pieces_end[v]);                                                 \
    FOR_EACH_MEMBER(c) statement;                                                             \
  }
// Successive taps prefetch for successive members of the next bundle.
#define FOR_EACH_BUNDLE_VECTOR(statement)                                                     \
  const Line line = line_of(&params, tap, FIRST_INPUT(top));                                    \
  const long ahead = line.at + (TOGETHER + k % TOGETHER) * params.input.channel;                \
  long from[TOGETHER];                                                                        \
  FOR_EACH_MEMBER(c) from[c] = line.at + (FIRST_INPUT(MEMBER(c)) - FIRST_INPUT(top)) * params.input.channel; \
  if (has_margins(&params, &pixels, line.at) && has_margins(&params, &pixels, from[TOGETHER - 1])) { \
    WITH_MARGINS(true, statement)                                                             \
  } else {                                                                                    \
    WITH_MARGINS(false, statement)                                                            \
  }
#endif

#define HAS_STRIPS (BUILD_weight_gradient && CPU_SCHEDULE && CHANNELS_LAST && ONE_TO_ONE && LANES > 1)
#if HAS_STRIPS
// A strip of pixels in one row stays in registers, a vector of channels at a time.
#define STRIP 8
#define FOR_EACH_STRIP_VECTOR                                                                  \
  Coords pixel = coords_of(first, params.length);                                                  \
  for (int done = 0, width; width = min(min((int)count - done, STRIP), (int)params.length[2] - pixel.axis[2]), \
       done < count; done += width, advance(&pixel, width, params.length))                       \
    for (long channel = low; channel < low + channels; channel += LANES)
#define FOR_EACH_OF_STRIP(p) UNROLL for (int p = 0; p < STRIP; p++)

// Runs `before`, then `statement` for each pixel p with its `patch`, then `after`, for each tap k.
#define FOR_EACH_STRIP_TAP(before, statement, after)                                           \
  const long apart = params.step[2] * params.input.axis[2];                                        \
  const int step = params.step[2], size = params.size[2];                                          \
  for (int d = 0, k = 0; d < params.extent[0]; d++) for (int h = 0; h < params.extent[1]; h++) {   \
    const long row = row_at(&params, pixel, d, h, channel);                                      \
    if (row < 0) {                                                                             \
      k += params.extent[2];                                                                     \
      continue;                                                                                \
    }                                                                                          \
    for (int w = 0; w < params.extent[2]; w++, k++) {                                            \
      const int left = pixel.axis[2] * step + w * params.dilation[2] + params.start[2];            \
      global const STORAGE(T) *from = input + row + left * params.input.axis[2];                 \
      if (!w) FOR_EACH_OF_STRIP(p) PREFETCH(from + (STRIP + p) * apart);                       \
      if (w == 1 && step > 1) FOR_EACH_OF_STRIP(p) PREFETCH(from + (STRIP + p) * apart);       \
      before;                                                                                  \
      if (width == STRIP && left >= 0 && left + (STRIP - 1) * step < size) {                   \
        FOR_EACH_OF_STRIP(p) { const Vector patch = read_vector(from + p * apart); statement; } \
      } else FOR_EACH_OF_STRIP(p) if (p < width && (uint)(left + p * step) < size) {           \
        const Vector patch = read_vector(from + p * apart);                                    \
        statement;                                                                             \
      }                                                                                        \
      after;                                                                                   \
    }                                                                                          \
  }

// The start of the input row that a pixel's taps (d, h) read, or -1 in the padding.
INLINE long row_at(const ConvParams *params, Coords pixel, int d, int h, long channel) {
  long at = params->input.at + pixel.outer * params->input.image + channel;
  UNROLL for (int a = FIRST_AXIS; a < 2; a++) {
    const int place = pixel.axis[a] * params->step[a] + (a ? h : d) * params->dilation[a] + params->start[a];
    if ((uint)place >= params->size[a]) return -1;
    at += place * params->input.axis[a];
  }
  return at;
}
#endif

#ifdef BUILD_correlate
KERNEL correlate(ConvParams params, global const STORAGE(T) *input, global STORAGE(OUT) *dense,
                 global const STORAGE(T) *weight, LaunchChunk chunk, EPILOGUE_PARAMETERS) {
  const Epilogue epilogue = EPILOGUE_OF(0, 0);
  weight += params.weight_at;
  FOR_EACH_BLOCK {
#if CPU_SCHEDULE && !CHANNELS_LAST
    Pixels pixels;
    Vector acc[TOGETHER][MAX_PIXELS / LANES + 1];
    locate_pixels(&params, &pixels, first, count);
    FOR_EACH_BUNDLE {
      FOR_EACH_MEMBER(c) for (int v = 0; v < pixels.vectors; v++) acc[c][v] = 0;
      FOR_EACH_TAP {
        Value factor[TOGETHER];
        FOR_EACH_MEMBER(c) factor[c] = DECODE(T, weight[WEIGHT_AT(MEMBER(c), k)]);
        FOR_EACH_BUNDLE_VECTOR(acc[c][v] = MULTIPLY_ADD(factor[c], patch[c], acc[c][v]))
        if (k < TOGETHER) prefetch_dense(&params, dense, &pixels, top + k);
      }
      for (int c = 0; c < members; c++) {
        write_dense(&params, &epilogue, dense, &pixels, top + c, (const Value *)acc[c]);
      }
    }
#else
#if CHANNELS_LAST
    Columns columns;
    prepare_columns(&columns, &epilogue, low, channels);
#endif
    const int lanes = CPU_SCHEDULE ? channels : 1;
    Coords pixel = coords_of(first, params.length);
    for (long p = 0; p < count; p++, advance(&pixel, 1, params.length)) {
      Value acc[BLOCK];
      VECTOR_LOOP for (int lane = 0; lane < BLOCK; lane++) acc[lane] = 0;
      Coords tap = {0};
      for (long t = 0; t < params.taps; t++, advance(&tap, 1, params.extent)) {
        const long at = input_at(&params, pixel, tap, 0);
        for (long c = 0; at >= 0 && c < (ONE_TO_ONE ? 1 : params.inputs); c++) {
          const long k = CHANNELS_LAST ? t * params.inputs + c : c * params.taps + t;
          VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
            const long from = at + (FIRST_INPUT(low + lane) + c) * CHANNEL_STRIDE(params.input);
            const Value factor = DECODE(T, weight[WEIGHT_AT(low + lane, k)]);
            acc[lane] = add_scaled(acc[lane], DECODE(T, input[from]), factor);
          }
        }
      }
#if CHANNELS_LAST
      store_run(&epilogue, &columns, dense + dense_at(&params, pixel, low), 1, first + p, low, acc, lanes);
#else
      store_dense(&epilogue, dense + dense_at(&params, pixel, low), low, first + p, acc[0]);
#endif
    }
#endif
  }
}
#endif

#ifdef BUILD_weight_gradient
// Each split of the pixels gives a partial gradient.
KERNEL weight_gradient(ConvParams params, global const STORAGE(T) *input, global const STORAGE(T) *dense,
                       global Value *partials, LaunchChunk chunk, EPILOGUE_PARAMETERS) {
  FOR_EACH_BLOCK {
    global Value *out = partials + split * CHANNELS * PATCH;
#if CPU_SCHEDULE && !CHANNELS_LAST
    Pixels pixels;
    Vector gradient[TOGETHER][MAX_PIXELS / LANES + 1];
    locate_pixels(&params, &pixels, first, count);
    FOR_EACH_BUNDLE {
      for (int c = 0; c < TOGETHER; c++) {
        gradient[c][pixels.vectors - 1] = 0;
        read_dense(&params, dense, &pixels, MEMBER(c), (Value *)gradient[c]);
      }
      FOR_EACH_TAP {
        Vector acc[TOGETHER];
        FOR_EACH_MEMBER(c) acc[c] = 0;
        FOR_EACH_BUNDLE_VECTOR(acc[c] = MULTIPLY_ADD(gradient[c][v], patch[c], acc[c]))
        FOR_EACH_MEMBER(c) out[WEIGHT_AT(MEMBER(c), k)] = sum_of_lanes(acc[c]);
        if (k < TOGETHER) prefetch_dense(&params, dense, &pixels, top + TOGETHER + k);
      }
    }
#else
#if HAS_STRIPS
    if (channels % LANES == 0) {
      for (long k = 0; k < PATCH; k++) for (int c = 0; c < channels; c += LANES) {
        STORE_ANYWHERE((Vector)0, out + WEIGHT_AT(low + c, k));
      }
      FOR_EACH_STRIP_VECTOR {
        global const STORAGE(T) *given = dense + dense_at(&params, pixel, channel);
        Vector gradient[STRIP], sum[2];
        FOR_EACH_OF_STRIP(p) {
          gradient[p] = p < width ? read_vector(given + p * params.dense.axis[2]) : (Vector)0;
          PREFETCH(given + (STRIP + p) * params.dense.axis[2]);
        }
        FOR_EACH_STRIP_TAP(sum[0] = sum[1] = 0, sum[p % 2] = fma(gradient[p], patch, sum[p % 2]), {
          global Value *acc = out + WEIGHT_AT(channel, k);
          STORE_ANYWHERE(LOAD_ANYWHERE(acc) + (sum[0] + sum[1]), acc);
        })
      }
      continue;
    }
#endif
    // A gpu's neighbouring items take neighbouring pixels, unless they take neighbouring channels.
    const bool interleaved = !CPU_SCHEDULE && !CHANNELS_LAST;
    const int lanes = CPU_SCHEDULE ? channels : 1;
    const long first_k = CPU_SCHEDULE ? 0 : task / (blocks * params.splits);
    for (long k = first_k; k < (CPU_SCHEDULE ? PATCH : first_k + 1); k++) {
      const Coords tap = tap_of(&params, k);
      Value acc[BLOCK];
      VECTOR_LOOP for (int lane = 0; lane < BLOCK; lane++) acc[lane] = 0;
      Coords pixel = coords_of(first, params.length);
      for (long p = interleaved ? split : first; p < (interleaved ? params.pixels : first + count);
           p += interleaved ? params.splits : 1, advance(&pixel, 1, params.length)) {
        if (interleaved) pixel = coords_of(p, params.length);
        const long at = input_at(&params, pixel, tap, tap.outer), row = dense_at(&params, pixel, low);
        if (at >= 0) VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
          const long from = at + FIRST_INPUT(low + lane) * CHANNEL_STRIDE(params.input);
          acc[lane] = add_scaled(acc[lane], DECODE(T, input[from]), DECODE(T, dense[row + lane]));
        }
      }
      VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) out[WEIGHT_AT(low + lane, k)] = acc[lane];
    }
#endif
  }
}
#endif
