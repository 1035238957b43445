// How a sample moves with a parameter while its quantile stays: minus the derivative of the distribution
// function in that parameter, over the density. Both come from that function's series and continued fractions.
#include "pointwise/special.cl"

// Beyond this the fractions are long and cancel, and the limit for large parameters is as near.
#define LARGE_SHAPE (T_BYTES == 8 ? 1e7f : 1e3f)

INLINE int fraction_depth(Value shape) { return 100 + 10 * sqrt(shape); }

INLINE Value gamma_gradient(Value shape, Value x) {
  if (!(shape > 0 && x > 0) || isinf(shape) || isinf(x)) return x == 0 ? 0 : NAN;
  if (shape > LARGE_SHAPE) {
    const Value ratio = x / shape;
    return (ratio == 1 ? 1 : log(ratio) * ratio / (ratio - 1)) * (1 + 1 / (6 * shape));
  }
  if (x < shape + 1) {
    Value term = 1, weight = digamma(shape + 1) - log(x), sum = weight;
    for (int k = 1; k < fraction_depth(shape) && term > EPSILON / 16 * fabs(sum); k++) {
      term *= x / (shape + k), weight += 1 / (shape + k);
      sum += term * weight;
    }
    return x / shape * sum;
  }
  Value fraction = 0, derivative = 0;
  for (int k = fraction_depth(shape); k > 0; k--) {
    const Value below = x + 2 * k + 1 - shape - fraction;
    fraction = k * (k - shape) / below;
    derivative = (fraction * (1 + derivative) - k) / below;
  }
  const Value whole = x + 1 - shape - fraction;
  return x / whole * (log(x) - digamma(shape) + (1 + derivative) / whole);
}

// For a share x of a Dirichlet sample, whose distribution is beta, and divided by 1 - x as PyTorch expects.
INLINE Value dirichlet_gradient(Value x, Value shape, Value total) {
  const Value others = total - shape;
  if (!(shape > 0 && others > 0 && x > 0 && x < 1) || isinf(total)) {
    return x == 0 ? 0 : x == 1 && others > 0 ? 1 / others * (digamma(total) - digamma(shape)) : NAN;
  }
  if (fmin(shape, others) > LARGE_SHAPE) {
    const Value excess = x * total / shape - 1;
    return x / shape * (excess == 0 ? 1 : log1p(excess) / excess) * others / (total * (1 - x));
  }
  // The fraction converges below the mean. Above it, the two parameters change places.
  const bool is_low = x < (shape + 1) / (total + 2);
  const Value a = is_low ? shape : others, b = is_low ? others : shape, t = is_low ? x : 1 - x;
  Value fraction = 1, derivative = 0;
  for (int k = 2 * fraction_depth(fmin(a, b)); k > 0; k--) {
    const Value m = k / 2, below = (a + k - 1) * (a + k);
    const Value term = (k % 2 ? -(a + m) * (total + m) : m * (b - m)) * t / below;
    const Value above = k % 2 ? -(a + m) - (is_low ? total + m : 0) : is_low ? 0 : m;
    const Value change = (above * t - (is_low ? term * (2 * (a + k) - 1) : 0)) / below;
    derivative = (change - term * derivative / fraction) / fraction;
    fraction = 1 + term / fraction;
  }
  const Value of_logarithm = log(x) - digamma(shape + is_low) + digamma(total) - derivative / fraction;
  return (is_low ? -x : x) * of_logarithm / (a * fraction);
}
