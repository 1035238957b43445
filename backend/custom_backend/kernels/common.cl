// What every kernel needs. library.py defines CPU_SCHEDULE, NATIVE_CPU, GROUP and USES_FLOAT64.

// A fused multiply-add rounds differently from the CPU's two steps.
#pragma OPENCL FP_CONTRACT OFF
#if USES_FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)

#if NATIVE_CPU && defined(__clang__)
// Promises that the next loop's iterations are independent. Intel's runtime needs telling.
#define VECTOR_LOOP _Pragma("clang loop vectorize(assume_safety) interleave_count(1)")
// OpenCL's own prefetch() is slower on Intel's runtime and does nothing on PoCL.
#define PREFETCH(pointer) __builtin_prefetch(pointer)
#else
#define VECTOR_LOOP
#define PREFETCH(pointer)
#endif

// Asks for the start of a row. The hardware follows a longer one by itself.
INLINE void prefetch_row(global const void *row, long bytes) {
  for (long at = 0; at < min(bytes, 512L); at += 64) {
    PREFETCH((global const char *)row + at);
  }
}
