// table[slot * stride] = combine(that, value) at every position. Operands: table, values, slots.
#include "indexing/combine.cl"
#include "core/status.cl"
#include "core/walk.cl"

typedef STORAGE(SLOT) Slot;

#ifdef BUILD_scatter_unordered
// For writes whose order cannot matter: distinct slots, or one value for all.
KERNEL scatter_unordered(Walk walk, global Element *table, global const Element *values,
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

#ifdef BUILD_scatter_in_order
// Each work-item goes through one chunk of the walk in order. Chunks share no element of the table.
#define ROWS_AHEAD 8

KERNEL scatter_in_order(Walk walk, global Element *table, global const Given *values,
                        global const Slot *slots, long slot_count, long stride, Value scale,
                        global const Status *status) {
  if (status->raised) return;
  if (UNIT_STRIDE) stride = 1;
  FOR_EACH_RUN_OF_CHUNK(walk, run, (long)get_global_id(0)) {
    global Element *row = table + run.at[0];
#if SHORT_RUNS
    UNROLL for (int i = 0; i < 16; i++) {
      if (i == run.length) break;
      const ulong slot = slots[AT(walk, run, 2, i)];
      if (slot < slot_count) combine_into(row + i * STEP(walk, 0) + slot * stride, values[AT(walk, run, 1, i)], scale);
    }
#elif WRITES_ROWS
    const ulong slot = slots[run.at[2]];
    if (slot < slot_count) {
      combine_row(&walk, row + slot * stride, values + run.at[1], run.length, scale);
    }
#else
    prefetch_row(row + ROWS_AHEAD * walk.stride[0][RANK > 1], slot_count * stride * sizeof(Element));
    FOR_EACH_BLOCK(run, first, last) {
      PREFETCH_AHEAD(run, 1, values, first, last);
      PREFETCH_AHEAD(run, 2, slots, first, last);
      _Pragma("unroll 8") for (long i = first; i < last; i++) {
        const ulong slot = slots[AT(walk, run, 2, i)];
        if (slot < slot_count) {
          combine_into(row + i * STEP(walk, 0) + slot * stride, values[AT(walk, run, 1, i)], scale);
        }
      }
    }
#endif
  }
}
#endif
