// Raises `largest` to the float32 bits of the largest magnitude. An integer maximum has no order.
#include "quantization/scaled_rules.cl"
#include "core/walk.cl"

KERNEL find_largest(Walk walk, global const Stored *values, global uint *largest) {
  uint most = 0;
#if CPU_SCHEDULE
  Uints lanes = 0;
#define LOAD(i, count) magnitudes(load_values(values + AT(walk, run, 0, i), STEP(walk, 0), count))
  FOR_EACH_RUN(walk, run) {
    long i = 0;
    for (; i + SPAN <= run.length; i += SPAN) {
      if (STEP_CLASS(0) == 1) PREFETCH(values + run.at[0] + i + 2048);
      lanes = max(lanes, LOAD(i, SPAN));
    }
    if (i < run.length) lanes = max(lanes, LOAD(i, run.length - i));
  }
  most = largest_lane(lanes);
#else
  local uint shared[GROUP];
  FOR_EACH_RUN(walk, run) most = max(most, as_uint(DECODE(T, values[run.at[0]])) & 0x7fffffff);
  shared[get_local_id(0)] = most;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (get_local_id(0)) return;
  for (int other = 1; other < GROUP; other++) most = max(most, shared[other]);
#endif
  atomic_max(largest, most);
}
