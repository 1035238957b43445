// Sixteen floats of any dtype, to and from a vector of their value type.
#include "core/common.cl"

#define float32_load(at) vload16(0, at)
#define float64_load(at) vload16(0, at)
#define float16_load(at) vload_half16(0, (global const half *)(at))
#define bfloat16_load(at) as_float16(convert_uint16(vload16(0, at)) << 16)
#define float32_store(at, vec) vstore16(vec, 0, at)
#define float64_store(at, vec) vstore16(vec, 0, at)
#define float16_store(at, vec) vstore_half16_rte(vec, 0, (global half *)(at))
#define bfloat16_store(at, vec) vstore16(to_bfloat16s(vec), 0, at)

INLINE ushort16 to_bfloat16s(float16 vec) {
  const uint16 bits = as_uint16(vec);
  return convert_ushort16(vec != vec ? (uint16)0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

// `left` counts the elements from `at` to the end of the row. Lanes beyond it load zeros.
#define DEFINE_PARTIAL_LOAD(Vec, name, dtype)                     \
  INLINE Vec name(global const STORAGE(dtype) *at, long left) {   \
    if (left >= 16) return PASTE(dtype, _load)(at);               \
    Value lanes[16];                                              \
    LANE_LOOP for (int lane = 0; lane < 16; lane++) {             \
      lanes[lane] = lane < (int)left ? DECODE(dtype, at[lane]) : 0; \
    }                                                             \
    return vload16(0, lanes);                                     \
  }
