// out = FORMULA(a, b, ...) at every position. pointwise.py declares and loads the inputs.
#include "arithmetic.cl"
#include "status.cl"
#include "walk.cl"

KERNEL pointwise(Walk walk, global STORAGE(OUT) *out PARAMETERS) {
#if GUARDED
  if (status->raised) return;
#endif
  FOR_EACH_RUN(walk, run) FOR_EACH_BLOCK(run, first, last) {
    PREFETCH_AHEAD(run, 0, out, first, last);
    PREFETCH_INPUTS
    VECTOR_LOOP for (long i = first; i < last; i++) {
      LOAD_INPUTS
      const VALUE(RESULT) result = FORMULA;
      out[AT(walk, run, 0, i)] = ENCODE(OUT, CONVERTED_RESULT);
    }
  }
}
