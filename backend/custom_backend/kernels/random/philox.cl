// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). The key is a generator's seed, and the
// counter is a block number followed by the generator's offset: each offset is a whole subsequence.
#include "core/common.cl"

typedef struct {
  ulong seed, offset;
} PhiloxState;  // philox.py packs it

// `name(stream, block, words)` gives the four words of a block, or of a vector of blocks.
#define DEFINE_PHILOX(name, Words, Wide)                                       \
  INLINE void name(PhiloxState rng_state, Wide block, Words *words) {                  \
    Words c0 = convert_##Words(block), c1 = convert_##Words(block >> 32);      \
    Words c2 = (uint)rng_state.offset, c3 = (uint)(rng_state.offset >> 32);          \
    uint k0 = rng_state.seed, k1 = rng_state.seed >> 32;                             \
    UNROLL for (int step = 0; step < 10; step++) {                             \
      const Wide p0 = convert_##Wide(c0) * 0xD2511F53ul;                       \
      const Wide p1 = convert_##Wide(c2) * 0xCD9E8D57ul;                       \
      c0 = convert_##Words(p1 >> 32) ^ c1 ^ k0;                                \
      c2 = convert_##Words(p0 >> 32) ^ c3 ^ k1;                                \
      c1 = convert_##Words(p1);                                                \
      c3 = convert_##Words(p0);                                                \
      k0 += 0x9E3779B9u;                                                       \
      k1 += 0xBB67AE85u;                                                       \
    }                                                                          \
    words[0] = c0, words[1] = c1, words[2] = c2, words[3] = c3;                \
  }

DEFINE_PHILOX(philox, uint, ulong)
DEFINE_PHILOX(philox16, uint16, ulong16)

// Sixteen consecutive blocks, from `first`.
#define BLOCKS16(first) ((ulong)(first) + (ulong16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))
