// The product of two CSR matrices, or with ADDS their sum, row by row (Gustavson's method),
// for the cpu schedule. One pass counts each row's entries and a second computes them.
// Each work-item has scratch arrays with an element for every column.
// The indices are int64 and have been checked, unless the flag is raised. They need not be sorted or distinct.
#include "core/arithmetic.cl"
#include "core/status.cl"

typedef struct {
  long starts, columns, values;  // the offset of each array
} Csr;

#define CSR_PARAMETERS(name) \
  Csr name, global const long *name##_starts, global const long *name##_columns, global const Value *name##_values
#define CSR_ARGUMENTS(name) name, name##_starts, name##_columns, name##_values
#define PRODUCT_PARAMETERS CSR_PARAMETERS(a), CSR_PARAMETERS(b), long rows, long width, global const Status *status

// Work-items take turns, since rows of one length tend to be neighbours.
#define TURN 32
#define FOR_EACH_ROW(row)                                                                          \
  for (long first = get_global_id(0) * TURN; first < rows; first += get_global_size(0) * TURN)     \
    for (long row = first; row < min(first + TURN, rows); row++)
#define FOR_EACH_ENTRY(entry, name, row)                                                           \
  OUTER_LOOP for (long entry = name##_starts[name.starts + (row)], end = name##_starts[name.starts + (row) + 1]; entry < end; entry++)
#define COLUMN(name, entry) name##_columns[name.columns + (entry)]
#define VALUE_OF(name, entry) name##_values[name.values + (entry)]

// Does `TAKE(column, value)` for each term of a row.
#if ADDS
#define FOR_EACH_TERM(row)                                         \
  FOR_EACH_ENTRY(i, a, row) TAKE(COLUMN(a, i), VALUE_OF(a, i))     \
  FOR_EACH_ENTRY(j, b, row) TAKE(COLUMN(b, j), VALUE_OF(b, j))
#else
// The rows of `b` come in no order, so their starts and then their entries are asked for ahead.
#define AHEAD(i, count) COLUMN(a, min(i + count, last_entry))
#define FOR_EACH_TERM(row)                                                           \
  const long last_entry = a_starts[a.starts + rows] - 1;                             \
  FOR_EACH_ENTRY(i, a, row) {                                                        \
    const long soon = b_starts[b.starts + AHEAD(i, 4)];                              \
    PREFETCH(b_starts + b.starts + AHEAD(i, 8));                                     \
    PREFETCH(&COLUMN(b, soon)); PREFETCH(&COLUMN(b, soon + 8)); PREFETCH(&VALUE_OF(b, soon)); \
    const Value factor = VALUE_OF(a, i);                                             \
    FOR_EACH_ENTRY(j, b, COLUMN(a, i)) TAKE(COLUMN(b, j), multiply(factor, VALUE_OF(b, j))) \
  }
#endif

#ifdef BUILD_count_entries
KERNEL count_entries(PRODUCT_PARAMETERS, global long *counts, global long *last_rows) {
  global long *last_row = last_rows + get_global_id(0) * width;  // that has reached each column
  VECTOR_LOOP for (long column = 0; column < width; column++) last_row[column] = -1;
  const bool failed = status->raised;
#define TAKE(place, value) { const long column = place; count += last_row[column] != row; last_row[column] = row; }
  FOR_EACH_ROW(row) {
    long count = 0;
    if (!failed) {
      FOR_EACH_TERM(row)
    }
    counts[row] = count;
  }
}
#endif

#ifdef BUILD_compute_entries
// A bitmap of three levels marks a row's columns, and gives them back in order, which clears it.
#define WORDS(bits) (((bits) + 63) >> 6)

// Replaces a list of words that are not zero by the list of their set bits, and returns its length.
// The lengths of single words are too random for a branch.
INLINE long expand(global long *bits, global const long *words, long count, global ulong *level) {
  long found = 0;
  OUTER_LOOP for (long n = 0; n < count; n++) {
    const long first = words[n] * 64;
    ulong left = level[words[n]];
    level[words[n]] = 0;
    const long end = found + popcount(left);
    do {
      UNROLL for (int k = 0; k < SPARE; k++, left &= left - 1) bits[found + k] = first + popcount(~left & (left - 1));
      found += SPARE;
    } while (left);
    found = end;
  }
  return found;
}

// A sum's usual case, without a branch on the columns. False if they turn out not to increase in both rows.
INLINE bool merge_rows(CSR_PARAMETERS(a), CSR_PARAMETERS(b), long row, global long *columns, global Value *values, long count) {
  long i = a_starts[a.starts + row], j = b_starts[b.starts + row], previous = -1;
  const long a_end = a_starts[a.starts + row + 1], b_end = b_starts[b.starts + row + 1];
  if (i == a_end || j == b_end) return false;
  bool is_sorted = true;
  OUTER_LOOP for (long n = 0; n < count; n++) {
    const long at_a = min(i, a_end - 1), at_b = min(j, b_end - 1);
    // A row that has ended has a column beyond any other.
    const ulong left = COLUMN(a, at_a) | (at_a - i), right = COLUMN(b, at_b) | (at_b - j);
    const Value terms[4] = {0, VALUE_OF(a, at_a), 0, VALUE_OF(b, at_b)};
    const int takes_a = left <= right, takes_b = right <= left;
    const long column = min(left, right);
    columns[n] = column, values[n] = add(terms[takes_a], terms[2 + takes_b]);
    is_sorted &= column > previous;
    previous = column, i = min(i + takes_a, a_end), j = min(j + takes_b, b_end);
  }
  return is_sorted && i == a_end && j == b_end;
}

// `all_sums` and `bitmaps` start as zeros. A work-item has two lists, each of `width` + SPARE.
KERNEL compute_entries(PRODUCT_PARAMETERS, global const long *starts, global long *columns, global Value *values,
                       global Value *all_sums, global ulong *bitmaps, long bitmap_words, global long *lists) {
  global Value *sums = all_sums + get_global_id(0) * width;
  global ulong *low = bitmaps + get_global_id(0) * bitmap_words, *middle = low + WORDS(width);
  global ulong *top = middle + WORDS(WORDS(width));
  global long *odd = lists + get_global_id(0) * 2 * (width + SPARE), *even = odd + width + SPARE;
  const bool has_top = width > 1 << 16;  // or else the middle level is short enough to scan
#define TAKE(place, value)                                                            \
  {                                                                                   \
    const long column = place;                                                        \
    sums[column] = add(sums[column], value);                                          \
    low[column >> 6] |= 1UL << column, middle[column >> 12] |= 1UL << (column >> 6);  \
    if (has_top) top[column >> 18] |= 1UL << (column >> 12);                          \
  }
  FOR_EACH_ROW(row) {
    const long at = starts[row];
    if (at == starts[row + 1]) continue;
    if (ADDS && merge_rows(CSR_ARGUMENTS(a), CSR_ARGUMENTS(b), row, columns + at, values + at, starts[row + 1] - at)) continue;
    FOR_EACH_TERM(row)
    long count = 0;
    OUTER_LOOP for (long word = 0; word << (has_top ? 18 : 12) < width; word++) {
      (has_top ? odd : even)[count] = word;
      count += (has_top ? top : middle)[word] != 0;
    }
    if (has_top) count = expand(even, odd, count, top);
    count = expand(even, odd, expand(odd, even, count, middle), low);
    OUTER_LOOP for (long n = 0; n < count; n++) {
      const long column = even[n];
      columns[at + n] = column, values[at + n] = sums[column];
      sums[column] = 0;
    }
  }
}
#endif
