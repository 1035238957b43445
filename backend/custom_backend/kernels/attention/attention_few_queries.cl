// Decoding on the cpu schedule, for rows of whole vectors. A work-item takes several queries that
// share their keys, whatever their heads, and one split of those. So each key and value is read once for all of them.
#include "attention/attention_split_kv.cl"
#include "matmul/micro_kernel.cl"

#define QUERIES 4
#define KEYS 4    // whose scores are summed together
#define CHUNK 64  // keys in a block. Its values are prefetched while its keys are read, and then the next block's keys

// The offsets of one head's CHUNK rows from key `first` on. Those past the last key repeat it.
INLINE void find_rows(long *offsets, Rows layout, Keys keys, long head, long first) {
  for (int n = 0; n < CHUNK;) {
    const long k = min(first + n, keys.count - 1), left = keys.count - k;
    const Place place = place_of(keys, k);
    const long start = ROW(0, layout, place.page, head, place.row), step = left > 1 ? layout.row : 0;
    const int run = min(left > 1 ? min(place.run, left) : CHUNK, (long)(CHUNK - n));
    VECTOR_LOOP for (int i = 0; i < run; i++) offsets[n + i] = start + i * step;
    n += run;
  }
}

INLINE void score_keys(Value (*scores)[CHUNK], const Value (*queries)[WIDTH], int width, int count,
                       global const STORAGE(T) *keys, const long *rows, global const STORAGE(T) *ahead, const long *ahead_rows) {
  for (int first = 0; first < count; first += KEYS) {
    Vector acc[QUERIES * KEYS];
    UNROLL for (int i = 0; i < QUERIES * KEYS; i++) acc[i] = 0;
    for (int d = 0; d < width; d += LANES) UNROLL for (int k = 0; k < KEYS; k++) {
      PREFETCH(ahead + ahead_rows[first + k] + d);
      const Vector key = read_vector(keys + rows[first + k] + d);
      UNROLL for (int q = 0; q < QUERIES; q++) acc[q * KEYS + k] = fma(LOAD_VECTOR(queries[q] + d), key, acc[q * KEYS + k]);
    }
    Value sums[QUERIES * KEYS] ALIGNED;
    horizontal_sums(acc, QUERIES * KEYS);
    UNROLL for (int i = 0; i < QUERIES * KEYS / LANES; i++) STORE_VECTOR(acc[i], sums + i * LANES);
    UNROLL for (int q = 0; q < QUERIES; q++) vstore4(vload4(q, sums), 0, scores[q] + first);
  }
}

INLINE void add_values(Value (*accs)[WIDTH], const Value *rescale, const Value (*weights)[CHUNK], int width, int count,
                       global const STORAGE(T) *values, const long *rows, global const STORAGE(T) *ahead, const long *ahead_rows) {
  for (int d = 0; d < width; d += VECTORS * LANES) {
    Vector chunk_accs[QUERIES][VECTORS];
    UNROLL for (int q = 0; q < QUERIES; q++) UNROLL for (int v = 0; v < VECTORS; v++) chunk_accs[q][v] = 0;
    for (int k = 0; k < count; k++) UNROLL for (int v = 0; v < VECTORS; v++) {
      const int at = min(d + v * LANES, width - LANES);
      PREFETCH(ahead + ahead_rows[k] + at);
      const Vector value = read_vector(values + rows[k] + at);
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

KERNEL few_queries(ATTENTION_PARAMETERS, SPLIT_PARAMETERS PAGE_PARAMETERS) {
  Value queries[QUERIES][WIDTH] ALIGNED, accs[QUERIES][WIDTH] ALIGNED, weights[QUERIES][CHUNK] ALIGNED;
  const long group_rows = params.heads_per_key * params.queries, sets = (group_rows + QUERIES - 1) / QUERIES;
  const long key_heads = params.heads / params.heads_per_key;
  long key_rows[CHUNK], value_rows[CHUNK];
  FOR_EACH_TASK(task, params.batch * key_heads * splits.count * sets) {
    const long first = task % sets * QUERIES, split = task / sets % splits.count, head_number = task / sets / splits.count;
    const long kv_head = head_number % key_heads, b = head_number / key_heads;
    const Keys keys = KEYS_OF(b);
    if (split >= used_splits(splits, keys)) continue;
    const long start = split * splits.length, end = min(params.is_causal ? min(keys.count, params.queries) : keys.count, start + splits.length);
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

    if (start < end) find_rows(key_rows, params.key, keys, kv_head, start);
    for (long k = start; k < end; k += CHUNK) {
      const int count = min(end - k, (long)CHUNK);
      find_rows(value_rows, params.value, keys, kv_head, k);
      score_keys(weights, queries, params.width, count, key, key_rows, value, value_rows);
      for (int q = 0; q < rows; q++) {
        global const STORAGE(MASK) *head_mask = MASK_OF(keys, b, head[q]);
        Value *row_weights = weights[q];
#define MASK_SCORES VECTOR_LOOP for (int i = 0; i < count; i++) row_weights[i] = masked(&params, head_mask, place[q], k + i, row_weights[i] * scale)
        if (params.mask_column == 1) MASK_SCORES;  // a constant stride needs no gather instructions
        else MASK_SCORES;
        for (int i = count; i < CHUNK; i++) row_weights[i] = -INFINITY;
        const Value next_max = max_score(row_weights, running_max[q]);
        VECTOR_LOOP for (int i = 0; i < CHUNK; i++) row_weights[i] = softmax_weight(row_weights[i], next_max);
        Vector chunk_sum = 0;
        UNROLL for (int i = 0; i < CHUNK; i += LANES) chunk_sum += LOAD_VECTOR(row_weights + i);
        rescale[q] = softmax_weight(running_max[q], next_max);
        sum[q] = sum[q] * rescale[q] + sum_of_lanes(chunk_sum);
        running_max[q] = next_max;
        for (int i = 0; HAS_DROPOUT && i < count; i++) row_weights[i] *= dropout_factor(&params, philox_state, first_row + q, k + i, dropout_scale);
      }
      find_rows(key_rows, params.key, keys, kv_head, k + CHUNK);
      add_values(accs, rescale, weights, params.value_width, count, value, value_rows, key, key_rows);
    }

    for (int q = 0; q < rows; q++) {
      VECTOR_LOOP for (int d = 0; d < params.value_width; d++) STORE_ACC(first_row + q, split, b, head[q], place[q], d, accs[q][d], sum[q]);
      store_stats(&params, splits, partials, stats, first_row + q, split, running_max[q], sum[q]);
    }
  }
}
