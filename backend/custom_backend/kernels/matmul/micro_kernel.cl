// The GEMM micro-kernel of the cpu schedule: MR x NR accumulators stay in registers while it reads two
// packed panels. Both are in private memory, unless B is a packed copy of weights. tiles.py sets LANES, VECTORS and PACK.
//
// Where PACK is above 1, each Value of a panel is a word: the bits of that many neighbours along k.
// The bytes of A are then unsigned, and those of B signed.
#include "core/arithmetic.cl"
#include "matmul/dot.cl"

#ifndef PACK
#define PACK 1
#endif
#define MR 6
#define NR (VECTORS * LANES)  // columns of the micro-kernel's tile
#define ALIGNED __attribute__((aligned(CACHE_LINE)))

#if LANES == 1
typedef Value Vector;
#elif T_IS_INT
typedef IntAcc Vector;
#elif T_BYTES == 8
typedef LANES_OF(double) Vector;
#else
typedef FloatAcc Vector;
#endif
// Only for ALIGNED private arrays, at multiples of LANES.
#define LOAD_VECTOR(pointer) (*(const Vector *)(pointer))
#define STORE_VECTOR(vector, pointer) (*(Vector *)(pointer) = (vector))

#if LANES == 1
#define MULTIPLY_VALUES(a, b, acc) add_scaled(acc, a, b)
#else
#define MULTIPLY_VALUES(a, b, acc) fma((Vector)(a), b, acc)
#endif
#if PACK == 4
#define MULTIPLY_ADD(a, b, acc) dot_quads(acc, AS_WORDS((Vector)(a)), AS_WORDS(b))
#elif PACK == 2
#define MULTIPLY_ADD(a, b, acc) dot_pairs(acc, AS_WORDS((Vector)(a)), AS_WORDS(b))
#else
#define MULTIPLY_ADD MULTIPLY_VALUES
#endif

#if LANES > 1 && T_IS_FLOAT
INLINE Vector read_vector(global const STORAGE(T) *from) {
#if IS_BFLOAT16
  return AS_FLOAT_ACC(LANES_OF(convert_uint)(LANES_OF(vload)(0, from)) << 16);
#elif T_BYTES == 2
  return LANES_OF(vload_half)(0, (global const half *)from);
#elif T_BYTES == 1
  Value lanes[LANES];
  UNROLL for (int i = 0; i < LANES; i++) lanes[i] = DECODE(T, from[i]);
  return LANES_OF(vload)(0, lanes);
#else
  return LANES_OF(vload)(0, from);
#endif
}
#endif

// As a panel would hold it.
#if PACK == 4
#define vector_at(from) AS_INT_ACC(load_words(from))
#elif PACK == 2
#define vector_at(from) AS_FLOAT_ACC(load_words(from))
#else
#define vector_at read_vector
#endif

INLINE Value sum_of_lanes(Vector vector) {
#if LANES == 16
  vector.lo += vector.hi;
#endif
#if LANES >= 8
  vector.s0123 += vector.s4567;
#endif
#if LANES >= 4
  vector.s01 += vector.s23;
#endif
#if LANES >= 2
  return vector.s0 + vector.s1;
#else
  return vector;
#endif
}

#if LANES > 1
// Leaves the sum of each of `count` vectors, at most MR * 4, in order, in the lanes of the first ones.
INLINE void horizontal_sums(Vector *vectors, int count) {
  UNROLL for (int width = LANES; width > 1; width /= 2, count = (count + 1) / 2) {
    UNROLL for (int i = 0; i < MR * 4 / 2; i++) {
      if (2 * i >= count) continue;
      const Vector first = vectors[2 * i], second = vectors[min(2 * i + 1, count - 1)];
      vectors[i] = (Vector)(first.even, second.even) + (Vector)(first.odd, second.odd);
    }
  }
}
#endif

#if CPU_SCHEDULE
#if NATIVE_CPU && defined(__clang__)
#define PREFETCH_FAR(pointer) __builtin_prefetch(pointer, 0, 2)  // as far as the second-level cache
#else
#define PREFETCH_FAR(pointer)
#endif

// Prefetches runs of memory a little at a time, so that they arrive while something else is multiplied.
typedef struct {
  global const char *next;
  int left, run;  // bytes of this run, and of each
  long gap;       // from the end of one to the start of the next
  int pace;       // bytes for each call, up to two cache lines
} Prefetcher;

INLINE void prefetch_more(Prefetcher *prefetcher) {
  PREFETCH_FAR(prefetcher->next);
  PREFETCH_FAR(prefetcher->next + (prefetcher->pace >> 1));
  prefetcher->left -= prefetcher->pace;
  prefetcher->next += prefetcher->pace + (prefetcher->left > 0 ? 0 : prefetcher->gap);
  prefetcher->left += prefetcher->left > 0 ? 0 : prefetcher->run;
}

// The micro-kernel's operands. All strides count elements.
typedef struct {
  const Value *a;  // MR x depth
  int a_row, a_step;
  const Value *b;  // depth x NR
  int b_step;
  const Value *addend;  // MR x NR, or null
  int addend_row;
  Value *result;  // may be the addend
  int result_row;
  Prefetcher *prefetcher;  // or null. It is called for each step of k
  global const char *packed;  // in place of b, for multiply_packed_panels
  global const char *ahead;   // what that prefetches, `pace` bytes for each step of k
  int pace;
} Panels;

// Packed words keep the width of T, and other packed values are widened.
#define PACKED_STEP (NR * PACK * T_BYTES)
#if LANES > 1 && T_IS_FLOAT
INLINE Vector packed_vector(global const char *row, int v, const bool in_words) {
  return in_words ? vector_at((global const STORAGE(T) *)row + v * LANES * PACK) : ((global const Vector *)row)[v];
}
#else
#define packed_vector(row, v, in_words) (Vector)0
#endif

INLINE void micro_kernel(const Panels *panels, int depth, const int rows, const int vectors, const bool in_words,
                         const bool prefetches, const bool is_packed) {
  const int packed_step = in_words ? PACKED_STEP : NR * sizeof(Value);
  global const char *packed = panels->packed, *ahead = panels->ahead;
  Vector acc[MR][VECTORS];
  UNROLL for (int r = 0; r < MR; r++) UNROLL for (int v = 0; v < VECTORS; v++) acc[r][v] = 0;
  const Value *a = panels->a, *b = panels->b;
  Prefetcher prefetcher = {0};
  if (prefetches) prefetcher = *panels->prefetcher;
  for (int k = 0; k < depth; k++, a += panels->a_step, b += panels->b_step) {
    if (prefetches) prefetch_more(&prefetcher);
    Vector column[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) {
      if (v < vectors) column[v] = is_packed ? packed_vector(packed, v, in_words) : LOAD_VECTOR(b + v * LANES);
    }
    if (is_packed) {
      PREFETCH_FAR(ahead);
      if (packed_step > 2 * CACHE_LINE) PREFETCH_FAR(ahead + CACHE_LINE);
      packed += packed_step, ahead += panels->pace;
    }
    UNROLL for (int r = 0; r < MR; r++) UNROLL for (int v = 0; v < VECTORS; v++) {
      if (r >= rows || v >= vectors) continue;
#if PACK == 2
      if (!in_words) acc[r][v] = MULTIPLY_VALUES(a[r * panels->a_row], column[v], acc[r][v]);
      else
#endif
        acc[r][v] = MULTIPLY_ADD(a[r * panels->a_row], column[v], acc[r][v]);
    }
  }
  if (prefetches) *panels->prefetcher = prefetcher;
  if (panels->addend) {
    UNROLL for (int r = 0; r < MR; r++) UNROLL for (int v = 0; v < VECTORS; v++) {
      if (r < rows && v < vectors) acc[r][v] += LOAD_VECTOR(panels->addend + r * panels->addend_row + v * LANES);
    }
  }
  UNROLL for (int r = 0; r < MR; r++) UNROLL for (int v = 0; v < VECTORS; v++) {
    if (r < rows && v < vectors) STORE_VECTOR(acc[r][v], panels->result + r * panels->result_row + v * LANES);
  }
}

// result = addend + a b, in the first `width` columns, rounded up to whole vectors.
INLINE void multiply_panels_of(const Panels *panels, int depth, int width, const bool in_words) {
  if (LANES > 1 && width <= LANES) micro_kernel(panels, depth, MR, 1, in_words, false, false);
  else if (LANES > 1 && VECTORS > 2 && width <= 2 * LANES) micro_kernel(panels, depth, MR, 2, in_words, false, false);
  else if (panels->prefetcher) micro_kernel(panels, depth, MR, VECTORS, in_words, true, false);
  else micro_kernel(panels, depth, MR, VECTORS, in_words, false, false);
}
#define multiply_panels(panels, depth, width) multiply_panels_of(panels, depth, width, false)
#define multiply_word_panels(panels, depth, width) multiply_panels_of(panels, depth, width, true)

// The same, in at least `rows` rows.
INLINE void multiply_packed_panels(const Panels *panels, int depth, int rows, int width, const bool in_words) {
  if (width <= LANES) micro_kernel(panels, depth, MR, 1, in_words, false, true);
  else if (VECTORS > 2 && width <= 2 * LANES) micro_kernel(panels, depth, MR, 2, in_words, false, true);
  else if (rows <= 4) micro_kernel(panels, depth, 4, VECTORS, in_words, false, true);
  else micro_kernel(panels, depth, MR, VECTORS, in_words, false, true);
}

// The columns that multiply_panels reads for this width, so those that a panel must hold.
INLINE int padded_width(int width) {
  return LANES > 1 && width <= LANES ? LANES : LANES > 1 && width <= 2 * LANES ? 2 * LANES : NR;
}

// Transposes a square of LANES x LANES between private arrays.
INLINE void transpose_square(const Value *from, int from_row, Value *to, int to_row) {
  Vector row[LANES];
  UNROLL for (int r = 0; r < LANES; r++) row[r] = LOAD_VECTOR(from + r * from_row);
#if LANES > 1
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    Vector dealt[LANES];
    UNROLL for (int r = 0; r < LANES / 2; r++) {
      dealt[r] = (Vector)(row[2 * r].even, row[2 * r + 1].even);
      dealt[r + LANES / 2] = (Vector)(row[2 * r].odd, row[2 * r + 1].odd);
    }
    UNROLL for (int r = 0; r < LANES; r++) row[r] = dealt[r];
  }
#endif
  UNROLL for (int r = 0; r < LANES; r++) STORE_VECTOR(row[r], to + r * to_row);
}

#if PACK == 2
// Words from values that were widened from bfloat16. An odd count ends with a zero.
INLINE Vector paired(Vector first, Vector second) {
  return AS_FLOAT_ACC(AS_WORDS(first) >> 16 | (AS_WORDS(second) & 0xffff0000));
}

// Row i becomes the pairs of rows 2i and 2i + 1.
INLINE void pair_rows(Value *rows, int pitch, int count, int width) {
  for (int i = 0; i < count; i += 2) for (int j = 0; j < width; j += LANES) {
    const Vector second = i + 1 < count ? LOAD_VECTOR(rows + (i + 1) * pitch + j) : (Vector)0;
    STORE_VECTOR(paired(LOAD_VECTOR(rows + i * pitch + j), second), rows + i / 2 * pitch + j);
  }
}

// Along a line, which has room for a multiple of 2 LANES values. `to` may be the line itself.
INLINE void pair_line(Value *to, Value *line, int count) {
  if (count % 2) line[count] = 0;
  for (int i = 0; i < count; i += 2 * LANES) {
    const Vector low = LOAD_VECTOR(line + i), high = LOAD_VECTOR(line + i + LANES);
    STORE_VECTOR(paired((Vector)(low.even, high.even), (Vector)(low.odd, high.odd)), to + i / 2);
  }
}
#endif
#endif
