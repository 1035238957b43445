// out = table[index * stride] at every position. Operands: out, table, index.
// The table's indexed dimension is NEAR if it stays in cache.
// CHECKING: the index is the user's, and is checked here. Otherwise it holds resolved slots.
#include "core/copy_run.cl"
#include "core/status.cl"
#include "core/types.cl"
#include "core/walk.cl"

typedef STORAGE(T) Element;

#define ROWS_AHEAD 10
#define SHORT_RUN 8
#define GATHER_ONE(i) {                                                                                             \
    const long given = index[AT(walk, run, 2, i)];                                                                  \
    if (UNLIKELY(!in_range(given, low, size))) bad = 1, out[AT(walk, run, 0, i)] = (Element)0;                      \
    else out[AT(walk, run, 0, i)] = row[i * STEP(walk, 1) + (WRAPS ? wrapped(given, size) : given) * stride];       \
  }

KERNEL gather(Walk walk, global Element *out, global const Element *table,
              global const STORAGE(INDEX) *index, long low, long size, long stride,
              long keep_on_error, global Status *status) {
  if (CHECKING ? status->recorded : status->raised) {
    if (keep_on_error) return;
    FOR_EACH_RUN(walk, run) {
      for (long i = 0; i < run.length; i++) out[AT(walk, run, 0, i)] = (Element)0;
    }
    return;
  }

  if (!WRAPS) low = 0;
  if (UNIT_STRIDE) stride = 1;
  int bad = 0;
  FOR_EACH_RUN(walk, run) {
#if STEP_CLASS(2) == 0
    // One index serves the whole run: copy a row.
    if (NATIVE_CPU && PREFETCHES_ROWS && run.coordinate[1] + ROWS_AHEAD < walk.size[1]) {
      const long later = wrapped(index[run.at[2] + ROWS_AHEAD * walk.stride[2][1]], size);
      const long bytes = run.length * sizeof(Element);
      prefetch_row(table + run.at[1] + ROWS_AHEAD * walk.stride[1][1] + later * stride, bytes);
      prefetch_row(out + run.at[0] + ROWS_AHEAD * walk.stride[0][1], bytes);
    }
    const long given = index[run.at[2]];
    if (in_range(given, low, size)) {
      global const Element *row = table + wrapped(given, size) * stride;
#if STEP_CLASS(0) == 1 && STEP_CLASS(1) == 1
      COPY_RUN(global, out + run.at[0], row + run.at[1], run.length);
#else
      VECTOR_LOOP for (long i = 0; i < run.length; i++) out[AT(walk, run, 0, i)] = row[AT(walk, run, 1, i)];
#endif
    } else {
      bad = 1;
      for (long i = 0; i < run.length; i++) out[AT(walk, run, 0, i)] = (Element)0;
    }
#else
    global const Element *row = table + run.at[1];
#if CPU_SCHEDULE && !SHORT_RUNS
    if (NEAR && walk.size[1] > 1) prefetch_row(row + ROWS_AHEAD * walk.stride[1][1], size * stride * sizeof(Element));
    // Checking apart from reading leaves a loop so short that a core keeps many reads in flight.
    FOR_EACH_BLOCK(run, first, last) {
      PREFETCH_AHEAD(run, 0, out, first, last);
      PREFETCH_AHEAD(run, 2, index, first, last);
      long offsets[BLOCK];
      int has_bad = 0;
      VECTOR_LOOP for (long i = first; i < last; i++) {
        const long given = index[AT(walk, run, 2, i)];
        has_bad |= !in_range(given, low, size);
        offsets[i - first] = (ulong)(WRAPS ? wrapped(given, size) : given) * stride + i * STEP(walk, 1);
      }
      if (UNLIKELY(has_bad)) {
        OUTER_LOOP for (long i = first; i < last; i++) GATHER_ONE(i)
      } else {
        UNROLLED_LOOP for (long i = first; i < last; i++) out[AT(walk, run, 0, i)] = row[offsets[i - first]];
      }
    }
#else
    UNROLL for (int i = 0; i < (CPU_SCHEDULE ? SHORT_RUN : 1); i++) {
      if (i == run.length) break;
      GATHER_ONE(i)
    }
#endif
#endif
  }
  if (CHECKING && bad) raise_flag(status);
}
