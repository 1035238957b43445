// The cpu schedule's scatter for large work. The writes are partitioned, stably, into buckets by
// destination. Then each bucket has one writer, and a part of the table that stays in its cache.
// Operands: table, values, slots. `starts` is indexed by bucket, then chunk.
#include "indexing/combine.cl"
#include "core/status.cl"

typedef STORAGE(SLOT) Slot;
#define MAX_BUCKETS 256

// A row is stored as its offset. A single value is stored itself, since a bucket's values lie far
// apart.
#if WRITES_ROWS
typedef long Source;
#define SOURCE run.at[1]
#else
typedef Given Source;
#define SOURCE values[AT(walk, run, 1, i)]
#endif

typedef struct {
  STORAGE(OFFSET) target;  // from the table's first element
  Source source;
} Write;

#ifndef BUILD_write_buckets
// Runs `body` with each `target` of this work-item's chunk, and its position `i` in `run`.
#define FOR_EACH_TARGET(prefetch, body)                                                       \
  FOR_EACH_RUN_BETWEEN(walk, run, get_global_id(0) * chunk, (get_global_id(0) + 1) * chunk) { \
    for (long first = 0; first < (WRITES_ROWS ? 1 : run.length); first += BLOCK) {            \
      const long last = WRITES_ROWS ? 1 : min(first + BLOCK, run.length);                     \
      if (!WRITES_ROWS) {                                                                     \
        PREFETCH_AHEAD(run, 2, slots, first, last);                                           \
        prefetch;                                                                             \
      }                                                                                       \
      _Pragma("unroll 4") for (long i = first; i < last; i++) {                               \
        const ulong slot = slots[AT(walk, run, 2, i)];                                        \
        const ulong target = AT(walk, run, 0, i) + slot * stride;                             \
        if (slot < slot_count) body                                                           \
      }                                                                                       \
    }                                                                                         \
  }
#endif

#ifdef BUILD_count_writes
KERNEL count_writes(Walk walk, global const Slot *slots, long slot_count, long stride, long chunk,
                    long shift, long buckets, global long *starts) {
  long counts[MAX_BUCKETS] = {0};
  FOR_EACH_TARGET(, counts[target >> shift]++;)
  for (int bucket = 0; bucket < buckets; bucket++) {
    starts[bucket * get_global_size(0) + get_global_id(0)] = counts[bucket];
  }
}
#endif

#ifdef BUILD_partition_writes
KERNEL partition_writes(Walk walk, global const Slot *slots, long slot_count, long stride, long chunk,
                   long shift, long buckets, global const long *starts,
                   global const Given *values, global Write *writes) {
  global Write *next[MAX_BUCKETS];
  for (int bucket = 0; bucket < buckets; bucket++) {
    next[bucket] = writes + starts[bucket * get_global_size(0) + get_global_id(0)];
  }
  FOR_EACH_TARGET(PREFETCH_AHEAD(run, 1, values, first, last), {
    global Write *write = next[target >> shift]++;
    PREFETCH((global char *)write + CACHE_LINE);
    write->target = target;
    write->source = SOURCE;
  })
}
#endif

#ifdef BUILD_write_buckets
#define ROWS_AHEAD 8
#define POINTS_AHEAD 32
#define MAX_ROWS_SEEN 65536

// Keeps only the last write to each contiguous row, at the end of the range. Returns the new start.
INLINE long drop_overwritten(global Write *writes, long begin, long end, long length, long shift) {
  const long row_shift = 63 - clz(length), rows = (1L << shift >> row_shift) + 1;
  if (rows > MAX_ROWS_SEEN) return begin;
  uchar seen[MAX_ROWS_SEEN];
  for (long row = 0; row < rows; row++) seen[row] = 0;
  long kept = end;
  for (long n = end - 1; n >= begin; n--) {
    const Write write = writes[n];
    const long row = (write.target & ((1L << shift) - 1)) >> row_shift;
    writes[kept - 1] = write;
    kept -= !seen[row];
    seen[row] = 1;
  }
  return kept;
}

KERNEL write_buckets(Walk walk, global Element *table, global const Given *values,
                     global Write *writes, global const long *starts, long chunks, long shift,
                     Value scale, global const Status *status) {
  if (status->raised) return;
  table += walk.offset[0];
  long begin = starts[get_global_id(0) * chunks];
  const long end = starts[(get_global_id(0) + 1) * chunks];
#if WRITES_ROWS
  const long length = walk.size[0];
  if (LAST_WINS && NATIVE_CPU && STEP_CLASS(0) == 1) {
    begin = drop_overwritten(writes, begin, end, length, shift);
  }
  for (long n = begin; n < end; n++) {
    const Write later = writes[min(n + ROWS_AHEAD, end - 1)];
    prefetch_row(table + later.target, length * sizeof(Element));
    prefetch_row(values + later.source, length * sizeof(Given));
    combine_row(&walk, table + writes[n].target, values + writes[n].source, length, scale);
  }
#else
  long n = begin;
  _Pragma("unroll 8") for (; n < end - POINTS_AHEAD; n++) {
    PREFETCH(writes + n + 8 * POINTS_AHEAD);
    PREFETCH(table + writes[n + POINTS_AHEAD].target);
    combine_into(table + writes[n].target, writes[n].source, scale);
  }
  for (; n < end; n++) combine_into(table + writes[n].target, writes[n].source, scale);
#endif
}
#endif
