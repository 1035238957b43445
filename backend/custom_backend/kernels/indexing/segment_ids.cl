// For each position, the number of segments that end at or before it. The walk goes over a contiguous `ids`.
// Ends that decrease give meaningless ids, but none over `segments`.
#include "core/types.cl"
#include "core/walk.cl"

#define SHORT_SEGMENT 16

KERNEL segment_ids(Walk walk, global STORAGE(T) *ids, global const STORAGE(END) *ends, long first_end, long step,
                   long segments) {
#define END_OF(segment) (long)ends[first_end + (segment) * step]
  FOR_EACH_RUN(walk, run) {
    long id = 0;
    for (long high = segments; id < high;) {
      const long middle = id + (high - id) / 2;
      if (END_OF(middle) > run.at[0]) high = middle;
      else id = middle + 1;
    }
    for (long n = run.at[0], last = n + run.length; n < last; id++) {
      const long stop = id < segments ? max(n, min(END_OF(id), last)) : last;
      // Writing too many, which later segments overwrite, saves a branch that would be mispredicted.
      if (CPU_SCHEDULE && stop - n <= SHORT_SEGMENT && n + SHORT_SEGMENT <= last) {
        LANE_LOOP for (int i = 0; i < SHORT_SEGMENT; i++) ids[n + i] = id;
      } else {
        VECTOR_LOOP for (long i = n; i < stop; i++) ids[i] = id;
      }
      n = stop;
    }
  }
}
