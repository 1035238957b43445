// FlashAttention on the gpu schedule. A work-group owns BLOCK_M queries (or, for their gradients, keys)
// and SLICE columns of their result, whose accumulators stay in registers. It takes STAGE rows of the
// other operand at a time: one GEMM gives a tile of scores, ITEMS_PER_ROW work-items turn each row of
// that into weights, and a second GEMM adds to the accumulators. A head wider than SLICE recomputes its
// scores for each slice. See Note [Online softmax] in attention_operands.cl.
#include "attention/attention_split_kv.cl"

#define TABLE_PITCH (STAGE + 1)
#define TABLE_WORDS (BLOCK_M * TABLE_PITCH)
#define STAGE_WORDS \
  LARGER(LARGER(BLOCK_M + STAGE, SLICE) * PITCH, LARGER(TABLES * TABLE_WORDS, PATCH_ROWS * SLICE))
#include "matmul/group_tile.cl"

#define WEIGHTS_PITCH PITCH_OF(STAGE / PACK)
#define DECLARE_WEIGHTS(name) local Value name[BLOCK_M * WEIGHTS_PITCH] ALIGNED
#define ITEMS_PER_ROW (GROUP / BLOCK_M)
#define MY_ROW ((int)get_local_id(0) / ITEMS_PER_ROW)
#define MY_TURN ((int)get_local_id(0) % ITEMS_PER_ROW)
#define FOR_EACH_OF_MY_WORDS(word) NO_UNROLL for (int word = MY_TURN; word < STAGE / PACK; word += ITEMS_PER_ROW)
#define FOR_EACH_IN_WORD(j, column, word) UNROLL for (int j = 0, column = (word) * PACK; j < PACK; j++, column++)
#define FOR_EACH_ACC(i) FOR_EACH_ACC_OF(i, BLOCK_M, SLICE)
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)

DEFINE_GROUP_GEMM(multiply_for_scores, BLOCK_M, STAGE)
DEFINE_GROUP_GEMM(multiply_for_accs, BLOCK_M, SLICE)

// Some rows of one head.
typedef struct {
  global const STORAGE(T) *first;
  long stride;
  int count, width;
} Block;

#define BLOCK_OF(array, b, h, r, count, width) (Block){ROW(array, params.array, b, h, r), params.array.row, count, width}

// Loads the word that starts at an element and runs along its row, or else down its column. Past the
// end in that direction it is padded with zeros. In the other, the last line is repeated, for
// accumulators that are never stored.
INLINE Value word_from(Block block, int r, int c, const bool is_along_row) {
  const int left = is_along_row ? block.width - c : block.count - r;
  global const STORAGE(T) *first = block.first + min(r, block.count - 1) * block.stride + min(c, block.width - 1);
#if PACK == 2
  const uint word = first[0] | (uint)first[left <= 1 ? 0 : is_along_row ? 1 : block.stride] << 16;
  return as_float(word & (left > 1 ? ~0u : left > 0 ? 0xffff : 0));
#else
  const Value word = DECODE(T, *first);
  return left > 0 ? word : 0;
#endif
}

INLINE int words_in(int count) { return min((count + PACK - 1) / PACK, DEPTH); }

// scores[r][c] = own[r] . other[c]
INLINE void dot_rows(Value *scores, Block rows, Block other, local Stage *stage) {
  local Value *b = stage->words, *a = b + STAGE * PITCH;
  FOR_EACH_ACC_OF(i, BLOCK_M, STAGE) scores[i] = 0;
  FOR_EACH_STEP(int, first, 0, rows.width, DEPTH * PACK) {
    SYNC();
    FOR_EACH_STAGED(r, d, BLOCK_M, rows.count, DEPTH, true, a[r * PITCH + d] = word_from(rows, r, first + d * PACK, true))
    FOR_EACH_STAGED(r, d, STAGE, other.count, DEPTH, true, b[r * PITCH + d] = word_from(other, r, first + d * PACK, true))
    SYNC();
    multiply_for_scores(scores, a, PITCH, stage, is_active(rows.count, other.count) ? words_in(rows.width - first) : 0);
  }
}

// Tiles of scores reuse the stage's local memory, until the next GEMM.
INLINE local Value *my_row_of(local Stage *stage, int table) {
  return stage->words + table * TABLE_WORDS + MY_ROW * TABLE_PITCH;
}

INLINE void store_table(local Stage *stage, int table, const Value *scores) {
  FOR_EACH_ACC_OF(i, BLOCK_M, STAGE) AT_ACC(stage->words + table * TABLE_WORDS, i, STAGE, TABLE_PITCH, 1) = scores[i];
}

// Stages the slice from `left` of the rows from `first`, a column to a line. Returns the depth to multiply.
INLINE int stage_slice(local Stage *stage, Block other, int first, int left, int block_rows) {
  const int depth = words_in(other.count - first);
  SYNC();
  FOR_EACH_STAGED(c, d, SLICE, SLICE, depth, false,
                  stage->words[c * PITCH + d] = word_from(other, first + d * PACK, left + c, false))
  SYNC();
  return is_active(block_rows, other.width - left) ? depth : 0;
}

#define FOR_EACH_SLICE_STAGED(first, other) FOR_EACH_STEP(int, first, 0, (other).count, DEPTH * PACK)

// accs[r][c] += the sum over i of weights[r][i] other[i][left + c]
INLINE void accumulate(Value *accs, local const Value *weights, int block_rows, Block other, int left,
                       local Stage *stage) {
  FOR_EACH_SLICE_STAGED(first, other) {
    const int depth = stage_slice(stage, other, first, left, block_rows);
    multiply_for_accs(accs, weights + first / PACK, WEIGHTS_PITCH, stage, depth);
  }
}

// The sum over the items that share this one's row. `each` is then free again.
INLINE Value sum_over_row(local Value *per_item, Value mine) {
  SYNC();
  per_item[get_local_id(0)] = mine;
  SYNC();
  Value sum = 0;
  UNROLL for (int turn = 0; turn < ITEMS_PER_ROW; turn++) sum += (per_item + MY_ROW * ITEMS_PER_ROW)[turn];
  SYNC();
  return sum;
}

// Broadcasts one number for each row to every work-item, from the first item that shares that row.
INLINE void publish(local Value *per_row, Value mine) {
  if (MY_TURN == 0) per_row[MY_ROW] = mine;
  SYNC();
}

// For the task's slice of rows that are `width` long.
#define FOR_EACH_RESULT(r, c, acc, accs, width, statement) \
  FOR_EACH_OUTPUT(r, c, acc, accs, BLOCK_M, SLICE, task.count, (int)(width) - task.left, &stage, statement)

typedef struct {
  long b, h, start, split;
  int count, left;  // its rows, and the first column of its slice
} Task;

INLINE Task task_of(long number, long heads, long rows, int width, long splits) {
  const long blocks = (rows + BLOCK_M - 1) / BLOCK_M, slices = (width + SLICE - 1) / SLICE;
  const long block = number / (slices * splits), head = block / blocks, start = block % blocks * BLOCK_M;
  return (Task){head / heads, head % heads, start, number / slices % splits, min(rows - start, (long)BLOCK_M),
                number % slices * SLICE};
}

// `rows` is `queries` or `keys`. Sequences are never split along their keys.
#if JAGGED
#define TAKE_TASK(number, heads, rows, owns_keys, width, splits)                                                  \
  const long slices = ((width) + SLICE - 1) / SLICE, start = ENTER_SEQUENCE(number / slices / (heads), owns_keys); \
  if (start >= params.rows) continue;                                                                             \
  const Task task = {0, number / slices % (heads), start, 0, min(params.rows - start, (long)BLOCK_M), number % slices * SLICE}
#else
#define TAKE_TASK(number, heads, rows, owns_keys, width, splits) const Task task = task_of(number, heads, params.rows, width, splits)
#endif

INLINE long keys_seen_by(const AttentionParams *params, Task task) {
  return params->is_causal ? min(params->keys, task.start + task.count) : params->keys;
}

#ifdef BUILD_forward
KERNEL forward(ATTENTION_PARAMETERS, LaunchChunk chunk, SPLIT_PARAMETERS MORE_PARAMETERS) {
  BEGIN;
  local Stage stage;
  DECLARE_WEIGHTS(weights);
  local Value per_item[GROUP], per_row[BLOCK_M];
  FOR_EACH_TILE(number, chunk) {
    TAKE_TASK(number, params.heads, queries, false, params.value_width, splits.count);
    const long b = task.b, h = task.h, kv_head = h / params.heads_per_key, q = task.start + MY_ROW;
    const long first_row = HEAD_ROW(b, h) + task.start;
    const long end = min(keys_seen_by(&params, task), (task.split + 1) * splits.length);
    Value accs[ACC_COUNT(BLOCK_M, SLICE)], running_max = -INFINITY, sum = 0;
    FOR_EACH_ACC(i) accs[i] = 0;

    for (long k = task.split * splits.length; k < end; k += STAGE) {
      const int count = min(end - k, (long)STAGE), my_count = MY_ROW < task.count ? count : 0;
      if (SKIPS(b, h, task.start, task.start + task.count, k, k + count)) continue;
      Value scores[ACC_COUNT(BLOCK_M, STAGE)];
      dot_rows(scores, BLOCK_OF(query, b, h, task.start, task.count, params.width),
              BLOCK_OF(key, b, kv_head, k, count, params.width), &stage);
      SYNC();
      store_table(&stage, 0, scores);
      SYNC();

      local Value *row = my_row_of(&stage, 0);
      const Value previous_max = running_max;
      NO_UNROLL for (int c = MY_TURN; c < my_count; c += ITEMS_PER_ROW) {
        const Value score = MODIFIED(b, h, q, k + c, row[c] * scale);
        row[c] = masked(&params, ROW(mask, params.mask, b, h, 0), q, k + c, score);
        running_max = max_ignoring_nan(running_max, row[c]);
      }
      per_item[get_local_id(0)] = running_max;
      SYNC();
      UNROLL for (int turn = 0; turn < ITEMS_PER_ROW; turn++) running_max = max_ignoring_nan(running_max, (per_item + MY_ROW * ITEMS_PER_ROW)[turn]);
      Value block_sum = 0;
      FOR_EACH_OF_MY_WORDS(word) {
        Value kept[2] = {0, 0};
        FOR_EACH_IN_WORD(j, c, word) if (c < my_count) {
          const Value weight = exp_of(row[c] - finite_max(running_max));
          block_sum += weight;
          kept[j] = weight * dropout_factor(&params, philox_state, first_row + MY_ROW, k + c, dropout_scale);
        }
        weights[MY_ROW * WEIGHTS_PITCH + word] = WORD_OF(kept[0], kept[1]);
      }
      const Value rescale = exp_of(previous_max - finite_max(running_max));  // rescales to the new row max
      sum = sum * rescale + block_sum;
      publish(per_row, rescale);
      FOR_EACH_ACC(i) accs[i] *= AT_ACC(per_row, i, SLICE, 1, 0);
      accumulate(accs, weights, task.count, BLOCK_OF(value, b, kv_head, k, count, params.value_width), task.left, &stage);
    }

    sum = sum_over_row(per_item, sum);
    if (MY_TURN == 0 && MY_ROW < task.count && task.left == 0) {
      store_stats(&params, splits, partials, stats, first_row + MY_ROW, task.split, running_max, sum);
    }
    publish(per_row, inverse_sum(sum));
    FOR_EACH_RESULT(r, c, acc, accs, params.value_width, {
      if (splits.count > 1) partial_of(&params, splits, partials, first_row + r, task.split)[PARTIAL_ACCS + task.left + c] = acc;
      else ROW(out, params.out, b, h, task.start + r)[task.left + c] = ENCODE(T, acc * per_row[r]);
    })
  }
  END;
}
#endif

#ifdef BUILD_query_gradient
// Also stores `deltas`, corrected as attention.cl explains.
KERNEL query_gradient(ATTENTION_PARAMETERS, LaunchChunk chunk, global const STORAGE(T) *grad, global Value *deltas,
                      global STORAGE(T) *grad_query) {
  local Stage stage;
  DECLARE_WEIGHTS(weights);
  DECLARE_WEIGHTS(grad_scores);
  local Value per_item[GROUP], per_row[BLOCK_M];
  FOR_EACH_TILE(number, chunk) {
    TAKE_TASK(number, params.heads, queries, false, params.width, 1);
    const long b = task.b, h = task.h, kv_head = h / params.heads_per_key, end = keys_seen_by(&params, task);
    const long q = task.start + min(MY_ROW, task.count - 1), my_row = HEAD_ROW(b, h) + q;
    const SoftmaxStats row_stats = stats[my_row];
    Value accs[ACC_COUNT(BLOCK_M, SLICE)], mean_keys[ACC_COUNT(BLOCK_M, SLICE)], delta = 0, error = 0;
    FOR_EACH_ACC(i) accs[i] = mean_keys[i] = 0;
    NO_UNROLL for (int d = MY_TURN; d < params.value_width; d += ITEMS_PER_ROW) {
      delta = fma(DECODE(T, ROW(out, params.out, b, h, q)[d]), DECODE(T, ROW(grad, params.grad, b, h, q)[d]), delta);
    }
    delta = sum_over_row(per_item, delta);

    FOR_EACH_STEP(long, k, 0, end, STAGE) {
      const int count = min(end - k, (long)STAGE), my_count = MY_ROW < task.count ? count : 0;
      const Block keys = BLOCK_OF(key, b, kv_head, k, count, params.width);
      Value scores[ACC_COUNT(BLOCK_M, STAGE)], grad_weights[ACC_COUNT(BLOCK_M, STAGE)];
      dot_rows(scores, BLOCK_OF(query, b, h, task.start, task.count, params.width), keys, &stage);
      dot_rows(grad_weights, BLOCK_OF(grad, b, h, task.start, task.count, params.value_width),
              BLOCK_OF(value, b, kv_head, k, count, params.value_width), &stage);
      SYNC();
      store_table(&stage, 0, scores);
      store_table(&stage, 1, grad_weights);
      SYNC();
      FOR_EACH_OF_MY_WORDS(word) {
        Value weight[2] = {0, 0}, grad_score[2] = {0, 0};
        FOR_EACH_IN_WORD(j, c, word) if (c < my_count) {
          const Value score = masked(&params, ROW(mask, params.mask, b, h, 0), q, k + c, my_row_of(&stage, 0)[c] * scale);
          const Value kept = dropout_factor(&params, philox_state, my_row, k + c, dropout_scale);
          weight[j] = exp_of(score - row_stats.row_max) * row_stats.inv_sum;
          grad_score[j] = weight[j] * (my_row_of(&stage, 1)[c] * kept - delta);
          error += grad_score[j];
        }
        weights[MY_ROW * WEIGHTS_PITCH + word] = WORD_OF(weight[0], weight[1]);
        grad_scores[MY_ROW * WEIGHTS_PITCH + word] = WORD_OF(grad_score[0], grad_score[1]);
      }
      FOR_EACH_SLICE_STAGED(first, keys) {
        const int depth = stage_slice(&stage, keys, first, task.left, task.count);
        multiply_for_accs(accs, grad_scores + first / PACK, WEIGHTS_PITCH, &stage, depth);
        multiply_for_accs(mean_keys, weights + first / PACK, WEIGHTS_PITCH, &stage, depth);
      }
    }

    error = sum_over_row(per_item, error);
    if (MY_TURN == 0 && MY_ROW < task.count && task.left == 0) deltas[my_row] = delta + error;
    publish(per_row, error);
    FOR_EACH_ACC(i) accs[i] -= AT_ACC(per_row, i, SLICE, 1, 0) * mean_keys[i];
    FOR_EACH_RESULT(r, c, acc, accs, params.width,
                    ROW(grad_query, params.grad_query, b, h, task.start + r)[task.left + c] = ENCODE(T, acc * scale))
  }
}
#endif

#ifdef BUILD_key_gradient
// The gradients of keys and values, summed over the query heads that share them.
KERNEL key_gradient(ATTENTION_PARAMETERS, LaunchChunk chunk, global const STORAGE(T) *grad, global const Value *deltas,
                    global STORAGE(T) *grad_key, global STORAGE(T) *grad_value) {
  local Stage stage;
  DECLARE_WEIGHTS(weights);
  DECLARE_WEIGHTS(grad_scores);
  FOR_EACH_TILE(number, chunk) {
    TAKE_TASK(number, params.heads / params.heads_per_key, keys, true, max(params.width, params.value_width), 1);
    const long b = task.b, kv_head = task.h, k = task.start + MY_ROW;
    Value key_accs[ACC_COUNT(BLOCK_M, SLICE)], value_accs[ACC_COUNT(BLOCK_M, SLICE)];
    FOR_EACH_ACC(i) key_accs[i] = value_accs[i] = 0;

    FOR_EACH_STEP(long, h, kv_head * params.heads_per_key, (kv_head + 1) * params.heads_per_key, 1) {
      for (long q = params.is_causal ? task.start : 0; q < params.queries; q += STAGE) {
        const int count = min(params.queries - q, (long)STAGE), my_count = MY_ROW < task.count ? count : 0;
        const long first_row = HEAD_ROW(b, h) + q;
        const Block queries = BLOCK_OF(query, b, h, q, count, params.width);
        const Block grads = BLOCK_OF(grad, b, h, q, count, params.value_width);
        Value scores[ACC_COUNT(BLOCK_M, STAGE)], grad_weights[ACC_COUNT(BLOCK_M, STAGE)];
        dot_rows(scores, BLOCK_OF(key, b, kv_head, task.start, task.count, params.width), queries, &stage);
        dot_rows(grad_weights, BLOCK_OF(value, b, kv_head, task.start, task.count, params.value_width), grads, &stage);
        SYNC();
        store_table(&stage, 0, scores);
        store_table(&stage, 1, grad_weights);
        SYNC();
        FOR_EACH_OF_MY_WORDS(word) {
          Value kept_weight[2] = {0, 0}, grad_score[2] = {0, 0};
          FOR_EACH_IN_WORD(j, c, word) if (c < my_count) {
            const Value score = masked(&params, ROW(mask, params.mask, b, h, 0), q + c, k, my_row_of(&stage, 0)[c] * scale);
            const Value kept = dropout_factor(&params, philox_state, first_row + c, k, dropout_scale);
            const Value weight = exp_of(score - stats[first_row + c].row_max) * stats[first_row + c].inv_sum;
            kept_weight[j] = weight * kept;
            grad_score[j] = weight * (my_row_of(&stage, 1)[c] * kept - deltas[first_row + c]);
          }
          weights[MY_ROW * WEIGHTS_PITCH + word] = WORD_OF(kept_weight[0], kept_weight[1]);
          grad_scores[MY_ROW * WEIGHTS_PITCH + word] = WORD_OF(grad_score[0], grad_score[1]);
        }
        accumulate(key_accs, grad_scores, task.count, queries, task.left, &stage);
        accumulate(value_accs, weights, task.count, grads, task.left, &stage);
      }
    }

    FOR_EACH_RESULT(r, c, acc, key_accs, params.width,
                    ROW(grad_key, params.grad_key, b, kv_head, task.start + r)[task.left + c] = ENCODE(T, acc * scale))
    FOR_EACH_RESULT(r, c, acc, value_accs, params.value_width,
                    ROW(grad_value, params.grad_value, b, kv_head, task.start + r)[task.left + c] = ENCODE(T, acc))
  }
}
#endif
