// Decoding on the cpu schedule, for rows of any width. A work-item takes one query.
#include "attention/attention_operands.cl"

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

KERNEL decode(ATTENTION_PARAMETERS) {
  Value query_row[WIDTH], weights[CHUNK];
  const int value_width = params.value_width;
  for (long row = get_group_id(0); row < params.batch * params.heads * params.queries; row += get_num_groups(0)) {
    const long q = row % params.queries, h = row / params.queries % params.heads, b = row / params.queries / params.heads;
    const long kv_head = h / params.heads_per_key, keys = params.is_causal ? min(params.keys, q + 1) : params.keys;
    Value running_max = -INFINITY, sum = 0, accs[WIDTH], chunk_accs[WIDTH];
    for (int i = 0; i < value_width; i++) accs[i] = 0;
    for (int d = 0; d < params.width; d++) query_row[d] = DECODE(T, ROW(query, params.query, b, h, q)[d]);

    for (long k = 0; k < keys; k += CHUNK) {
      const int count = min(keys - k, (long)CHUNK);
      for (int r = 0; r < count; r++) {
        prefetch_row(ROW(key, params.key, b, kv_head, k + r + 8), params.width * sizeof *key);
        prefetch_row(ROW(value, params.value, b, kv_head, k + r), params.value_width * sizeof *value);
        const Value score = dot_product(query_row, ROW(key, params.key, b, kv_head, k + r), params.width) * scale;
        weights[r] = masked(&params, ROW(mask, params.mask, b, h, 0), q, k + r, score);
      }
      const Value previous_max = running_max;
      for (int r = 0; r < count; r++) running_max = weights[r] > running_max ? weights[r] : running_max;
      const Value rescale = exp_of(previous_max - finite_max(running_max));
      VECTOR_LOOP for (int r = 0; r < count; r++) weights[r] = exp_of(weights[r] - finite_max(running_max));

      Value chunk_sum = 0;
      for (int i = 0; i < value_width; i++) chunk_accs[i] = 0;
      for (int r = 0; r < count; r++) {
        global const STORAGE(T) *line = ROW(value, params.value, b, kv_head, k + r);
        const Value weight = weights[r] * dropout_factor(&params, philox_state, row, k + r, dropout_scale);
        chunk_sum += weights[r];
        VECTOR_LOOP for (int i = 0; i < value_width; i++) chunk_accs[i] = fma(weight, DECODE(T, line[i]), chunk_accs[i]);
      }
      sum = sum * rescale + chunk_sum;
      VECTOR_LOOP for (int i = 0; i < value_width; i++) accs[i] = accs[i] * rescale + chunk_accs[i];
    }

    global STORAGE(T) *result = ROW(out, params.out, b, h, q);
    VECTOR_LOOP for (int i = 0; i < value_width; i++) result[i] = ENCODE(T, accs[i] * inverse_sum(sum));
    stats[row] = (SoftmaxStats){finite_max(running_max), inverse_sum(sum)};
  }
}
