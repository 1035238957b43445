// Joins the TERMs of each output with COMBINE, one part of them at a time: reduce.py joins the
// parts in a further launch. Operand 0 of both walks is `out`. LOAD_INPUTS reads the others, each
// at its PLACE.
//
// With REDOES, a sum that has left float32's range is made again in the WIDE dtype.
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

#define JOIN_INTO(total)                  \
  {                                       \
    LOAD_INPUTS                           \
    total = combine(total, (Value)(TERM)); \
  }
#define STORE(at, joined)                                            \
  {                                                                  \
    const Value total = joined;                                      \
    out[(at) + part * parts.stride] = ENCODE(OUT, CONVERTED_RESULT); \
  }

constant VALUE(REAL) least = REDOES ? LEAST : 0;
#if T_IS_COMPLEX
#define IS_LOST(total) (HAS_LEFT_RANGE((total).x, 0) | HAS_LEFT_RANGE((total).y, 0))
#else
#define IS_LOST(total) HAS_LEFT_RANGE(total, MINDS_UNDERFLOW)
#endif

#if T_IS_COMPLEX
#define WIDTH 1
typedef Value Pack;
#define LOAD_PACK(at) (*(at))
#define STORE_PACK(pack, at) (*(at) = (pack))
#else
#define WIDTH 16
typedef PASTE(SCALAR, 16) Pack;
#define LOAD_PACK(at) vload16(0, at)
#define STORE_PACK(pack, at) vstore16(pack, 0, at)
#endif

#if TERM_TAKES_PACKS
INLINE Pack terms_at(global const Value *at) {
  const Pack a = LOAD_PACK(at);
  return TERM;
}
#endif

typedef struct {
  long count, length, stride;
  long terms;  // for each output
} Parts;

#if CPU_SCHEDULE
#define LINE_ALIGNED __attribute__((aligned(CACHE_LINE)))
#else
#define LINE_ALIGNED
#endif

#define PART_BEGIN (part * parts.length)
#define PART_END min((part + 1) * parts.length, parts.terms)

#if REDOES
// One part of the output at that position, by one work-item.
COLD void redo(const Walk *outputs, const Walk *inputs, Parts parts, long number,
               long part, double p, double q, global STORAGE(OUT) *out PARAMETERS) {
#define PLACE(k) (output.at[k] + run.at[k] + i * inputs->stride[k][0])
  const Run output = element_at(outputs, number);
  const double least = 0;
  VALUE(WIDE) total = 0;
  FOR_EACH_RUN_BETWEEN(*inputs, run, PART_BEGIN, PART_END) {
    _Pragma("nounroll") for (long i = 0; i < run.length; i++) {
      LOAD_WIDE_INPUTS
      total += (VALUE(WIDE))(TERM);
    }
  }
  out[output.at[0] + part * parts.stride] = ENCODE(OUT, CONVERTED_WIDE_RESULT);
#undef PLACE
}
#define REDO_IF_LOST(number, total) \
  if (IS_LOST(total)) redo(&outputs, &inputs, parts, number, part, given_p, given_q, out ARGUMENTS);
#else
#define REDO_IF_LOST(number, total)
#endif

KERNEL reduce(Walk outputs, Walk inputs, Parts parts, VALUE(GIVEN) given_p, VALUE(GIVEN) given_q,
              global STORAGE(OUT) *out PARAMETERS) {
  const VALUE(REAL) p = given_p, q = given_q;
#if ALONG_INPUTS && !CPU_SCHEDULE
  // Neighbouring inputs belong to one output, so a work-group reads them together.
#define PLACE(k) (output.at[k] + input.at[k])
  local Value partial[GROUP];
  const int me = get_local_id(0);
  for (long task = get_group_id(0); task < outputs.count * parts.count; task += get_num_groups(0)) {
    const Run output = element_at(&outputs, task / parts.count);
    const long part = task % parts.count;
    Value mine = IDENTITY;
    for (long n = PART_BEGIN + me; n < PART_END; n += GROUP) {
      const Run input = element_at(&inputs, n);
      JOIN_INTO(mine)
    }
    partial[me] = mine;
    for (int reach = GROUP / 2; reach > 0; reach /= 2) {
      barrier(CLK_LOCAL_MEM_FENCE);
      if (me < reach) partial[me] = combine(partial[me], partial[me + reach]);
    }
    if (me == 0) {
      STORE(output.at[0], partial[0])
      REDO_IF_LOST(task / parts.count, partial[0])
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

#elif ALONG_INPUTS
  // The terms of a batch are made in one loop and joined in another, with explicit vectors: Intel's
  // compiler turns an array of running totals into gathers and scatters.
#define BATCH 256
#define PLACE(k) (output.at[k] + AT(inputs, run, k, first + i))
#define AHEAD(k, array)                            \
  for (int line = 0; line < count; line += BLOCK) \
    PREFETCH_AHEAD(run, k, array + output.at[k], first + line, first + line + BLOCK);
  FOR_EACH_TASK(task, outputs.count * parts.count) {
    const long number = parts.count == 1 ? task : task / parts.count;
    const long part = task - number * parts.count;
    const Run output = element_at(&outputs, number);
    Pack totals = IDENTITY;
    Value rest = IDENTITY;
    FOR_EACH_RUN_BETWEEN(inputs, run, PART_BEGIN, PART_END) {
      for (long first = 0; first < run.length; first += BATCH) {
        const int count = min(run.length - first, (long)BATCH);
        Pack batch = IDENTITY;
#if TERM_TAKES_PACKS && STEP_CLASS(1) == 1
        global const Value *stored = a_in + output.at[1] + run.at[1] + first;
        int i = 0;
        for (; i + 4 * WIDTH <= count; i += 4 * WIDTH) {
          prefetch_row(stored + i + 16 * BLOCK, 4 * sizeof(Pack));
          Pack a = terms_at(stored + i), b = terms_at(stored + i + WIDTH);
          Pack c = terms_at(stored + i + 2 * WIDTH), d = terms_at(stored + i + 3 * WIDTH);
          a = JOIN_PACKS(a, b), c = JOIN_PACKS(c, d), a = JOIN_PACKS(a, c);
          batch = JOIN_PACKS(batch, a);
        }
        for (; i + WIDTH <= count; i += WIDTH) {
          const Pack pack = terms_at(stored + i);
          batch = JOIN_PACKS(batch, pack);
        }
        for (; i < count; i++) {
          const Value a = stored[i];
          rest = combine(rest, TERM);
        }
#else
        Value terms[BATCH + WIDTH] LINE_ALIGNED;
        PREFETCH_INPUTS
        VECTOR_LOOP for (long i = 0; i < count; i++) {
          LOAD_INPUTS
          terms[i] = (Value)(TERM);
        }
        STORE_PACK(batch, terms + count);
        for (int i = 0; i < count; i += WIDTH) batch = JOIN_PACKS(batch, LOAD_PACK(terms + i));
#endif
        totals = JOIN_PACKS(totals, batch);
      }
    }
#if WIDTH > 1
    totals.lo = JOIN_PACKS(totals.lo, totals.hi);
    totals.s0123 = JOIN_PACKS(totals.s0123, totals.s4567);
    totals.s01 = JOIN_PACKS(totals.s01, totals.s23);
    const Value whole = combine(combine(totals.s0, totals.s1), rest);
#else
    const Value whole = totals;
#endif
    STORE(output.at[0], whole)
    REDO_IF_LOST(number, whole)
  }

#else
  // Neighbouring inputs belong to neighbouring outputs, which are carried along together.
#define LANES (CPU_SCHEDULE ? 256 : 1)
#define PLACE(k) (run.at[k] + i * inputs.stride[k][0] + AT(outputs, output, k, lane))
#define AHEAD(k, array)   \
  if (STEP_CLASS(k) == 1) \
    prefetch_row(array + run.at[k] + (i + 8) * inputs.stride[k][0] + output.at[k], lanes * sizeof *array);
  const long blocks = (outputs.count + LANES - 1) / LANES;
  FOR_EACH_TASK(task, blocks * parts.count) {
    const long part = task / blocks, first = task % blocks * LANES;
    FOR_EACH_RUN_BETWEEN(outputs, output, first, first + LANES) {
      const int lanes = CPU_SCHEDULE ? output.length : 1;
      Value totals[LANES] LINE_ALIGNED;
      for (int lane = 0; lane < lanes; lane++) totals[lane] = IDENTITY;
      FOR_EACH_RUN_BETWEEN(inputs, run, PART_BEGIN, PART_END) {
        for (long i = 0; i < run.length; i++) {
          PREFETCH_INPUTS
          VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) JOIN_INTO(totals[lane])
        }
      }
      VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) STORE(AT(outputs, output, 0, lane), totals[lane])
#if REDOES
      int is_any_lost = 0;
      VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) is_any_lost |= IS_LOST(totals[lane]);
      const long number = min(first + LANES, outputs.count) - output.left;
      if (is_any_lost) for (int lane = 0; lane < lanes; lane++) REDO_IF_LOST(number + lane, totals[lane])
#endif
    }
  }
#endif
}
