// Raises `largest` to the float32 bits of the largest magnitude. An integer maximum has no order.
#include "types.cl"
#include "walk.cl"

KERNEL find_largest(Walk walk, global const STORAGE(T) *values, global uint *largest) {
  uint lanes[CPU_SCHEDULE ? BLOCK : 1] = {0};
  FOR_EACH_RUN(walk, run) FOR_EACH_BLOCK(run, first, last) {
    PREFETCH_AHEAD(run, 0, values, first, last);
    VECTOR_LOOP for (long i = first; i < last; i++) {
      lanes[i - first] = max(lanes[i - first], as_uint(DECODE(T, values[AT(walk, run, 0, i)])) & 0x7fffffff);
    }
  }
  local uint shared[GROUP];
  uint most = 0;
  for (int lane = 0; lane < (CPU_SCHEDULE ? BLOCK : 1); lane++) most = max(most, lanes[lane]);
  shared[get_local_id(0)] = most;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (get_local_id(0) == 0) {
    for (int other = 1; other < GROUP; other++) most = max(most, shared[other]);
    atomic_max(largest, most);
  }
}
