// out = FORMULA(a, b, ...) at every position. pointwise.py declares and loads the inputs.
#include "arithmetic.cl"
#include "status.cl"
#include "walk.cl"

KERNEL pointwise(Walk walk, global STORAGE(OUT) *out PARAMETERS) {
#if GUARDED
  if (status->raised) return;
#endif
  FOR_EACH_RUN(walk, run) {
    VECTOR_LOOP for (long i = 0; i < run.length; i++) {
      LOAD_INPUTS
      const VALUE(RESULT) result = FORMULA;
      out[AT(walk, run, 0, i)] = ENCODE(OUT, CONVERTED_RESULT);
    }
  }
}
