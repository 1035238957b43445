// Greedy non-maximum suppression, by one work-group. Each candidate, best first, meets the boxes that were kept
// before it. Those lie in `kept` as five arrays, so that neighbouring lanes read neighbouring boxes.
#include "core/arithmetic.cl"

#define AT_ONCE (CPU_SCHEDULE ? 64 : 1)  // comparisons between two looks at their outcome

// With NaN, these give what C++'s std::max and std::min do.
INLINE Value larger(Value a, Value b) { return a < b ? b : a; }
INLINE Value smaller(Value a, Value b) { return b < a ? b : a; }

KERNEL suppress(global const Value *boxes, long first_box, global const long *order, long count, long first, long end,
                Value threshold, global Value *kept, global long *survivors, global long *total) {
  local int is_suppressed;
  const int me = get_local_id(0);
  global Value *left = kept, *top = left + count, *right = top + count, *bottom = right + count, *areas = bottom + count;
  long found = first ? *total : 0;
  for (long candidate = first; candidate < end; candidate++) {
    global const Value *box = boxes + first_box + 4 * order[candidate];
    const Value x1 = box[0], y1 = box[1], x2 = box[2], y2 = box[3], area = (x2 - x1) * (y2 - y1);
    if (me == 0) is_suppressed = 0;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    int overlaps = 0;
    OUTER_LOOP for (long start = me * AT_ONCE; start < found && !overlaps; start += GROUP * AT_ONCE) {
      const long stop = min(start + AT_ONCE, found);
      VECTOR_LOOP for (long k = start; k < stop; k++) {
        const Value width = larger(0, smaller(right[k], x2) - larger(left[k], x1));
        const Value shared = width * larger(0, smaller(bottom[k], y2) - larger(top[k], y1));
        overlaps |= divide(shared, areas[k] + area - shared) > threshold;
      }
    }
    if (overlaps) atomic_or(&is_suppressed, 1);
    barrier(CLK_LOCAL_MEM_FENCE);
    const bool survives = !is_suppressed;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (survives && me == 0) {
      left[found] = x1, top[found] = y1, right[found] = x2, bottom[found] = y2, areas[found] = area;
      survivors[found] = order[candidate];
    }
    found += survives;
  }
  if (me == 0) *total = found;
}
