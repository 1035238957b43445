// A binary search for each value. The walk's operands are out, the values, and the first element
// of each value's sequence. GOES_RIGHT says whether `value` lies beyond `probe`.
#include "core/types.cl"
#include "core/walk.cl"

KERNEL search(Walk walk, global STORAGE(OUT) *out, global const STORAGE(T) *values,
              global const STORAGE(T) *sequence, long length, long step) {
  FOR_EACH_TASK(task, (walk.count + TASK_SIZE - 1) / TASK_SIZE) {
    FOR_EACH_RUN_BETWEEN(walk, run, task * TASK_SIZE, (task + 1) * TASK_SIZE) {
      for (long i = 0; i < run.length; i++) {
        const VALUE(T) value = DECODE(T, values[AT(walk, run, 1, i)]);
        global const STORAGE(T) *first = sequence + AT(walk, run, 2, i);
        long low = 0, high = length;
        while (low < high) {
          const long middle = low + ((high - low) >> 1);
          const VALUE(T) probe = DECODE(T, first[middle * step]);
          const long right = -(long)(GOES_RIGHT);  // a mask: a branch would be mispredicted
          low += (middle + 1 - low) & right;
          high = middle + ((high - middle) & right);
        }
#if OUT_IS_BOOL
        out[AT(walk, run, 0, i)] = low < length && DECODE(T, first[low * step]) == value;
#else
        out[AT(walk, run, 0, i)] = low;
#endif
      }
    }
  }
}
