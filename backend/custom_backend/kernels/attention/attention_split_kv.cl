// Split-KV, for decoding and other queries that are too few to fill a device. Each split of the keys stores its row max,
// its sum of weights, and its accumulators before they are divided by that sum. See Note [Online
// softmax] in attention_operands.cl.
#include "attention/attention_keys.cl"
#include "matmul/launch_chunk.cl"

typedef struct {
  long count, length;
} Splits;

#define SPLIT_PARAMETERS Splits splits, global Value *partials
#define PARTIAL_MAX 0
#define PARTIAL_SUM 1
#define PARTIAL_ACCS 2

// `row` counts the queries of all heads.
INLINE global Value *partial_of(const AttentionParams *params, Splits splits, global Value *partials, long row, long split) {
  return partials + (row * splits.count + split) * (PARTIAL_ACCS + params->value_width);
}

INLINE void store_stats(const AttentionParams *params, Splits splits, global Value *partials, global SoftmaxStats *stats, long row, long split,
                       Value running_max, Value sum) {
  if (splits.count == 1) {
    stats[row] = (SoftmaxStats){finite_max(running_max), inverse_sum(sum)};
  } else {
    global Value *partial = partial_of(params, splits, partials, row, split);
    partial[PARTIAL_MAX] = running_max, partial[PARTIAL_SUM] = sum;
  }
}

// The row max ignores NaN, which still reaches the sum.
INLINE Value max_ignoring_nan(Value running_max, Value score) { return score > running_max ? score : running_max; }

// The splits that a sequence has keys for. Later ones need store nothing.
INLINE long used_splits(Splits splits, Keys keys) { return max((keys.count + splits.length - 1) / splits.length, 1L); }

// The decode kernels' end: a split's accumulator, or the result if there is only one split.
#define STORE_ACC(row, split, b, h, q, d, acc, sum)                                                  \
  if (splits.count > 1) partial_of(&params, splits, partials, row, split)[PARTIAL_ACCS + (d)] = (acc); \
  else ROW(out, params.out, b, h, q)[d] = ENCODE(T, (acc) * inverse_sum(sum))

#ifdef BUILD_combine_splits
// A task takes COLUMNS columns of one row.
KERNEL combine_splits(AttentionParams params, Splits splits, global const Value *partials, global STORAGE(T) *out,
                      global SoftmaxStats *stats PAGE_PARAMETERS) {
  const long parts = (params.value_width + COLUMNS - 1) / COLUMNS, pitch = PARTIAL_ACCS + params.value_width;
  FOR_EACH_TASK(task, params.batch * params.heads * params.queries * parts) {
    const long row = task / parts, first = task % parts * COLUMNS, head = row / params.queries, b = head / params.heads;
    const long used = used_splits(splits, KEYS_OF(b));
    const int columns = min(params.value_width - first, (long)COLUMNS);
    global const Value *of_row = partials + row * splits.count * pitch;
    Value running_max = -INFINITY, sum = 0, accs[COLUMNS] = {0};
    for (long split = 0; split < used; split++) running_max = max_ignoring_nan(running_max, of_row[split * pitch + PARTIAL_MAX]);
    for (long split = 0; split < used; split++) {
      global const Value *partial = of_row + split * pitch;
      const Value rescale = softmax_weight(partial[PARTIAL_MAX], running_max);
      sum = fma(partial[PARTIAL_SUM], rescale, sum);
      VECTOR_LOOP for (int d = 0; d < COLUMNS && d < columns; d++) accs[d] = fma(partial[PARTIAL_ACCS + first + d], rescale, accs[d]);
    }
    global STORAGE(T) *result = ROW(out, params.out, b, head % params.heads, row % params.queries) + first;
    VECTOR_LOOP for (int d = 0; d < COLUMNS && d < columns; d++) result[d] = ENCODE(T, accs[d] * inverse_sum(sum));
    if (first == 0) stats[row] = (SoftmaxStats){finite_max(running_max), inverse_sum(sum)};
  }
}
#endif
