// out = FORMULA(x, a, b, ...) over dense arrays, where x is random. draw.py declares the inputs.
// Sixteen blocks serve a tile: draw k of block j goes to element 16k + j. That is a whole vector
// for each k on the cpu schedule, and neighbouring elements for neighbouring items on the gpu's.
#define VECTOR_VARIATES (CPU_SCHEDULE && !REJECTS)
#include "core/status.cl"
#include "random/variates.cl"
#if REJECTS
#include "random/rejection.cl"
#endif

#define TILE (16 * PER_BLOCK)
#define STORED(value) DECODE(OUT, ENCODE(OUT, value))

// Rounding can reach the end of a half-open range.
INLINE Real below(Real value, Real end, Real otherwise) { return value < end ? value : otherwise; }

#define EMIT(variate)                                      \
  {                                                        \
    const VARIATE x = variate;                             \
    LOAD_INPUTS                                            \
    out[i] = ENCODE(OUT, (VALUE(OUT))(FORMULA));           \
    STORE_AUX                                             \
  }

KERNEL draw(PhiloxState rng_state, long count, global const Status *status, global STORAGE(OUT) *out,
            long out_offset PARAMETERS) {
  if (status->raised) return;
  out += out_offset;
#if REJECTS
  FOR_EACH_TASK(i, count) {
    const Source source = source_at(rng_state, i);
    EMIT(0)
  }
#elif CPU_SCHEDULE
  FOR_EACH_TASK(tile, (count + TILE - 1) / TILE) {
    uint16 words[4];
    LANES(VARIATE) vectors[PER_BLOCK];
    VARIATE drawn[TILE];
    philox16(rng_state, BLOCKS16(16 * tile), words);
    variates(words, vectors);
    UNROLL for (int k = 0; k < PER_BLOCK; k++) vstore16(vectors[k], k, drawn);
    const long first = tile * TILE, end = min(first + TILE, count);
    PREFETCH_INPUTS
    VECTOR_LOOP for (long i = first; i < end; i++) EMIT(drawn[i - first])
  }
#else
  FOR_EACH_TASK(block, (count + TILE - 1) / TILE * 16) {
    uint words[4];
    VARIATE drawn[PER_BLOCK];
    philox(rng_state, block, words);
    variates(words, drawn);
    UNROLL for (int k = 0; k < PER_BLOCK; k++) {
      const long i = block / 16 * TILE + 16 * k + block % 16;
      if (i < count) EMIT(drawn[k])
    }
  }
#endif
}
