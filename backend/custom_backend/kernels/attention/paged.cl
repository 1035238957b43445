// Checks a block table, and appends to the pages that it names. See Note [Paged attention] in attention_keys.cl.
#include "core/status.cl"
#include "core/types.cl"

typedef struct {
  long offset, first, second, third;  // the last three are strides
} Layout;

#define PLACE(layout, i, j, k) ((layout).offset + (i) * (layout).first + (j) * (layout).second + (k) * (layout).third)

#ifdef BUILD_check_pages
// Copies both as int64, with zeros for the entries that a sequence is too short to use.
KERNEL check_pages(global long *lengths, global long *table, global const STORAGE(LENGTH) *given_lengths,
                   global const STORAGE(INDEX) *given_table, Layout length_layout, Layout table_layout, long sequences,
                   long per_sequence, long page_rows, long pages, global Status *status) {
  bool bad = false;
  FOR_EACH_TASK(task, sequences * per_sequence) {
    const long b = task / per_sequence, n = task % per_sequence, length = given_lengths[PLACE(length_layout, b, 0, 0)];
    const long page = n * page_rows < length ? given_table[PLACE(table_layout, b, n, 0)] : 0;
    table[task] = page;
    if (n == 0) lengths[b] = length;
    bad |= !in_range(page, 0, pages) || !in_range(length, 0, per_sequence * page_rows + 1);
  }
  if (bad) raise_flag(status);
}
#endif

#ifdef BUILD_append
typedef struct {
  Layout key_pages, value_pages;         // page, head, row
  Layout key, value, query, cos, sin;    // sequence, head
  long sequences, key_heads, heads, width, value_width, per_sequence, page_rows;
} AppendParams;

#define ROUNDED(x) DECODE(T, ENCODE(T, x))

// Rotary position embedding, rounded as x * cos + rotate_half(x) * sin is, op by op.
INLINE void rotate(global STORAGE(T) *out, global const STORAGE(T) *x, global const STORAGE(T) *cos,
                   global const STORAGE(T) *sin, int width, int lane) {
  const int middle = width / 2;
#define ROTATED(d, other) ENCODE(T, ROUNDED(DECODE(T, x[d]) * DECODE(T, cos[d])) + ROUNDED((other) * DECODE(T, sin[d])))
  VECTOR_LOOP for (int d = lane; d < middle; d += ITEMS_PER_ROW) out[d] = ROTATED(d, -DECODE(T, x[d + middle]));
  VECTOR_LOOP for (int d = middle + lane; d < width; d += ITEMS_PER_ROW) out[d] = ROTATED(d, DECODE(T, x[d - middle]));
}

// Writes each sequence's last key and value. With ROTARY it rotates the keys first, and the `heads` queries too.
KERNEL append(AppendParams params, global STORAGE(T) *key_pages, global STORAGE(T) *value_pages, global STORAGE(T) *rotated,
              global const STORAGE(T) *key, global const STORAGE(T) *value, global const STORAGE(T) *query,
              global const STORAGE(T) *cos, global const STORAGE(T) *sin, global const long *lengths,
              global const long *table, global const Status *status) {
  const long rows = params.key_heads + params.heads;
  FOR_EACH_TASK(task, params.sequences * rows * ITEMS_PER_ROW) {
    const long b = task / ITEMS_PER_ROW / rows, h = task / ITEMS_PER_ROW % rows, last = lengths[b] - 1;
    const int lane = task % ITEMS_PER_ROW;
#define ROW_OF(array, h) (array + PLACE(params.array, b, h, 0))
    if (h >= params.key_heads) {
      const long head = h - params.key_heads;
      rotate(rotated + (b * params.heads + head) * params.width, ROW_OF(query, head), ROW_OF(cos, 0), ROW_OF(sin, 0), params.width, lane);
    } else if (!status->raised && last >= 0) {
      const long page = table[b * params.per_sequence + last / params.page_rows], row = last % params.page_rows;
      global STORAGE(T) *new_key = key_pages + PLACE(params.key_pages, page, h, row);
      global STORAGE(T) *new_value = value_pages + PLACE(params.value_pages, page, h, row);
      if (ROTARY) rotate(new_key, ROW_OF(key, h), ROW_OF(cos, 0), ROW_OF(sin, 0), params.width, lane);
      else for (int d = lane; d < params.width; d += ITEMS_PER_ROW) new_key[d] = ROW_OF(key, h)[d];
      for (int d = lane; d < params.value_width; d += ITEMS_PER_ROW) new_value[d] = ROW_OF(value, h)[d];
    }
  }
}
#endif
