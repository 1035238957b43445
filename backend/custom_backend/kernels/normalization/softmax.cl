// Softmax of each row, or its LOGARITHM, and their gradients.
#include "normalization/rows.cl"

// Where storing loses nothing, the exponentials wait in the output for their sum.
#define KEEPS_POWERS (!LOGARITHM && T_BYTES >= 4)

// A short row is summed in the CPU's order: where one class dominates, the sum's last place decides
// that class's logarithm and gradient. The CPU adds whole REGISTERs, then their lanes: as a tree for
// a full register of floats, and otherwise in turn.
INLINE Value row_sum(Shared shared, Pack pack, long n) {
#if CPU_SCHEDULE
  if (n < WIDTH) {
    Value lanes[WIDTH], sum = 0;
    vstore16(pack, 0, lanes);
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
    shared[get_local_id(0)] = pack;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int member = 0; member < n; member++) sum += shared[get_local_id(0) - MEMBER + member];
    barrier(CLK_LOCAL_MEM_FENCE);
    return sum;
  }
#endif
  return team_sum(shared, pack);
}

#ifdef BUILD_softmax
KERNEL softmax(Rows rows, global STORAGE(T) *out, global const STORAGE(T) *input STAGE_PARAMETERS) {
#if LOGARITHM && CPU_SCHEDULE
  Value waiting_peaks[WIDTH], waiting_sums[WIDTH] = {0};
  int waiting = 0;
#endif
  FOR_EACH_ROW(row, n) {
    global STORAGE(T) *y = out + rows.offset[0] + row * n;
    global const STORAGE(T) *x = input + rows.offset[1] + row * n;
    Pack peaks = -INFINITY;  // passes over NaN, which reaches every result through the sum
    FOR_EACH_PACK(i, n) {
      LOOK_AHEAD(x + i);
      const Pack pack = padded(load(x + i, n - i), n - i, -INFINITY);
      peaks = LARGER(peaks, pack);
    }
    Value peak = team_max(shared, peaks);
    if (SAFE && peak == -INFINITY) peak = 0;

    NEXT_PASS;
    SUM_PACKS(i, n, powers, unused, {
      PREFETCH(y + i);
      one = exp(padded(load(x + i, n - i) - peak, n - i, 0));
      if (KEEPS_POWERS) store(y + i, n - i, one);
    })
    const Value sum = row_sum(shared, powers, rows.length);
    NEXT_PASS;
#if LOGARITHM && CPU_SCHEDULE
    // A logarithm costs as much as the rest of a short row, so such rows wait to share one.
    waiting_peaks[waiting] = peak;
    waiting_sums[waiting++] = sum;
    if (waiting < WIDTH && n <= 256 && row + 1 < last) continue;
    vstore16(log(vload16(0, waiting_sums)), 0, waiting_sums);
    for (int each = 0; each < waiting; each++) {
      const long back = (waiting - 1 - each) * n;
      FOR_EACH_PACK(i, n) {
        store(y - back + i, n - i, load(x - back + i, n - i) - waiting_peaks[each] - waiting_sums[each]);
      }
    }
    waiting = 0;
#elif LOGARITHM
    const Value log_sum = log(sum);
    FOR_EACH_PACK(i, n) store(y + i, n - i, load(x + i, n - i) - peak - log_sum);
#else
    const Value scale = SAFE && sum == 0 ? 0 : 1 / sum;
    FOR_EACH_PACK(i, n) {
      const Pack power = KEEPS_POWERS ? load(y + i, n - i) : exp(load(x + i, n - i) - peak);
      store(y + i, n - i, power * scale);
    }
#endif
  }
}
#endif

#ifdef BUILD_softmax_backward
KERNEL softmax_backward(Rows rows, global STORAGE(T) *out, global const STORAGE(T) *grad,
                        global const STORAGE(T) *result STAGE_PARAMETERS) {
  FOR_EACH_ROW(row, n) {
    global STORAGE(T) *dx = out + rows.offset[0] + row * n;
    global const STORAGE(T) *dy = grad + rows.offset[1] + row * n;
    global const STORAGE(T) *y = result + rows.offset[2] + row * n;
    SUM_PACKS(i, n, terms, unused, {
      LOOK_AHEAD(dy + i);
      one = LOGARITHM ? load(dy + i, n - i) : load(dy + i, n - i) * load(y + i, n - i);
    })
    const Value sum = row_sum(shared, terms, rows.length);
    NEXT_PASS;
    FOR_EACH_PACK(i, n) {
      LOOK_AHEAD(y + i);
      LOOK_AHEAD(dx + i);
      const Pack g = load(dy + i, n - i), value = load(y + i, n - i);
      store(dx + i, n - i, LOGARITHM ? g - exp(value) * sum : value * (g - sum));
    }
  }
}
#endif

// For a dimension that is not the last, each lane of a pack goes down a column of its own. The
// arrays are slabs of `length` rows and `channels` columns, and `count` is of packs of columns.
#define FOR_EACH_COLUMN_PACK(top, left)                                                          \
  const long packs = (rows.channels + WIDTH - 1) / WIDTH, height = rows.length * rows.channels; \
  FOR_EACH_TASK(task, rows.count)                                                                \
    for (long top = task / packs * height + task % packs * WIDTH,                                \
              left = rows.channels - task % packs * WIDTH; left > 0; left = 0)
#define DOWN_COLUMN(i) for (long i = top; i < top + height; i += rows.channels)
// Kahan's sum, since a column may be long. An infinite term leaves no error to carry.
#define ADD_TO_SUM(term)                               \
  {                                                    \
    const Pack step = (term) - error, next = sum + step; \
    error = fabs(next) < INFINITY ? (next - sum) - step : 0; \
    sum = next;                                        \
  }

#ifdef BUILD_softmax_columns
KERNEL softmax_columns(Rows rows, global STORAGE(T) *y, global const STORAGE(T) *x) {
  y += rows.offset[0];
  x += rows.offset[1];
  FOR_EACH_COLUMN_PACK(top, left) {
    Pack peak = -INFINITY, sum = 0, error = 0;
    DOWN_COLUMN(i) {
      PREFETCH(x + i + 4 * WIDTH);
      const Pack pack = load(x + i, left);
      peak = LARGER(peak, pack);
    }
    if (SAFE) peak = peak == -INFINITY ? 0 : peak;
    DOWN_COLUMN(i) {
      PREFETCH(y + i + 4 * WIDTH);
      const Pack power = exp(load(x + i, left) - peak);
      ADD_TO_SUM(power)
      if (KEEPS_POWERS) store(y + i, left, power);
    }
#if LOGARITHM
    const Pack log_sum = log(sum);
    DOWN_COLUMN(i) store(y + i, left, load(x + i, left) - peak - log_sum);
#else
    const Pack scale = 1 / (SAFE ? (sum == 0 ? 1 : sum) : sum);
    DOWN_COLUMN(i) {
      store(y + i, left, (KEEPS_POWERS ? load(y + i, left) : exp(load(x + i, left) - peak)) * scale);
    }
#endif
  }
}
#endif

#ifdef BUILD_softmax_backward_columns
KERNEL softmax_backward_columns(Rows rows, global STORAGE(T) *dx, global const STORAGE(T) *dy,
                                global const STORAGE(T) *y) {
  dx += rows.offset[0];
  dy += rows.offset[1];
  y += rows.offset[2];
  FOR_EACH_COLUMN_PACK(top, left) {
    Pack sum = 0, error = 0;
    DOWN_COLUMN(i) {
      PREFETCH(dy + i + 4 * WIDTH);
      ADD_TO_SUM(LOGARITHM ? load(dy + i, left) : load(dy + i, left) * load(y + i, left))
    }
    DOWN_COLUMN(i) {
      PREFETCH(y + i + 4 * WIDTH);
      const Pack g = load(dy + i, left), value = load(y + i, left);
      store(dx + i, left, LOGARITHM ? g - exp(value) * sum : value * (g - sum));
    }
  }
}
#endif
