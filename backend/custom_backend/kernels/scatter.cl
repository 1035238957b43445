// table[slot * stride] = combine(that, value) at every position. Operands: table, values, slots.
#include "combine.cl"
#include "status.cl"
#include "walk.cl"

typedef STORAGE(SLOT) Slot;

#ifdef BUILD_place
// For writes whose order cannot matter: distinct slots, or one value for all.
KERNEL place(Walk walk, global Element *table, global const Element *values,
             global const Slot *slots, long slot_count, long stride, global const Status *status) {
  if (status->raised) return;
  FOR_EACH_RUN(walk, run) {
    VECTOR_LOOP for (long i = 0; i < run.length; i++) {
      const ulong slot = slots[AT(walk, run, 2, i)];
      if (slot < slot_count) table[AT(walk, run, 0, i) + slot * stride] = values[AT(walk, run, 1, i)];
    }
  }
}
#endif

#ifdef BUILD_scatter_owned
// Repeated slots resolve in order and without atomics, because each element has one writer. A
// work-item takes one chunk of the walk (chunks share no elements) and, of that, the slots that it
// owns: blocks of 2^owner_shift slots are dealt in turn to `owners` items, a power of two.
#define BATCH 256
#define ROWS (STEP_CLASS(2) == 0 && STEP_CLASS(0) != 0)
#define AHEAD (ROWS ? 8 : 32)

// Applies a batch of owned rows or points, fetching ahead of itself.
INLINE void apply_batch(const Walk *walk, global Element *table, global const Element *values,
                        const long *targets, const long *sources, int count, Value scale) {
  const long length = ROWS ? walk->size[0] : 1;
  for (int n = -AHEAD; n < count; n++) {
    if (n + AHEAD < count) {
      prefetch_row(table + targets[n + AHEAD], length * sizeof(Element));
      if (ROWS) prefetch_row(values + sources[n + AHEAD], length * sizeof(Element));
    }
    if (n < 0) continue;
    global Element *target = table + targets[n];
    global const Element *source = values + sources[n];
    VECTOR_LOOP for (long i = 0; i < length; i++) {
      combine_into(target + i * STEP(*walk, 0), source[i * STEP(*walk, 1)], scale);
    }
  }
}

KERNEL scatter_owned(Walk walk, global Element *table, global const Element *values,
                     global const Slot *slots, long slot_count, long stride, long owners,
                     long owner_shift, long direct, Value scale, global const Status *status) {
  if (status->raised) return;
  const long me = get_global_id(0) % owners, chunk = get_global_id(0) / owners;

  if (direct) {  // one owner, and elements that stay in cache
    FOR_EACH_RUN_OF_CHUNK(walk, run, chunk) {
      _Pragma("unroll 4") for (long i = 0; i < run.length; i++) {
        const ulong slot = slots[AT(walk, run, 2, i)];
        if (slot < slot_count) {
          combine_into(table + AT(walk, run, 0, i) + slot * stride, values[AT(walk, run, 1, i)], scale);
        }
      }
    }
    return;
  }

  // Ownership is unpredictable, so it is tested without a branch and acted on in batches.
  long targets[BATCH], sources[BATCH];
  int count = 0;
  FOR_EACH_RUN_OF_CHUNK(walk, run, chunk) {
    for (long i = 0; i < (ROWS ? 1 : run.length); i++) {
      const ulong slot = slots[AT(walk, run, 2, i)];
      targets[count] = AT(walk, run, 0, i) + slot * stride;
      sources[count] = AT(walk, run, 1, i);
      count += (slot < slot_count) & (((slot >> owner_shift) & (owners - 1)) == me);
      if (count == BATCH) {
        apply_batch(&walk, table, values, targets, sources, count, scale);
        count = 0;
      }
    }
  }
  apply_batch(&walk, table, values, targets, sources, count, scale);
}
#endif
