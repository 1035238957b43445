// Pools regions of interest into bins, as torchvision's roi_align and roi_pool do. A task takes LANES channels.
// A gradient needs no atomics: its task owns those channels of some rows, and goes through the regions in order.
#include "core/arithmetic.cl"
#include "core/status.cl"

typedef struct {
  long offset, image, channel, row, column;  // the map's start and strides
  long images, channels, height, width;
  long first_roi, rois, bins_down, bins_across;
  long sampling_ratio, is_aligned;
  long first, end;  // the regions that a gradient's launch takes
  long band;        // the rows that its task owns
} RoiParams;

// `rois` and the pooled arrays are contiguous. `owners` has each region's checked image.
#define ROI_PARAMETERS                                                                            \
  RoiParams params, Value scale, global Value *map, global const Value *rois, global const long *owners, \
      global const Status *status

#define BLOCKS ((params.channels + LANES - 1) / LANES)
#define BINS (params.bins_down * params.bins_across)
#if LANES == 1
#define FOR_EACH_LANE for (int lane = 0; lane < 1; lane++)
#else
#define FOR_EACH_LANE LANE_LOOP for (int lane = 0; lane < lanes; lane++)
#endif
#define TAKE_CHANNELS(task, image_number)                                 \
  const long channel = task % BLOCKS * LANES;                             \
  const int lanes = min(params.channels - channel, (long)LANES);          \
  global Value *planes = map + params.offset + (image_number) * params.image + channel * params.channel
#define PIXEL(y, x) planes[(y) * params.row + (x) * params.column + lane * (IS_CHANNELS_LAST ? 1 : params.channel)]
#define CORNER(roi, n) (rois[params.first_roi + 5 * (roi) + 1 + (n)] * scale)

#if defined(BUILD_roi_align) || defined(BUILD_roi_align_backward)
// A region along one dimension of the map.
typedef struct {
  Value start, bin_size;
  long samples;  // in each bin
} Span;

INLINE Span span_of(const RoiParams *params, Value low, Value high, long bins) {
  const Value shift = params->is_aligned ? 0.5f : 0, start = low - shift, length = high - shift - start;
  const Value bin_size = divide(!params->is_aligned && length < 1 ? 1 : length, bins);
  return (Span){start, bin_size, params->sampling_ratio > 0 ? params->sampling_ratio : convert_int_sat(ceil(bin_size))};
}

// The samples of a bin that can lie on the map. Unless their count is given, they are over half a pixel apart.
INLINE long2 samples_of(const RoiParams *params, Span span, long bin, long size) {
  const long most = 2 * size + 8;
  if (params->sampling_ratio > 0 || span.samples <= most) return (long2)(0, span.samples);
  const Value before = (-1 - (span.start + bin * span.bin_size)) / (span.bin_size / span.samples);
  const long first = max(convert_int_sat(before) - 2L, 0L);
  return (long2)(first, min(first + most, span.samples));
}

// The two pixels around a sample, and their weights.
typedef struct {
  long low, high;
  Value of_low, of_high;
} Taps;

INLINE bool find_taps(Taps *taps, Span span, long bin, long sample, long size) {
  const Value at = span.start + bin * span.bin_size + divide((sample + 0.5f) * span.bin_size, span.samples);
  if (!(at >= -1 && at <= size && size)) return false;
  const Value inside = at < 0 ? 0 : at > size - 1 ? size - 1 : at;
  const long low = min((long)inside, size - 1);
  *taps = (Taps){low, min(low + 1, size - 1), 1 - (inside - low), inside - low};
  return true;
}

#define TAKE_SPANS(roi)                                                                     \
  const Span down = span_of(&params, CORNER(roi, 1), CORNER(roi, 3), params.bins_down);     \
  const Span across = span_of(&params, CORNER(roi, 0), CORNER(roi, 2), params.bins_across); \
  const Value count = max(down.samples * across.samples, 1L);                               \
  Taps y, x
#define FOR_EACH_SAMPLE(taps, span, bin, size)                                                              \
  OUTER_LOOP for (long2 range = samples_of(&params, span, bin, size); range.s0 < range.s1; range.s0++) \
    if (find_taps(&taps, span, bin, range.s0, size))
#endif

#ifdef BUILD_roi_align
KERNEL roi_align(ROI_PARAMETERS, global Value *pooled) {
  const bool failed = status->raised;
  FOR_EACH_TASK(task, params.rois * BLOCKS) {
    const long roi = task / BLOCKS;
    TAKE_CHANNELS(task, failed ? 0 : owners[roi]);
    TAKE_SPANS(roi);
    global Value *bin = pooled + (roi * params.channels + channel) * BINS;
    for (long i = 0; i < params.bins_down; i++) for (long j = 0; j < params.bins_across; j++, bin++) {
      Value sum[LANES];
      FOR_EACH_LANE sum[lane] = 0;
      FOR_EACH_SAMPLE(y, down, i, failed ? 0 : params.height) {
        FOR_EACH_SAMPLE(x, across, j, params.width) {
          const Value a = y.of_low * x.of_low, b = y.of_low * x.of_high, c = y.of_high * x.of_low, d = y.of_high * x.of_high;
          FOR_EACH_LANE {
            sum[lane] += a * PIXEL(y.low, x.low) + b * PIXEL(y.low, x.high) + c * PIXEL(y.high, x.low) + d * PIXEL(y.high, x.high);
          }
        }
      }
      FOR_EACH_LANE bin[lane * BINS] = divide(sum[lane], count);
    }
  }
}
#endif

#ifdef BUILD_roi_align_backward
// `map` starts as zeros, and `grad` is channels-last.
KERNEL roi_align_backward(ROI_PARAMETERS, global const Value *grad, long first_grad) {
  if (status->raised) return;
  const long bands = (params.height + params.band - 1) / params.band;
  FOR_EACH_TASK(task, params.images * bands * BLOCKS) {
    const long image = task / BLOCKS / bands, top = task / BLOCKS % bands * params.band, bottom = top + params.band;
    TAKE_CHANNELS(task, image);
    for (long roi = params.first; roi < params.end; roi++) {
      if (owners[roi] != image) continue;
      TAKE_SPANS(roi);
      const Value share = 1 / count;
      for (long i = 0; i < params.bins_down; i++) FOR_EACH_SAMPLE(y, down, i, params.height) {
        if (y.high < top || y.low >= bottom) continue;
        for (long j = 0; j < params.bins_across; j++) FOR_EACH_SAMPLE(x, across, j, params.width) {
          global const Value *bin = grad + first_grad + (roi * BINS + i * params.bins_across + j) * params.channels + channel;
#define ADD_TO_ROW(row, weight)                                                                   \
  if (row >= top && row < bottom) {                                                               \
    const Value of_low = weight * x.of_low * share, of_high = weight * x.of_high * share;         \
    FOR_EACH_LANE {                                                                               \
      const Value term = bin[lane];                                                               \
      PIXEL(row, x.low) += term * of_low;                                                         \
      PIXEL(row, x.high) += term * of_high;                                                       \
    }                                                                                             \
  }
          ADD_TO_ROW(y.low, y.of_low)
          ADD_TO_ROW(y.high, y.of_high)
        }
      }
    }
  }
}
#endif

#ifdef BUILD_roi_pool
// A bin's pixels along one dimension.
INLINE long2 pixels_of(Value low, Value high, long bin, long bins, long size) {
  const long start = convert_int_sat(round(low));
  const Value bin_size = divide(max(convert_int_sat(round(high)) - start + 1, 1L), bins);
  const long first = start + (long)floor(bin * bin_size), end = start + (long)ceil((bin + 1) * bin_size);
  return (long2)(clamp(first, 0L, size), clamp(end, 0L, size));
}

KERNEL roi_pool(ROI_PARAMETERS, global Value *pooled, global int *winners) {
  const bool failed = status->raised;
  FOR_EACH_TASK(task, params.rois * BLOCKS) {
    const long roi = task / BLOCKS;
    TAKE_CHANNELS(task, failed ? 0 : owners[roi]);
    long bin = (roi * params.channels + channel) * BINS;
    for (long i = 0; i < params.bins_down; i++) {
      const long2 rows = pixels_of(CORNER(roi, 1), CORNER(roi, 3), i, params.bins_down, failed ? 0 : params.height);
      for (long j = 0; j < params.bins_across; j++, bin++) {
        const long2 columns = pixels_of(CORNER(roi, 0), CORNER(roi, 2), j, params.bins_across, params.width);
        const Value least = rows.s0 < rows.s1 && columns.s0 < columns.s1 ? -FLT_MAX : 0;
        Value best[LANES];
        int winner[LANES];
        FOR_EACH_LANE best[lane] = least, winner[lane] = -1;
        for (long y = rows.s0; y < rows.s1; y++) OUTER_LOOP for (long x = columns.s0; x < columns.s1; x++) {
          const int place = y * params.width + x;
          FOR_EACH_LANE {
            const Value value = PIXEL(y, x), held = best[lane];
            winner[lane] = value > held ? place : winner[lane];
            best[lane] = value > held ? value : held;
          }
        }
        FOR_EACH_LANE pooled[bin + lane * BINS] = best[lane], winners[bin + lane * BINS] = winner[lane];
      }
    }
  }
}
#endif

#ifdef BUILD_roi_pool_backward
// A task is one plane of a contiguous `map`, which starts as zeros. The winners have been checked.
KERNEL roi_pool_backward(ROI_PARAMETERS, global const Value *grad, long first_grad, global const int *winners, long first_winner) {
  if (status->raised) return;
  FOR_EACH_TASK(task, params.images * params.channels) {
    const long image = task / params.channels, channel = task % params.channels;
    global Value *plane = map + params.offset + task * params.height * params.width;
    for (long roi = params.first; roi < params.end; roi++) {
      if (owners[roi] != image) continue;
      for (long bin = (roi * params.channels + channel) * BINS, end = bin + BINS; bin < end; bin++) {
        const int winner = winners[first_winner + bin];
        if (winner >= 0) plane[winner] += grad[first_grad + bin];
      }
    }
  }
}
#endif
