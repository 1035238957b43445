// out = FORMULA(a, b, ...) at every position. pointwise.py declares and loads the inputs.
#include "pointwise/pointwise_values.cl"
#include "core/status.cl"
#include "core/tensor_lists.cl"

#define KEEP_IN_LANE(name) name##_lanes[i - first] = name;
#define DECLARE_LANES(name) Value name##_lanes[BLOCK];
#define PAD_LANE(name) name##_lanes[lane] = name##_lanes[0];
#define LOAD_LANES(name) const Lanes name = vload16(part, name##_lanes);

#if CHECKS_STATUS
KERNEL pointwise(WALKS LIST(global STORAGE(OUT) *, out) EACH_PARAMETER(LIST), global const Status *status) {
  if (status->raised) return;
#else
KERNEL pointwise(WALKS LIST(global STORAGE(OUT) *, out) EACH_PARAMETER(LIST)) {
#endif
  FOR_EACH_TENSOR {
    TAKE(global STORAGE(OUT) *, out)
    EACH_PARAMETER(TAKE)
    FOR_EACH_RUN(walk, run) FOR_EACH_BLOCK(run, first, last) {
      PREFETCH_AHEAD(run, 0, out, first, last);
      PREFETCH_INPUTS
#if USES_VECTORS
      EACH_INPUT(DECLARE_LANES)
      Value results[BLOCK];
      VECTOR_LOOP for (long i = first; i < last; i++) {
        LOAD_INPUTS
        EACH_INPUT(KEEP_IN_LANE)
      }
      for (int lane = last - first; lane % 16; lane++) {
        EACH_INPUT(PAD_LANE)
      }
      for (int part = 0; part * 16 < last - first; part++) {
        EACH_INPUT(LOAD_LANES)
        vstore16(FORMULA, part, results);
      }
      VECTOR_LOOP for (long i = first; i < last; i++) {
        const Value result = results[i - first];
        out[AT(walk, run, 0, i)] = ENCODE(OUT, CONVERTED_RESULT);
      }
#else
      VECTOR_LOOP for (long i = first; i < last; i++) {
        LOAD_INPUTS
        const VALUE(RESULT) result = FORMULA;
        out[AT(walk, run, 0, i)] = ENCODE(OUT, CONVERTED_RESULT);
      }
#endif
    }
  }
}
