// Decoding on the cpu schedule, for rows of any width. A work-item takes one query, and one split of its keys.
#include "attention/attention_split_kv.cl"

#define CHUNK 128

INLINE Value dot_product(const Value *query, global const STORAGE(T) *key, int width) {
  Value lanes[16], acc = 0;
  int d = 0;
  UNROLL for (int i = 0; i < 16; i++) lanes[i] = 0;
  for (; d + 16 <= width; d += 16) {
    VECTOR_LOOP for (int i = 0; i < 16; i++) lanes[i] = fma(query[d + i], DECODE(T, key[d + i]), lanes[i]);
  }
  for (; d < width; d++) acc = fma(query[d], DECODE(T, key[d]), acc);
  return acc + sum_of_16(lanes);
}

KERNEL decode(ATTENTION_PARAMETERS, SPLIT_PARAMETERS PAGE_PARAMETERS) {
  Value query_row[WIDTH], weights[CHUNK];
  const int value_width = params.value_width;
  for (long task = get_group_id(0); task < params.batch * params.heads * params.queries * splits.count; task += get_num_groups(0)) {
    const long row = task / splits.count, split = task % splits.count;
    const long q = row % params.queries, h = row / params.queries % params.heads, b = row / params.queries / params.heads;
    const long kv_head = h / params.heads_per_key;
    const Keys keys = KEYS_OF(b);
    if (split >= used_splits(splits, keys)) continue;
    const long end = min(params.is_causal ? min(keys.count, q + 1) : keys.count, (split + 1) * splits.length);
    Value running_max = -INFINITY, sum = 0, accs[WIDTH], chunk_accs[WIDTH];
    for (int i = 0; i < value_width; i++) accs[i] = 0;
    for (int d = 0; d < params.width; d++) query_row[d] = DECODE(T, ROW(query, params.query, b, h, q)[d]);

    for (long k = split * splits.length; k < end; k += CHUNK) {
      const int count = min(end - k, (long)CHUNK);
      for (int r = 0; r < count; r++) {
        const Place place = place_of(keys, k + r);
        prefetch_row(ROW_AT(key, place, kv_head) + 8 * params.key.row, params.width * sizeof *key);
        prefetch_row(ROW_AT(value, place, kv_head), params.value_width * sizeof *value);
        const Value score = dot_product(query_row, ROW_AT(key, place, kv_head), params.width) * scale;
        weights[r] = masked(&params, MASK_OF(keys, b, h), q, k + r, score);
      }
      const Value previous_max = running_max;
      for (int r = 0; r < count; r++) running_max = weights[r] > running_max ? weights[r] : running_max;
      const Value rescale = softmax_weight(previous_max, running_max);
      VECTOR_LOOP for (int r = 0; r < count; r++) weights[r] = softmax_weight(weights[r], running_max);

      Value chunk_sum = 0;
      for (int i = 0; i < value_width; i++) chunk_accs[i] = 0;
      for (int r = 0; r < count; r++) {
        const Place place = place_of(keys, k + r);
        global const STORAGE(T) *line = ROW_AT(value, place, kv_head);
        const Value weight = weights[r] * dropout_factor(&params, philox_state, row, k + r, dropout_scale);
        chunk_sum += weights[r];
        VECTOR_LOOP for (int i = 0; i < value_width; i++) chunk_accs[i] = fma(weight, DECODE(T, line[i]), chunk_accs[i]);
      }
      sum = sum * rescale + chunk_sum;
      VECTOR_LOOP for (int i = 0; i < value_width; i++) accs[i] = accs[i] * rescale + chunk_accs[i];
    }

    VECTOR_LOOP for (int i = 0; i < value_width; i++) STORE_ACC(row, split, b, h, q, i, accs[i], sum);
    store_stats(&params, splits, partials, stats, row, split, running_max, sum);
  }
}
