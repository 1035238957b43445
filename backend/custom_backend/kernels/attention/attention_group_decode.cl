// Decoding on the gpu schedule. A work-group takes one query and a part of its keys, GROUP at a time.
#include "attention/attention_parts.cl"

#define READERS (GROUP < 8 ? GROUP : 8)          // neighbouring items that read one key
#define COLUMNS (GROUP < WIDTH ? GROUP : WIDTH)  // and that read one value
#define SHARE (WIDTH / COLUMNS)                  // elements of the result that an item holds
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)

// Defines `name(each, mine)`, which joins a value of every item, in two rounds.
#define DEFINE_OVER_GROUP(name, join)                                             \
  INLINE Value name(local Value *each, Value mine) {                              \
    const int lid = get_local_id(0);                                               \
    SYNC();                                                                       \
    each[lid] = mine;                                                              \
    SYNC();                                                                       \
    if (lid < READERS) {                                                           \
      for (int i = lid + READERS; i < GROUP; i += READERS) mine = join(mine, each[i]); \
      each[lid] = mine;                                                            \
    }                                                                             \
    SYNC();                                                                       \
    Value all = each[0];                                                          \
    for (int i = 1; i < READERS; i++) all = join(all, each[i]);                   \
    SYNC();                                                                       \
    return all;                                                                   \
  }

DEFINE_OVER_GROUP(peak_of_group, higher)
DEFINE_OVER_GROUP(sum_of_group, add)

KERNEL group_decode(ATTENTION_PARAMETERS, PART_PARAMETERS) {
  local Value own_query[WIDTH], products[READERS][GROUP + 4], each[GROUP];
  const int lid = get_local_id(0), column = lid % COLUMNS, width = params.width, value_width = params.value_width;
  FOR_EACH_TILE(number, chunk) {
    const long row = number / parts.count, part = number % parts.count, head = row / params.queries;
    const long q = row % params.queries, h = head % params.heads, b = head / params.heads, shared = h / params.heads_per_key;
    const long end = min(params.is_causal ? min(params.keys, q + 1) : params.keys, (part + 1) * parts.length);
    Value peak = -INFINITY, sum = 0, accs[SHARE];
    UNROLL for (int i = 0; i < SHARE; i++) accs[i] = 0;
    for (int d = lid; d < width; d += GROUP) own_query[d] = DECODE(T, ROW(query, params.query, b, h, q)[d]);
    SYNC();

    for (long k = part * parts.length; k < end; k += GROUP) {
      const int count = min(end - k, (long)GROUP);
      for (int r = lid / READERS; r < count; r += GROUP / READERS) {
        global const STORAGE(T) *line = ROW(key, params.key, b, shared, k + r);
        Value product = 0;
        for (int d = lid % READERS; d < width; d += READERS) product = fma(own_query[d], DECODE(T, line[d]), product);
        products[lid % READERS][r] = product;
      }
      SYNC();
      Value score = -INFINITY;
      if (lid < count) {
        Value product = 0;
        UNROLL for (int i = 0; i < READERS; i++) product += products[i][lid];
        score = masked(&params, ROW(mask, params.mask, b, h, 0), q, k + lid, product * scale);
      }
      const Value last_peak = peak;
      peak = peak_of_group(each, higher(peak, score));
      const Value shrink = exp_of(last_peak - origin_of(peak)), weight = exp_of(score - origin_of(peak));
      sum = sum * shrink + weight;
      each[lid] = weight * dropout_factor(&params, stream, row, k + lid, kept_scale);
      SYNC();

      Value added[SHARE];
      UNROLL for (int i = 0; i < SHARE; i++) added[i] = 0;
      for (int r = lid / COLUMNS; r < count; r += GROUP / COLUMNS) {
        global const STORAGE(T) *line = ROW(value, params.value, b, shared, k + r);
        UNROLL for (int i = 0; i < SHARE; i++) {
          const int d = i * COLUMNS + column;
          if (d < value_width) added[i] = fma(each[r], DECODE(T, line[d]), added[i]);
        }
      }
      UNROLL for (int i = 0; i < SHARE; i++) accs[i] = accs[i] * shrink + added[i];
    }

    sum = sum_of_group(each, sum);
#if COLUMNS < GROUP
    each[lid] = accs[0];
    SYNC();
    for (int other = lid + COLUMNS; lid < COLUMNS && other < GROUP; other += COLUMNS) accs[0] += each[other];
#endif
    if (lid == 0) store_norm(&params, parts, partials, norms, row, part, peak, sum);
    UNROLL for (int i = 0; i < SHARE; i++) {
      const int d = i * COLUMNS + lid;
      if (d >= value_width) continue;
      if (parts.count > 1) part_of(&params, parts, partials, row, part)[PART_TOTALS + d] = accs[i];
      else ROW(out, params.out, b, h, q)[d] = ENCODE(T, accs[i] * share_of(sum));
    }
  }
}
