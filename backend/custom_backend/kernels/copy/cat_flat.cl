// Lays many contiguous parts end to end. A part that is not used is empty.
#include "core/copy_run.cl"
#include "core/types.cl"

#define EIGHT_PARTS(DO, n) DO(n##0) DO(n##1) DO(n##2) DO(n##3) DO(n##4) DO(n##5) DO(n##6) DO(n##7)
#define EACH_PART(DO) EIGHT_PARTS(DO, 00) EIGHT_PARTS(DO, 01) EIGHT_PARTS(DO, 02) EIGHT_PARTS(DO, 03)  // in octal

typedef struct {
  long bounds[33], source[32];  // offsets in `out`, and in each part's buffer
} FlatParts;

#define PARAMETER(n) , global const STORAGE(T) *part_##n
#if CPU_SCHEDULE
static __attribute__((noinline)) void copy_run(global STORAGE(T) *to, global const STORAGE(T) *from, long first, long end) {
  COPY_RUN(global, to + first, from + first, end - first);
}
#define COPY(n)                                                                                               \
  copy_run(out + parts.bounds[n], part_##n + parts.source[n], max(first - parts.bounds[n], 0L),               \
           min(first + share, parts.bounds[n + 1]) - parts.bounds[n]);
#else
#define COPY(n) FOR_EACH_TASK(i, parts.bounds[n + 1] - parts.bounds[n]) out[parts.bounds[n] + i] = part_##n[parts.source[n] + i];
#endif

KERNEL cat_flat(FlatParts parts, global STORAGE(T) *out EACH_PART(PARAMETER)) {
  const long share = (parts.bounds[32] - parts.bounds[0]) / get_global_size(0) + 1;
  const long first = parts.bounds[0] + get_global_id(0) * share;
  EACH_PART(COPY)
}
