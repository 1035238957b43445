// Joins the inputs of each output with COMBINE, one part of them at a time: reduce.py joins the
// parts in a further launch. Both walks have the operands out and input.
#include "arithmetic.cl"
#include "walk.cl"

INLINE Value combine(Value a, Value b) { return COMBINE; }

#define LOAD(at) CONVERTED(DECODE(INPUT, input[at]))
#define LANES 64

KERNEL reduce(Walk outputs, Walk inputs, global STORAGE(OUT) *out, global const STORAGE(INPUT) *input,
              long part_length, long part_stride, Value identity) {
  const long parts = (inputs.count + part_length - 1) / part_length;
#if ALONG_INPUTS && !CPU_SCHEDULE
  // Neighbouring inputs belong to one output, so a work-group reads them together.
  local Value partial[GROUP];
  const int me = get_local_id(0);
  for (long task = get_group_id(0); task < outputs.count * parts; task += get_num_groups(0)) {
    const Run output = element_at(&outputs, task / parts);
    const long part = task % parts, end = min((part + 1) * part_length, inputs.count);
    Value total = identity;
    for (long n = part * part_length + me; n < end; n += GROUP) {
      total = combine(total, LOAD(output.at[1] + element_at(&inputs, n).at[1]));
    }
    partial[me] = total;
    for (int reach = GROUP / 2; reach > 0; reach /= 2) {
      barrier(CLK_LOCAL_MEM_FENCE);
      if (me < reach) partial[me] = combine(partial[me], partial[me + reach]);
    }
    if (me == 0) out[output.at[0] + part * part_stride] = ENCODE(OUT, partial[0]);
    barrier(CLK_LOCAL_MEM_FENCE);
  }

#elif ALONG_INPUTS
  // One running total for each lane keeps the loop vectorised, and a long sum accurate.
  FOR_EACH_TASK(task, outputs.count * parts) {
    const Run output = element_at(&outputs, task / parts);
    const long part = task % parts;
    const int used = min(inputs.size[0], (long)LANES);
    Value total[LANES];
    for (int lane = 0; lane < used; lane++) total[lane] = identity;
    FOR_EACH_RUN_BETWEEN(inputs, run, part * part_length, (part + 1) * part_length) {
      for (long done = 0; done < run.length; done += LANES) {
        VECTOR_LOOP for (int lane = 0; lane < min(run.length - done, (long)LANES); lane++) {
          total[lane] = combine(total[lane], LOAD(output.at[1] + AT(inputs, run, 1, done + lane)));
        }
      }
    }
    for (int count = used; count > 1; count = (count + 1) / 2) {
      const int kept = (count + 1) / 2;
      VECTOR_LOOP for (int lane = 0; lane < count - kept; lane++) {
        total[lane] = combine(total[lane], total[lane + kept]);
      }
    }
    out[output.at[0] + part * part_stride] = ENCODE(OUT, total[0]);
  }

#else
  // Neighbouring inputs belong to neighbouring outputs, which are carried along together.
  const long width = CPU_SCHEDULE ? LANES : 1, blocks = (outputs.count + width - 1) / width;
  FOR_EACH_TASK(task, blocks * parts) {
    const long part = task / blocks, first = task % blocks * width;
    FOR_EACH_RUN_BETWEEN(outputs, output, first, first + width) {
      const int lanes = CPU_SCHEDULE ? output.length : 1;
      Value total[CPU_SCHEDULE ? LANES : 1];
      for (int lane = 0; lane < lanes; lane++) total[lane] = identity;
      FOR_EACH_RUN_BETWEEN(inputs, run, part * part_length, (part + 1) * part_length) {
        for (long i = 0; i < run.length; i++) {
          const long row = run.at[1] + i * inputs.stride[1][0];
          VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
            total[lane] = combine(total[lane], LOAD(row + AT(outputs, output, 1, lane)));
          }
        }
      }
      for (int lane = 0; lane < lanes; lane++) {
        out[AT(outputs, output, 0, lane) + part * part_stride] = ENCODE(OUT, total[lane]);
      }
    }
  }
#endif
}
