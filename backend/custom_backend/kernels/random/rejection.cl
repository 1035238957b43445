// Samplers that take any number of draws. Each element has its own sequence of Philox blocks.
// They stay accurate in float32 for large parameters, and end whatever the parameters are.
#include "random/variates.cl"

#define ATTEMPTS 256  // each succeeds more often than not

typedef struct {
  PhiloxState rng_state;
  ulong block;  // the element's position, below a count of the blocks that it has used
} Source;

INLINE Source source_at(PhiloxState rng_state, long position) { return (Source){rng_state, position}; }

static void next_pair(Source *source, Real *first, Real *second) {
  uint words[4];
  philox(source->rng_state, source->block, words);
  source->block += 1ul << 48;
  *first = open_uniform(BITS_OF(words, 0));
  *second = open_uniform(BITS_OF(words, 1));
}

// The logarithm of a standard gamma draw, which for a small shape would underflow.
// It is log(*factor) plus the result. Marsaglia and Tsang, 2000.
static Real gamma_parts(Source *source, Real shape, Real *factor) {
  const Real d = (shape < 1 ? shape + 1 : shape) - R(1) / 3, c = 1 / (3 * sqrt(d));
  Real first, second, u, boost;
  *factor = d;
  for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
    next_pair(source, &first, &second);
    next_pair(source, &u, &boost);
    const Real t = c * sqrt(-2 * log(first)) * cospi(2 * second);
    if (t <= -1) continue;
    // Their x^2/2 + d(1 - v + log v), with the large terms cancelled by hand.
    if (log(u) >= 3 * d * (log1p(t) - t + t * t * (R(0.5f) - t / 3))) continue;
    *factor = d * (1 + t) * (1 + t) * (1 + t);
    break;
  }
  return shape < 1 ? log(boost) / shape : 0;
}

INLINE Real standard_gamma(Source source, Real shape) {
  Real factor;
  const Real exponent = gamma_parts(&source, shape, &factor);
  return factor * exp(exponent);
}

INLINE Real log_standard_gamma(Source source, Real shape) {
  Real factor;
  const Real exponent = gamma_parts(&source, shape, &factor);
  return fmax(log(factor) + exponent, -1 / REAL_MIN);
}

// The log of Poisson's mass at k, where `excess` is k - mean. Loader's saddle-point form, 2000.
static Real log_poisson_mass(Real k, Real mean, Real excess) {
  if (k < 16) return k * log(mean) - mean - lgamma(k + 1);
  const Real v = excess / (k + mean), square = v * v, inverse = 1 / (k * k);
  Real series = 0;
  for (int odd = 17; odd > 1; odd -= 2) series = square * (series + R(1) / odd);
  const Real deviance =
      fabs(v) < R(0.1f) ? v * (excess + 2 * k * series) : k * log(k / mean) - excess;
  const Real stirling = (R(1) / 12 - inverse * (R(1) / 360 - inverse * (R(1) / 1260 - inverse / 1680))) / k;
  return -deviance - stirling - log(2 * acos(R(-1)) * k) / 2;
}

// Hörmann's transformed rejection, PTRS, 1993. Small rates count exponential waits.
INLINE Real poisson(Source source, Real rate) {
  Real u, v;
  if (!(rate >= 10)) {
    Real product = 1;
    const Real limit = exp(-rate);
    for (int count = 0; count < ATTEMPTS; count += 2) {
      next_pair(&source, &u, &v);
      if (!((product *= u) > limit)) return count;
      if (!((product *= v) > limit)) return count + 1;
    }
  }
  if (isinf(rate)) return rate;
  const Real whole = floor(rate), fraction = rate - whole;
  const Real b = 0.931f + 2.53f * sqrt(rate), a = -0.059f + 0.02483f * b;
  const Real scale = 1.1239f + 1.1328f / (b - 3.4f), squeeze = 0.9277f - 3.6224f / (b - 2);
  for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
    next_pair(&source, &u, &v);
    const Real edge = min(u, 1 - u);
    const Real step = floor((2 * a / edge + b) * (u - 0.5f) + fraction + 0.43f), k = whole + step;
    if (edge >= 0.07f && v <= squeeze) return k;
    if (k < 0) continue;
    if (log(v * scale / (a / (edge * edge) + b)) <= log_poisson_mass(k, rate, step - fraction)) return k;
  }
  return whole;
}

// The log of the binomial mass, less a constant: that of two Poisson counts whose sum is fixed.
INLINE Real log_binomial_mass(Real k, Real count, Real mean, Real excess) {
  return log_poisson_mass(k, mean, excess) + log_poisson_mass(count - k, count - mean, -excess);
}

// For p up to a half. Hörmann's BTRS, 1993. Small means count geometric waits.
INLINE Real rare_successes(Source source, Real count, Real p) {
  const Real mean = count * p;
  Real u, v;
  if (mean < 10) {
    Real trials = 0;
    for (int successes = 0; successes < ATTEMPTS; successes++) {
      next_pair(&source, &u, &v);
      if ((trials += ceil(log(u) / log1p(-p))) > count) return successes;
    }
  }
  if (isinf(count)) return count;
  const Real whole = floor(mean), fraction = mean - whole, deviation = sqrt(mean * (1 - p));
  const Real b = 1.15f + 2.53f * deviation, a = -0.0873f + 0.0248f * b + 0.01f * p;
  const Real scale = (2.83f + 5.1f / b) * deviation, squeeze = 0.92f - 4.2f / b, to_mode = floor(fraction + p);
  for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
    next_pair(&source, &u, &v);
    const Real edge = min(u, 1 - u);
    const Real step = floor((2 * a / edge + b) * (u - 0.5f) + fraction + 0.5f), k = whole + step;
    if (k < 0 || k > count) continue;
    if (edge >= 0.07f && v <= squeeze) return k;
    const Real ratio = log_binomial_mass(k, count, mean, step - fraction) -
                       log_binomial_mass(whole + to_mode, count, mean, to_mode - fraction);
    if (log(v * scale / (a / (edge * edge) + b)) <= ratio) return k;
  }
  return whole;
}

INLINE Real binomial(Source source, Real count, Real p) {
  if (count <= 0 || p <= 0) return 0;
  if (p >= 1) return count;
  if (isnan(p) || isnan(count)) return NAN;
  const Real rare = rare_successes(source, count, min(p, 1 - p));
  return p <= 0.5f ? rare : count - rare;
}
