// Moves rows between sequences and a padded batch. The bounds have been checked, unless the flag is raised.
#include "core/status.cl"
#include "core/types.cl"
#include "core/walk.cl"

typedef STORAGE(T) Element;

// Takes a run in pieces whose elements are all of one row.
#define FOR_EACH_ROW(i, length, is_one_row) \
  for (long i = 0, length = (is_one_row) ? run.length : 1; i < run.length; i += length)

INLINE void copy_or_fill(global Element *to, global const Element *from, long step, long length, bool copies, Element fill) {
  if (copies) {
    VECTOR_LOOP for (long n = 0; n < length; n++) to[n] = from[n * step];
  } else {
    VECTOR_LOOP for (long n = 0; n < length; n++) to[n] = fill;
  }
}

#ifdef BUILD_pad
// Operands: a contiguous `padded`, the values' column, the sequence and the position in it.
KERNEL pad(Walk walk, global Element *padded, global const Element *values, long row_stride, global const long *bounds,
           global const Element *padding, global const Status *status) {
  const bool failed = status->raised;
  FOR_EACH_RUN(walk, run) FOR_EACH_ROW(i, length, !STEP_CLASS(2) && !STEP_CLASS(3)) {
    const long sequence = AT(walk, run, 2, i), row = failed ? 0 : bounds[sequence] + AT(walk, run, 3, i);
    copy_or_fill(padded + AT(walk, run, 0, i), values + AT(walk, run, 1, i) + row * row_stride, STEP(walk, 1), length,
                 !failed && row < bounds[sequence + 1], *padding);
  }
}
#endif

#ifdef BUILD_unpad
// Operands: contiguous `values`, the batch's column, and the row. One that is in no sequence gets zeros.
KERNEL unpad(Walk walk, global Element *values, global const Element *padded, long sequence_stride, long position_stride,
             global const long *bounds, global const long *ids, long sequences, global const Status *status) {
  const bool failed = status->raised;
  FOR_EACH_RUN(walk, run) FOR_EACH_ROW(i, length, !STEP_CLASS(2)) {
    const long row = AT(walk, run, 2, i), sequence = ids[row], position = failed ? 0 : row - bounds[sequence];
    global const Element *from = padded + AT(walk, run, 1, i) + sequence * sequence_stride + position * position_stride;
    copy_or_fill(values + AT(walk, run, 0, i), from, STEP(walk, 1), length,
                 !failed && sequence < sequences && position >= 0, 0);
  }
}
#endif
