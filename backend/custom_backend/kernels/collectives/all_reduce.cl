// Reduces one chunk from each of two or more ranks, in rank order, and rounds once.
// This rank's chunk is `own`. The others lie in `received`, `count` elements apart.
#include "core/arithmetic.cl"

typedef global const STORAGE(T) *Piece;

#if T_IS_FLOAT || T_BYTES == 8
typedef Value Divisor;
#elif T_IS_INT
typedef int Divisor;
#else
typedef uint Divisor;
#endif

#define BLOCK (CPU_SCHEDULE ? 512 / T_BYTES : 1)
#define PIECE(rank) fetched(((rank) == own_rank ? own : received + ((rank) - ((rank) > own_rank)) * count) + first)
#define FOR_EACH_ELEMENT(i) VECTOR_LOOP for (long i = 0; i < length; i++)

INLINE Piece fetched(Piece block) {
  prefetch_row(block + 4 * BLOCK, BLOCK * T_BYTES);
  return block;
}

INLINE Value combined(Value a, STORAGE(T) next) {
  const Value b = DECODE(T, next);
  return COMBINE;
}

INLINE STORAGE(T) finished(Value acc, Divisor ranks) {
#if AVERAGES
  acc /= ranks;
#endif
  return ENCODE(T, acc);
}

// Starting from the first chunk needs no identity, and keeps the sign of a zero.
KERNEL join(global STORAGE(T) *out, long out_offset, Piece own, long own_offset, Piece received,
            long count, long own_rank, long ranks) {
  own += own_offset;
  FOR_EACH_TASK(block, (count + BLOCK - 1) / BLOCK) {
    const long first = block * BLOCK, length = min((long)BLOCK, count - first);
    global STORAGE(T) *to = out + out_offset + first;
    const Piece start = PIECE(0), second = PIECE(1);
    fetched(to);
    if (ranks == 2) {
      FOR_EACH_ELEMENT(i) to[i] = finished(combined(DECODE(T, start[i]), second[i]), 2);
      continue;
    }
    Value accs[BLOCK];
    FOR_EACH_ELEMENT(i) accs[i] = combined(DECODE(T, start[i]), second[i]);
    for (long rank = 2; rank < ranks - 1; rank++) {
      const Piece middle = PIECE(rank);
      FOR_EACH_ELEMENT(i) accs[i] = combined(accs[i], middle[i]);
    }
    const Piece end = PIECE(ranks - 1);
    FOR_EACH_ELEMENT(i) to[i] = finished(combined(accs[i], end[i]), ranks);
  }
}
