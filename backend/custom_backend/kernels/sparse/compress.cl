// From the sorted line of each entry to where each line starts. The walk has a position for each entry, and one more.
#include "core/status.cl"
#include "core/types.cl"
#include "core/walk.cl"

KERNEL line_starts(Walk walk, global STORAGE(T) *starts, long count, global const STORAGE(INDEX) *lines, long first_line,
                   long entries, global const Status *status) {
  const long mask = status->raised ? 0 : -1;  // after a failed check, every entry is in the first line
#define LINE_OF(entry) (lines[first_line + (entry)] & mask)
  FOR_EACH_RUN(walk, run) {
    long entry = run.at[0], line = entry ? LINE_OF(entry - 1) : -1, start = 0;
    const long end = min(entry + run.length, entries);
    while (entry < end && LINE_OF(entry) == line) entry++;  // that line's start is another work-item's
    // Storing a start again for each entry saves a branch that would be mispredicted.
    OUTER_LOOP for (; entry < end; entry++) {
      const long next = LINE_OF(entry);
      start = max(start, entry & (line - next) >> 63);
      OUTER_LOOP while (++line < next) starts[line] = entry;
      starts[line = next] = start;
    }
    if (run.at[0] + run.length > entries) OUTER_LOOP while (line < count) starts[++line] = entries;
  }
}
