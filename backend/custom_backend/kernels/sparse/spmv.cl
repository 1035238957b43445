// A CSR matrix times a vector, or without one, the sums of its rows. It checks the columns as it reads them,
// and so cannot look at the flag: it keeps bad bounds in range. The walk is over the rows, and all is contiguous.
#include "core/arithmetic.cl"
#include "core/status.cl"
#include "core/walk.cl"

#define SUM_BLOCK 256  // a long row is summed in two levels, and so loses few digits

KERNEL spmv(Walk walk, global STORAGE(T) *out, global const long *bounds, global const STORAGE(INDEX) *columns,
            long first_column, global const STORAGE(T) *values, long first_value, global const STORAGE(T) *vector,
            long first_element, long size, long entries, global Status *status) {
  int bad = 0;
  FOR_EACH_RUN(walk, run) OUTER_LOOP for (long row = run.at[0]; row < run.at[0] + run.length; row++) {
    Value total = 0;
    OUTER_LOOP for (long entry = clamp(bounds[row], 0L, entries), end = min(bounds[row + 1], entries); entry < end;) {
      Value part = 0;
      OUTER_LOOP for (const long stop = min(entry + SUM_BLOCK, end); entry < stop; entry++) {
        const Value value = DECODE(T, values[first_value + entry]);
        const long column = columns[first_column + entry];
        const bool is_valid = in_range(column, 0, size);
        bad |= !is_valid;
        part = add(part, HAS_VECTOR ? multiply(value, DECODE(T, vector[first_element + (is_valid ? column : 0)])) : value);
      }
      total = add(total, part);
    }
    out[row] = ENCODE(T, total);
  }
  if (bad) raise_flag(status);
}
