// A binary search for each value. The walk's operands are out, the values, and the first element
// of each value's sequence. GOES_RIGHT says whether `value` lies beyond `probe`.
#include "core/types.cl"
#include "core/walk.cl"

// Neighbouring searches go level by level together, so that none waits for its own load or branch.
#define LANES (CPU_SCHEDULE ? 64 : 1)

KERNEL search(Walk walk, global STORAGE(OUT) *out, global const STORAGE(T) *values,
              global const STORAGE(T) *sequence, long length, long step) {
#define LINE_AT(i, place) DECODE(T, sequence[AT(walk, run, 2, i) + (place) * step])
  FOR_EACH_TASK(task, (walk.count + TASK_SIZE - 1) / TASK_SIZE) {
    FOR_EACH_RUN_BETWEEN(walk, run, task * TASK_SIZE, (task + 1) * TASK_SIZE) {
      for (long first = 0; first < run.length; first += LANES) {
        const int lanes = CPU_SCHEDULE ? min(run.length - first, (long)LANES) : 1;
        STORAGE(PLACE) lows[LANES], highs[LANES];
        for (int lane = 0; lane < lanes; lane++) lows[lane] = 0, highs[lane] = length;
        for (long left = length; left; left >>= 1) {
          VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
            const STORAGE(PLACE) low = lows[lane], high = highs[lane], middle = low + ((high - low) >> 1);
            const VALUE(T) value = DECODE(T, values[AT(walk, run, 1, first + lane)]);
            const VALUE(T) probe = LINE_AT(first + lane, low < high ? middle : 0);
            const bool goes_right = (low < high) & (GOES_RIGHT);
            lows[lane] = goes_right ? middle + 1 : low;
            highs[lane] = goes_right ? high : middle;
          }
        }
        for (int lane = 0; lane < lanes; lane++) {
          const long i = first + lane, low = lows[lane];
#if OUT_IS_BOOL
          out[AT(walk, run, 0, i)] = low < length && LINE_AT(i, low) == DECODE(T, values[AT(walk, run, 1, i)]);
#else
          out[AT(walk, run, 0, i)] = low;
#endif
        }
      }
    }
  }
}
