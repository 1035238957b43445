// Decoding on the cpu schedule, for rows of whole vectors. A work-item takes several queries that
// share their keys, whatever their heads, so each key and value is read once for all of them.
#include "attention/attention_operands.cl"
#include "matmul/register_tile.cl"

#define QUERIES 4
#define KEYS 4    // whose scores are summed together
#define CHUNK 64  // keys. While theirs are read their values are fetched, and then the next keys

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

INLINE void add_values(Value (*accs)[WIDTH], const Value *shrink, const Value (*weights)[CHUNK], int width,
                       global const STORAGE(T) *values, long value_row, int count,
                       global const STORAGE(T) *ahead, long ahead_row) {
  for (int d = 0; d < width; d += VECTORS * LANES) {
    Vector part[QUERIES][VECTORS];
    UNROLL for (int q = 0; q < QUERIES; q++) UNROLL for (int v = 0; v < VECTORS; v++) part[q][v] = 0;
    for (int k = 0; k < count; k++) UNROLL for (int v = 0; v < VECTORS; v++) {
      const int at = min(d + v * LANES, width - LANES);
      PREFETCH(ahead + k * ahead_row + at);
      const Vector value = read_vector(values + k * value_row + at);
      UNROLL for (int q = 0; q < QUERIES; q++) part[q][v] = MULTIPLY_VALUES(weights[q][k], value, part[q][v]);
    }
    UNROLL for (int q = 0; q < QUERIES; q++) UNROLL for (int v = 0; v < VECTORS; v++) {
      Value *acc = accs[q] + d + v * LANES;
      if (d + v * LANES < width) STORE_VECTOR(LOAD_VECTOR(acc) * shrink[q] + part[q][v], acc);
    }
  }
}

// NaN is passed over here. It spoils the sum all the same.
INLINE Value peak_of(const Value *scores, Value peak) {
  Vector most = peak;
  UNROLL for (int k = 0; k < CHUNK; k += LANES) most = select(most, LOAD_VECTOR(scores + k), LOAD_VECTOR(scores + k) > most);
  UNROLL for (int width = LANES; width > 1; width /= 2) {
    const Vector even = (Vector)(most.even, most.even), odd = (Vector)(most.odd, most.odd);
    most = select(even, odd, odd > even);
  }
  return most.s0;
}

KERNEL few_queries(ATTENTION_PARAMETERS) {
  Value queries[QUERIES][WIDTH] ALIGNED, accs[QUERIES][WIDTH] ALIGNED, weights[QUERIES][CHUNK] ALIGNED;
  const long sharers = params.heads_per_key * params.queries, sets = (sharers + QUERIES - 1) / QUERIES;
  const long key_heads = params.heads / params.heads_per_key, keys = params.is_causal ? min(params.keys, params.queries) : params.keys;
  FOR_EACH_TASK(task, params.batch * key_heads * sets) {
    const long first = task % sets * QUERIES, shared = task / sets % key_heads, b = task / sets / key_heads;
    const long first_row = (b * key_heads + shared) * sharers + first;
    const int rows = min(sharers - first, (long)QUERIES);
    long head[QUERIES], place[QUERIES];
    Value peak[QUERIES], sum[QUERIES], shrink[QUERIES];
    for (int q = 0; q < QUERIES; q++) {
      const long sharer = first + min(q, rows - 1);
      head[q] = shared * params.heads_per_key + sharer / params.queries, place[q] = sharer % params.queries;
      peak[q] = -INFINITY, sum[q] = shrink[q] = 0;
      for (int d = 0; d < params.width; d += LANES) {
        STORE_VECTOR(read_vector(ROW(query, params.query, b, head[q], place[q]) + d), queries[q] + d);
      }
      for (int d = 0; d < params.value_width; d += LANES) STORE_VECTOR((Vector)0, accs[q] + d);
    }

    for (long k = 0; k < keys; k += CHUNK) {
      const int count = min(keys - k, (long)CHUNK);
      global const STORAGE(T) *values = ROW(value, params.value, b, shared, k);
      score_keys(weights, queries, params.width, ROW(key, params.key, b, shared, k), params.key.row, count, values, params.value.row);
      for (int q = 0; q < rows; q++) {
        global const STORAGE(MASK) *own_mask = ROW(mask, params.mask, b, head[q], 0);
        Value *own = weights[q];
#define MASK_SCORES VECTOR_LOOP for (int i = 0; i < count; i++) own[i] = masked(&params, own_mask, place[q], k + i, own[i] * scale)
        if (params.mask_column == 1) MASK_SCORES;  // which then has no gathers
        else MASK_SCORES;
        for (int i = count; i < CHUNK; i++) own[i] = -INFINITY;
        const Value next_peak = peak_of(own, peak[q]), origin = origin_of(next_peak);
        VECTOR_LOOP for (int i = 0; i < CHUNK; i++) own[i] = exp_of(own[i] - origin);
        Vector added = 0;
        UNROLL for (int i = 0; i < CHUNK; i += LANES) added += LOAD_VECTOR(own + i);
        shrink[q] = exp_of(peak[q] - origin);
        sum[q] = sum[q] * shrink[q] + sum_of_lanes(added);
        peak[q] = next_peak;
        for (int i = 0; HAS_DROPOUT && i < count; i++) own[i] *= dropout_factor(&params, stream, first_row + q, k + i, kept_scale);
      }
      add_values(accs, shrink, weights, params.value_width, values, params.value.row, count,
                 ROW(key, params.key, b, shared, k + CHUNK), params.key.row);
    }

    for (int q = 0; q < rows; q++) {
      global STORAGE(T) *result = ROW(out, params.out, b, head[q], place[q]);
      const Value share = share_of(sum[q]);
      VECTOR_LOOP for (int d = 0; d < params.value_width; d++) result[d] = ENCODE(T, accs[q][d] * share);
      norms[first_row + q] = (Norm){origin_of(peak[q]), share};
    }
  }
}
