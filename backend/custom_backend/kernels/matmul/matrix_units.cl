// The smallest matmul that the gpu schedule takes in one step: a portable variant, and one for each
// vendor's matrix units. dots.py picks UNIT_ISA among those that pass their probe.
//
// A wave of WAVE items multiplies UNIT_ROWS lines of A by UNIT_COLUMNS lines of B, each UNIT_DEPTH
// words long. For a vendor's unit a word has two narrow floats, the first in its low bits. A variant has
//
//   fragment_of_a(lines, pitch), fragment_of_b     this item's part of the lines, `pitch` words apart
//   multiply_fragments(accs, a, b)                 adds to this item's UNIT_ACCS accumulators
//   LANE_ROW, LANE_COLUMN                          where the first of those lies
//   ACC_ROW(i), ACC_COLUMN(i)                      and how far from it accumulator i does
//   WAVES_ACROSS                                   how many waves lie side by side in a work-group
#include "matmul/micro_kernel.cl"

#define MMA 1
#define MFMA 2
#define WMMA 3
#define XMX8 4
#define XMX16 5

#if UNIT_ISA == XMX8 || UNIT_ISA == XMX16
// OpenCL leaves it to the driver which items make up a sub-group.
#define LANE ((int)get_sub_group_local_id())
#define WAVE_NUMBER ((int)get_sub_group_id())
#else
#define LANE ((int)(get_local_id(0) % WAVE))
#define WAVE_NUMBER ((int)(get_local_id(0) / WAVE))
#endif
#if SUB_GROUP
// Where Intel has matrix units, half as many threads may have twice the registers. Tiles of any dtype need them.
#undef KERNEL
#define KERNEL                                                                                   \
  kernel __attribute__((reqd_work_group_size(GROUP, 1, 1), intel_reqd_sub_group_size(SUB_GROUP), \
                        annotate("num-thread-per-eu 4"))) void
#endif
#define UNIT_ACCS (UNIT_ROWS * UNIT_COLUMNS / WAVE)

#if UNIT_ISA
#define UNIT_DEPTH 8
#define FOUR(first, step) (first)[0], (first)[step], (first)[2 * (step)], (first)[3 * (step)]
#define EIGHT(first, step) FOUR(first, step), FOUR((first) + 4 * (step), step)
#define SET_FOUR(to, four) (to)[0] = (four).x, (to)[1] = (four).y, (to)[2] = (four).z, (to)[3] = (four).w
#define SET_EIGHT(to, eight) SET_FOUR(to, (eight).lo), SET_FOUR((to) + 4, (eight).hi)
#endif

#if UNIT_ISA == MMA
// NVIDIA, from compute capability 8.0. Each four lanes share out a line.
#define WAVE 32
#define WAVES_ACROSS 2
#define UNIT_ROWS 16
#define UNIT_COLUMNS 8
#define LANE_ROW (LANE / 4)
#define LANE_COLUMN (LANE % 4 * 2)
#define ACC_ROW(i) ((i) / 2 * 8)
#define ACC_COLUMN(i) ((i) % 2)
#if IS_BFLOAT16
#define MMA_TYPES "f32.bf16.bf16.f32"
#else
#define MMA_TYPES "f32.f16.f16.f32"
#endif
typedef uint4 FragmentOfA;
typedef uint2 FragmentOfB;

INLINE FragmentOfA fragment_of_a(local const Value *lines, int pitch) {
  local const Value *upper = lines + LANE / 4 * pitch + LANE % 4, *lower = upper + 8 * pitch;
  return as_uint4((float4)(upper[0], lower[0], upper[4], lower[4]));
}

INLINE FragmentOfB fragment_of_b(local const Value *lines, int pitch) {
  local const Value *line = lines + LANE / 4 * pitch + LANE % 4;
  return as_uint2((float2)(line[0], line[4]));
}

INLINE void multiply_fragments(Value *accs, FragmentOfA a, FragmentOfB b) {
  __asm__ volatile("mma.sync.aligned.m16n8k16.row.col." MMA_TYPES
                   " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                   : "+f"(accs[0]), "+f"(accs[1]), "+f"(accs[2]), "+f"(accs[3])
                   : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

#elif UNIT_ISA == MFMA
// AMD's CDNA. Each sixteen lanes take a quarter of every line.
#define WAVE 64
#define WAVES_ACROSS 1
#define UNIT_ROWS 16
#define UNIT_COLUMNS 16
#define LANE_ROW (LANE / 16 * 4)
#define LANE_COLUMN (LANE % 16)
#define ACC_ROW(i) (i)
#define ACC_COLUMN(i) 0
#if IS_BFLOAT16
#define MFMA_OF(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(as_short4(a), as_short4(b), c, 0, 0, 0)
#else
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define MFMA_OF(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16f16(as_half4(a), as_half4(b), c, 0, 0, 0)
#endif
typedef float2 FragmentOfA, FragmentOfB;

INLINE FragmentOfA fragment_of_a(local const Value *lines, int pitch) {
  local const Value *quarter = lines + LANE % 16 * pitch + LANE / 16 * 2;
  return (float2)(quarter[0], quarter[1]);
}
#define fragment_of_b fragment_of_a

INLINE void multiply_fragments(Value *accs, FragmentOfA a, FragmentOfB b) {
  const float4 sums = MFMA_OF(a, b, (float4)(FOUR(accs, 1)));
  SET_FOUR(accs, sums);
}

#elif UNIT_ISA == WMMA
// AMD's RDNA 3. Both halves of a wave hold every line whole.
#define WAVE 32
#define WAVES_ACROSS 2
#define UNIT_ROWS 16
#define UNIT_COLUMNS 16
#define LANE_ROW (LANE / 16)
#define LANE_COLUMN (LANE % 16)
#define ACC_ROW(i) (2 * (i))
#define ACC_COLUMN(i) 0
#if IS_BFLOAT16
#define WMMA_OF(a, b, c) __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(as_short16(a), as_short16(b), c)
#else
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define WMMA_OF(a, b, c) __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as_half16(a), as_half16(b), c)
#endif
typedef float8 FragmentOfA, FragmentOfB;

INLINE FragmentOfA fragment_of_a(local const Value *lines, int pitch) {
  return (float8)(EIGHT(lines + LANE % 16 * pitch, 1));
}
#define fragment_of_b fragment_of_a

INLINE void multiply_fragments(Value *accs, FragmentOfA a, FragmentOfB b) {
  const float8 sums = WMMA_OF(a, b, (float8)(EIGHT(accs, 1)));
  SET_EIGHT(accs, sums);
}

#elif UNIT_ISA
// Intel, in the smallest sub-groups that the device has. A lane holds a piece of every line of A,
// and one line of B.
#define WAVE SUB_GROUP
#define WAVES_ACROSS (32 / WAVE)
#define UNIT_ROWS 8
#define UNIT_COLUMNS WAVE
#define LANE_ROW 0
#define LANE_COLUMN LANE
#define ACC_ROW(i) (i)
#define ACC_COLUMN(i) 0
#if IS_BFLOAT16
#define XMX_OF intel_sub_group_bf16_bf16_matrix_mad_k16
#else
#define XMX_OF intel_sub_group_f16_f16_matrix_mad_k16
#endif
typedef int8 FragmentOfB;

#if UNIT_ISA == XMX8
typedef int8 FragmentOfA;
INLINE FragmentOfA fragment_of_a(local const Value *lines, int pitch) {
  return as_int8((float8)(EIGHT(lines + LANE, pitch)));
}
#else
typedef short8 FragmentOfA;
INLINE FragmentOfA fragment_of_a(local const Value *lines, int pitch) {
  return as_short8(convert_ushort8(as_uint8((float8)(EIGHT(lines + LANE / 2, pitch))) >> (uint)LANE % 2 * 16));
}
#endif

#ifndef cl_intel_subgroup_matrix_multiply_accumulate  // older drivers have it, but do not declare it
float8 __attribute__((overloadable)) XMX_OF(FragmentOfA, FragmentOfB, float8);
#endif

INLINE FragmentOfB fragment_of_b(local const Value *lines, int pitch) {
  return as_int8((float8)(EIGHT(lines + LANE * pitch, 1)));
}

INLINE void multiply_fragments(Value *accs, FragmentOfA a, FragmentOfB b) {
  const float8 sums = XMX_OF(a, b, (float8)(EIGHT(accs, 1)));
  SET_EIGHT(accs, sums);
}

#else
// Any dtype, on any device. Each item is a wave, and takes as many words as one load can bring.
#define WAVE 1
#define WAVES_ACROSS (GROUP < 16 ? GROUP : 16)
#define UNIT_ROWS 1
#define UNIT_COLUMNS 1
#define UNIT_DEPTH (PACK == 4 ? 1 : WORDS_AT_ONCE)  // more bytes than that are too long to unroll
#define LANE_ROW 0
#define LANE_COLUMN 0
#define ACC_ROW(i) 0
#define ACC_COLUMN(i) 0
typedef struct {
  Value words[UNIT_DEPTH];
} FragmentOfA, FragmentOfB;

INLINE FragmentOfA fragment_of_a(local const Value *lines, int pitch) {
  FragmentOfA fragment;
  UNROLL for (int d = 0; d < UNIT_DEPTH; d++) fragment.words[d] = lines[d];
  return fragment;
}
#define fragment_of_b fragment_of_a

INLINE void multiply_fragments(Value *accs, FragmentOfA a, FragmentOfB b) {
  UNROLL for (int d = 0; d < UNIT_DEPTH; d++) *accs = MULTIPLY_ADD(a.words[d], b.words[d], *accs);
}
#endif
