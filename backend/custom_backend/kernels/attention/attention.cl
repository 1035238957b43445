// FlashAttention on the cpu schedule: the matrix of scores is never stored. A work-item owns a block of
// queries (or, for their gradients, of keys), held transposed so that each has a vector lane. It loops
// over staged blocks of the other operand. See Note [Online softmax] in attention_operands.cl.
#include "attention/attention_operands.cl"
#include "matmul/micro_kernel.cl"

#define BLOCK_M NR
#define PITCH (WIDTH + 16)
#define FOR_EACH_LANE(lane) VECTOR_LOOP for (int lane = 0; lane < block.lanes; lane++)

// The micro-kernel writes up to MR - 1 rows past the end, into padding.
#define DECLARE_PANEL(name) Value name[(WIDTH + 16) * BLOCK_M] ALIGNED; clear(name, WIDTH + 16)
#define DECLARE_STAGE(name) \
  Value name[STAGE * PITCH] ALIGNED; \
  for (int i = 0; i < STAGE * PITCH; i++) name[i] = 0

typedef struct {
  long b, h;
  long first;  // row
  int count, lanes;  // of its rows; and with padding
} Block;

INLINE Block block_at(long b, long h, long first, long rows) {
  const int count = clamp(rows - first, 0L, (long)BLOCK_M);
  return (Block){b, h, first, count, padded_width(count)};
}

// `rows` is `queries` or `keys`. A task has `span` of them, and this takes its first block.
#if JAGGED
#define TASK_COUNT(rows, span) (params.rows / (span) + params.batch)
#define TAKE_BLOCK(task, heads, rows, owns_keys, span)                                                          \
  const long first_row = enter_sequence(&params, task / (heads), span, owns_keys, query_bounds, key_bounds, status); \
  const Block block = block_at(0, task % (heads), first_row, params.rows);                                      \
  if (!block.count) continue
#else
#define TASK_COUNT(rows, span) (params.batch * ((params.rows + (span) - 1) / (span)))
#define TAKE_BLOCK(task, heads, rows, owns_keys, span)   \
  const long blocks = (params.rows + (span) - 1) / (span); \
  const Block block = block_at(task / blocks / (heads), task / blocks % (heads), task % blocks * (span), params.rows)
#endif

#define FOR_EACH_ROW_BLOCK(task, heads, rows, span) \
  for (long task = get_group_id(0), tasks = (heads) * TASK_COUNT(rows, span); task < tasks; task += get_num_groups(0))

// A lane's row. Padding lanes repeat the last, so that they read nothing out of range.
INLINE long row_of(Block block, int lane) { return block.first + min(lane, block.count - 1); }

INLINE void clear(Value *panel, int rows) {
  VECTOR_LOOP for (int i = 0; i < rows * BLOCK_M; i++) panel[i] = 0;
}

// own[d * BLOCK_M + lane] = rows[lane][d]
INLINE void load_panel(Value *panel, Block block, global const STORAGE(T) *rows, long stride, int width) {
  Value lines[LANES * WIDTH] ALIGNED;
  for (int first = 0; first < block.lanes; first += LANES) {
    for (int lane = 0; lane < LANES; lane++) {
      global const STORAGE(T) *row = rows + row_of(block, first + lane) * stride;
      VECTOR_LOOP for (int d = 0; d < width; d++) lines[lane * WIDTH + d] = DECODE(T, row[d]);
    }
    for (int d = 0; d < width; d += LANES) transpose_square(lines + d, WIDTH, panel + d * BLOCK_M + first, BLOCK_M);
  }
}

INLINE void store_panel(const Value *panel, Block block, global STORAGE(T) *rows, long stride, int width,
                      const Value *factors) {
  Value lines[LANES * WIDTH] ALIGNED;
  for (int first = 0; first < block.count; first += LANES) {
    for (int d = 0; d < width; d += LANES) transpose_square(panel + d * BLOCK_M + first, BLOCK_M, lines + d, WIDTH);
    for (int lane = 0; lane < min(block.count - first, LANES); lane++) {
      global STORAGE(T) *row = rows + (block.first + first + lane) * stride;
      const Value factor = factors[first + lane];
      VECTOR_LOOP for (int d = 0; d < width; d++) row[d] = ENCODE(T, lines[lane * WIDTH + d] * factor);
    }
  }
}

INLINE void stage(Value *staged, global const STORAGE(T) *rows, long stride, int count, int width) {
  for (int r = 0; r < count; r++) {
    prefetch_row(rows + (r + 8) * stride, width * sizeof *rows);
    VECTOR_LOOP for (int d = 0; d < width; d++) staged[r * PITCH + d] = DECODE(T, rows[r * stride + d]);
  }
}

// Stages rows that only `compare` will read.
INLINE void pair_panel(Value *panel, int width, Block block) {
#if PACK == 2
  pair_rows(panel, BLOCK_M, width, block.lanes);
#endif
}

// result[r][lane] (+)= the sum over i of staged[r * row + i * step] own[i][lane]
INLINE void multiply_staged(Value *result, bool adds, const Value *staged, int row, int step, int rows,
                            const Value *panel, int depth, Block block) {
  for (int r = 0; r < rows; r += MR) {
    const Panels panels = {staged + r * row, row, step, panel, BLOCK_M, adds ? result + r * BLOCK_M : 0, BLOCK_M,
                           result + r * BLOCK_M, BLOCK_M};
    multiply_panels(&panels, depth, block.lanes);
  }
}

// Dot products of each staged row with each lane's.
INLINE void dot_rows(Value *scores, Value *staged, int count, const Value *panel, int width, Block block) {
#if PACK == 2
  Value words[MR * WIDTH / 2] ALIGNED;
  for (int r = 0; r < count; r += MR) {
    for (int i = 0; i < MR; i++) pair_line(words + i * WIDTH / 2, staged + (r + i) * PITCH, width);
    const Panels panels = {words, WIDTH / 2, 1, panel, BLOCK_M, 0, BLOCK_M, scores + r * BLOCK_M, BLOCK_M};
    multiply_word_panels(&panels, (width + 1) / 2, block.lanes);
  }
#else
  multiply_staged(scores, false, staged, PITCH, 1, count, panel, width, block);
#endif
}

// Adds the staged rows, times each lane's weights, to its accumulators.
INLINE void accumulate(Value *accs, const Value *staged, int count, const Value *weights, int width,
                       Block block) {
  multiply_staged(accs, true, staged, 1, PITCH, width, weights, count, block);
}

#if HAS_MASK
// Each of these returns whether any score is still unmasked.
INLINE int load_mask_line(Value *line, global const STORAGE(MASK) *from, long step, int count) {
  int is_open = 0;
#define LOAD_LINE VECTOR_LOOP for (int i = 0; i < count; i++) is_open |= (line[i] = ADDED_BY(from[i * step])) != -INFINITY
  if (step == 1) LOAD_LINE;  // a constant stride needs no gather instructions
  else LOAD_LINE;
  return is_open;
}

// added[r * BLOCK_M + lane], for lanes that are queries and `count` keys from the kth.
INLINE bool stage_mask_of_keys(Value *added, const AttentionParams *params, global const STORAGE(MASK) *mask, Block block, long k,
                               int count) {
  Value lines[LANES * STAGE] ALIGNED;
  int is_open = 0;
  for (int first = 0; first < block.lanes; first += LANES) {
    for (int lane = 0; lane < LANES; lane++) {
      const long start = row_of(block, first + lane) * params->mask.row + k * params->mask_column;
      is_open |= load_mask_line(lines + lane * STAGE, mask + start, params->mask_column, count);
    }
    for (int r = 0; r < count; r += LANES) transpose_square(lines + r, STAGE, added + r * BLOCK_M + first, BLOCK_M);
  }
  return is_open;
}

// Likewise for lanes that are keys, and queries from the qth.
INLINE bool stage_mask_of_queries(Value *added, const AttentionParams *params, global const STORAGE(MASK) *mask, Block block, long q,
                                  int count) {
  int is_open = 0;
  for (int r = 0; r < count; r++) {
    const long start = (q + r) * params->mask.row + block.first * params->mask_column;
    is_open |= load_mask_line(added + r * BLOCK_M, mask + start, params->mask_column, block.count);
    for (int lane = block.count; lane < block.lanes; lane++) added[r * BLOCK_M + lane] = 0;
  }
  return is_open;
}
#define DECLARE_MASK Value added[STAGE * BLOCK_M] ALIGNED
#define MASKED(at, q, k, score) causal(&params, q, k, (score) + added[at])
#else
#define stage_mask_of_keys(added, params, mask, block, k, count) true
#define stage_mask_of_queries(added, params, mask, block, q, count) true
#define DECLARE_MASK
#define MASKED(at, q, k, score) causal(&params, q, k, score)
#endif

INLINE long keys_seen_by(const AttentionParams *params, Block block) {
  return params->is_causal ? min(params->keys, min(block.first + BLOCK_M, params->queries)) : params->keys;
}

// Declares where a task's queries and their keys lie.
#define TAKE_QUERIES(task, span)                                        \
  TAKE_BLOCK(task, params.heads, queries, false, span);                 \
  const long b = block.b, h = block.h, kv_head = h / params.heads_per_key; \
  const long head_row = HEAD_ROW(b, h);                                 \
  global const STORAGE(MASK) *head_mask = ROW(mask, params.mask, b, h, 0)

INLINE void load_queries(Value *panel, const AttentionParams *params, global const STORAGE(T) *query, Block block) {
  load_panel(panel, block, ROW(query, params->query, block.b, block.h, 0), params->query.row, params->width);
  pair_panel(panel, params->width, block);
}

#ifdef BUILD_forward
// The blocks of a task share the staging of keys and values. attention.py keeps to these limits.
#define MAX_SPAN (65536 / (WIDTH * sizeof(Value)) < 128 ? 65536 / (WIDTH * sizeof(Value)) : 128)
#define MAX_BLOCKS (NATIVE_CPU && MAX_SPAN > BLOCK_M ? MAX_SPAN / BLOCK_M : 1)

typedef struct {
  Value queries[(WIDTH + 16) * BLOCK_M] ALIGNED, accs[(WIDTH + 16) * BLOCK_M] ALIGNED, weights[STAGE * BLOCK_M] ALIGNED;
  Value running_max[BLOCK_M] ALIGNED, sum[BLOCK_M] ALIGNED;
  int count;  // of the staged keys that it sees
} Softmax;

// Turns scores times `scale` into weights, and rescales what came before to the new row max.
INLINE void advance_softmax(Softmax *softmax, Block block, Value scale, int accumulated_rows) {
  Value next_max[BLOCK_M] ALIGNED, shift[BLOCK_M] ALIGNED, rescale[BLOCK_M] ALIGNED, *weights = softmax->weights;
  for (int j = 0; j < block.lanes; j += LANES) {
    Vector most[2] = {LOAD_VECTOR(softmax->running_max + j), -INFINITY};
    for (int r = 0; r < softmax->count; r += 2) UNROLL for (int i = 0; i < 2; i++) {
      const Vector score = LOAD_VECTOR(weights + min(r + i, softmax->count - 1) * BLOCK_M + j) * scale;
      most[i] = score > most[i] ? score : most[i];
    }
    STORE_VECTOR(most[0] > most[1] ? most[0] : most[1], next_max + j);
  }
  FOR_EACH_LANE(lane) {
    shift[lane] = finite_max(next_max[lane]);
    rescale[lane] = softmax_term(softmax->running_max[lane] - shift[lane]);
    softmax->running_max[lane] = next_max[lane];
  }
  for (int j = 0; j < block.lanes; j += LANES) {
    Vector sum = 0;
    OUTER_LOOP for (int r = 0; r < softmax->count; r++) {
      Value *row = weights + r * BLOCK_M + j;
      ONE_VECTOR_LOOP for (int i = 0; i < LANES; i++) row[i] = softmax_term(row[i] * scale - shift[j + i]);
      sum += LOAD_VECTOR(row);
    }
    const Vector factor = LOAD_VECTOR(rescale + j);
    STORE_VECTOR(LOAD_VECTOR(softmax->sum + j) * factor + sum, softmax->sum + j);
    for (Value *acc = softmax->accs + j; acc < softmax->accs + accumulated_rows * BLOCK_M; acc += BLOCK_M) {
      STORE_VECTOR(LOAD_VECTOR(acc) * factor, acc);
    }
  }
}

#define FOR_EACH_BLOCK_OF_TASK(softmax, own)                                                     \
  for (Softmax *softmax = softmaxes; softmax < softmaxes + blocks_of_task; softmax++)            \
    for (Block own = block_at(b, h, first + (softmax - softmaxes) * BLOCK_M, params.queries); own.count; own.count = 0)

// A task has `span` queries, which is a multiple of BLOCK_M.
KERNEL forward(ATTENTION_PARAMETERS, long span MORE_PARAMETERS) {
  BEGIN;
  DECLARE_MASK;
  Value staged[STAGE * PITCH] ALIGNED;
  Softmax softmaxes[MAX_BLOCKS];
  const int blocks_of_task = span / BLOCK_M, widest = max(params.width, params.value_width) + MR;
  for (int r = 0; r < min(params.keys + MR, (long)STAGE); r++) VECTOR_LOOP for (int d = 0; d < widest; d++) staged[r * PITCH + d] = 0;
  FOR_EACH_ROW_BLOCK(task, params.heads, queries, span) {
    TAKE_QUERIES(task, span);
    const long first = block.first, keys = params.is_causal ? min(params.keys, min(first + span, params.queries)) : params.keys;
    FOR_EACH_BLOCK_OF_TASK(softmax, block) {
      load_queries(softmax->queries, &params, query, block);
      clear(softmax->accs, params.value_width + MR);
      FOR_EACH_LANE(lane) softmax->running_max[lane] = -INFINITY, softmax->sum[lane] = 0;
    }

    for (long k = 0; k < keys; k += STAGE) {
      const int staged_keys = min(keys - k, (long)STAGE);
      bool is_staged = false;
      FOR_EACH_BLOCK_OF_TASK(softmax, block) {
        const int count = min(keys_seen_by(&params, block) - k, (long)STAGE);
        softmax->count = 0;
        if (count <= 0 || SKIPS(b, h, block.first, block.first + block.count, k, k + count)) continue;
        if (!stage_mask_of_keys(added, &params, head_mask, block, k, count)) continue;
        if (!is_staged) stage(staged, ROW(key, params.key, b, kv_head, k), params.key.row, staged_keys, params.width);
        is_staged = true, softmax->count = count;
        Value *weights = softmax->weights;
        dot_rows(weights, staged, count, softmax->queries, params.width, block);
        const bool is_plain = !HAS_MASK && !MODIFIES && !(params.is_causal && k + count - 1 > block.first);
        for (int r = 0; !is_plain && r < count; r++) FOR_EACH_LANE(lane) {
          const long q = row_of(block, lane);
          weights[r * BLOCK_M + lane] = MASKED(r * BLOCK_M + lane, q, k + r, MODIFIED(b, h, q, k + r, weights[r * BLOCK_M + lane] * scale));
        }
        advance_softmax(softmax, block, is_plain ? scale : 1, k ? params.value_width : 0);
        for (int r = 0; HAS_DROPOUT && r < count; r++) FOR_EACH_LANE(lane) {
          weights[r * BLOCK_M + lane] *= dropout_factor(&params, philox_state, head_row + block.first + lane, k + r, dropout_scale);
        }
      }
      if (is_staged) stage(staged, ROW(value, params.value, b, kv_head, k), params.value.row, staged_keys, params.value_width);
      FOR_EACH_BLOCK_OF_TASK(softmax, block) {
        if (softmax->count) accumulate(softmax->accs, staged, softmax->count, softmax->weights, params.value_width, block);
      }
    }

    FOR_EACH_BLOCK_OF_TASK(softmax, block) {
      Value inverses[BLOCK_M];
      FOR_EACH_LANE(lane) inverses[lane] = inverse_sum(softmax->sum[lane]);
      store_panel(softmax->accs, block, ROW(out, params.out, b, h, 0), params.out.row, params.value_width, inverses);
      for (int lane = 0; lane < block.count; lane++) {
        stats[head_row + block.first + lane] = (SoftmaxStats){finite_max(softmax->running_max[lane]), inverses[lane]};
      }
    }
  }
  END;
}
#endif

#ifdef BUILD_query_gradient
// Also stores `deltas`, FlashAttention's D: for each query, the weighted mean of its weights'
// gradients. The usual estimate, dot(out, grad_out), is too rough where one weight is nearly 1 or `out`
// was rounded to a narrow float. So the estimate's error is summed too, and subtracted.
KERNEL query_gradient(ATTENTION_PARAMETERS, global const STORAGE(T) *grad, global Value *deltas,
                      global STORAGE(T) *grad_query) {
  DECLARE_MASK;
  DECLARE_STAGE(staged);
  DECLARE_PANEL(queries);
  DECLARE_PANEL(grads);
  DECLARE_PANEL(accs);
  DECLARE_PANEL(mean_keys);
  Value weights[STAGE * BLOCK_M] ALIGNED, grad_scores[STAGE * BLOCK_M] ALIGNED, row_max[BLOCK_M], inv_sum[BLOCK_M], delta[BLOCK_M], error[BLOCK_M];
  FOR_EACH_ROW_BLOCK(task, params.heads, queries, BLOCK_M) {
    TAKE_QUERIES(task, BLOCK_M);
    const long keys = keys_seen_by(&params, block);
    load_queries(queries, &params, query, block);
    load_panel(grads, block, ROW(grad, params.grad, b, h, 0), params.grad.row, params.value_width);
    load_panel(accs, block, ROW(out, params.out, b, h, 0), params.out.row, params.value_width);
    for (int lane = 0; lane < block.lanes; lane++) {
      const SoftmaxStats row_stats = stats[head_row + row_of(block, lane)];
      row_max[lane] = row_stats.row_max, inv_sum[lane] = row_stats.inv_sum, delta[lane] = error[lane] = 0;
    }
    for (int d = 0; d < params.value_width; d++) FOR_EACH_LANE(lane) {
      delta[lane] = fma(accs[d * BLOCK_M + lane], grads[d * BLOCK_M + lane], delta[lane]);
    }
    pair_panel(grads, params.value_width, block);
    clear(accs, params.width);
    clear(mean_keys, params.width);

    for (long k = 0; k < keys; k += STAGE) {
      const int count = min(keys - k, (long)STAGE);
      if (!stage_mask_of_keys(added, &params, head_mask, block, k, count)) continue;
      stage(staged, ROW(value, params.value, b, kv_head, k), params.value.row, count, params.value_width);
      dot_rows(grad_scores, staged, count, grads, params.value_width, block);
      stage(staged, ROW(key, params.key, b, kv_head, k), params.key.row, count, params.width);
      dot_rows(weights, staged, count, queries, params.width, block);
      for (int r = 0; r < count; r++) FOR_EACH_LANE(lane) {
        const int at = r * BLOCK_M + lane;
        const Value score = MASKED(at, row_of(block, lane), k + r, weights[at] * scale);
        const Value kept = dropout_factor(&params, philox_state, head_row + block.first + lane, k + r, dropout_scale);
        weights[at] = exp_of(score - row_max[lane]) * inv_sum[lane];
        grad_scores[at] = weights[at] * (grad_scores[at] * kept - delta[lane]);
        error[lane] += grad_scores[at];
      }
      accumulate(accs, staged, count, grad_scores, params.width, block);
      accumulate(mean_keys, staged, count, weights, params.width, block);
    }
    for (int d = 0; d < params.width; d++) FOR_EACH_LANE(lane) {
      accs[d * BLOCK_M + lane] -= error[lane] * mean_keys[d * BLOCK_M + lane];
    }
    for (int lane = 0; lane < block.count; lane++) deltas[head_row + block.first + lane] = delta[lane] + error[lane];
    FOR_EACH_LANE(lane) delta[lane] = scale;
    store_panel(accs, block, ROW(grad_query, params.grad_query, b, h, 0), params.grad_query.row, params.width, delta);
  }
}
#endif

#ifdef BUILD_key_gradient
// The gradients of keys and values, summed over the query heads that share them.
KERNEL key_gradient(ATTENTION_PARAMETERS, global const STORAGE(T) *grad, global const Value *deltas,
                    global STORAGE(T) *grad_key, global STORAGE(T) *grad_value) {
  DECLARE_MASK;
  DECLARE_STAGE(queries);
  DECLARE_STAGE(grads);
  DECLARE_PANEL(keys);
  DECLARE_PANEL(values);
  DECLARE_PANEL(key_accs);
  DECLARE_PANEL(value_accs);
  Value weights[STAGE * BLOCK_M] ALIGNED, grad_scores[STAGE * BLOCK_M] ALIGNED, factor[BLOCK_M];
  const long key_heads = params.heads / params.heads_per_key;
  FOR_EACH_ROW_BLOCK(task, key_heads, keys, BLOCK_M) {
    TAKE_BLOCK(task, key_heads, keys, true, BLOCK_M);
    const long b = block.b, kv_head = block.h;
    load_panel(keys, block, ROW(key, params.key, b, kv_head, 0), params.key.row, params.width);
    load_panel(values, block, ROW(value, params.value, b, kv_head, 0), params.value.row, params.value_width);
    pair_panel(keys, params.width, block);
    pair_panel(values, params.value_width, block);
    clear(key_accs, params.width);
    clear(value_accs, params.value_width);

    for (long h = kv_head * params.heads_per_key; h < (kv_head + 1) * params.heads_per_key; h++) {
      global const STORAGE(MASK) *head_mask = ROW(mask, params.mask, b, h, 0);
      for (long q = params.is_causal ? block.first : 0; q < params.queries; q += STAGE) {
        const int count = min(params.queries - q, (long)STAGE);
        if (!stage_mask_of_queries(added, &params, head_mask, block, q, count)) continue;
        stage(queries, ROW(query, params.query, b, h, q), params.query.row, count, params.width);
        stage(grads, ROW(grad, params.grad, b, h, q), params.grad.row, count, params.value_width);
        dot_rows(weights, queries, count, keys, params.width, block);
        dot_rows(grad_scores, grads, count, values, params.value_width, block);
        for (int r = 0; r < count; r++) {
          const long row = HEAD_ROW(b, h) + q + r;
          const Value row_max = stats[row].row_max, inv_sum = stats[row].inv_sum, delta = deltas[row];
          FOR_EACH_LANE(lane) {
            const int at = r * BLOCK_M + lane;
            const Value score = MASKED(at, q + r, row_of(block, lane), weights[at] * scale);
            const Value weight = exp_of(score - row_max) * inv_sum;
            const Value kept = dropout_factor(&params, philox_state, row, block.first + lane, dropout_scale);
            weights[at] = weight * kept;
            grad_scores[at] = weight * (grad_scores[at] * kept - delta);
          }
        }
        accumulate(key_accs, queries, count, grad_scores, params.width, block);
        accumulate(value_accs, grads, count, weights, params.value_width, block);
      }
    }
    FOR_EACH_LANE(lane) factor[lane] = scale;
    store_panel(key_accs, block, ROW(grad_key, params.grad_key, b, kv_head, 0), params.grad_key.row, params.width, factor);
    FOR_EACH_LANE(lane) factor[lane] = 1;
    store_panel(value_accs, block, ROW(grad_value, params.grad_value, b, kv_head, 0), params.grad_value.row,
              params.value_width, factor);
  }
}
#endif
