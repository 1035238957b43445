// Layer, RMS and group norm of each row, and the gradients of their inputs. Weights and biases have
// the dtype AFFINE, and the saved mean and reciprocal deviation have the dtype MOMENT. RMS norm is
// not CENTRED. A GROUPED row holds several channels, and has one weight for each.
#include "normalization/rows.cl"

DEFINE_LOAD(load_affine, AFFINE)

#define FOR_EACH_CHANNEL(c, start, area)                                                          \
  for (long area = n / rows.channels, c = row % rows.groups * rows.channels, start = 0,           \
            left = rows.channels; left > 0; left--, c++, start += area)

#ifdef BUILD_normalize_rows
// A row is normalised as (x * unit - mean) * scale.
typedef struct {
  Value prescale, mean, scale;
} Moments;

#if WIDE_BYTES > 4 && T_BYTES <= 4
#define RETRIES_WIDE 1
// For a row whose squares have left float32's range. Each work-item goes through all of it.
COLD Moments retry_wide(global const STORAGE(T) *x, long n, Value epsilon,
                    Moments first) {
  double mean = 0, squares = 0;
  for (long i = 0; i < n; i++) {
    mean += DECODE(T, x[i]);
    if (!isfinite(mean)) return first;
  }
  mean = CENTRED ? mean / n : 0;
  for (long i = 0; i < n; i++) squares += (DECODE(T, x[i]) - mean) * (DECODE(T, x[i]) - mean);
  const double deviation = sqrt(squares / n + epsilon);
  const double prescale = deviation > 0x1p100 ? 0x1p-8 : deviation > 0 && deviation < 0x1p-100 ? 0x1p40 : 1;
  return (Moments){prescale, mean * prescale, 1 / (deviation * prescale)};
}
#endif

KERNEL normalize_rows(RowsParams rows, global STORAGE(T) *out, global STORAGE(MOMENT) *means,
                      global STORAGE(MOMENT) *scales, global const STORAGE(T) *input,
                      global const STORAGE(AFFINE) *weight, global const STORAGE(AFFINE) *bias,
                      Value epsilon STAGE_PARAMETERS) {
  weight += rows.offset[4];
  bias += rows.offset[5];
  FOR_EACH_ROW(row, n) {
    global STORAGE(T) *y = out + rows.offset[0] + row * n;
    global const STORAGE(T) *x = input + rows.offset[3] + row * n;
    Value mean = 0;
#if CENTRED
    SUM_VECS(i, n, values, unused, {
      PREFETCH_NEXT(x + i);
      term = load(x + i, n - i);
    })
    mean = team_sum(shared, values) / n;
    NEXT_PASS;
#endif
    SUM_VECS(i, n, distances, squares, {
      if (!CENTRED) PREFETCH_NEXT(x + i);
      PREFETCH_NEXT(y + i);
      term = load(x + i, n - i) - mean;
      second_term = term * term;
    })
    Value variance = team_sum(shared, squares) / n;
#if CENTRED
    // The distances' own mean is the first pass's rounding error.
    const Value error = team_sum(shared, distances) / n;
    mean += error;
    variance = LARGER(variance - error * error, 0);
#endif
    NEXT_PASS;
    Moments moments = {1, mean, 1 / sqrt(variance + epsilon)};
#if RETRIES_WIDE
    if (IS_ACTIVE_PASS && !(variance <= FLT_MAX && variance + epsilon >= 0x1p-80f)) {
      moments = retry_wide(x, n, epsilon, moments);
    }
#endif
    const Value prescale = moments.prescale, scale = moments.scale;
    mean = moments.mean;
    if (IS_LEADER(n)) {
      if (CENTRED) means[rows.offset[1] + row] = ENCODE(MOMENT, mean / prescale);
      scales[rows.offset[2] + row] = ENCODE(MOMENT, scale * prescale);
    }

#if GROUPED
    FOR_EACH_CHANNEL(c, start, area) {
      const Value factor = WEIGHTED ? scale * DECODE(AFFINE, weight[c]) : scale;
      const Value shift = BIASED ? DECODE(AFFINE, bias[c]) : 0;
      FOR_EACH_VEC(i, area) {
        store(y + start + i, area - i, (load(x + start + i, area - i) * prescale - mean) * factor + shift);
      }
    }
#else
    FOR_EACH_VEC(i, n) {
      Vec vec = (load(x + i, n - i) * prescale - mean) * scale;
      if (WEIGHTED) vec *= load_affine(weight + i, n - i);
      if (BIASED) vec += load_affine(bias + i, n - i);
      store(y + i, n - i, vec);
    }
#endif
  }
}
#endif

#ifdef BUILD_normalize_backward
KERNEL normalize_backward(RowsParams rows, global STORAGE(T) *out, global const STORAGE(T) *grad,
                          global const STORAGE(T) *input, global const STORAGE(MOMENT) *means,
                          global const STORAGE(MOMENT) *scales, global const STORAGE(AFFINE) *weight
                          STAGE_PARAMETERS) {
  weight += rows.offset[5];
  FOR_EACH_ROW(row, n) {
    global STORAGE(T) *dx = out + rows.offset[0] + row * n;
    global const STORAGE(T) *dy = grad + rows.offset[1] + row * n;
    global const STORAGE(T) *x = input + rows.offset[2] + row * n;
    const Value mean = CENTRED ? DECODE(MOMENT, means[rows.offset[3] + row]) : 0;
    const Value scale = DECODE(MOMENT, scales[rows.offset[4] + row]);
#if GROUPED
#define FOR_EACH_PIECE FOR_EACH_CHANNEL(c, start, area)
#define WEIGHT (Vec)DECODE(AFFINE, weight[c])
#else
#define FOR_EACH_PIECE const long start = 0, area = n;
#define WEIGHT load_affine(weight + i, n - i)
#endif
#define GRADIENT (WEIGHTED ? load(dy + start + i, area - i) * WEIGHT : load(dy + start + i, area - i))
// Halves, because a distance can exceed the largest value.
#define NORMALIZED ((load(x + start + i, area - i) * 0.5f - mean * 0.5f) * (2 * scale))

    Vec grad_sums = 0, grad_xhat_sums = 0;
    {
      FOR_EACH_PIECE {
        SUM_VECS(i, area, sums, second_sums, {
          PREFETCH_NEXT(dy + start + i);
          PREFETCH_NEXT(x + start + i);
          term = GRADIENT;
          second_term = term * NORMALIZED;
        })
        grad_sums += sums;
        grad_xhat_sums += second_sums;
      }
    }
    const Value shift = CENTRED ? team_sum(shared, grad_sums) / n : 0;
    const Value mean_grad_xhat = team_sum(shared, grad_xhat_sums) / n;
    NEXT_PASS;
    FOR_EACH_PIECE FOR_EACH_VEC(i, area) {
      PREFETCH_NEXT(dx + start + i);
      store(dx + start + i, area - i, (GRADIENT - shift - NORMALIZED * mean_grad_xhat) * scale);
    }
  }
}
#endif
