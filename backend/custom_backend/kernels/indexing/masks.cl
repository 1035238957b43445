// Pairs the set positions of a mask, in row-major order, with the elements of a packed array.
// Each work-group takes one chunk of the walk. Operands: mask, data.
#include "core/group.cl"
#include "core/status.cl"
#include "core/types.cl"
#include "core/walk.cl"

#ifdef BUILD_count_set
KERNEL count_set(Walk walk, global const uchar *mask, global long *starts) {
  const long chunk = get_group_id(0);
  long count = 0;
#if CPU_SCHEDULE
  FOR_EACH_RUN_OF_CHUNK(walk, run, chunk) {
    VECTOR_LOOP for (long i = 0; i < run.length; i++) count += mask[AT(walk, run, 0, i)] != 0;
  }
#else
  local long scratch[GROUP];
  const long end = min((chunk + 1) * walk.chunk, walk.count);
  for (long position = chunk * walk.chunk + get_local_id(0); position < end; position += GROUP) {
    count += mask[element_at(&walk, position).at[0]] != 0;
  }
  sum_before(scratch, count, &count);
#endif
  if (get_local_id(0) == 0) starts[chunk] = count;
}
#endif

#ifdef BUILD_compact
#define SELECT 0   // packed = data
#define ADDRESS 1  // packed = the offset that data would be read at
#define EXPAND 2   // data = packed

typedef STORAGE(T) Element;

INLINE void move_element(global Element *data, long at, global Element *packed) {
#if MODE == SELECT
  *packed = data[at];
#elif MODE == ADDRESS
  *packed = at;
#else
  data[at] = *packed;
#endif
}

KERNEL compact(Walk walk, global const uchar *mask, global Element *data, global Element *packed,
               long packed_offset, long packed_stride, global const long *starts,
               global const Status *status) {
  const long chunk = get_group_id(0);
  long next = starts[chunk];
  const long stop = status->raised ? next : starts[chunk + 1];
  packed += packed_offset;
  if (UNIT_STRIDE) packed_stride = 1;
#if CPU_SCHEDULE
  FOR_EACH_RUN_OF_CHUNK(walk, run, chunk) {
    // No more than stop - next of these can be set, so the loop needs no test of its own.
    for (long i = 0, safe; (safe = min(run.length, i + min(stop - next, (long)BLOCK))) > i;) {
      PREFETCH_AHEAD(run, 0, mask, i, safe);
      if (MODE != ADDRESS) PREFETCH_AHEAD(run, 1, data, i, safe);
      prefetch_row(packed + next + 4 * BLOCK, BLOCK / 2 * sizeof(Element));
      _Pragma("unroll 8") for (; i < safe; i++) {
        const bool set = mask[AT(walk, run, 0, i)];
        // A branch on a random mask is mispredicted. Packing always, and moving on only from a
        // set position, needs none.
        if (set || MODE != EXPAND) move_element(data, AT(walk, run, 1, i), packed + next * packed_stride);
        next += set;
      }
    }
  }
#else
  local long scratch[GROUP];
  const long end = min((chunk + 1) * walk.chunk, walk.count);
  for (long first = chunk * walk.chunk; first < end; first += GROUP) {
    const long position = first + get_local_id(0);
    const Run run = element_at(&walk, min(position, end - 1));
    const bool set = position < end && mask[run.at[0]];
    long total;
    const long rank = next + sum_before(scratch, set, &total);
    if (set && rank < stop) move_element(data, run.at[1], packed + rank * packed_stride);
    next += total;
  }
#endif
}
#endif
