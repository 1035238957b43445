#include "pointwise/pointwise_values.cl"

// B(2k), the Bernoulli numbers, for k from 1.
INLINE Value bernoulli(int k) {
  const Value numerators[] = {1, -1, 1, -1, 5, -691, 7, -3617, 43867, -174611};
  const Value denominators[] = {6, 30, 42, 30, 66, 2730, 6, 510, 798, 330};
  return numerators[k - 1] / denominators[k - 1];
}
