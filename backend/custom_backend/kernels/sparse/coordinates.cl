// Kernels over the indices of a COO tensor. A key is an entry's position in row-major order.
#include "core/status.cl"
#include "core/walk.cl"

#ifdef BUILD_survey
typedef struct {
  long offset, dim_stride, entry_stride;
  long sizes[DIMS];
} Coordinates;

// Each becomes 1 if some entry shows it. They start as 0.
typedef struct {
  long is_out_of_range, has_unsorted_keys, has_unsorted_rows;
} Findings;

// Checks nothing itself, so that the host can read what it finds as a size. The walk is over the entries.
KERNEL survey(Walk walk, Coordinates given, global const long *indices, global long *keys, global Findings *findings) {
#define INDEX_OF(dim, entry) indices[given.offset + (dim) * given.dim_stride + (entry) * (IS_CONTIGUOUS ? 1 : given.entry_stride)]
#define LOOK_AT(entry, previous)                                              \
  {                                                                           \
    ulong key = 0, key_before = 0;                                            \
    UNROLL for (int dim = 0; dim < DIMS; dim++) {                             \
      const long index = INDEX_OF(dim, entry);                                \
      is_out_of_range |= !in_range(index, 0, given.sizes[dim]);               \
      key = key * given.sizes[dim] + index;                                   \
      key_before = key_before * given.sizes[dim] + INDEX_OF(dim, previous);   \
    }                                                                         \
    if (MAKES_KEYS) keys[entry] = key;                                        \
    if (MAKES_KEYS) has_unsorted_keys |= (entry != previous) & (key <= key_before); \
    has_unsorted_rows |= INDEX_OF(0, entry) < INDEX_OF(0, previous);          \
  }
  long is_out_of_range = 0, has_unsorted_keys = 0, has_unsorted_rows = 0;
  FOR_EACH_RUN(walk, run) {
    if (run.at[0] == 0) LOOK_AT(0, 0)
    VECTOR_LOOP for (long n = max(run.at[0], 1L); n < run.at[0] + run.length; n++) LOOK_AT(n, n - 1)
  }
  if (is_out_of_range) findings->is_out_of_range = 1;
  if (has_unsorted_keys) findings->has_unsorted_keys = 1;
  if (has_unsorted_rows) findings->has_unsorted_rows = 1;
}
#endif

#ifdef BUILD_match_keys
// For each wanted key, its place among `keys`, which increase, or -1. Where the wanted ones increase too, this merges.
KERNEL match_keys(Walk walk, global long *places, global const long *wanted, global const long *keys, long count) {
#define NEAR 32
  FOR_EACH_RUN(walk, run) {
    long place = 0, previous = LONG_MAX;
    OUTER_LOOP for (long n = run.at[0]; n < run.at[0] + run.length;) {
      const long key = wanted[n];
      if (key < previous || (place + NEAR < count && keys[place + NEAR] < key)) {
        place = 0;
        for (long high = count - 1; place < high;) {
          const long middle = place + (high - place) / 2;
          if (keys[middle] < key) place = middle + 1;
          else high = middle;
        }
      }
      const bool is_behind = (keys[place] < key) & (place + 1 < count);
      places[n] = keys[place] == key ? place : -1;
      previous = key, place += is_behind, n += !is_behind;
    }
  }
}
#endif
