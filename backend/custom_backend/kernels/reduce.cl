// Joins the TERMs of each output with COMBINE, one part of them at a time: reduce.py joins the
// parts in a further launch. Operand 0 of both walks is `out`. LOAD_INPUTS reads the others, each
// at its PLACE.
#include "arithmetic.cl"
#include "walk.cl"

INLINE Value combine(Value a, Value b) { return COMBINE; }

#define JOIN_INTO(total)                  \
  {                                       \
    LOAD_INPUTS                           \
    total = combine(total, (Value)(TERM)); \
  }
#define STORE(at, joined)                                           \
  {                                                                 \
    const Value total = joined;                                     \
    out[(at) + part * parts.stride] = ENCODE(OUT, CONVERTED_RESULT); \
  }

typedef struct {
  long count, length, stride;
  long terms;  // for each output
} Parts;

#define PART_BEGIN (part * parts.length)
#define PART_END min((part + 1) * parts.length, parts.terms)

KERNEL reduce(Walk outputs, Walk inputs, Parts parts, VALUE(REAL) p, VALUE(REAL) q,
              global STORAGE(OUT) *out PARAMETERS) {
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
    if (me == 0) STORE(output.at[0], partial[0])
    barrier(CLK_LOCAL_MEM_FENCE);
  }

#elif ALONG_INPUTS
  // One running total for each lane keeps the loop vectorised, and a long sum accurate.
#define LANES 64
#define PLACE(k) (output.at[k] + AT(inputs, run, k, first + lane))
#define AHEAD(k, array) PREFETCH_AHEAD(run, k, array + output.at[k], first, first + LANES);
#define FOLD_LANES(half_of_them) \
  VECTOR_LOOP for (int lane = 0; lane < half_of_them; lane++) \
    totals[lane] = combine(totals[lane], totals[lane + half_of_them]);
  FOR_EACH_TASK(task, outputs.count * parts.count) {
    const long number = parts.count == 1 ? task : task / parts.count;
    const long part = task - number * parts.count;
    const Run output = element_at(&outputs, number);
    Value totals[LANES];
    VECTOR_LOOP for (int lane = 0; lane < LANES; lane++) totals[lane] = IDENTITY;
    FOR_EACH_RUN_BETWEEN(inputs, run, PART_BEGIN, PART_END) {
      long first = 0;
      for (; first + LANES <= run.length; first += LANES) {
        PREFETCH_INPUTS
        VECTOR_LOOP for (int lane = 0; lane < LANES; lane++) JOIN_INTO(totals[lane])
      }
      const int rest = run.length - first;
      VECTOR_LOOP for (int lane = 0; lane < rest; lane++) JOIN_INTO(totals[lane])
    }
    FOLD_LANES(32) FOLD_LANES(16)
    UNROLL for (int reach = 8; reach > 0; reach /= 2) {
      UNROLL for (int lane = 0; lane < reach; lane++) {
        totals[lane] = combine(totals[lane], totals[lane + reach]);
      }
    }
    STORE(output.at[0], totals[0])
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
      Value totals[LANES];
      for (int lane = 0; lane < lanes; lane++) totals[lane] = IDENTITY;
      FOR_EACH_RUN_BETWEEN(inputs, run, PART_BEGIN, PART_END) {
        for (long i = 0; i < run.length; i++) {
          PREFETCH_INPUTS
          VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) JOIN_INTO(totals[lane])
        }
      }
      VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) STORE(AT(outputs, output, 0, lane), totals[lane])
    }
  }
#endif
}
