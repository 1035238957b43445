// What the attention kernels share: their operands, the mask, and dropout. operands.py packs them.
//
// Note [Online softmax]
//
// The forward kernels see a query's scores one block of keys at a time, as in FlashAttention. For each
// query they keep the running max of its scores, the sum of exp(score - max), and accumulators of the
// values weighted by those terms. When a block raises the max, the sum and the accumulators are rescaled
// by exp(old max - new max). After the last block, the accumulators are divided by the sum.
//
// While every key so far is masked, the max is -inf and exp(score - max) would be NaN, so a finite
// number stands in for it. A query with no key at all gets zeros, as on the CPU.
//
// The backward pass recomputes the weights from each query's softmax statistics. Those are the max and
// 1 / sum, stored apart: in their logsumexp, a large max would round the sum away.
#include "core/functions.cl"
#include "random/philox.cl"

typedef struct {
  long offset, batch, head, row;  // the last three are strides; a row itself is contiguous
} Rows;

typedef struct {
  Rows query, key, value, out, mask, grad, grad_query, grad_key, grad_value;
  long mask_column;
  long batch, heads, heads_per_key, queries, keys, width, value_width;
  long is_causal;
  long drop_below;  // a weight is dropped if its random word is below this
} AttentionParams;

// A query's softmax statistics: its weights are exp(score - row_max) * inv_sum.
typedef struct {
  Value row_max, inv_sum;
} SoftmaxStats;

#define ROW(array, layout, b, h, r) ((array) + (layout).offset + (b) * (layout).batch + (h) * (layout).head + (r) * (layout).row)

#define ATTENTION_PARAMETERS                                                                       \
  AttentionParams params, Value scale, Value dropout_scale, global const STORAGE(T) *query, global const STORAGE(T) *key, \
      global const STORAGE(T) *value, global const STORAGE(MASK) *mask, global STORAGE(T) *out,    \
      global SoftmaxStats *stats, global const PhiloxState *philox_state

// What an element of a mask adds to its score.
#if MASK_IS_BOOL
#define ADDED_BY(element) ((element) ? (Value)0 : -INFINITY)
#else
#define ADDED_BY(element) DECODE(MASK, element)
#endif

INLINE Value causal(const AttentionParams *params, long q, long k, Value score) {
  return params->is_causal && k > q ? -INFINITY : score;
}

// `mask` points at one head's matrix.
INLINE Value masked(const AttentionParams *params, global const STORAGE(MASK) *mask, long q, long k, Value score) {
#if HAS_MASK
  score += ADDED_BY(mask[q * params->mask.row + k * params->mask_column]);
#endif
  return causal(params, q, k, score);
}

// The factor of one weight. `row` counts the queries of all heads.
INLINE Value dropout_factor(const AttentionParams *params, global const PhiloxState *philox_state, long row, long k, Value dropout_scale) {
#if HAS_DROPOUT
  uint words[4];
  philox(*philox_state, row * params->keys + k, words);
  return words[0] < params->drop_below ? 0 : dropout_scale;
#else
  return 1;
#endif
}

// See Note [Online softmax] for these two.
INLINE Value finite_max(Value running_max) { return running_max == -INFINITY ? 0 : running_max; }

INLINE Value inverse_sum(Value sum) { return sum == 0 ? 0 : 1 / sum; }

// A file that comes before a `forward` kernel may change its scores, and leave out blocks of them.
#ifndef MODIFIED
#define MORE_PARAMETERS
#define BEGIN
#define MODIFIED(b, h, q, k, score) (score)
#define END
#endif
#ifndef SKIPS
#define SKIPS(b, h, q, q_end, k, k_end) false
#endif
