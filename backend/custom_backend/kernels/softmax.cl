// Softmax of each row, or its LOGARITHM, and their gradients.
#include "rows.cl"

#ifdef BUILD_softmax
// Where storing loses nothing, the exponentials wait in the output for their sum.
#define KEEPS_POWERS (!LOGARITHM && T_BYTES >= 4)

KERNEL softmax(Rows rows, global STORAGE(T) *out, global const STORAGE(T) *input) {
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

    SUM_PACKS(i, n, powers, unused, {
      PREFETCH(y + i);
      one = exp(padded(load(x + i, n - i) - peak, n - i, 0));
      if (KEEPS_POWERS) store(y + i, n - i, one);
    })
    const Value sum = team_sum(shared, powers);
#if LOGARITHM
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
                        global const STORAGE(T) *result) {
  FOR_EACH_ROW(row, n) {
    global STORAGE(T) *dx = out + rows.offset[0] + row * n;
    global const STORAGE(T) *dy = grad + rows.offset[1] + row * n;
    global const STORAGE(T) *y = result + rows.offset[2] + row * n;
    SUM_PACKS(i, n, terms, unused, {
      LOOK_AHEAD(dy + i);
      one = LOGARITHM ? load(dy + i, n - i) : load(dy + i, n - i) * load(y + i, n - i);
    })
    const Value sum = team_sum(shared, terms);
    FOR_EACH_PACK(i, n) {
      LOOK_AHEAD(y + i);
      LOOK_AHEAD(dx + i);
      const Pack g = load(dy + i, n - i), value = load(y + i, n - i);
      store(dx + i, n - i, LOGARITHM ? g - exp(value) * sum : value * (g - sum));
    }
  }
}
#endif
