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
#include "core/status.cl"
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
  long first_query, first_key, all_keys;  // see Note [Attention over sequences]
} AttentionParams;

// A query's softmax statistics: its weights are exp(score - row_max) * inv_sum.
typedef struct {
  Value row_max, inv_sum;
} SoftmaxStats;

#define ROW(array, layout, b, h, r) ((array) + (layout).offset + (b) * (layout).batch + (h) * (layout).head + (r) * (layout).row)

#define ATTENTION_PARAMETERS                                                                       \
  AttentionParams params, Value scale, Value dropout_scale, global const STORAGE(T) *query, global const STORAGE(T) *key, \
      global const STORAGE(T) *value, global const STORAGE(MASK) *mask, global STORAGE(T) *out,    \
      global SoftmaxStats *stats, global const PhiloxState *philox_state SEQUENCE_PARAMETERS

// Note [Attention over sequences]
//
// With JAGGED, the batch is `batch` sequences that lie end to end, and `queries` and `keys` count the rows of them all.
// A task narrows its copy of the parameters to one sequence, and goes on as if that were a batch of one.
//
// The host knows no length, so it cannot count the blocks of rows. Sequence s has the block numbers from
// start / block + s. Those leave room for its own, and waste at most one, whose task does nothing.
#if JAGGED
#define SEQUENCE_PARAMETERS , global const long *query_bounds, global const long *key_bounds, global const Status *status
#define HEAD_ROW(b, h) (params.first_query * params.heads + (h) * params.queries)
#define KEY_PITCH(params) (params)->all_keys

// Returns the block's first row, which may be past the end of its sequence. After a failed check, one
// sequence has all the rows that tasks own and none of the others, so every result is zero.
INLINE long enter_sequence(AttentionParams *params, long number, int block, const bool owns_keys SEQUENCE_PARAMETERS) {
  global const long *owned = owns_keys ? key_bounds : query_bounds;
  if (status->raised) {
    params->queries *= !owns_keys, params->keys *= owns_keys;
    return number * block;
  }
  long s = 0;
  for (long high = params->batch; high - s > 1;) {
    const long middle = s + (high - s) / 2;
    if (owned[middle] / block + middle <= number) s = middle;
    else high = middle;
  }
  // Offsets move on from the last task's sequence, since a copy of the struct would take scratch memory on a GPU.
  const long q = query_bounds[s] - params->first_query, k = key_bounds[s] - params->first_key;
  params->first_query += q, params->queries = query_bounds[s + 1] - params->first_query;
  params->first_key += k, params->keys = key_bounds[s + 1] - params->first_key;
#define SKIP_ROWS(name, count) params->name.offset += (count) * params->name.row
  SKIP_ROWS(query, q), SKIP_ROWS(out, q), SKIP_ROWS(grad, q), SKIP_ROWS(grad_query, q);
  SKIP_ROWS(key, k), SKIP_ROWS(value, k), SKIP_ROWS(grad_key, k), SKIP_ROWS(grad_value, k);
  return (number - owned[s] / block - s) * block;
}
#define ENTER_SEQUENCE(number, owns_keys) enter_sequence(&params, number, BLOCK_M, owns_keys, query_bounds, key_bounds, status)
#else
#define SEQUENCE_PARAMETERS
#define HEAD_ROW(b, h) (((b) * params.heads + (h)) * params.queries)
#define KEY_PITCH(params) (params)->keys
#endif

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
  philox(*philox_state, row * KEY_PITCH(params) + k, words);
  return words[0] < params->drop_below ? 0 : dropout_scale;
#else
  return 1;
#endif
}

// See Note [Online softmax] for these three.
INLINE Value finite_max(Value running_max) { return running_max == -INFINITY ? 0 : running_max; }

// A score's weight. Of the previous running max, it is the factor that rescales what has been summed.
INLINE Value softmax_weight(Value score, Value running_max) { return exp_of(score - finite_max(running_max)); }

INLINE Value inverse_sum(Value sum) { return sum == 0 ? 0 : 1 / sum; }

// A file that comes before a `forward` kernel may change its scores, and leave out blocks of them.
#ifdef MODIFIED
#define MODIFIES 1
#else
#define MODIFIES 0
#define MORE_PARAMETERS
#define BEGIN
#define MODIFIED(b, h, q, k, score) (score)
#define END
#endif
#ifndef SKIPS
#define SKIPS(b, h, q, q_end, k, k_end) false
#endif
