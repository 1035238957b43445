// Checks the offsets of consecutive segments, and copies them to `bounds`, which later kernels can trust.
// The walk is over the segments. Where the offsets leave it out, the last one ends at `total`.
#include "core/status.cl"
#include "core/types.cl"
#include "core/walk.cl"

KERNEL find_bounds(Walk walk, global long *bounds, global long *lengths, global const STORAGE(INDEX) *offsets,
                   long first_offset, long stride, long offset_count, long total, long max_first, long min_last,
                   long max_length, global Status *status) {
  bool bad = false;
  FOR_EACH_RUN(walk, run) OUTER_LOOP for (long i = 0; i < run.length; i++) {
    const long n = AT(walk, run, 0, i), start = offsets[first_offset + n * stride];
    const long end = n + 1 < offset_count ? offsets[first_offset + (n + 1) * stride] : total;
    const long length = (ulong)end - (ulong)start;
    if (n == 0) bounds[0] = start;
    bounds[n + 1] = end;
    lengths[n] = length;
    bad |= (n == 0 && !in_range(start, 0, max_first + 1)) || !in_range(length, 0, max_length + 1);
    bad |= (n + 2 == offset_count && !in_range(end, min_last, total + 1));
  }
  if (bad) raise_flag(status);
}
