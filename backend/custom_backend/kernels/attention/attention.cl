// Attention on the cpu schedule, without the matrix of scores. A work-item owns a block of queries
// (or, for their gradients, of keys), held transposed so that each has a lane of a vector. The other
// side streams past in staged blocks.
#include "attention/attention_operands.cl"
#include "matmul/register_tile.cl"

#define OWN PANEL
#define PITCH (WIDTH + 16)
#define FOR_EACH_LANE(lane) VECTOR_LOOP for (int lane = 0; lane < block.lanes; lane++)

// Register tiles run up to ROWS - 1 rows over, into padding.
#define DECLARE_OWN(name) Value name[(WIDTH + 16) * OWN] ALIGNED; clear(name, WIDTH + 16)
#define DECLARE_STAGE(name) \
  Value name[STAGE * PITCH] ALIGNED; \
  for (int i = 0; i < STAGE * PITCH; i++) name[i] = 0

typedef struct {
  long b, h;
  long first;  // row
  int count, lanes;  // of its rows; and with padding
} Block;

INLINE Block block_of(long task, long heads, long rows) {
  const long blocks = (rows + OWN - 1) / OWN, first = task % blocks * OWN;
  const int count = clamp(rows - first, 0L, (long)OWN);
  return (Block){task / blocks / heads, task / blocks % heads, first, count, padded_width(count)};
}

#define FOR_EACH_OWN_BLOCK(task, heads, rows) \
  for (long task = get_group_id(0); task < params.batch * (heads) * (((rows) + OWN - 1) / OWN); task += get_num_groups(0))

// A lane's row. Padding lanes repeat the last, so that they read nothing out of range.
INLINE long row_of(Block block, int lane) { return block.first + min(lane, block.count - 1); }

INLINE void clear(Value *own, int rows) {
  VECTOR_LOOP for (int i = 0; i < rows * OWN; i++) own[i] = 0;
}

// own[d * OWN + lane] = rows[lane][d]
INLINE void load_own(Value *own, Block block, global const STORAGE(T) *rows, long stride, int width) {
  Value lines[LANES * WIDTH] ALIGNED;
  for (int first = 0; first < block.lanes; first += LANES) {
    for (int lane = 0; lane < LANES; lane++) {
      global const STORAGE(T) *row = rows + row_of(block, first + lane) * stride;
      VECTOR_LOOP for (int d = 0; d < width; d++) lines[lane * WIDTH + d] = DECODE(T, row[d]);
    }
    for (int d = 0; d < width; d += LANES) transpose_square(lines + d, WIDTH, own + d * OWN + first, OWN);
  }
}

INLINE void store_own(const Value *own, Block block, global STORAGE(T) *rows, long stride, int width,
                      const Value *factors) {
  Value lines[LANES * WIDTH] ALIGNED;
  for (int first = 0; first < block.count; first += LANES) {
    for (int d = 0; d < width; d += LANES) transpose_square(own + d * OWN + first, OWN, lines + d, WIDTH);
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

// Readies rows that only `compare` will read.
INLINE void pair_own(Value *own, int width, Block block) {
#if PACK == 2
  pair_rows(own, OWN, width, block.lanes);
#endif
}

// result[r][lane] (+)= the sum over i of staged[r * row + i * step] own[i][lane]
INLINE void multiply_staged(Value *result, bool adds, const Value *staged, int row, int step, int rows,
                            const Value *own, int depth, Block block) {
  for (int r = 0; r < rows; r += ROWS) {
    const Panels panels = {staged + r * row, row, step, own, OWN, adds ? result + r * OWN : 0, OWN,
                           result + r * OWN, OWN};
    multiply_panels(&panels, depth, block.lanes);
  }
}

// Dot products of each staged row with each lane's.
INLINE void compare(Value *scores, Value *staged, int count, const Value *own, int width, Block block) {
#if PACK == 2
  Value words[ROWS * WIDTH / 2] ALIGNED;
  for (int r = 0; r < count; r += ROWS) {
    for (int i = 0; i < ROWS; i++) pair_line(words + i * WIDTH / 2, staged + (r + i) * PITCH, width);
    const Panels panels = {words, WIDTH / 2, 1, own, OWN, 0, OWN, scores + r * OWN, OWN};
    multiply_word_panels(&panels, (width + 1) / 2, block.lanes);
  }
#else
  multiply_staged(scores, false, staged, PITCH, 1, count, own, width, block);
#endif
}

// Adds the staged rows to each lane's totals, by its weights.
INLINE void accumulate(Value *accs, const Value *staged, int count, const Value *weights, int width,
                       Block block) {
  multiply_staged(accs, true, staged, 1, PITCH, width, weights, count, block);
}

#if HAS_MASK
// Each of these returns whether any score is left.
INLINE int load_mask_line(Value *line, global const STORAGE(MASK) *from, long step, int count) {
  int is_open = 0;
#define LOAD_LINE VECTOR_LOOP for (int i = 0; i < count; i++) is_open |= (line[i] = ADDED_BY(from[i * step])) != -INFINITY
  if (step == 1) LOAD_LINE;  // which then has no gathers
  else LOAD_LINE;
  return is_open;
}

// added[r * OWN + lane], for lanes that are queries and `count` keys from the kth.
INLINE bool stage_mask_of_keys(Value *added, const Plan *params, global const STORAGE(MASK) *mask, Block block, long k,
                               int count) {
  Value lines[LANES * STAGE] ALIGNED;
  int is_open = 0;
  for (int first = 0; first < block.lanes; first += LANES) {
    for (int lane = 0; lane < LANES; lane++) {
      const long start = row_of(block, first + lane) * params->mask.row + k * params->mask_column;
      is_open |= load_mask_line(lines + lane * STAGE, mask + start, params->mask_column, count);
    }
    for (int r = 0; r < count; r += LANES) transpose_square(lines + r, STAGE, added + r * OWN + first, OWN);
  }
  return is_open;
}

// Likewise for lanes that are keys, and queries from the qth.
INLINE bool stage_mask_of_queries(Value *added, const Plan *params, global const STORAGE(MASK) *mask, Block block, long q,
                                  int count) {
  int is_open = 0;
  for (int r = 0; r < count; r++) {
    const long start = (q + r) * params->mask.row + block.first * params->mask_column;
    is_open |= load_mask_line(added + r * OWN, mask + start, params->mask_column, block.count);
    for (int lane = block.count; lane < block.lanes; lane++) added[r * OWN + lane] = 0;
  }
  return is_open;
}
#define DECLARE_MASK Value added[STAGE * OWN] ALIGNED
#define MASKED(at, q, k, score) causal(&params, q, k, (score) + added[at])
#else
#define stage_mask_of_keys(added, params, mask, block, k, count) true
#define stage_mask_of_queries(added, params, mask, block, q, count) true
#define DECLARE_MASK
#define MASKED(at, q, k, score) causal(&params, q, k, score)
#endif

INLINE long keys_seen_by(const Plan *params, Block block) {
  return params->is_causal ? min(params->keys, min(block.first + OWN, params->queries)) : params->keys;
}

// Loads a task's `queries`, and declares where they and their keys lie.
#define TAKE_QUERIES(task)                                                                      \
  const Block block = block_of(task, params.heads, params.queries);                                 \
  const long b = block.b, h = block.h, shared = h / params.heads_per_key;                         \
  const long head_row = (b * params.heads + h) * params.queries, keys = keys_seen_by(&params, block); \
  global const STORAGE(MASK) *own_mask = ROW(mask, params.mask, b, h, 0);                         \
  load_own(queries, block, ROW(query, params.query, b, h, 0), params.query.row, params.width);        \
  pair_own(queries, params.width, block)

#ifdef BUILD_forward
KERNEL forward(ATTENTION_PARAMETERS MORE_PARAMETERS) {
  BEGIN;
  DECLARE_MASK;
  DECLARE_STAGE(staged);
  DECLARE_OWN(queries);
  DECLARE_OWN(accs);
  Value weights[STAGE * OWN] ALIGNED, peak[OWN], sum[OWN], next_peak[OWN], part[OWN];
  FOR_EACH_OWN_BLOCK(task, params.heads, params.queries) {
    TAKE_QUERIES(task);
    clear(accs, params.value_width);
    FOR_EACH_LANE(lane) peak[lane] = next_peak[lane] = -INFINITY, sum[lane] = 0;

    for (long k = 0; k < keys; k += STAGE) {
      const int count = min(keys - k, (long)STAGE);
      if (SKIPS(b, h, block.first, min(block.first + OWN, params.queries), k, k + count)) continue;
      if (!stage_mask_of_keys(added, &params, own_mask, block, k, count)) continue;
      stage(staged, ROW(key, params.key, b, shared, k), params.key.row, count, params.width);
      compare(weights, staged, count, queries, params.width, block);
      for (int r = 0; r < count; r++) FOR_EACH_LANE(lane) {
        const long q = row_of(block, lane);
        const Value score = MASKED(r * OWN + lane, q, k + r, MODIFIED(b, h, q, k + r, weights[r * OWN + lane] * scale));
        weights[r * OWN + lane] = score;
        next_peak[lane] = score > next_peak[lane] ? score : next_peak[lane];
      }
      FOR_EACH_LANE(lane) part[lane] = 0;
      for (int r = 0; r < count; r++) FOR_EACH_LANE(lane) {
        const Value weight = exp_of(weights[r * OWN + lane] - origin_of(next_peak[lane]));
        part[lane] += weight;
        weights[r * OWN + lane] = weight * dropout_factor(&params, stream, head_row + block.first + lane, k + r, kept_scale);
      }
      FOR_EACH_LANE(lane) {  // what is summed so far shrinks to the new peak's scale
        const Value shrink = exp_of(peak[lane] - origin_of(next_peak[lane]));
        sum[lane] = sum[lane] * shrink + part[lane];
        peak[lane] = next_peak[lane];
        part[lane] = shrink;
      }
      for (int d = 0; k && d < params.value_width; d++) FOR_EACH_LANE(lane) accs[d * OWN + lane] *= part[lane];
      stage(staged, ROW(value, params.value, b, shared, k), params.value.row, count, params.value_width);
      accumulate(accs, staged, count, weights, params.value_width, block);
    }

    FOR_EACH_LANE(lane) part[lane] = share_of(sum[lane]);
    store_own(accs, block, ROW(out, params.out, b, h, 0), params.out.row, params.value_width, part);
    for (int lane = 0; lane < block.count; lane++) {
      norms[head_row + block.first + lane] = (Norm){origin_of(peak[lane]), part[lane]};
    }
  }
  END;
}
#endif

#ifdef BUILD_query_gradient
// Also leaves `slopes`: for each query, the weighted mean of its weights' gradients. The dot product
// of the result and its gradient estimates that, too roughly where one weight is nearly 1 or the
// result was rounded to a narrow float. So the estimate's error is summed as well, and taken off.
KERNEL query_gradient(ATTENTION_PARAMETERS, global const STORAGE(T) *grad, global Value *slopes,
                      global STORAGE(T) *grad_query) {
  DECLARE_MASK;
  DECLARE_STAGE(staged);
  DECLARE_OWN(queries);
  DECLARE_OWN(grads);
  DECLARE_OWN(accs);
  DECLARE_OWN(mean_keys);
  Value weights[STAGE * OWN] ALIGNED, changes[STAGE * OWN] ALIGNED, origin[OWN], share[OWN], slope[OWN], error[OWN];
  FOR_EACH_OWN_BLOCK(task, params.heads, params.queries) {
    TAKE_QUERIES(task);
    load_own(grads, block, ROW(grad, params.grad, b, h, 0), params.grad.row, params.value_width);
    load_own(accs, block, ROW(out, params.out, b, h, 0), params.out.row, params.value_width);
    for (int lane = 0; lane < block.lanes; lane++) {
      const Norm norm = norms[head_row + row_of(block, lane)];
      origin[lane] = norm.origin, share[lane] = norm.share, slope[lane] = error[lane] = 0;
    }
    for (int d = 0; d < params.value_width; d++) FOR_EACH_LANE(lane) {
      slope[lane] = fma(accs[d * OWN + lane], grads[d * OWN + lane], slope[lane]);
    }
    pair_own(grads, params.value_width, block);
    clear(accs, params.width);
    clear(mean_keys, params.width);

    for (long k = 0; k < keys; k += STAGE) {
      const int count = min(keys - k, (long)STAGE);
      if (!stage_mask_of_keys(added, &params, own_mask, block, k, count)) continue;
      stage(staged, ROW(value, params.value, b, shared, k), params.value.row, count, params.value_width);
      compare(changes, staged, count, grads, params.value_width, block);
      stage(staged, ROW(key, params.key, b, shared, k), params.key.row, count, params.width);
      compare(weights, staged, count, queries, params.width, block);
      for (int r = 0; r < count; r++) FOR_EACH_LANE(lane) {
        const int at = r * OWN + lane;
        const Value score = MASKED(at, row_of(block, lane), k + r, weights[at] * scale);
        const Value kept = dropout_factor(&params, stream, head_row + block.first + lane, k + r, kept_scale);
        weights[at] = exp_of(score - origin[lane]) * share[lane];
        changes[at] = weights[at] * (changes[at] * kept - slope[lane]);
        error[lane] += changes[at];
      }
      accumulate(accs, staged, count, changes, params.width, block);
      accumulate(mean_keys, staged, count, weights, params.width, block);
    }
    for (int d = 0; d < params.width; d++) FOR_EACH_LANE(lane) {
      accs[d * OWN + lane] -= error[lane] * mean_keys[d * OWN + lane];
    }
    for (int lane = 0; lane < block.count; lane++) slopes[head_row + block.first + lane] = slope[lane] + error[lane];
    FOR_EACH_LANE(lane) slope[lane] = scale;
    store_own(accs, block, ROW(grad_query, params.grad_query, b, h, 0), params.grad_query.row, params.width, slope);
  }
}
#endif

#ifdef BUILD_key_gradient
// The gradients of keys and values, summed over the query heads that share them.
KERNEL key_gradient(ATTENTION_PARAMETERS, global const STORAGE(T) *grad, global const Value *slopes,
                    global STORAGE(T) *grad_key, global STORAGE(T) *grad_value) {
  DECLARE_MASK;
  DECLARE_STAGE(queries);
  DECLARE_STAGE(grads);
  DECLARE_OWN(keys);
  DECLARE_OWN(values);
  DECLARE_OWN(key_totals);
  DECLARE_OWN(value_totals);
  Value weights[STAGE * OWN] ALIGNED, changes[STAGE * OWN] ALIGNED, factor[OWN];
  const long key_heads = params.heads / params.heads_per_key;
  FOR_EACH_OWN_BLOCK(task, key_heads, params.keys) {
    const Block block = block_of(task, key_heads, params.keys);
    const long b = block.b, shared = block.h;
    load_own(keys, block, ROW(key, params.key, b, shared, 0), params.key.row, params.width);
    load_own(values, block, ROW(value, params.value, b, shared, 0), params.value.row, params.value_width);
    pair_own(keys, params.width, block);
    pair_own(values, params.value_width, block);
    clear(key_totals, params.width);
    clear(value_totals, params.value_width);

    for (long h = shared * params.heads_per_key; h < (shared + 1) * params.heads_per_key; h++) {
      global const STORAGE(MASK) *own_mask = ROW(mask, params.mask, b, h, 0);
      for (long q = params.is_causal ? block.first : 0; q < params.queries; q += STAGE) {
        const int count = min(params.queries - q, (long)STAGE);
        if (!stage_mask_of_queries(added, &params, own_mask, block, q, count)) continue;
        stage(queries, ROW(query, params.query, b, h, q), params.query.row, count, params.width);
        stage(grads, ROW(grad, params.grad, b, h, q), params.grad.row, count, params.value_width);
        compare(weights, queries, count, keys, params.width, block);
        compare(changes, grads, count, values, params.value_width, block);
        for (int r = 0; r < count; r++) {
          const long row = (b * params.heads + h) * params.queries + q + r;
          const Value origin = norms[row].origin, share = norms[row].share, slope = slopes[row];
          FOR_EACH_LANE(lane) {
            const int at = r * OWN + lane;
            const Value score = MASKED(at, q + r, row_of(block, lane), weights[at] * scale);
            const Value weight = exp_of(score - origin) * share;
            const Value kept = dropout_factor(&params, stream, row, block.first + lane, kept_scale);
            weights[at] = weight * kept;
            changes[at] = weight * (changes[at] * kept - slope);
          }
        }
        accumulate(key_totals, queries, count, changes, params.width, block);
        accumulate(value_totals, grads, count, weights, params.value_width, block);
      }
    }
    FOR_EACH_LANE(lane) factor[lane] = scale;
    store_own(key_totals, block, ROW(grad_key, params.grad_key, b, shared, 0), params.grad_key.row, params.width, factor);
    FOR_EACH_LANE(lane) factor[lane] = 1;
    store_own(value_totals, block, ROW(grad_value, params.grad_value, b, shared, 0), params.grad_value.row,
              params.value_width, factor);
  }
}
#endif
