// Split-KV, for queries that are too few to fill a device. Each split of the keys stores its row max,
// its sum of weights, and its accumulators before they are divided by that sum. See Note [Online
// softmax] in attention_operands.cl.
#include "attention/attention_operands.cl"
#include "matmul/launch_chunk.cl"

typedef struct {
  long count, length;
} Splits;

#define SPLIT_PARAMETERS LaunchChunk chunk, Splits splits, global Value *partials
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

#ifdef BUILD_combine_splits
KERNEL combine_splits(AttentionParams params, Splits splits, global Value *partials, global STORAGE(T) *out, global SoftmaxStats *stats) {
  FOR_EACH_TASK(task, params.batch * params.heads * params.queries * params.value_width) {
    const long row = task / params.value_width, d = task % params.value_width, head = row / params.queries;
    Value running_max = -INFINITY, sum = 0, acc = 0;
    for (long split = 0; split < splits.count; split++) {
      running_max = max_ignoring_nan(running_max, partial_of(&params, splits, partials, row, split)[PARTIAL_MAX]);
    }
    for (long split = 0; split < splits.count; split++) {
      global const Value *partial = partial_of(&params, splits, partials, row, split);
      const Value rescale = exp_of(partial[PARTIAL_MAX] - finite_max(running_max));
      sum = fma(partial[PARTIAL_SUM], rescale, sum);
      acc = fma(partial[PARTIAL_ACCS + d], rescale, acc);
    }
    ROW(out, params.out, head / params.heads, head % params.heads, row % params.queries)[d] = ENCODE(T, acc * inverse_sum(sum));
    if (d == 0) stats[row] = (SoftmaxStats){finite_max(running_max), inverse_sum(sum)};
  }
}
#endif
