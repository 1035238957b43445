// Decoding on the gpu schedule. A work-group takes one query and one split of its keys, GROUP keys at a
// time.
#include "attention/attention_split_kv.cl"

#define READERS (GROUP < 8 ? GROUP : 8)          // neighbouring items that read one key
#define COLUMNS (GROUP < WIDTH ? GROUP : WIDTH)  // and that read one value
#define ACCS_PER_ITEM (WIDTH / COLUMNS)                  // elements of the result that an item holds
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)

// Defines `name(each, mine)`, which reduces one value from every work-item, in two rounds.
#define DEFINE_OVER_GROUP(name, join)                                             \
  INLINE Value name(local Value *per_item, Value item_value) {                              \
    const int lid = get_local_id(0);                                               \
    SYNC();                                                                       \
    per_item[lid] = item_value;                                                              \
    SYNC();                                                                       \
    if (lid < READERS) {                                                           \
      for (int i = lid + READERS; i < GROUP; i += READERS) item_value = join(item_value, per_item[i]); \
      per_item[lid] = item_value;                                                            \
    }                                                                             \
    SYNC();                                                                       \
    Value all = per_item[0];                                                          \
    for (int i = 1; i < READERS; i++) all = join(all, per_item[i]);                   \
    SYNC();                                                                       \
    return all;                                                                   \
  }

DEFINE_OVER_GROUP(max_of_group, max_ignoring_nan)
DEFINE_OVER_GROUP(sum_of_group, add)

KERNEL group_decode(ATTENTION_PARAMETERS, LaunchChunk chunk, SPLIT_PARAMETERS PAGE_PARAMETERS) {
  local Value query_row[WIDTH], products[READERS][GROUP + 4], per_item[GROUP];
  const int lid = get_local_id(0), column = lid % COLUMNS, width = params.width, value_width = params.value_width;
  FOR_EACH_TILE(number, chunk) {
    const long row = number / splits.count, split = number % splits.count, head = row / params.queries;
    const long q = row % params.queries, h = head % params.heads, b = head / params.heads, kv_head = h / params.heads_per_key;
    const Keys keys = KEYS_OF(b);
    const long end = min(params.is_causal ? min(keys.count, q + 1) : keys.count, (split + 1) * splits.length);
    Value running_max = -INFINITY, sum = 0, accs[ACCS_PER_ITEM];
    UNROLL for (int i = 0; i < ACCS_PER_ITEM; i++) accs[i] = 0;
    for (int d = lid; d < width; d += GROUP) query_row[d] = DECODE(T, ROW(query, params.query, b, h, q)[d]);
    SYNC();

    for (long k = split * splits.length; k < end; k += GROUP) {
      const int count = min(end - k, (long)GROUP);
      for (int r = lid / READERS; r < count; r += GROUP / READERS) {
        const Place place = place_of(keys, k + r);
        global const STORAGE(T) *line = ROW_AT(key, place, kv_head);
        Value product = 0;
        for (int d = lid % READERS; d < width; d += READERS) product = fma(query_row[d], DECODE(T, line[d]), product);
        products[lid % READERS][r] = product;
      }
      SYNC();
      Value score = -INFINITY;
      if (lid < count) {
        Value product = 0;
        UNROLL for (int i = 0; i < READERS; i++) product += products[i][lid];
        score = masked(&params, MASK_OF(keys, b, h), q, k + lid, product * scale);
      }
      const Value previous_max = running_max;
      running_max = max_of_group(per_item, max_ignoring_nan(running_max, score));
      const Value rescale = softmax_weight(previous_max, running_max), weight = softmax_weight(score, running_max);
      sum = sum * rescale + weight;
      per_item[lid] = weight * dropout_factor(&params, philox_state, row, k + lid, dropout_scale);
      SYNC();

      Value chunk_accs[ACCS_PER_ITEM];
      UNROLL for (int i = 0; i < ACCS_PER_ITEM; i++) chunk_accs[i] = 0;
      for (int r = lid / COLUMNS; r < count; r += GROUP / COLUMNS) {
        const Place place = place_of(keys, k + r);
        global const STORAGE(T) *line = ROW_AT(value, place, kv_head);
        UNROLL for (int i = 0; i < ACCS_PER_ITEM; i++) {
          const int d = i * COLUMNS + column;
          if (d < value_width) chunk_accs[i] = fma(per_item[r], DECODE(T, line[d]), chunk_accs[i]);
        }
      }
      UNROLL for (int i = 0; i < ACCS_PER_ITEM; i++) accs[i] = accs[i] * rescale + chunk_accs[i];
    }

    sum = sum_of_group(per_item, sum);
#if COLUMNS < GROUP
    per_item[lid] = accs[0];
    SYNC();
    for (int other = lid + COLUMNS; lid < COLUMNS && other < GROUP; other += COLUMNS) accs[0] += per_item[other];
#endif
    if (lid == 0) store_stats(&params, splits, partials, stats, row, split, running_max, sum);
    UNROLL for (int i = 0; i < ACCS_PER_ITEM; i++) {
      const int d = i * COLUMNS + lid;
      if (d >= value_width) continue;
      STORE_ACC(row, split, b, h, q, d, accs[i], sum);
    }
  }
}
