// Decoding on the cpu schedule, for rows of whole vectors. A work-item takes several queries that
// share their keys, whatever their heads, so each key and value is read once for all of them.
#include "attention/attention_operands.cl"
#include "matmul/micro_kernel.cl"

#define QUERIES 4
#define KEYS 4    // whose scores are summed together
#define CHUNK 64  // keys in a block. Its values are prefetched while its keys are read, and then the next block's keys

INLINE void score_keys(Value (*scores)[CHUNK], const Value (*queries)[WIDTH], int width,
                       global const STORAGE(T) *keys, long key_row, int count,
                       global const STORAGE(T) *ahead, long ahead_row) {
  for (int first = 0; first < count; first += KEYS) {
    Vector acc[QUERIES * KEYS];
    UNROLL for (int i = 0; i < QUERIES * KEYS; i++) acc[i] = 0;
    for (int d = 0; d < width; d += LANES) UNROLL for (int k = 0; k < KEYS; k++) {
      PREFETCH(ahead + (first + k) * ahead_row + d);
      const Vector key = read_vector(keys + min(first + k, count - 1) * key_row + d);
      UNROLL for (int q = 0; q < QUERIES; q++) acc[q * KEYS + k] = fma(LOAD_VECTOR(queries[q] + d), key, acc[q * KEYS + k]);
    }
    Value sums[QUERIES * KEYS] ALIGNED;
    horizontal_sums(acc, QUERIES * KEYS);
    UNROLL for (int i = 0; i < QUERIES * KEYS / LANES; i++) STORE_VECTOR(acc[i], sums + i * LANES);
    UNROLL for (int q = 0; q < QUERIES; q++) vstore4(vload4(q, sums), 0, scores[q] + first);
  }
}

INLINE void add_values(Value (*accs)[WIDTH], const Value *rescale, const Value (*weights)[CHUNK], int width,
                       global const STORAGE(T) *values, long value_row, int count,
                       global const STORAGE(T) *ahead, long ahead_row) {
  for (int d = 0; d < width; d += VECTORS * LANES) {
    Vector chunk_accs[QUERIES][VECTORS];
    UNROLL for (int q = 0; q < QUERIES; q++) UNROLL for (int v = 0; v < VECTORS; v++) chunk_accs[q][v] = 0;
    for (int k = 0; k < count; k++) UNROLL for (int v = 0; v < VECTORS; v++) {
      const int at = min(d + v * LANES, width - LANES);
      PREFETCH(ahead + k * ahead_row + at);
      const Vector value = read_vector(values + k * value_row + at);
      UNROLL for (int q = 0; q < QUERIES; q++) chunk_accs[q][v] = MULTIPLY_VALUES(weights[q][k], value, chunk_accs[q][v]);
    }
    UNROLL for (int q = 0; q < QUERIES; q++) UNROLL for (int v = 0; v < VECTORS; v++) {
      Value *acc = accs[q] + d + v * LANES;
      if (d + v * LANES < width) STORE_VECTOR(LOAD_VECTOR(acc) * rescale[q] + chunk_accs[q][v], acc);
    }
  }
}

// The row max ignores NaN, which still reaches the sum.
INLINE Value max_score(const Value *scores, Value running_max) {
  Vector most = running_max;
  UNROLL for (int k = 0; k < CHUNK; k += LANES) most = select(most, LOAD_VECTOR(scores + k), LOAD_VECTOR(scores + k) > most);
  UNROLL for (int width = LANES; width > 1; width /= 2) {
    const Vector even = (Vector)(most.even, most.even), odd = (Vector)(most.odd, most.odd);
    most = select(even, odd, odd > even);
  }
  return most.s0;
}

KERNEL few_queries(ATTENTION_PARAMETERS) {
  Value queries[QUERIES][WIDTH] ALIGNED, accs[QUERIES][WIDTH] ALIGNED, weights[QUERIES][CHUNK] ALIGNED;
  const long group_rows = params.heads_per_key * params.queries, sets = (group_rows + QUERIES - 1) / QUERIES;
  const long key_heads = params.heads / params.heads_per_key, keys = params.is_causal ? min(params.keys, params.queries) : params.keys;
  FOR_EACH_TASK(task, params.batch * key_heads * sets) {
    const long first = task % sets * QUERIES, kv_head = task / sets % key_heads, b = task / sets / key_heads;
    const long first_row = (b * key_heads + kv_head) * group_rows + first;
    const int rows = min(group_rows - first, (long)QUERIES);
    long head[QUERIES], place[QUERIES];
    Value running_max[QUERIES], sum[QUERIES], rescale[QUERIES];
    for (int q = 0; q < QUERIES; q++) {
      const long group_row = first + min(q, rows - 1);
      head[q] = kv_head * params.heads_per_key + group_row / params.queries, place[q] = group_row % params.queries;
      running_max[q] = -INFINITY, sum[q] = rescale[q] = 0;
      for (int d = 0; d < params.width; d += LANES) {
        STORE_VECTOR(read_vector(ROW(query, params.query, b, head[q], place[q]) + d), queries[q] + d);
      }
      for (int d = 0; d < params.value_width; d += LANES) STORE_VECTOR((Vector)0, accs[q] + d);
    }

    for (long k = 0; k < keys; k += CHUNK) {
      const int count = min(keys - k, (long)CHUNK);
      global const STORAGE(T) *values = ROW(value, params.value, b, kv_head, k);
      score_keys(weights, queries, params.width, ROW(key, params.key, b, kv_head, k), params.key.row, count, values, params.value.row);
      for (int q = 0; q < rows; q++) {
        global const STORAGE(MASK) *head_mask = ROW(mask, params.mask, b, head[q], 0);
        Value *row_weights = weights[q];
#define MASK_SCORES VECTOR_LOOP for (int i = 0; i < count; i++) row_weights[i] = masked(&params, head_mask, place[q], k + i, row_weights[i] * scale)
        if (params.mask_column == 1) MASK_SCORES;  // a constant stride needs no gather instructions
        else MASK_SCORES;
        for (int i = count; i < CHUNK; i++) row_weights[i] = -INFINITY;
        const Value next_max = max_score(row_weights, running_max[q]), row_max = finite_max(next_max);
        VECTOR_LOOP for (int i = 0; i < CHUNK; i++) row_weights[i] = exp_of(row_weights[i] - row_max);
        Vector chunk_sum = 0;
        UNROLL for (int i = 0; i < CHUNK; i += LANES) chunk_sum += LOAD_VECTOR(row_weights + i);
        rescale[q] = exp_of(running_max[q] - row_max);
        sum[q] = sum[q] * rescale[q] + sum_of_lanes(chunk_sum);
        running_max[q] = next_max;
        for (int i = 0; HAS_DROPOUT && i < count; i++) row_weights[i] *= dropout_factor(&params, philox_state, first_row + q, k + i, dropout_scale);
      }
      add_values(accs, rescale, weights, params.value_width, values, params.value.row, count,
                 ROW(key, params.key, b, kv_head, k + CHUNK), params.key.row);
    }

    for (int q = 0; q < rows; q++) {
      global STORAGE(T) *result = ROW(out, params.out, b, head[q], place[q]);
      const Value inv_sum = inverse_sum(sum[q]);
      VECTOR_LOOP for (int d = 0; d < params.value_width; d++) result[d] = ENCODE(T, accs[q][d] * inv_sum);
      stats[first_row + q] = (SoftmaxStats){finite_max(running_max[q]), inv_sum};
    }
  }
}
