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
  Value unit, mean, scale;
} Moments;

#if WIDE_BYTES > 4 && T_BYTES <= 4
#define REDOES 1
// For a row whose squares have left float32's range. Each work-item goes through all of it.
COLD Moments redone(global const STORAGE(T) *x, long n, Value epsilon,
                    Moments first) {
  double mean = 0, squares = 0;
  for (long i = 0; i < n; i++) {
    mean += DECODE(T, x[i]);
    if (!isfinite(mean)) return first;
  }
  mean = CENTRED ? mean / n : 0;
  for (long i = 0; i < n; i++) squares += (DECODE(T, x[i]) - mean) * (DECODE(T, x[i]) - mean);
  const double spread = sqrt(squares / n + epsilon);
  const double unit = spread > 0x1p100 ? 0x1p-8 : spread > 0 && spread < 0x1p-100 ? 0x1p40 : 1;
  return (Moments){unit, mean * unit, 1 / (spread * unit)};
}
#endif

KERNEL normalize_rows(Rows rows, global STORAGE(T) *out, global STORAGE(MOMENT) *means,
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
    SUM_PACKS(i, n, values, unused, {
      LOOK_AHEAD(x + i);
      one = load(x + i, n - i);
    })
    mean = team_sum(shared, values) / n;
    NEXT_PASS;
#endif
    SUM_PACKS(i, n, distances, squares, {
      if (!CENTRED) LOOK_AHEAD(x + i);
      LOOK_AHEAD(y + i);
      one = load(x + i, n - i) - mean;
      other = one * one;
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
#if REDOES
    if (IS_AT_WORK && !(variance <= FLT_MAX && variance + epsilon >= 0x1p-80f)) {
      moments = redone(x, n, epsilon, moments);
    }
#endif
    const Value unit = moments.unit, scale = moments.scale;
    mean = moments.mean;
    if (LEADS(n)) {
      if (CENTRED) means[rows.offset[1] + row] = ENCODE(MOMENT, mean / unit);
      scales[rows.offset[2] + row] = ENCODE(MOMENT, scale * unit);
    }

#if GROUPED
    FOR_EACH_CHANNEL(c, start, area) {
      const Value factor = WEIGHTED ? scale * DECODE(AFFINE, weight[c]) : scale;
      const Value shift = BIASED ? DECODE(AFFINE, bias[c]) : 0;
      FOR_EACH_PACK(i, area) {
        store(y + start + i, area - i, (load(x + start + i, area - i) * unit - mean) * factor + shift);
      }
    }
#else
    FOR_EACH_PACK(i, n) {
      Pack pack = (load(x + i, n - i) * unit - mean) * scale;
      if (WEIGHTED) pack *= load_affine(weight + i, n - i);
      if (BIASED) pack += load_affine(bias + i, n - i);
      store(y + i, n - i, pack);
    }
#endif
  }
}
#endif

#ifdef BUILD_normalize_backward
KERNEL normalize_backward(Rows rows, global STORAGE(T) *out, global const STORAGE(T) *grad,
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
#define WEIGHT (Pack)DECODE(AFFINE, weight[c])
#else
#define FOR_EACH_PIECE const long start = 0, area = n;
#define WEIGHT load_affine(weight + i, n - i)
#endif
#define GRADIENT (WEIGHTED ? load(dy + start + i, area - i) * WEIGHT : load(dy + start + i, area - i))
// Halves, because a distance can exceed the largest value.
#define NORMALIZED ((load(x + start + i, area - i) * 0.5f - mean * 0.5f) * (2 * scale))

    Pack gradients = 0, products = 0;
    {
      FOR_EACH_PIECE {
        SUM_PACKS(i, area, ones, others, {
          LOOK_AHEAD(dy + start + i);
          LOOK_AHEAD(x + start + i);
          one = GRADIENT;
          other = one * NORMALIZED;
        })
        gradients += ones;
        products += others;
      }
    }
    const Value shift = CENTRED ? team_sum(shared, gradients) / n : 0;
    const Value slope = team_sum(shared, products) / n;
    NEXT_PASS;
    FOR_EACH_PIECE FOR_EACH_PACK(i, area) {
      LOOK_AHEAD(dx + start + i);
      store(dx + start + i, area - i, (GRADIENT - shift - NORMALIZED * slope) * scale);
    }
  }
}
#endif
