// Random words for generated kernels. Each depends on its position alone, whatever the loops around it,
// since a backward pass may draw it again. Positions map to counters as in random/draw.cl.
#include "random/philox.cl"

INLINE uint word_at(long seed, int series, long position) {
  uint words[4];
  philox((PhiloxState){seed, series}, position / 64 * 16 + position % 16, words);
  const int k = position / 16 % 4;
  return k < 2 ? (k ? words[1] : words[0]) : k == 2 ? words[2] : words[3];
}

// The words at `count` consecutive positions.
INLINE void draw_words(long seed, int series, long first, int count, uint *words) {
#if NATIVE_CPU
  for (long tile = first / 64; tile * 64 < first + count; tile++) {
    uint16 vectors[4];
    uint drawn[64];
    philox16((PhiloxState){seed, series}, BLOCKS16(16 * tile), vectors);
    UNROLL for (int k = 0; k < 4; k++) vstore16(vectors[k], k, drawn);
    const int shift = tile * 64 - first, end = min(64, count - shift);
    VECTOR_LOOP for (int i = max(0, -shift); i < end; i++) words[i + shift] = drawn[i];
  }
#else
  for (int lane = 0; lane < count; lane++) words[lane] = word_at(seed, series, first + lane);
#endif
}
