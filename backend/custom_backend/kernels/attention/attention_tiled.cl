// Attention on the gpu schedule. A work-group owns OWN queries (or, for their gradients, keys) and
// SLICE columns of their result, whose totals stay in registers. The other side passes STAGE rows
// at a time: one product gives a table of scores, SHARERS items turn each row of it into weights,
// and a second product adds to the totals. A head wider than SLICE repeats its scores for each slice.
#include "attention/attention_parts.cl"

#define TABLE_PITCH (STAGE + 1)
#define TABLE_WORDS (OWN * TABLE_PITCH)
#define STAGE_WORDS \
  LARGER(LARGER(OWN + STAGE, SLICE) * PITCH, LARGER(TABLES * TABLE_WORDS, PATCH_ROWS * SLICE))
#include "matmul/group_tile.cl"

#define WEIGHTS_PITCH PITCH_OF(STAGE / PACK)
#define DECLARE_WEIGHTS(name) local Value name[OWN * WEIGHTS_PITCH] ALIGNED
#define SHARERS (GROUP / OWN)
#define MY_ROW ((int)get_local_id(0) / SHARERS)
#define MY_TURN ((int)get_local_id(0) % SHARERS)
#define FOR_EACH_OF_MY_WORDS(word) NO_UNROLL for (int word = MY_TURN; word < STAGE / PACK; word += SHARERS)
#define FOR_EACH_IN_WORD(j, column, word) UNROLL for (int j = 0, column = (word) * PACK; j < PACK; j++, column++)
#define FOR_EACH_ACC(i) FOR_EACH_ACC_OF(i, OWN, SLICE)
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)

DEFINE_GROUP_GEMM(multiply_for_scores, OWN, STAGE)
DEFINE_GROUP_GEMM(multiply_for_totals, OWN, SLICE)

// Some rows of one head.
typedef struct {
  global const STORAGE(T) *first;
  long stride;
  int count, width;
} Block;

#define BLOCK_OF(array, b, h, r, count, width) (Block){ROW(array, params.array, b, h, r), params.array.row, count, width}

// The word that starts at an element and runs along its row, or else down its column. Zeros pad it
// that way. The other way the last is repeated, for totals that are never used.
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
INLINE void compare(Value *scores, Block own, Block other, local Stage *stage) {
  local Value *b = stage->words, *a = b + STAGE * PITCH;
  FOR_EACH_ACC_OF(i, OWN, STAGE) scores[i] = 0;
  FOR_EACH_STEP(int, first, 0, own.width, DEPTH * PACK) {
    SYNC();
    FOR_EACH_STAGED(r, d, OWN, own.count, DEPTH, true, a[r * PITCH + d] = word_from(own, r, first + d * PACK, true))
    FOR_EACH_STAGED(r, d, STAGE, other.count, DEPTH, true, b[r * PITCH + d] = word_from(other, r, first + d * PACK, true))
    SYNC();
    multiply_for_scores(scores, a, PITCH, stage, is_active(own.count, other.count) ? words_in(own.width - first) : 0);
  }
}

// Tables take the stage's place, until the next product.
INLINE local Value *my_row_of(local Stage *stage, int table) {
  return stage->words + table * TABLE_WORDS + MY_ROW * TABLE_PITCH;
}

INLINE void lay_out(local Stage *stage, int table, const Value *scores) {
  FOR_EACH_ACC_OF(i, OWN, STAGE) AT_ACC(stage->words + table * TABLE_WORDS, i, STAGE, TABLE_PITCH, 1) = scores[i];
}

// Stages the slice from `left` of the rows from `first`, a column to a line. Returns the depth to multiply.
INLINE int stage_slice(local Stage *stage, Block other, int first, int left, int own_count) {
  const int depth = words_in(other.count - first);
  SYNC();
  FOR_EACH_STAGED(c, d, SLICE, SLICE, depth, false,
                  stage->words[c * PITCH + d] = word_from(other, first + d * PACK, left + c, false))
  SYNC();
  return is_active(own_count, other.width - left) ? depth : 0;
}

#define FOR_EACH_SLICE_STAGED(first, other) FOR_EACH_STEP(int, first, 0, (other).count, DEPTH * PACK)

// totals[r][c] += the sum over i of weights[r][i] other[i][left + c]
INLINE void accumulate(Value *accs, local const Value *weights, int own_count, Block other, int left,
                       local Stage *stage) {
  FOR_EACH_SLICE_STAGED(first, other) {
    const int depth = stage_slice(stage, other, first, left, own_count);
    multiply_for_totals(accs, weights + first / PACK, WEIGHTS_PITCH, stage, depth);
  }
}

// The sum over the items that share this one's row. `each` is then free again.
INLINE Value sum_of_sharers(local Value *each, Value mine) {
  SYNC();
  each[get_local_id(0)] = mine;
  SYNC();
  Value sum = 0;
  UNROLL for (int turn = 0; turn < SHARERS; turn++) sum += (each + MY_ROW * SHARERS)[turn];
  SYNC();
  return sum;
}

// Every item learns a number for each row, from the first of its sharers.
INLINE void publish(local Value *of_rows, Value mine) {
  if (MY_TURN == 0) of_rows[MY_ROW] = mine;
  SYNC();
}

// For the task's slice of rows that are `width` long.
#define FOR_EACH_RESULT(r, c, acc, accs, width, statement) \
  FOR_EACH_OUTPUT(r, c, acc, accs, OWN, SLICE, task.count, (int)(width) - task.left, &stage, statement)

typedef struct {
  long b, h, start, part;
  int count, left;  // its rows, and the first column of its slice
} Task;

INLINE Task task_of(long number, long heads, long rows, int width, long parts) {
  const long blocks = (rows + OWN - 1) / OWN, slices = (width + SLICE - 1) / SLICE;
  const long block = number / (slices * parts), head = block / blocks, start = block % blocks * OWN;
  return (Task){head / heads, head % heads, start, number / slices % parts, min(rows - start, (long)OWN),
                number % slices * SLICE};
}

INLINE long keys_seen_by(const Plan *params, Task task) {
  return params->is_causal ? min(params->keys, task.start + task.count) : params->keys;
}

#ifdef BUILD_forward
KERNEL forward(ATTENTION_PARAMETERS, PART_PARAMETERS MORE_PARAMETERS) {
  BEGIN;
  local Stage stage;
  DECLARE_WEIGHTS(weights);
  local Value each[GROUP], of_rows[OWN];
  FOR_EACH_TILE(number, chunk) {
    const Task task = task_of(number, params.heads, params.queries, params.value_width, parts.count);
    const long b = task.b, h = task.h, shared = h / params.heads_per_key, q = task.start + MY_ROW;
    const long first_row = (b * params.heads + h) * params.queries + task.start;
    const long end = min(keys_seen_by(&params, task), (task.part + 1) * parts.length);
    Value accs[ACC_COUNT(OWN, SLICE)], peak = -INFINITY, sum = 0;
    FOR_EACH_ACC(i) accs[i] = 0;

    for (long k = task.part * parts.length; k < end; k += STAGE) {
      const int count = min(end - k, (long)STAGE), my_count = MY_ROW < task.count ? count : 0;
      if (SKIPS(b, h, task.start, task.start + task.count, k, k + count)) continue;
      Value scores[ACC_COUNT(OWN, STAGE)];
      compare(scores, BLOCK_OF(query, b, h, task.start, task.count, params.width),
              BLOCK_OF(key, b, shared, k, count, params.width), &stage);
      SYNC();
      lay_out(&stage, 0, scores);
      SYNC();

      local Value *row = my_row_of(&stage, 0);
      const Value last_peak = peak;
      NO_UNROLL for (int c = MY_TURN; c < my_count; c += SHARERS) {
        const Value score = MODIFIED(b, h, q, k + c, row[c] * scale);
        row[c] = masked(&params, ROW(mask, params.mask, b, h, 0), q, k + c, score);
        peak = higher(peak, row[c]);
      }
      each[get_local_id(0)] = peak;
      SYNC();
      UNROLL for (int turn = 0; turn < SHARERS; turn++) peak = higher(peak, (each + MY_ROW * SHARERS)[turn]);
      Value added = 0;
      FOR_EACH_OF_MY_WORDS(word) {
        Value kept[2] = {0, 0};
        FOR_EACH_IN_WORD(j, c, word) if (c < my_count) {
          const Value weight = exp_of(row[c] - origin_of(peak));
          added += weight;
          kept[j] = weight * dropout_factor(&params, stream, first_row + MY_ROW, k + c, kept_scale);
        }
        weights[MY_ROW * WEIGHTS_PITCH + word] = WORD_OF(kept[0], kept[1]);
      }
      const Value shrink = exp_of(last_peak - origin_of(peak));  // to the new peak's scale
      sum = sum * shrink + added;
      publish(of_rows, shrink);
      FOR_EACH_ACC(i) accs[i] *= AT_ACC(of_rows, i, SLICE, 1, 0);
      accumulate(accs, weights, task.count, BLOCK_OF(value, b, shared, k, count, params.value_width), task.left, &stage);
    }

    sum = sum_of_sharers(each, sum);
    if (MY_TURN == 0 && MY_ROW < task.count && task.left == 0) {
      store_norm(&params, parts, partials, norms, first_row + MY_ROW, task.part, peak, sum);
    }
    publish(of_rows, share_of(sum));
    FOR_EACH_RESULT(r, c, acc, accs, params.value_width, {
      if (parts.count > 1) part_of(&params, parts, partials, first_row + r, task.part)[PART_TOTALS + task.left + c] = acc;
      else ROW(out, params.out, b, h, task.start + r)[task.left + c] = ENCODE(T, acc * of_rows[r]);
    })
  }
  END;
}
#endif

#ifdef BUILD_query_gradient
// Also leaves `slopes`, whose estimate is mended as attention.cl explains.
KERNEL query_gradient(ATTENTION_PARAMETERS, LaunchChunk chunk, global const STORAGE(T) *grad, global Value *slopes,
                      global STORAGE(T) *grad_query) {
  local Stage stage;
  DECLARE_WEIGHTS(weights);
  DECLARE_WEIGHTS(changes);
  local Value each[GROUP], of_rows[OWN];
  FOR_EACH_TILE(number, chunk) {
    const Task task = task_of(number, params.heads, params.queries, params.width, 1);
    const long b = task.b, h = task.h, shared = h / params.heads_per_key, end = keys_seen_by(&params, task);
    const long q = task.start + min(MY_ROW, task.count - 1), my_row = (b * params.heads + h) * params.queries + q;
    const Norm norm = norms[my_row];
    Value accs[ACC_COUNT(OWN, SLICE)], mean_keys[ACC_COUNT(OWN, SLICE)], slope = 0, error = 0;
    FOR_EACH_ACC(i) accs[i] = mean_keys[i] = 0;
    NO_UNROLL for (int d = MY_TURN; d < params.value_width; d += SHARERS) {
      slope = fma(DECODE(T, ROW(out, params.out, b, h, q)[d]), DECODE(T, ROW(grad, params.grad, b, h, q)[d]), slope);
    }
    slope = sum_of_sharers(each, slope);

    FOR_EACH_STEP(long, k, 0, end, STAGE) {
      const int count = min(end - k, (long)STAGE), my_count = MY_ROW < task.count ? count : 0;
      const Block keys = BLOCK_OF(key, b, shared, k, count, params.width);
      Value scores[ACC_COUNT(OWN, STAGE)], pulls[ACC_COUNT(OWN, STAGE)];
      compare(scores, BLOCK_OF(query, b, h, task.start, task.count, params.width), keys, &stage);
      compare(pulls, BLOCK_OF(grad, b, h, task.start, task.count, params.value_width),
              BLOCK_OF(value, b, shared, k, count, params.value_width), &stage);
      SYNC();
      lay_out(&stage, 0, scores);
      lay_out(&stage, 1, pulls);
      SYNC();
      FOR_EACH_OF_MY_WORDS(word) {
        Value weight[2] = {0, 0}, change[2] = {0, 0};
        FOR_EACH_IN_WORD(j, c, word) if (c < my_count) {
          const Value score = masked(&params, ROW(mask, params.mask, b, h, 0), q, k + c, my_row_of(&stage, 0)[c] * scale);
          const Value kept = dropout_factor(&params, stream, my_row, k + c, kept_scale);
          weight[j] = exp_of(score - norm.origin) * norm.share;
          change[j] = weight[j] * (my_row_of(&stage, 1)[c] * kept - slope);
          error += change[j];
        }
        weights[MY_ROW * WEIGHTS_PITCH + word] = WORD_OF(weight[0], weight[1]);
        changes[MY_ROW * WEIGHTS_PITCH + word] = WORD_OF(change[0], change[1]);
      }
      FOR_EACH_SLICE_STAGED(first, keys) {
        const int depth = stage_slice(&stage, keys, first, task.left, task.count);
        multiply_for_totals(accs, changes + first / PACK, WEIGHTS_PITCH, &stage, depth);
        multiply_for_totals(mean_keys, weights + first / PACK, WEIGHTS_PITCH, &stage, depth);
      }
    }

    error = sum_of_sharers(each, error);
    if (MY_TURN == 0 && MY_ROW < task.count && task.left == 0) slopes[my_row] = slope + error;
    publish(of_rows, error);
    FOR_EACH_ACC(i) accs[i] -= AT_ACC(of_rows, i, SLICE, 1, 0) * mean_keys[i];
    FOR_EACH_RESULT(r, c, acc, accs, params.width,
                    ROW(grad_query, params.grad_query, b, h, task.start + r)[task.left + c] = ENCODE(T, acc * scale))
  }
}
#endif

#ifdef BUILD_key_gradient
// The gradients of keys and values, summed over the query heads that share them.
KERNEL key_gradient(ATTENTION_PARAMETERS, LaunchChunk chunk, global const STORAGE(T) *grad, global const Value *slopes,
                    global STORAGE(T) *grad_key, global STORAGE(T) *grad_value) {
  local Stage stage;
  DECLARE_WEIGHTS(weights);
  DECLARE_WEIGHTS(changes);
  FOR_EACH_TILE(number, chunk) {
    const Task task = task_of(number, params.heads / params.heads_per_key, params.keys, max(params.width, params.value_width), 1);
    const long b = task.b, shared = task.h, k = task.start + MY_ROW;
    Value key_totals[ACC_COUNT(OWN, SLICE)], value_totals[ACC_COUNT(OWN, SLICE)];
    FOR_EACH_ACC(i) key_totals[i] = value_totals[i] = 0;

    FOR_EACH_STEP(long, h, shared * params.heads_per_key, (shared + 1) * params.heads_per_key, 1) {
      for (long q = params.is_causal ? task.start : 0; q < params.queries; q += STAGE) {
        const int count = min(params.queries - q, (long)STAGE), my_count = MY_ROW < task.count ? count : 0;
        const long first_row = (b * params.heads + h) * params.queries + q;
        const Block queries = BLOCK_OF(query, b, h, q, count, params.width);
        const Block grads = BLOCK_OF(grad, b, h, q, count, params.value_width);
        Value scores[ACC_COUNT(OWN, STAGE)], pulls[ACC_COUNT(OWN, STAGE)];
        compare(scores, BLOCK_OF(key, b, shared, task.start, task.count, params.width), queries, &stage);
        compare(pulls, BLOCK_OF(value, b, shared, task.start, task.count, params.value_width), grads, &stage);
        SYNC();
        lay_out(&stage, 0, scores);
        lay_out(&stage, 1, pulls);
        SYNC();
        FOR_EACH_OF_MY_WORDS(word) {
          Value share[2] = {0, 0}, change[2] = {0, 0};
          FOR_EACH_IN_WORD(j, c, word) if (c < my_count) {
            const Value score = masked(&params, ROW(mask, params.mask, b, h, 0), q + c, k, my_row_of(&stage, 0)[c] * scale);
            const Value kept = dropout_factor(&params, stream, first_row + c, k, kept_scale);
            const Value weight = exp_of(score - norms[first_row + c].origin) * norms[first_row + c].share;
            share[j] = weight * kept;
            change[j] = weight * (my_row_of(&stage, 1)[c] * kept - slopes[first_row + c]);
          }
          weights[MY_ROW * WEIGHTS_PITCH + word] = WORD_OF(share[0], share[1]);
          changes[MY_ROW * WEIGHTS_PITCH + word] = WORD_OF(change[0], change[1]);
        }
        accumulate(key_totals, changes, task.count, queries, task.left, &stage);
        accumulate(value_totals, weights, task.count, grads, task.left, &stage);
      }
    }

    FOR_EACH_RESULT(r, c, acc, key_totals, params.width,
                    ROW(grad_key, params.grad_key, b, shared, task.start + r)[task.left + c] = ENCODE(T, acc * scale))
    FOR_EACH_RESULT(r, c, acc, value_totals, params.value_width,
                    ROW(grad_value, params.grad_value, b, shared, task.start + r)[task.left + c] = ENCODE(T, acc))
  }
}
#endif
