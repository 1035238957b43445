// Softmax of each row, or its LOGARITHM, and their gradients.
#include "normalization/rows.cl"

// Where storing loses nothing, the exponentials wait in the output for their sum.
#define STORES_EXPS (!LOGARITHM && T_BYTES >= 4)

// A short row is summed in the CPU's order: where one class dominates, the sum's last bit decides
// that class's logarithm and gradient. The CPU adds whole REGISTERs, then their lanes: as a tree for
// a full register of floats, and otherwise in turn.
INLINE Value row_sum(Shared shared, Vec vec, long n) {
#if CPU_SCHEDULE
  if (n < WIDTH) {
    Value lanes[WIDTH], sum = 0;
    vstore16(vec, 0, lanes);
    for (int lane = REGISTER; lane < n; lane++) lanes[lane % REGISTER] += lanes[lane];
    int left = min((int)n, REGISTER);
    for (; T_BYTES < 8 && n >= REGISTER && left > 1; left /= 2) {
      for (int lane = 0; lane < left / 2; lane++) lanes[lane] += lanes[lane + left / 2];
    }
    for (int lane = 0; lane < left; lane++) sum += lanes[lane];
    return sum;
  }
#elif !SPLIT
  if (n < 16 && n <= TEAM) {
    Value sum = 0;
    shared[get_local_id(0)] = vec;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int member = 0; member < n; member++) sum += shared[get_local_id(0) - MEMBER + member];
    barrier(CLK_LOCAL_MEM_FENCE);
    return sum;
  }
#endif
  return team_sum(shared, vec);
}

#ifdef BUILD_softmax
KERNEL softmax(RowsParams rows, global STORAGE(T) *out, global const STORAGE(T) *input STAGE_PARAMETERS) {
#if LOGARITHM && CPU_SCHEDULE
  Value pending_max[WIDTH], pending_sums[WIDTH] = {0};
  int pending = 0;
#endif
  FOR_EACH_ROW(row, n) {
    global STORAGE(T) *y = out + rows.offset[0] + row * n;
    global const STORAGE(T) *x = input + rows.offset[1] + row * n;
    Vec lane_max = -INFINITY;  // passes over NaN, which reaches every result through the sum
    FOR_EACH_VEC(i, n) {
      PREFETCH_NEXT(x + i);
      const Vec vec = padded(load(x + i, n - i), n - i, -INFINITY);
      lane_max = LARGER(lane_max, vec);
    }
    Value row_max = team_max(shared, lane_max);
    if (SAFE && row_max == -INFINITY) row_max = 0;

    NEXT_PASS;
    SUM_VECS(i, n, exps, unused, {
      PREFETCH(y + i);
      term = exp(padded(load(x + i, n - i) - row_max, n - i, 0));
      if (STORES_EXPS) store(y + i, n - i, term);
    })
    const Value sum = row_sum(shared, exps, rows.length);
    NEXT_PASS;
#if LOGARITHM && CPU_SCHEDULE
    // A logarithm costs as much as the rest of a short row, so such rows wait to share one.
    pending_max[pending] = row_max;
    pending_sums[pending++] = sum;
    if (pending < WIDTH && n <= 256 && row + 1 < last) continue;
    vstore16(log(vload16(0, pending_sums)), 0, pending_sums);
    for (int r = 0; r < pending; r++) {
      const long back = (pending - 1 - r) * n;
      FOR_EACH_VEC(i, n) {
        store(y - back + i, n - i, load(x - back + i, n - i) - pending_max[r] - pending_sums[r]);
      }
    }
    pending = 0;
#elif LOGARITHM
    const Value log_sum = log(sum);
    FOR_EACH_VEC(i, n) store(y + i, n - i, load(x + i, n - i) - row_max - log_sum);
#else
    const Value scale = SAFE && sum == 0 ? 0 : 1 / sum;
    FOR_EACH_VEC(i, n) {
      const Vec exp_value = STORES_EXPS ? load(y + i, n - i) : exp(load(x + i, n - i) - row_max);
      store(y + i, n - i, exp_value * scale);
    }
#endif
  }
}
#endif

#ifdef BUILD_softmax_backward
KERNEL softmax_backward(RowsParams rows, global STORAGE(T) *out, global const STORAGE(T) *grad,
                        global const STORAGE(T) *result STAGE_PARAMETERS) {
  FOR_EACH_ROW(row, n) {
    global STORAGE(T) *dx = out + rows.offset[0] + row * n;
    global const STORAGE(T) *dy = grad + rows.offset[1] + row * n;
    global const STORAGE(T) *y = result + rows.offset[2] + row * n;
    SUM_VECS(i, n, terms, unused, {
      PREFETCH_NEXT(dy + i);
      term = LOGARITHM ? load(dy + i, n - i) : load(dy + i, n - i) * load(y + i, n - i);
    })
    const Value sum = row_sum(shared, terms, rows.length);
    NEXT_PASS;
    FOR_EACH_VEC(i, n) {
      PREFETCH_NEXT(y + i);
      PREFETCH_NEXT(dx + i);
      const Vec g = load(dy + i, n - i), value = load(y + i, n - i);
      store(dx + i, n - i, LOGARITHM ? g - exp(value) * sum : value * (g - sum));
    }
  }
}
#endif

// For a dimension that is not the last, each lane of a pack goes down a column of its own. The
// arrays are slabs of `length` rows and `channels` columns, and `count` is of packs of columns.
#define FOR_EACH_COLUMN_VEC(top, left)                                                          \
  const long vecs = (rows.channels + WIDTH - 1) / WIDTH, height = rows.length * rows.channels; \
  FOR_EACH_TASK(task, rows.count)                                                                \
    for (long top = task / vecs * height + task % vecs * WIDTH,                                \
              left = rows.channels - task % vecs * WIDTH; left > 0; left = 0)
#define DOWN_COLUMN(i) for (long i = top; i < top + height; i += rows.channels)
// Kahan's sum, since a column may be long. An infinite term leaves no error to carry.
#define ADD_TO_SUM(term)                               \
  {                                                    \
    const Vec step = (term) - error, next = sum + step; \
    error = fabs(next) < INFINITY ? (next - sum) - step : 0; \
    sum = next;                                        \
  }

#ifdef BUILD_softmax_columns
KERNEL softmax_columns(RowsParams rows, global STORAGE(T) *y, global const STORAGE(T) *x) {
  y += rows.offset[0];
  x += rows.offset[1];
  FOR_EACH_COLUMN_VEC(top, left) {
    Vec row_max = -INFINITY, sum = 0, error = 0;
    DOWN_COLUMN(i) {
      PREFETCH(x + i + 4 * WIDTH);
      const Vec vec = load(x + i, left);
      row_max = LARGER(row_max, vec);
    }
    if (SAFE) row_max = row_max == -INFINITY ? 0 : row_max;
    DOWN_COLUMN(i) {
      PREFETCH(y + i + 4 * WIDTH);
      const Vec exp_value = exp(load(x + i, left) - row_max);
      ADD_TO_SUM(exp_value)
      if (STORES_EXPS) store(y + i, left, exp_value);
    }
#if LOGARITHM
    const Vec log_sum = log(sum);
    DOWN_COLUMN(i) store(y + i, left, load(x + i, left) - row_max - log_sum);
#else
    const Vec scale = 1 / (SAFE ? (sum == 0 ? 1 : sum) : sum);
    DOWN_COLUMN(i) {
      store(y + i, left, (STORES_EXPS ? load(y + i, left) : exp(load(x + i, left) - row_max)) * scale);
    }
#endif
  }
}
#endif

#ifdef BUILD_softmax_backward_columns
KERNEL softmax_backward_columns(RowsParams rows, global STORAGE(T) *dx, global const STORAGE(T) *dy,
                                global const STORAGE(T) *y) {
  dx += rows.offset[0];
  dy += rows.offset[1];
  y += rows.offset[2];
  FOR_EACH_COLUMN_VEC(top, left) {
    Vec sum = 0, error = 0;
    DOWN_COLUMN(i) {
      PREFETCH(dy + i + 4 * WIDTH);
      ADD_TO_SUM(LOGARITHM ? load(dy + i, left) : load(dy + i, left) * load(y + i, left))
    }
    DOWN_COLUMN(i) {
      PREFETCH(y + i + 4 * WIDTH);
      const Vec g = load(dy + i, left), value = load(y + i, left);
      store(dx + i, left, LOGARITHM ? g - exp(value) * sum : value * (g - sum));
    }
  }
}
#endif
