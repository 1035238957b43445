// A scatter as a stable sort by destination, then a segmented reduction over equal keys.
// An entry is a position of the index; a column is a position along which the index is constant.
#include "core/status.cl"
#include "core/types.cl"
#include "core/walk.cl"

typedef STORAGE(KEY) Key;

#ifdef BUILD_make_keys
// Operands: entry number, slots, and the first key of the part of the table that the entry is in.
KERNEL make_keys(Walk walk, global Key *keys, global Key *entries, global const STORAGE(SLOT) *slots,
                 long slot_count, long skipped_key) {
  FOR_EACH_RUN(walk, run) {
    for (long i = 0; i < run.length; i++) {
      const long entry = AT(walk, run, 0, i);
      const ulong slot = slots[AT(walk, run, 1, i)];
      keys[entry] = slot < slot_count ? AT(walk, run, 2, i) + slot : skipped_key;
      entries[entry] = entry;
    }
  }
}
#endif

#ifdef BUILD_reduce_segments
#include "indexing/combine.cl"

// Columns that a work-item carries along a segment at once.
#define LANES (CPU_SCHEDULE ? 64 : 1)
#define ENTRIES_AHEAD 12

typedef struct {
  long begin, end;  // the sorted entries of this launch; a longer segment goes on in the next
  long count, slot_count, stride, skipped_key, counts_old;
} ChunkParams;

// The first sorted entry of [begin, end) whose key is above `key` (or is not below it).
INLINE long boundary(global const Key *keys, long begin, long end, Key key, bool above) {
  while (begin < end) {
    const long middle = begin + (end - begin) / 2;
    if (above ? keys[middle] > key : keys[middle] >= key) end = middle;
    else begin = middle + 1;
  }
  return begin;
}

// A galloping search, so that a short segment costs little and a long one is not walked twice.
INLINE long segment_end(global const Key *keys, long first, long count) {
  long step = 1;
  while (first + step < count && keys[first + step] == keys[first]) step *= 2;
  return boundary(keys, first + step / 2 + 1, min(first + step, count), keys[first], true);
}

// Both walks have the operands table and values.
KERNEL reduce_segments(Walk entry_walk, Walk columns, ChunkParams chunk, global Element *table,
                     global const Element *values, global const Key *keys, global const Key *entries,
                     global const Value *carry_in, global Value *carry_out, Value scale,
                     global const Status *status) {
  if (status->raised) return;
  // A task is one sorted entry with all its columns, or on the gpu schedule with one of them.
  const long tasks_per_entry = CPU_SCHEDULE ? 1 : columns.count;
  FOR_EACH_TASK(task, (chunk.end - chunk.begin) * tasks_per_entry) {
    const long first = chunk.begin + task / tasks_per_entry, first_column = task % tasks_per_entry;
    const long last_column = CPU_SCHEDULE ? columns.count : first_column + 1;
    const Key key = keys[first];
    const bool continues = first > 0 && keys[first - 1] == key;
    if (key == chunk.skipped_key || (continues && first != chunk.begin)) continue;

    const long end = segment_end(keys, first, chunk.count), stop = min(end, chunk.end);
    const long target = element_at(&entry_walk, entries[first]).at[0] +
                        (long)(key % (Key)chunk.slot_count) * chunk.stride;
    const long length = end - (continues ? boundary(keys, 0, first, key, false) : first);
#if BY_FREQUENCY
    scale = divide((Value)1, (Value)length);
#endif
    if (NATIVE_CPU && first + ENTRIES_AHEAD < chunk.count) {
      const long bytes = columns.size[0] * sizeof(Element);
      prefetch_row(values + element_at(&entry_walk, entries[first + ENTRIES_AHEAD]).at[1] + columns.offset[1], bytes);
    }
    long column = first_column;
    FOR_EACH_RUN_BETWEEN(columns, run, first_column, last_column) {
      for (long done = 0; done < run.length; done += LANES) {
        const int lanes = min(run.length - done, (long)LANES);
        global Element *old = table + target + AT(columns, run, 0, done);
        Value acc[LANES];
        VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) acc[lane] = DECODE(T, old[lane * STEP(columns, 0)]);
        if (continues) for (int lane = 0; lane < lanes; lane++) acc[lane] = carry_in[column + lane];
        for (long member = LAST_WINS ? stop - 1 : first; member < stop; member++) {
          global const Element *source =
              values + element_at(&entry_walk, entries[member]).at[1] + AT(columns, run, 1, done);
          VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
            const Value combined = combine(acc[lane], DECODE(T, source[lane * STEP(columns, 1)]), scale);
            acc[lane] = WIDE ? combined : DECODE(T, ENCODE(T, combined));
          }
        }
        if (stop < end) {
          for (int lane = 0; lane < lanes; lane++) carry_out[column + lane] = acc[lane];
        } else {
#if MEAN
          VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
            acc[lane] = mean_of(acc[lane], length + chunk.counts_old);
          }
#endif
          VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) old[lane * STEP(columns, 0)] = ENCODE(T, acc[lane]);
        }
        column += lanes;
      }
    }
  }
}
#endif
