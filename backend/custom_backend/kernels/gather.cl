// out = table[index * stride] at every position. Operands: out, table, index.
// CHECKING: the index is the user's, and is checked here. Otherwise it holds resolved slots.
#include "status.cl"
#include "types.cl"
#include "walk.cl"

typedef STORAGE(T) Element;

#define ROWS_AHEAD 12
#define POINT_BLOCK 32
#define CACHED_BYTES (1 << 19)

KERNEL gather(Walk walk, global Element *out, global const Element *table,
              global const STORAGE(INDEX) *index, long low, long size, long stride,
              long keep_on_error, global Status *status) {
#if CHECKING
  const bool failed = status->sealed;
#else
  const bool failed = status->raised;
#endif
  if (failed) {
    if (keep_on_error) return;
    FOR_EACH_RUN(walk, run) {
      for (long i = 0; i < run.length; i++) out[AT(walk, run, 0, i)] = (Element)0;
    }
    return;
  }

  int bad = 0;
  FOR_EACH_RUN(walk, run) {
#if STEP_CLASS(2) == 0
    // One index serves the whole run: copy a row.
    if (run.coordinate[1] + ROWS_AHEAD < walk.size[1]) {
      const long later = index[run.at[2] + ROWS_AHEAD * walk.stride[2][1]];
      if (in_range(later, low, size)) {
        prefetch_row(table + run.at[1] + ROWS_AHEAD * walk.stride[1][1] + wrapped(later, size) * stride,
                     run.length * sizeof(Element));
      }
    }
    const long given = index[run.at[2]];
    if (in_range(given, low, size)) {
      global const Element *row = table + wrapped(given, size) * stride;
      VECTOR_LOOP for (long i = 0; i < run.length; i++) {
        out[AT(walk, run, 0, i)] = row[AT(walk, run, 1, i)];
      }
    } else {
      bad = 1;
      for (long i = 0; i < run.length; i++) out[AT(walk, run, 0, i)] = (Element)0;
    }
#else
    VECTOR_LOOP for (long i = 0; i < run.length; i++) {
      const long given = index[AT(walk, run, 2, i)];
      const bool valid = in_range(given, low, size);
      bad |= !valid;
      const Element found = table[AT(walk, run, 1, i) + (valid ? wrapped(given, size) : 0) * stride];
      out[AT(walk, run, 0, i)] = valid ? found : (Element)0;
    }
#endif
  }
#if CHECKING
  if (bad) raise_flag(status);
#endif
}
