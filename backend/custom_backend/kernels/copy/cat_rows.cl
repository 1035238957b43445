// The cpu schedule's concatenation of several parts that each fill a range of every row of `out`.
// A few rows at a time, so `out` is written in one pass. A part that is not used has a width of 0.
#include "core/copy_run.cl"
#include "core/types.cl"

#define EACH_PART(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7)

typedef struct {
  long rows, row_stride;
  long target[8], source[8], source_stride[8], width[8];
} RowParts;

#define PARAMETER(n) , global const STORAGE(T) *part_##n
#define COPY_ROWS(n)                                                                            \
  if (parts.width[n]) OUTER_LOOP for (long row = first; row < end; row++) {                     \
    global STORAGE(T) *to = out + parts.target[n] + row * parts.row_stride;                     \
    COPY_RUN(global, to, part_##n + parts.source[n] + row * parts.source_stride[n], parts.width[n]); \
  }
#define BLOCK_BYTES 8192

KERNEL cat_rows(RowParts parts, global STORAGE(T) *out EACH_PART(PARAMETER)) {
  const long share = (parts.rows - 1) / get_global_size(0) + 1, last = min((long)(get_global_id(0) + 1) * share, parts.rows);
  const long block = BLOCK_BYTES / (parts.row_stride * sizeof *out + 1) + 1;
  for (long first = get_global_id(0) * share; first < last; first += block) {
    const long end = min(first + block, last);
    EACH_PART(COPY_ROWS)
  }
}
