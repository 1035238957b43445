// Outputs that are made from inputs by the tables of taps.py. A walk's operands may be coordinates:
// one with stride 1 along an axis, and 0 along the others, counts positions on that axis.
#include "core/arithmetic.cl"
#include "core/vector_loads.cl"
#include "core/walk.cl"

#define WEIGHED(value, weight) (WEIGHTS_DIVIDE ? (value) / (weight) : (weight) * (value))

#ifdef BUILD_resample
typedef VALUE(WEIGHT) Weight;

#if WEIGHTS_DIVIDE
#define ADD_TAP(acc, weight, at) ((acc) + DECODE(INPUT, input[at]) / (weight))
#elif T_IS_FLOAT || T_IS_COMPLEX || FIXED_POINT
#define ADD_TAP(acc, weight, at) ((acc) + (weight) * DECODE(INPUT, input[at]))
#else
#define ADD_TAP(acc, weight, at) add(acc, DECODE(INPUT, input[at]))
#endif

INLINE STORAGE(OUT) finished(Value acc, Weight divisor) {
#if FIXED_POINT
  const int rounded = (acc + (1 << divisor >> 1)) >> divisor;
  return rounded < 0 ? 0 : rounded > 255 ? 255 : rounded;
#elif T_IS_FLOAT || T_IS_COMPLEX
  return ENCODE(OUT, acc / divisor);
#else
  return acc;
#endif
}

// One axis. The walk's operands are out, input less that axis, and the output's coordinate on it.
KERNEL resample(Walk walk, global STORAGE(OUT) *out, global const STORAGE(INPUT) *input,
                global const long *sources, global const Weight *weights, long taps, long length,
                long stride) {
  global const long *begin = sources + taps, *end = begin + length;
  global const Weight *divisors = weights + taps;
  FOR_EACH_RUN(walk, run) {
#if STEP_CLASS(2) == 0
    const long place = run.at[2];
#if NATIVE_CPU && T_IS_FLOAT && T_BYTES == 4 && STEP_CLASS(0) == 1 && STEP_CLASS(1) == 1
    // Explicit vectors stay in registers from tap to tap. The last ones may overlap those before.
#define RESAMPLE_VECTORS(count)                                                                     \
    for (long done = 0; done < run.length; done += 16 * count) {                                    \
      const long first = min(done, run.length - 16 * count);                                        \
      float16 acc[count] = {0};                                                                     \
      OUTER_LOOP for (long tap = begin[place], stop = end[place]; tap < stop; tap++) {              \
        global const STORAGE(INPUT) *row = input + run.at[1] + sources[tap] * stride + first;       \
        UNROLL for (int v = 0; v < count; v++) acc[v] += WEIGHED(PASTE(INPUT, _load)(row + 16 * v), weights[tap]); \
      }                                                                                             \
      if (divisors[place] != 1) UNROLL for (int v = 0; v < count; v++) acc[v] /= divisors[place];   \
      UNROLL for (int v = 0; v < count; v++) PASTE(OUT, _store)(out + run.at[0] + first + 16 * v, acc[v]); \
    }
    if (run.length >= 16) {
      if (run.length == 48 || run.length >= 96) RESAMPLE_VECTORS(3) else RESAMPLE_VECTORS(1)
      continue;
    }
#endif
    FOR_EACH_BLOCK(run, first, last) {
      const int lanes = last - first;
      Value acc[BLOCK];
      VECTOR_LOOP for (int lane = 0; lane < BLOCK; lane++) acc[lane] = 0;
      for (long tap = begin[place]; tap < end[place]; tap++) {
        const long row = sources[tap] * stride;
        const Weight weight = weights[tap];
        VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
          acc[lane] = ADD_TAP(acc[lane], weight, row + AT(walk, run, 1, first + lane));
        }
      }
      const Weight divisor = divisors[place];
      VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
        out[AT(walk, run, 0, first + lane)] = finished(acc[lane], divisor);
      }
    }
#else
    for (long i = 0; i < run.length; i++) {
      const long place = AT(walk, run, 2, i), row = AT(walk, run, 1, i), stop = end[place];
      Value acc = 0;
      _Pragma("nounroll") for (long tap = begin[place]; tap < stop; tap++) {
        acc = ADD_TAP(acc, weights[tap], row + sources[tap] * stride);
      }
      out[AT(walk, run, 0, i)] = finished(acc, divisors[place]);
    }
#endif
  }
}
#endif

#ifdef BUILD_resample_pair
typedef Value Weight;
typedef struct {
  long taps, length, stride;
} Along;

typedef struct {
  global const long *sources, *begin, *end;
  global const Weight *weights, *divisors;
  long stride;
} Table;

INLINE Table table_of(global const long *sources, global const Weight *weights, Along along) {
  global const long *begin = sources + along.taps;
  return (Table){sources, begin, begin + along.length, weights, weights + along.taps, along.stride};
}

// With HAS_LANES, sixteen neighbours in float32 share their taps.
#if HAS_LANES
typedef float16 Outputs;
#define LOAD(at) vload16(0, input + (at))
#define STORE(value, at) vstore16(value, 0, out + (at))
#else
typedef Value Outputs;
#define LOAD(at) DECODE(INPUT, input[at])
#define STORE(value, at) out[at] = ENCODE(OUT, value)
#endif

// Two axes of floats, rounded as two launches of `resample` would. Operands 2 and 3 are their coordinates.
KERNEL resample_pair(Walk walk, global STORAGE(OUT) *out, global const STORAGE(INPUT) *input,
                     global const long *inner_sources, global const Weight *inner_weights, Along inner_axis,
                     global const long *outer_sources, global const Weight *outer_weights, Along outer_axis) {
  const Table inner = table_of(inner_sources, inner_weights, inner_axis);
  const Table outer = table_of(outer_sources, outer_weights, outer_axis);
  FOR_EACH_RUN(walk, run) for (long i = 0; i < run.length; i += HAS_LANES ? 16 : 1) {
    const long near = AT(walk, run, 2, i), far = AT(walk, run, 3, i);
    Outputs acc = 0;
    _Pragma("nounroll") for (long step = outer.begin[far]; step < outer.end[far]; step++) {
      const long row = AT(walk, run, 1, i) + outer.sources[step] * outer.stride;
      Outputs part = 0;
      _Pragma("nounroll") for (long tap = inner.begin[near]; tap < inner.end[near]; tap++) {
        part += WEIGHED(LOAD(row + inner.sources[tap] * inner.stride), inner.weights[tap]);
      }
      acc += WEIGHED(part / inner.divisors[near], outer.weights[step]);
    }
    STORE(acc / outer.divisors[far], AT(walk, run, 0, i));
  }
}
#endif

#ifdef BUILD_pick
// Three axes of one tap each. The walk's operands are out, input less those axes, and coordinates.
KERNEL pick(Walk walk, global STORAGE(T) *out, global const STORAGE(T) *input,
            global const long *planes, global const long *rows, global const long *columns,
            long plane_stride, long row_stride, long column_stride) {
  FOR_EACH_RUN(walk, run) {
#if STEP_CLASS(1) == 1
    VECTOR_LOOP
#else
    UNROLLED_LOOP
#endif
    for (long i = 0; i < run.length; i++) {
      out[AT(walk, run, 0, i)] =
          input[AT(walk, run, 1, i) + planes[AT(walk, run, 2, i)] * plane_stride +
                rows[AT(walk, run, 3, i)] * row_stride + columns[AT(walk, run, 4, i)] * column_stride];
    }
  }
}
#endif
