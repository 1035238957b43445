// Decoding on the gpu schedule. A work-group takes one query and a part of its keys, GROUP at a time.
#include "attention/attention_parts.cl"

#define READERS (GROUP < 8 ? GROUP : 8)          // neighbouring items that read one key
#define COLUMNS (GROUP < WIDTH ? GROUP : WIDTH)  // and that read one value
#define SHARE (WIDTH / COLUMNS)                  // elements of the result that an item holds
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)

// Defines `name(each, mine)`, which joins a value of every item, in two rounds.
#define DEFINE_OVER_GROUP(name, join)                                             \
  INLINE Value name(local Value *each, Value mine) {                              \
    const int me = get_local_id(0);                                               \
    SYNC();                                                                       \
    each[me] = mine;                                                              \
    SYNC();                                                                       \
    if (me < READERS) {                                                           \
      for (int i = me + READERS; i < GROUP; i += READERS) mine = join(mine, each[i]); \
      each[me] = mine;                                                            \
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
  const int me = get_local_id(0), column = me % COLUMNS, width = plan.width, value_width = plan.value_width;
  FOR_EACH_TILE(number, portion) {
    const long row = number / parts.count, part = number % parts.count, head = row / plan.queries;
    const long q = row % plan.queries, h = head % plan.heads, b = head / plan.heads, shared = h / plan.heads_per_key;
    const long end = min(plan.is_causal ? min(plan.keys, q + 1) : plan.keys, (part + 1) * parts.length);
    Value peak = -INFINITY, sum = 0, totals[SHARE];
    UNROLL for (int i = 0; i < SHARE; i++) totals[i] = 0;
    for (int d = me; d < width; d += GROUP) own_query[d] = DECODE(T, ROW(query, plan.query, b, h, q)[d]);
    SYNC();

    for (long k = part * parts.length; k < end; k += GROUP) {
      const int count = min(end - k, (long)GROUP);
      for (int r = me / READERS; r < count; r += GROUP / READERS) {
        global const STORAGE(T) *line = ROW(key, plan.key, b, shared, k + r);
        Value product = 0;
        for (int d = me % READERS; d < width; d += READERS) product = fma(own_query[d], DECODE(T, line[d]), product);
        products[me % READERS][r] = product;
      }
      SYNC();
      Value score = -INFINITY;
      if (me < count) {
        Value product = 0;
        UNROLL for (int i = 0; i < READERS; i++) product += products[i][me];
        score = masked(&plan, ROW(mask, plan.mask, b, h, 0), q, k + me, product * scale);
      }
      const Value last_peak = peak;
      peak = peak_of_group(each, higher(peak, score));
      const Value shrink = exp_of(last_peak - origin_of(peak)), weight = exp_of(score - origin_of(peak));
      sum = sum * shrink + weight;
      each[me] = weight * dropout_factor(&plan, stream, row, k + me, kept_scale);
      SYNC();

      Value added[SHARE];
      UNROLL for (int i = 0; i < SHARE; i++) added[i] = 0;
      for (int r = me / COLUMNS; r < count; r += GROUP / COLUMNS) {
        global const STORAGE(T) *line = ROW(value, plan.value, b, shared, k + r);
        UNROLL for (int i = 0; i < SHARE; i++) {
          const int d = i * COLUMNS + column;
          if (d < value_width) added[i] = fma(each[r], DECODE(T, line[d]), added[i]);
        }
      }
      UNROLL for (int i = 0; i < SHARE; i++) totals[i] = totals[i] * shrink + added[i];
    }

    sum = sum_of_group(each, sum);
#if COLUMNS < GROUP
    each[me] = totals[0];
    SYNC();
    for (int other = me + COLUMNS; me < COLUMNS && other < GROUP; other += COLUMNS) totals[0] += each[other];
#endif
    if (me == 0) store_norm(&plan, parts, partials, norms, row, part, peak, sum);
    UNROLL for (int i = 0; i < SHARE; i++) {
      const int d = i * COLUMNS + me;
      if (d >= value_width) continue;
      if (parts.count > 1) part_of(&plan, parts, partials, row, part)[PART_TOTALS + d] = totals[i];
      else ROW(out, plan.out, b, h, q)[d] = ENCODE(T, totals[i] * share_of(sum));
    }
  }
}
