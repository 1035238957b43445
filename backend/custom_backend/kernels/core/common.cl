// What every kernel needs. library.py defines CPU_SCHEDULE, NATIVE_CPU, GROUP and USES_FLOAT64.

// A fused multiply-add rounds differently from the CPU's two steps.
#pragma OPENCL FP_CONTRACT OFF
#if USES_FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#if CPU_SCHEDULE && defined(cl_intel_vec_len_hint)
// A group of one has no use for a copy vectorised across work-items, which is slow to compile.
#pragma OPENCL EXTENSION cl_intel_vec_len_hint : enable
#define KERNEL kernel __attribute__((reqd_work_group_size(1, 1, 1), intel_vec_len_hint(1), no_builtin("memcpy"))) void
#else
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#endif
#if NATIVE_CPU
// A launch may arrive as several ranges of work-items. See Note [Kernels on the host's threads].
#define get_global_size(dim) (get_global_offset(1) ? get_global_offset(1) : get_global_size(0))
#define get_num_groups(dim) get_global_size(0)
#define get_group_id(dim) get_global_id(0)
#endif
#define INLINE static inline __attribute__((always_inline))
// For a path that is seldom taken. On a GPU, a call would keep its arguments in scratch memory on every path.
#if CPU_SCHEDULE
#define COLD static __attribute__((noinline, cold))
#else
#define COLD INLINE
#endif
#define UNROLL _Pragma("unroll")
#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)

#if NATIVE_CPU && defined(__clang__)
// Promises that the next loop's iterations are independent. Intel's runtime needs telling.
#define VECTOR_LOOP _Pragma("clang loop vectorize(assume_safety) vectorize_width(16) interleave_count(1)")
// Left alone, a compiler unrolls a loop over a known count of lanes, and then vectorises one around it.
#define LANE_LOOP _Pragma("clang loop vectorize(assume_safety) vectorize_width(16) interleave_count(1) unroll(disable)")
// For a loop over the LANES of one vector.
#define ONE_VECTOR_LOOP _Pragma("clang loop vectorize(assume_safety) vectorize_width(LANES) interleave_count(1) unroll(disable)")
#define OUTER_LOOP _Pragma("clang loop vectorize(disable) unroll(disable)")
// For scattered reads and writes, which AMD's cores do faster one by one than as a vector.
#define UNROLLED_LOOP _Pragma("clang loop vectorize(disable) unroll_count(8)")
// OpenCL's own prefetch() is slower on Intel's runtime and does nothing on PoCL.
#define PREFETCH(pointer) __builtin_prefetch(pointer)
#define UNLIKELY(condition) __builtin_expect(condition, 0)
#else
#define VECTOR_LOOP
#define LANE_LOOP
#define ONE_VECTOR_LOOP
#define OUTER_LOOP
#define UNROLLED_LOOP
#define PREFETCH(pointer)
#define UNLIKELY(condition) (condition)
#endif

#if NATIVE_CPU && defined(cl_intel_vec_len_hint)
#include "core/intel_builtins.cl"
#endif

// Hardware without fma emulates it, slowly. So it takes two steps, but where one rounding is the point.
#if LACKS_FMA && !USES_FLOAT64
INLINE float exact_fma(float a, float b, float c) { return fma(a, b, c); }
#undef fma
#define fma(a, b, c) ((a) * (b) + (c))
#else
#define exact_fma fma
#endif

#include "core/quotient.cl"

#define CACHE_LINE 64
#ifndef PREFETCHES_STREAMS  // set by library.py where asking ahead helps a contiguous stream
#define PREFETCHES_STREAMS 0
#endif

// Asks for a row, or for the start of a long one. A hint, so the address need not be valid.
INLINE void prefetch_row(global const void *row, long bytes) {
#define PREFETCH_LINE(n) PREFETCH((global const char *)row + (n) * CACHE_LINE);
  PREFETCH_LINE(0)
  if (bytes <= CACHE_LINE) return;
  PREFETCH_LINE(1)
  if (bytes <= 2 * CACHE_LINE) return;
  PREFETCH_LINE(2)
  if (bytes <= 3 * CACHE_LINE) return;
  PREFETCH_LINE(3)
  if (bytes <= 4 * CACHE_LINE) return;
  PREFETCH_LINE(4) PREFETCH_LINE(5) PREFETCH_LINE(6) PREFETCH_LINE(7)
}

// This work-item's share of `count` tasks: a range on the cpu schedule, a stride on the gpu's.
#if CPU_SCHEDULE
#define FOR_EACH_TASK(task, count)                                                     \
  for (long share = ((count) + get_global_size(0) - 1) / get_global_size(0),           \
            task = get_global_id(0) * share, last = min(task + share, (long)(count));  \
       task < last; task++)
#else
#define FOR_EACH_TASK(task, count) \
  for (long task = get_global_id(0); task < (count); task += get_global_size(0))
#endif
