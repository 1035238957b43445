// The largest element of each window, and its position in the plane. The first of equals wins, and
// the last NaN. The walk's operands are below; the coordinates run depth, height, width.
#include "core/types.cl"
#include "core/walk.cl"

enum { OUT_AT, INDEX_AT, PLANE_AT, SAMPLE_AT, COORDINATE };

typedef VALUE(T) Value;
typedef struct { long size, stride, length, extent, step, padding, dilation; } Axis;
typedef struct { Axis axis[3]; } Axes;
typedef struct { long begin, end; } Span;

INLINE long first_inside(long place, long dilation) {
  return place >= 0 ? place : dilation == 1 ? 0 : dilation - 1 - (-place - 1) % dilation;
}

#if FRACTIONAL
#if T_BYTES == 8
#define real_of float64_from_int64
#define truncated int64_from_float64
#else
#define real_of float32_from_int64
#define truncated int64_from_float32
#endif
INLINE long whole_part(Value a) { return fabs(a) < 0x1p31f ? (int)a : fabs(a) < 0x1p61f ? truncated(a) : a > 0 ? 1L << 61 : 0; }
#endif

INLINE Span window(Axis axis, long place, Value sample) {
  Span span;
#if ADAPTIVE
  span.begin = place * axis.size / axis.length;
  span.end = ((place + 1) * axis.size + axis.length - 1) / axis.length;
#elif FRACTIONAL
  // The CPU rounds every step to T.
#define ROUNDED(value) DECODE(T, ENCODE(T, value))
  const long spare = axis.size - axis.extent;
  const Value pace = ROUNDED(ROUNDED(real_of(spare)) / ROUNDED(real_of(max(axis.length - 1, 1L))));
  const long reached = whole_part(ROUNDED(ROUNDED(ROUNDED(real_of(place)) + sample) * pace));
  const long start = reached - whole_part(ROUNDED(sample * pace));
  span.begin = place == axis.length - 1 ? spare : min(max(start, 0L), spare);
  span.end = span.begin + axis.extent;
#else
  span.begin = place * axis.step - axis.padding;
  span.end = min(span.begin + (axis.extent - 1) * axis.dilation + 1, axis.size);
  span.begin = first_inside(span.begin, axis.dilation);
#endif
  return span;
}

INLINE bool beats(Value value, Value best) { return (value > best) | (value != value); }

KERNEL max_pool(Walk walk, global STORAGE(T) *out, global long *indices,
                global const STORAGE(T) *input, global const STORAGE(T) *samples, Axes axes,
                Value lowest) {
  const Axis depth = axes.axis[0], height = axes.axis[1], width = axes.axis[2];
  FOR_EACH_RUN(walk, run) {
#if LANE_STEP
    // Neighbouring outputs share their rows, and lie a fixed distance apart in them.
    const Span planes = window(depth, run.at[COORDINATE], 0);
    const Span rows = window(height, run.at[COORDINATE + 1], 0);
    const long slide = STEP_CLASS(COORDINATE + 2) ? width.step : 0;
    const long apart = LANE_STEP < 3 ? LANE_STEP : STEP(walk, PLANE_AT) + slide * width.stride;
    FOR_EACH_BLOCK(run, first, last) {
      const int lanes = last - first;
      const long left = AT(walk, run, COORDINATE + 2, first) * width.step - width.padding;
      Value best[BLOCK], values[BLOCK];
      int where[BLOCK];  // less the lane's own slide
      const int corner = (planes.begin * height.size + rows.begin) * width.size + left;
      VECTOR_LOOP for (int lane = 0; lane < BLOCK; lane++) {
        best[lane] = values[lane] = lowest;
        where[lane] = corner;
      }
      for (int lane = 0; lane < lanes && left + lane * slide < 0; lane++) {
        where[lane] += first_inside(left + lane * slide, width.dilation) - (left + lane * slide);
      }
      for (long d = planes.begin; d < planes.end; d += depth.dilation) {
        for (long h = rows.begin; h < rows.end; h += height.dilation) {
          for (long w = left; w < left + width.extent * width.dilation; w += width.dilation) {
            int low = 0, high = lanes;
            while (low < high && w + low * slide < 0) low++;
            while (low < high && w + (high - 1) * slide >= width.size) high--;
            const long at = AT(walk, run, PLANE_AT, first) + d * depth.stride + h * height.stride +
                            w * width.stride;
            const int here = (d * height.size + h) * width.size + w;
#if LANE_STEP == 1
            VECTOR_LOOP for (long lane = low; lane < high; lane++) {
              const Value value = DECODE(T, input[at + lane]);
              const bool wins = beats(value, best[lane]);
#else
            // Comparing apart from loading keeps a strided load's scalar tail free of branches.
            VECTOR_LOOP for (long lane = low; lane < high; lane++) {
              values[lane] = DECODE(T, input[at + lane * apart]);
            }
            VECTOR_LOOP for (int lane = 0; lane < ((lanes + 15) & -16); lane++) {
              const Value value = values[lane];
              const bool wins = (lane >= low) & (lane < high) & beats(value, best[lane]);
#endif
              best[lane] = wins ? value : best[lane];
              where[lane] = wins ? here : where[lane];
            }
          }
        }
      }
      VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
        out[AT(walk, run, OUT_AT, first + lane)] = ENCODE(T, best[lane]);
        indices[AT(walk, run, INDEX_AT, first + lane)] = where[lane] + lane * (int)slide;
      }
    }
#else
#if ACROSS_PLANES
    // Neighbouring outputs have one window, in planes that lie side by side. The last vector may overlap the one before.
    if (run.length >= 16) {
      const Span planes = window(depth, run.at[COORDINATE], 0), rows = window(height, run.at[COORDINATE + 1], 0);
      const Span columns = window(width, run.at[COORDINATE + 2], 0);
      for (long done = 0; done < run.length; done += 16) {
        const long first = min(done, run.length - 16);
        float16 best = lowest;
        int16 where = (planes.begin * height.size + rows.begin) * width.size + columns.begin;
        for (long d = planes.begin; d < planes.end; d += depth.dilation) {
          for (long h = rows.begin; h < rows.end; h += height.dilation) {
            global const STORAGE(T) *row = input + run.at[PLANE_AT] + first + d * depth.stride + h * height.stride;
            OUTER_LOOP for (long w = columns.begin; w < columns.end; w += width.dilation) {
              float lanes[16];
              LANE_LOOP for (int lane = 0; lane < 16; lane++) lanes[lane] = DECODE(T, row[w * width.stride + lane]);
              const float16 values = vload16(0, lanes);
              const int16 wins = (values > best) | (values != values);
              best = wins ? values : best;
              where = wins ? (int16)((d * height.size + h) * width.size + w) : where;
            }
          }
        }
        float maxima[16];
        vstore16(best, 0, maxima);
        LANE_LOOP for (int lane = 0; lane < 16; lane++) out[run.at[OUT_AT] + first + lane] = ENCODE(T, maxima[lane]);
        vstore16(convert_long16(where), 0, indices + run.at[INDEX_AT] + first);
      }
      continue;
    }
#endif
    for (long i = 0; i < run.length; i++) {
#define SAMPLE(a) DECODE(T, samples[AT(walk, run, SAMPLE_AT, i) + (SAMPLES == 2 ? 2 - a : a)])
#define WINDOW(a) \
  window(axes.axis[a], AT(walk, run, COORDINATE + a, i), FRACTIONAL && a >= 3 - SAMPLES ? SAMPLE(a) : 0)
      // Not an array: on Mesa 25's llvmpipe, work-items then got each other's spans.
      const Span planes = WINDOW(0), rows = WINDOW(1), columns = WINDOW(2);
      Value best = lowest;
      long where = (planes.begin * height.size + rows.begin) * width.size + columns.begin;
      for (long d = planes.begin; d < planes.end; d += depth.dilation) {
        for (long h = rows.begin; h < rows.end; h += height.dilation) {
          const long row = AT(walk, run, PLANE_AT, i) + d * depth.stride + h * height.stride;
          for (long w = columns.begin; w < columns.end; w += width.dilation) {
            const Value value = DECODE(T, input[row + w * width.stride]);
            const bool wins = beats(value, best);
            best = wins ? value : best;
            where = wins ? (d * height.size + h) * width.size + w : where;
          }
        }
      }
      out[AT(walk, run, OUT_AT, i)] = ENCODE(T, best);
      indices[AT(walk, run, INDEX_AT, i)] = where;
    }
#endif
  }
}
