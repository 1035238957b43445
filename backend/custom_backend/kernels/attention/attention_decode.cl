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
  Value own_query[WIDTH], weights[CHUNK];
  const int value_width = params.value_width;
  for (long row = get_group_id(0); row < params.batch * params.heads * params.queries; row += get_num_groups(0)) {
    const long q = row % params.queries, h = row / params.queries % params.heads, b = row / params.queries / params.heads;
    const long shared = h / params.heads_per_key, keys = params.is_causal ? min(params.keys, q + 1) : params.keys;
    Value peak = -INFINITY, sum = 0, accs[WIDTH], part[WIDTH];
    for (int i = 0; i < value_width; i++) accs[i] = 0;
    for (int d = 0; d < params.width; d++) own_query[d] = DECODE(T, ROW(query, params.query, b, h, q)[d]);

    for (long k = 0; k < keys; k += CHUNK) {
      const int count = min(keys - k, (long)CHUNK);
      for (int r = 0; r < count; r++) {
        prefetch_row(ROW(key, params.key, b, shared, k + r + 8), params.width * sizeof *key);
        prefetch_row(ROW(value, params.value, b, shared, k + r), params.value_width * sizeof *value);
        const Value score = dot_product(own_query, ROW(key, params.key, b, shared, k + r), params.width) * scale;
        weights[r] = masked(&params, ROW(mask, params.mask, b, h, 0), q, k + r, score);
      }
      const Value last_peak = peak;
      for (int r = 0; r < count; r++) peak = weights[r] > peak ? weights[r] : peak;
      const Value shrink = exp_of(last_peak - origin_of(peak));
      VECTOR_LOOP for (int r = 0; r < count; r++) weights[r] = exp_of(weights[r] - origin_of(peak));

      Value added = 0;
      for (int i = 0; i < value_width; i++) part[i] = 0;
      for (int r = 0; r < count; r++) {
        global const STORAGE(T) *line = ROW(value, params.value, b, shared, k + r);
        const Value weight = weights[r] * dropout_factor(&params, stream, row, k + r, kept_scale);
        added += weights[r];
        VECTOR_LOOP for (int i = 0; i < value_width; i++) part[i] = fma(weight, DECODE(T, line[i]), part[i]);
      }
      sum = sum * shrink + added;
      VECTOR_LOOP for (int i = 0; i < value_width; i++) accs[i] = accs[i] * shrink + part[i];
    }

    global STORAGE(T) *result = ROW(out, params.out, b, h, q);
    VECTOR_LOOP for (int i = 0; i < value_width; i++) result[i] = ENCODE(T, accs[i] * share_of(sum));
    norms[row] = (Norm){origin_of(peak), share_of(sum)};
  }
}
