// out = FORMULA(a, b, ...) at every position. pointwise.py declares and loads the inputs.
//
// The cpu schedule packs some inputs side by side before the formula runs on them:
// - Those with a stride, since a vector gather is several times slower than single loads on AMD's cores.
// - With PACKS_RUNS, all that are not dense. The runs are too short for vectors and `out` is dense, so many make one block.
// With COPIES_RUNS, it only copies short contiguous runs.
#define UNPACKS_OUT (CPU_SCHEDULE && STEPS % 4 == 2)
#if PACKS_RUNS
#define BLOCK 256
#define SHORT_RUN 16
#elif !PREFETCHES_STREAMS && !ON_VECTORS && !UNPACKS_OUT && !defined(EACH_PACKED)
#define BLOCK 4096
#elif T_BYTES <= 4 && OUT_BYTES <= 4
#define BLOCK 128  // as much as one prefetch_row covers
#endif
#include "pointwise/pointwise_values.cl"
#include "core/copy_run.cl"
#include "core/status.cl"
#include "core/tensor_lists.cl"

// A loop is vectorised only if it has no vectors of its own, so a complex number goes by its parts.
#if NATIVE_CPU
#define LOAD_COMPLEX64(array, at) (float2)(((global const float *)(array))[2 * (at)], ((global const float *)(array))[2 * (at) + 1])
#else
#define LOAD_COMPLEX64(array, at) array[at]
#endif
#if UNPACKS_OUT
#define STORE(at, element) out_packed[i - first] = element
#elif NATIVE_CPU && OUT_IS_COMPLEX && T_BYTES <= 8
#if OUT_BYTES == 4
typedef ushort Part;
#elif OUT_BYTES == 8
typedef float Part;
#else
typedef double Part;
#endif
#define STORE(at, element) {                                                 \
    const STORAGE(OUT) whole = element;                                      \
    global Part *parts = (global Part *)out;                                 \
    parts[2 * (at)] = whole.x, parts[2 * (at) + 1] = whole.y;                \
  }
#else
#define STORE(at, element) out[at] = element
#endif

#define KEEP_IN_LANE(name) name##_lanes[i - first] = name;
#define DECLARE_LANES(name) Value name##_lanes[BLOCK];
#define PAD_LANE(name) name##_lanes[lane] = name##_lanes[0];
#define LOAD_LANES(name) const Lanes name = vload16(part, name##_lanes);

#ifndef EACH_PACKED
#define EACH_PACKED(DO)
#endif
#define DECLARE_PACKED(name, type, how, element) type name##_packed[BLOCK];
#if PACKS_RUNS
#define PACK(name, type, how, element) how(name##_packed + (last - first), element)
#define CONTIGUOUS(packed, element) { const int i = 0; COPY_RUN(private, packed, &element, run.length); }
#define STRIDED(packed, element) \
  UNROLL for (int i = 0; i < SHORT_RUN; i++) { if (i == run.length) break; (packed)[i] = element; }
#define OFFSET(operand) (walk.offset[operand] + i)
#else
#define PACK(name, type, how, element) UNROLLED_LOOP for (long i = first; i < last; i++) name##_packed[i - first] = element;
#define OFFSET(operand) AT(walk, run, operand, i)
#endif

#if CHECKS_STATUS
KERNEL pointwise(WALKS LIST(global STORAGE(OUT) *, out) EACH_PARAMETER(LIST), global const Status *status) {
  if (status->raised) return;
#else
KERNEL pointwise(WALKS LIST(global STORAGE(OUT) *, out) EACH_PARAMETER(LIST)) {
#endif
  FOR_EACH_TENSOR {
    TAKE(global STORAGE(OUT) *, out)
    EACH_PARAMETER(TAKE)
#if COPIES_RUNS
    FOR_EACH_RUN(walk, run) COPY_RUN(global, out + run.at[0], a_in + run.at[1], run.length);
#else
#if PACKS_RUNS
    long last = get_global_id(0) * walk.chunk;
    for (Run run = run_between(&walk, last, last + walk.chunk); run.length > 0;) {
      const long first = last;
      EACH_PACKED(DECLARE_PACKED)
      for (; run.length > 0 && last - first + run.length <= BLOCK; last += run.length, advance(&walk, &run)) {
        EACH_PACKED(PACK)
      }
#else
    FOR_EACH_RUN(walk, run) FOR_EACH_BLOCK(run, first, last) {
#if PREFETCHES_STREAMS
      if (run.length >= BLOCK) {
        PREFETCH_AHEAD(run, 0, out, first, last);
        PREFETCH_INPUTS
      }
#endif
      EACH_PACKED(DECLARE_PACKED)
      EACH_PACKED(PACK)
#endif
#if UNPACKS_OUT
      STORAGE(OUT) out_packed[BLOCK];
#endif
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
        STORE(OFFSET(0), ENCODE(OUT, CONVERTED_RESULT));
      }
#else
      VECTOR_LOOP for (long i = first; i < last; i++) {
        LOAD_INPUTS
        const VALUE(RESULT) result = FORMULA;
        STORE(OFFSET(0), ENCODE(OUT, CONVERTED_RESULT));
      }
#endif
#if UNPACKS_OUT
      UNROLLED_LOOP for (long i = first; i < last; i++) out[OFFSET(0)] = out_packed[i - first];
#endif
    }
#endif
  }
}
