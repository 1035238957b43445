// Reduces the TERMs of each output with COMBINE, one split at a time: reduce.py combines the splits in
// a further launch. Operand 0 of both walks is `out`. LOAD_INPUTS reads the others, each at its
// INPUT_OFFSET.
//
// With RETRIES_WIDE, a sum that has left float32's range is made again in the WIDE dtype.
#include "core/arithmetic.cl"

#include "core/functions.cl"
#include "core/walk.cl"
#include "reductions/range.cl"

INLINE Value combine(Value a, Value b) { return COMBINE; }

#if T_IS_FLOAT && T_BYTES == 8
INLINE Value softplus_of_negative(Value a) { return log1p(exp(a)); }
#elif T_IS_FLOAT
// log(1 + e^a) for a <= 0, as 2 atanh(s) with s <= 1/3: a call to log1p would not be vectorised.
INLINE Value softplus_of_negative(Value a) {
  const Value power = exp_of(a), s = power / (2 + power);
  const float t = s * s, tail = fma(fma(fma(t, 1.0f / 15, 1.0f / 13), t, 1.0f / 11), t, 1.0f / 9);
  return 2 * s * fma(fma(fma(fma(tail, t, 1.0f / 7), t, 1.0f / 5), t, 1.0f / 3), t, 1.0f);
}
#endif

#define ACCUMULATE(acc)                  \
  {                                       \
    LOAD_INPUTS                           \
    acc = combine(acc, (Value)(TERM)); \
  }
#define STORE(at, reduced)                                            \
  {                                                                  \
    const Value acc = reduced;                                      \
    out[(at) + split * splits.stride] = ENCODE(OUT, CONVERTED_RESULT); \
  }

constant VALUE(REAL) underflow_marker = RETRIES_WIDE ? UNDERFLOW_MARKER : 0;
#if T_IS_COMPLEX
#define NEEDS_RETRY(acc) (IS_OUT_OF_RANGE((acc).x, 0) | IS_OUT_OF_RANGE((acc).y, 0))
#else
#define NEEDS_RETRY(acc) IS_OUT_OF_RANGE(acc, CHECKS_UNDERFLOW)
#endif

#if T_IS_COMPLEX
#define WIDTH 1
typedef Value Vec;
#define LOAD_VEC(at) (*(at))
#define STORE_VEC(vec, at) (*(at) = (vec))
#else
#define WIDTH 16
typedef PASTE(SCALAR, 16) Vec;
#define LOAD_VEC(at) vload16(0, at)
#define STORE_VEC(vec, at) vstore16(vec, 0, at)
#endif

#if TERM_IS_VECTORIZED
INLINE Vec terms_at(global const STORAGE(STORED) *at) {
#if STORED_BYTES < T_BYTES  // bfloat16
  const Vec a = as_float16(convert_uint16(vload16(0, at)) << 16);
#else
  const Vec a = LOAD_VEC(at);
#endif
  return TERM;
}
#endif

typedef struct {
  long count, length, stride;
  long terms;  // for each output
} SplitParams;

#if CPU_SCHEDULE
#define LINE_ALIGNED __attribute__((aligned(CACHE_LINE)))
#else
#define LINE_ALIGNED
#endif

#define SPLIT_BEGIN (split * splits.length)
#define SPLIT_END min((split + 1) * splits.length, splits.terms)

#if RETRIES_WIDE
// One split of the output at that position, by one work-item.
COLD void retry_wide(const Walk *outputs, const Walk *inputs, SplitParams splits, long output_index,
               long split, double p, double q, global STORAGE(OUT) *out PARAMETERS) {
#define INPUT_OFFSET(k) (output.at[k] + run.at[k] + i * inputs->stride[k][0])
  const Run output = element_at(outputs, output_index);
  const double underflow_marker = 0;
  VALUE(WIDE) acc = 0;
  FOR_EACH_RUN_BETWEEN(*inputs, run, SPLIT_BEGIN, SPLIT_END) {
    _Pragma("nounroll") for (long i = 0; i < run.length; i++) {
      LOAD_WIDE_INPUTS
      acc += (VALUE(WIDE))(TERM);
    }
  }
  out[output.at[0] + split * splits.stride] = ENCODE(OUT, CONVERTED_WIDE_RESULT);
#undef INPUT_OFFSET
}
#define RETRY_IF_OUT_OF_RANGE(output_index, acc) \
  if (NEEDS_RETRY(acc)) retry_wide(&outputs, &inputs, splits, output_index, split, given_p, given_q, out ARGUMENTS);
#else
#define RETRY_IF_OUT_OF_RANGE(output_index, acc)
#endif

KERNEL reduce(Walk outputs, Walk inputs, SplitParams splits, VALUE(GIVEN) given_p, VALUE(GIVEN) given_q,
              global STORAGE(OUT) *out PARAMETERS) {
  const VALUE(REAL) p = given_p, q = given_q;
#if ALONG_INPUTS && !CPU_SCHEDULE
  // Neighbouring inputs belong to one output, so a work-group reads them together.
#define INPUT_OFFSET(k) (output.at[k] + input.at[k])
  local Value partial[GROUP];
  const int lid = get_local_id(0);
  for (long task = get_group_id(0); task < outputs.count * splits.count; task += get_num_groups(0)) {
    const Run output = element_at(&outputs, task / splits.count);
    const long split = task % splits.count;
    Value thread_acc = IDENTITY;
    for (long n = SPLIT_BEGIN + lid; n < SPLIT_END; n += GROUP) {
      const Run input = element_at(&inputs, n);
      ACCUMULATE(thread_acc)
    }
    partial[lid] = thread_acc;
    for (int distance = GROUP / 2; distance > 0; distance /= 2) {
      barrier(CLK_LOCAL_MEM_FENCE);
      if (lid < distance) partial[lid] = combine(partial[lid], partial[lid + distance]);
    }
    if (lid == 0) {
      STORE(output.at[0], partial[0])
      RETRY_IF_OUT_OF_RANGE(task / splits.count, partial[0])
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

#elif ALONG_INPUTS
  // The terms of a batch are made in one loop and combined in another, with explicit vectors: Intel's
  // compiler turns an array of accumulators into gathers and scatters.
#define BATCH 256
#define LANES 16
#define INPUT_OFFSET(k) (output.at[k] + AT(inputs, run, k, first + i))
#define AHEAD(k, array)                            \
  for (int line = 0; line < count; line += BLOCK) \
    PREFETCH_AHEAD(run, k, array + output.at[k], first + line, first + line + BLOCK);
  FOR_EACH_TASK(task, outputs.count * splits.count) {
    const long output_index = splits.count == 1 ? task : task / splits.count;
    const long split = task - output_index * splits.count;
    const Run output = element_at(&outputs, output_index);
    Vec accs = IDENTITY;
    Value rest = IDENTITY;
#if SHORT_RUNS
    // A batch gathers the terms of several runs.
    for (Run run = run_between(&inputs, SPLIT_BEGIN, SPLIT_END); run.length > 0;) {
      Value terms[BATCH + WIDTH] LINE_ALIGNED;
      int count = 0;
      for (const long first = 0; run.length > 0 && count + run.length <= BATCH; count += run.length, advance(&inputs, &run)) {
        ONE_VECTOR_LOOP for (long i = 0; i < LANES; i++) {
          if (i < run.length) {
            LOAD_INPUTS
            terms[count + i] = (Value)(TERM);
          }
        }
      }
      Vec batch = IDENTITY;
      STORE_VEC(batch, terms + count);
      for (int i = 0; i < count; i += WIDTH) batch = COMBINE_VECS(batch, LOAD_VEC(terms + i));
      accs = COMBINE_VECS(accs, batch);
    }
#else
    FOR_EACH_RUN_BETWEEN(inputs, run, SPLIT_BEGIN, SPLIT_END) {
      for (long first = 0; first < run.length; first += BATCH) {
        const int count = min(run.length - first, (long)BATCH);
        Vec batch = IDENTITY;
#if TERM_IS_VECTORIZED && STEP_CLASS(1) == 1
        global const STORAGE(STORED) *stored = a_in + output.at[1] + run.at[1] + first;
        int i = 0;
        for (; i + 4 * WIDTH <= count; i += 4 * WIDTH) {
          prefetch_row(stored + i + 16 * BLOCK, 4 * WIDTH * sizeof *stored);
          Vec a = terms_at(stored + i), b = terms_at(stored + i + WIDTH);
          Vec c = terms_at(stored + i + 2 * WIDTH), d = terms_at(stored + i + 3 * WIDTH);
          a = COMBINE_VECS(a, b), c = COMBINE_VECS(c, d), a = COMBINE_VECS(a, c);
          batch = COMBINE_VECS(batch, a);
        }
        for (; i + WIDTH <= count; i += WIDTH) {
          const Vec vec = terms_at(stored + i);
          batch = COMBINE_VECS(batch, vec);
        }
        for (; i < count; i++) {
          const Value a = DECODE(STORED, stored[i]);
          rest = combine(rest, TERM);
        }
#else
        Value terms[BATCH + WIDTH] LINE_ALIGNED;
        PREFETCH_INPUTS
        VECTOR_LOOP for (long i = 0; i < count; i++) {
          LOAD_INPUTS
          terms[i] = (Value)(TERM);
        }
        STORE_VEC(batch, terms + count);
        for (int i = 0; i < count; i += WIDTH) batch = COMBINE_VECS(batch, LOAD_VEC(terms + i));
#endif
        accs = COMBINE_VECS(accs, batch);
      }
    }
#endif
#if WIDTH > 1
    accs.lo = COMBINE_VECS(accs.lo, accs.hi);
    accs.s0123 = COMBINE_VECS(accs.s0123, accs.s4567);
    accs.s01 = COMBINE_VECS(accs.s01, accs.s23);
    const Value whole = combine(combine(accs.s0, accs.s1), rest);
#else
    const Value whole = accs;
#endif
    STORE(output.at[0], whole)
    RETRY_IF_OUT_OF_RANGE(output_index, whole)
  }

#else
  // Neighbouring inputs belong to neighbouring outputs, which are carried along together.
#define LANES (CPU_SCHEDULE ? 256 : 1)
#define ROWS 4
#define INPUT_OFFSET(k) (run.at[k] + i * inputs.stride[k][0] + AT(outputs, output, k, lane))
#define AHEAD(k, array)   \
  if (STEP_CLASS(k) == 1) \
    prefetch_row(array + run.at[k] + (i + 8) * inputs.stride[k][0] + output.at[k], lanes * sizeof *array);
  const long blocks = (outputs.count + LANES - 1) / LANES;
  FOR_EACH_TASK(task, blocks * splits.count) {
    const long split = task / blocks, first = task % blocks * LANES;
    FOR_EACH_RUN_BETWEEN(outputs, output, first, first + LANES) {
      const int lanes = CPU_SCHEDULE ? output.length : 1;
      Value accs[LANES] LINE_ALIGNED;
      for (int lane = 0; lane < lanes; lane++) accs[lane] = IDENTITY;
      FOR_EACH_RUN_BETWEEN(inputs, run, SPLIT_BEGIN, SPLIT_END) {
        long row = 0;
#if NATIVE_CPU
        // Several rows at once save loads and stores of the accumulators, and keep more reads in flight.
        for (; row + ROWS <= run.length; row += ROWS) {
          UNROLL for (long i = row; i < row + ROWS; i++) { PREFETCH_INPUTS }
          VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
            Value acc = accs[lane];
            UNROLL for (int ahead = 0; ahead < ROWS; ahead++) {
              const long i = row + ahead;
              ACCUMULATE(acc)
            }
            accs[lane] = acc;
          }
        }
#endif
        for (long i = row; i < run.length; i++) {
          PREFETCH_INPUTS
          VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) ACCUMULATE(accs[lane])
        }
      }
      VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) STORE(AT(outputs, output, 0, lane), accs[lane])
#if RETRIES_WIDE
      int any_needs_retry = 0;
      VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) any_needs_retry |= NEEDS_RETRY(accs[lane]);
      const long output_index = min(first + LANES, outputs.count) - output.left;
      if (any_needs_retry) for (int lane = 0; lane < lanes; lane++) RETRY_IF_OUT_OF_RANGE(output_index + lane, accs[lane])
#endif
    }
  }
#endif
}
