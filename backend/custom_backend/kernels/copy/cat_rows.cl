// The cpu schedule's concatenation of several parts that each fill a range of every row of `out`.
// Row by row, so `out` is written in one pass. A part that is not used has a width of 0.
#include "core/copy_run.cl"
#include "core/types.cl"

#define EACH_PART(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7)

typedef struct {
  long rows, row_stride;
  long target[8], source[8], source_stride[8], width[8];
} RowParts;

#define PARAMETER(n) , global const STORAGE(T) *part_##n
#define COPY_ROW(n) {                                                                         \
    global STORAGE(T) *to = out + parts.target[n] + row * parts.row_stride;                   \
    global const STORAGE(T) *from = part_##n + parts.source[n] + row * parts.source_stride[n]; \
    COPY_RUN(global, to, from, parts.width[n]);                                               \
  }

KERNEL cat_rows(RowParts parts, global STORAGE(T) *out EACH_PART(PARAMETER)) {
  FOR_EACH_TASK(row, parts.rows) { EACH_PART(COPY_ROW) }
}
