// One dot product at a time. The walk goes over out; its other operands are the start of a's row, the start of b's
// column, and the bias.
#include "core/inner_product.cl"
#include "core/walk.cl"
#include "matmul/epilogue.cl"

KERNEL small_matmul(Walk walk, global STORAGE(OUT) *out, global const STORAGE(T) *a, global const STORAGE(T) *b,
                    long length, long a_step, long b_step, EPILOGUE_PARAMETERS) {
  const Epilogue epilogue = EPILOGUE_OF(0, 0);
  FOR_EACH_RUN(walk, run) OUTER_LOOP for (long i = 0; i < run.length; i++) {
    const Value acc = inner_product(a + AT(walk, run, 1, i), a_step, b + AT(walk, run, 2, i), b_step, length);
    store_element(&epilogue, out + AT(walk, run, 0, i), 0, AT(walk, run, 3, i), acc);
  }
}
