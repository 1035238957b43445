// out = alpha a b + beta bias, one dot product at a time. The walk goes over out; its other operands
// are the start of a's row, the start of b's column, and the bias.
#include "core/inner_product.cl"
#include "core/walk.cl"

KERNEL small_matmul(Walk walk, global STORAGE(OUT) *out, global const STORAGE(T) *a, global const STORAGE(T) *b,
                    global const STORAGE(T) *bias, long length, long a_step, long b_step, Value alpha, Value beta) {
  FOR_EACH_RUN(walk, run) OUTER_LOOP for (long i = 0; i < run.length; i++) {
    Value result = multiply(alpha, inner_product(a + AT(walk, run, 1, i), a_step, b + AT(walk, run, 2, i), b_step, length));
    if (HAS_BIAS) result = add_scaled(result, DECODE(T, bias[AT(walk, run, 3, i)]), beta);
    out[AT(walk, run, 0, i)] = ENCODE(OUT, result);
  }
}
