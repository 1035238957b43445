// Note [Float-scaled formats]
//
// GGUF's formats, and grouped int4 and int8, are integers under float scales, which other libraries have encoded:
//
//   value = (code - ZERO) scale + offset
//
// 8-bit codes are signed bytes. Others are unsigned, and their low nibbles pair up as those of any 4-bit format do.
// After a row's nibbles come its HIGH_BITS: for each 32 codes, one or two 32-bit words. A word serves the next 4 or 2
// words of nibbles, and holds the bits of their nth codes in its own nth nibble. So one shift lines it up with any of them.
//
// A block's scales are SCALE_WORDS words:
//
//   Q_0      a float16 scale
//   Q_K      float16 factors for the scales and for the negated offsets, then 8 bytes of each, for runs of 32 codes
//   Q6_K     16 signed bytes, for runs of 16 codes, and then their float16 factor
//   GROUPED  a float32 scale and a float32 offset
#include "core/types.cl"

#if SCALING == GROUPED
typedef uint Scale;
#else
typedef ushort Scale;
#endif

INLINE float2 scale_and_offset(global const Scale *row, ulong place, uint block) {
  global const Scale *words = row + place / BLOCK_SIZE(block) * SCALE_WORDS;
#if SCALING == Q_0
  return (float2)(from_half(words[0]), 0);
#elif SCALING == Q_K
  global const uchar *bytes = (global const uchar *)(words + 2) + place / 32 % 8;
  return (float2)(from_half(words[0]) * bytes[0], -(from_half(words[1]) * bytes[8]));
#elif SCALING == Q6_K
  return (float2)(from_half(words[8]) * ((global const char *)words)[place / 16 % 16], 0);
#else
  return (float2)(as_float(words[0]), as_float(words[1]));
#endif
}

INLINE global const uchar *high_bits_of(global const uchar *row, ulong length) { return row + (length + 31) / 32 * 16; }

// The word that serves a word of nibbles, and the shift that lines it up.
INLINE uint high_word(global const uchar *high_bits, ulong word) { return as_uint(vload4(word * HIGH_BITS / 4, high_bits)); }
#define HIGH_SHIFT(word) ((word) * HIGH_BITS % 4)
#define HIGH_MASK ((1 << HIGH_BITS) - 1)
