// Counts the values that fall in each of `bins` bins, in one zeroed row of counts for each chunk of
// the walk. BIN gives the bin of `a`; one that is out of range counts nowhere.
#include "core/arithmetic.cl"
#include "core/walk.cl"

#if T_IS_FLOAT
INLINE Value rounded(Value x) { return DECODE(T, ENCODE(T, x)); }

// Every step rounds as on the CPU, which decides the bin of a value near an edge, unless that overflows.
INLINE long even_bin(Value a, Value low, Value high, long bins) {
  const Value scaled = rounded(rounded(a - low) * rounded(bins)), range = rounded(high - low);
  const Value position = scaled < INFINITY && range < INFINITY
                          ? rounded(divide(scaled, range))
                          : (a / 2 - low / 2) / (high / 2 - low / 2) * bins;
  return a >= low && a <= high ? (position < bins ? (long)position : bins - 1) : -1;
}
#else
// Exact: the product may need more than 64 bits, and is then divided a bit at a time.
INLINE long even_bin(Value a, Value low, Value high, long bins) {
  if (a < low || a >= high) return a == high ? bins - 1 : -1;
  const ulong distance = (ulong)a - (ulong)low, range = (ulong)high - (ulong)low;
  ulong rest = mul_hi(distance, (ulong)bins), quotient = distance * bins;
  if (!rest) return quotient / range;
  for (int bit = 0; bit < 64; bit++) {
    const bool overflows = rest >> 63;
    rest = rest << 1 | quotient >> 63;
    const bool fits = overflows || rest >= range;
    quotient = quotient << 1 | fits;
    if (fits) rest -= range;
  }
  return quotient;
}
#endif

KERNEL count_bins(Walk walk, global const STORAGE(INPUT) *input, global uint *counts, long bins,
             long split_length, Value low, Value high) {
#if CPU_SCHEDULE
  const long split = get_global_id(0);
  FOR_EACH_RUN_BETWEEN(walk, run, split * split_length, (split + 1) * split_length) {
    FOR_EACH_BLOCK(run, first, last) {
      PREFETCH_AHEAD(run, 0, input, first, last);
      long found[BLOCK];
      VECTOR_LOOP for (long i = first; i < last; i++) {
        const Value a = DECODE(INPUT, input[AT(walk, run, 0, i)]);
        found[i - first] = BIN;
      }
      for (long i = 0; i < last - first; i++) {
        if ((ulong)found[i] < bins) counts[split * bins + found[i]]++;
      }
    }
  }
#else
  FOR_EACH_TASK(position, walk.count) {
    const Value a = DECODE(INPUT, input[element_at(&walk, position).at[0]]);
    const long bin = BIN;
    if ((ulong)bin < bins) atomic_inc(counts + position / split_length * bins + bin);
  }
#endif
}
