// What the attention kernels share: their operands, the mask, and dropout. operands.py packs them.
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
} Plan;

// A query's weights are exp(score - origin) * share.
typedef struct {
  Value origin, share;
} Norm;

#define ROW(array, layout, b, h, r) ((array) + (layout).offset + (b) * (layout).batch + (h) * (layout).head + (r) * (layout).row)

#define ATTENTION_PARAMETERS                                                                       \
  Plan params, Value scale, Value kept_scale, global const STORAGE(T) *query, global const STORAGE(T) *key, \
      global const STORAGE(T) *value, global const STORAGE(MASK) *mask, global STORAGE(T) *out,    \
      global Norm *norms, global const PhiloxState *stream

// What an element of a mask adds to its score.
#if MASK_IS_BOOL
#define ADDED_BY(element) ((element) ? (Value)0 : -INFINITY)
#else
#define ADDED_BY(element) DECODE(MASK, element)
#endif

INLINE Value causal(const Plan *params, long q, long k, Value score) {
  return params->is_causal && k > q ? -INFINITY : score;
}

// `mask` points at one head's matrix.
INLINE Value masked(const Plan *params, global const STORAGE(MASK) *mask, long q, long k, Value score) {
#if HAS_MASK
  score += ADDED_BY(mask[q * params->mask.row + k * params->mask_column]);
#endif
  return causal(params, q, k, score);
}

// The factor of one weight. `row` counts the queries of all heads.
INLINE Value dropout_factor(const Plan *params, global const PhiloxState *stream, long row, long k, Value kept_scale) {
#if HAS_DROPOUT
  uint words[4];
  philox(*stream, row * params->keys + k, words);
  return words[0] < params->drop_below ? 0 : kept_scale;
#else
  return 1;
#endif
}

// What scores are measured from. While every key so far is masked, any finite number serves.
INLINE Value origin_of(Value peak) { return peak == -INFINITY ? 0 : peak; }

// A query without any key gets zeros, as on the CPU.
INLINE Value share_of(Value sum) { return sum == 0 ? 0 : 1 / sum; }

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
