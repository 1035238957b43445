// The step between a long real signal's transform and that of its pairs, which fft.cl does itself for short ones.
// The walk's operands are out and in, which may be the same, and both are complex.
#include "core/walk.cl"
#include "fft/butterflies.cl"

#define PIECE (CPU_SCHEDULE ? 1024 : 1)

KERNEL untangle_lines(Walk walk, global Complex *out, global const Complex *in, global const Root *roots, long out_step,
                      long in_step, long length, long is_forward) {
  const long pairs = length / 2 + 1, pieces = (pairs + PIECE - 1) / PIECE;
  FOR_EACH_TASK(task, walk.count * pieces) {
    const Run line = element_at(&walk, task / pieces);
    const Value scale = is_forward ? 0.5f : 1;
    for (long k = task % pieces * PIECE, end = min(k + PIECE, pairs); k < end; k++) {
      Complex low = in[line.at[1] + k * in_step], high = in[line.at[1] + (k || !is_forward ? length - k : 0) * in_step];
      if (k) untangle(&low, &high, roots[k], is_forward);
      else untangle_ends(&low, &high, is_forward);
      out[line.at[0] + k * out_step] = scaled(low, scale);
      if (k || is_forward) out[line.at[0] + (length - k) * out_step] = scaled(high, scale);
    }
  }
}
