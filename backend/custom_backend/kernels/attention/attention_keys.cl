// Where the decode kernels find a sequence's keys and values. paged.py has the host's half.
//
// Note [Paged attention]
//
// With PAGED, the "batch" of the keys and values counts pages. A sequence has a length, and a row of the block table
// that lists its pages. check_pages in paged.cl has checked both, and after a failed check no sequence has keys.
//
// Keys are numbered from the first that a query sees, and are split at the same numbers with or without pages. So
// a result does not depend on where they lie, or on how much room there is for more.
#include "attention/attention_operands.cl"

typedef struct {
  long rows, per_sequence;  // of a page, and entries in a row of the block table
  long window;              // how many of its last keys a sequence attends to
} Pages;

#if PAGED
#define PAGE_PARAMETERS , Pages pages, global const long *lengths, global const long *block_table, global const Status *status
#define KEYS_OF(b) paged_keys(b, pages, lengths, block_table, status)
#else
#define PAGE_PARAMETERS
#define KEYS_OF(b) ((Keys){0, params.keys, b})
#endif

typedef struct {
  long skipped, count;  // the keys before its window, and within it
#if PAGED
  long page_rows;
  global const long *pages;
#else
  long batch;
#endif
} Keys;

// Of one key and its value.
typedef struct {
  long page, row;
  long run;  // keys from here on that lie in consecutive rows
} Place;

#if PAGED
INLINE Keys paged_keys(long b PAGE_PARAMETERS) {
  const long length = status->raised ? 0 : lengths[b], count = min(length, pages.window);
  return (Keys){length - count, count, pages.rows, block_table + b * pages.per_sequence};
}
#endif

INLINE Place place_of(Keys keys, long k) {
#if PAGED
  const uint at = keys.skipped + k, page = at / (uint)keys.page_rows, row = at - page * (uint)keys.page_rows;
  return (Place){keys.pages[page], row, keys.page_rows - row};
#else
  return (Place){keys.batch, k, LONG_MAX};
#endif
}

#define ROW_AT(array, place, h) ROW(array, params.array, (place).page, h, (place).row)

// The row of the mask, from the first key that is seen.
#define MASK_OF(keys, b, h) (ROW(mask, params.mask, b, h, 0) + (keys).skipped * params.mask_column)
