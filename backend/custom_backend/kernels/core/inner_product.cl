// The dot product of two short lines of dtype T, by one work-item. With LINES_ARE_CONTIGUOUS, both steps are 1.
#include "core/functions.cl"

INLINE Value inner_product(global const STORAGE(T) *a, long a_step, global const STORAGE(T) *b, long b_step, long length) {
  Value sum = 0;
  long k = 0;
#if NATIVE_CPU && LINES_ARE_CONTIGUOUS && T_IS_FLOAT && T_BYTES == 4
  if (length >= 16) {
    float16 sums = 0;
    for (; k + 16 <= length; k += 16) sums = fma(vload16(0, a + k), vload16(0, b + k), sums);
    sum = sum_of_16((const Value *)&sums);
  }
#endif
  OUTER_LOOP for (; k < length; k++) sum = add_scaled(sum, DECODE(T, a[k * a_step]), DECODE(T, b[k * b_step]));
  return sum;
}
