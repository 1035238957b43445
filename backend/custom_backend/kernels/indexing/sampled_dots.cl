// out = the dot product of left[row] and right[column], for pairs of checked indices. The walk's operands
// are out, the two indices, and the starts of the two tables, whose rows are contiguous. Zeros on an error.
#define LINES_ARE_CONTIGUOUS 1
#include "core/inner_product.cl"
#include "core/status.cl"
#include "core/walk.cl"

#define PAIRS_AHEAD 8

KERNEL sampled_dots(Walk walk, global STORAGE(T) *out, global const STORAGE(ROW) *rows,
                    global const STORAGE(COLUMN) *columns, global const STORAGE(T) *left,
                    global const STORAGE(T) *right, long left_stride, long right_stride, long width,
                    global const Status *status) {
  const bool failed = status->raised;
#define RIGHT_ROW(i) (right + AT(walk, run, 4, i) + columns[AT(walk, run, 2, i)] * right_stride)
  FOR_EACH_RUN(walk, run) OUTER_LOOP for (long i = 0; i < run.length; i++) {
    Value dot = 0;
    if (!failed) {
      if (NATIVE_CPU && i + PAIRS_AHEAD < run.length) prefetch_row(RIGHT_ROW(i + PAIRS_AHEAD), width * sizeof *right);
      dot = inner_product(left + AT(walk, run, 3, i) + rows[AT(walk, run, 1, i)] * left_stride, 1, RIGHT_ROW(i), 1, width);
    }
    out[AT(walk, run, 0, i)] = ENCODE(T, dot);
  }
}
