// The operands of out = alpha a b + beta bias, as plain strided matrices. matmul.py describes them.
#include "matmul/epilogue.cl"

// X_UNIT names the stride of X that is known to be 1: that between its rows, columns, or neither.
#define BY_ROW 0
#define BY_COLUMN 1
#define NEITHER 2
#define ELEMENT(matrix, unit, i, j) \
  ((i) * (unit == BY_ROW ? 1 : (matrix).row) + (j) * (unit == BY_COLUMN ? 1 : (matrix).column))

typedef struct {
  global const STORAGE(A) *a;  // each points at the start of one matrix
  global const STORAGE(B) *b;
  global STORAGE(OUT) *out;
  Matrix a_layout, b_layout, out_layout;
  Epilogue epilogue;
  global const char *packed;
} Problem;

#define A_ALONG_K (A_UNIT != BY_ROW)
#define B_ALONG_K (B_UNIT == BY_ROW)

// float32 may be multiplied as bfloat16, if the user has allowed that.
#define ROUNDS_OPERANDS (T_BYTES < B_BYTES)
#define AS_T(value) (ROUNDS_OPERANDS ? DECODE(T, ENCODE(T, value)) : (value))

INLINE Value load_a(const Problem *problem, long m, long k) {
  return AS_T(DECODE(A, problem->a[ELEMENT(problem->a_layout, A_UNIT, m, k)]));
}

INLINE Value load_b(const Problem *problem, long k, long n) {
  return AS_T(DECODE(B, problem->b[ELEMENT(problem->b_layout, B_UNIT, k, n)]));
}

#if PACK > 1 && !ROUNDS_OPERANDS
#define LOADS_WORDS

// `count` elements that lie `step` apart, the first in the low bits, and then zeros.
INLINE uint word_at(global const void *first, long step, int count, const bool is_contiguous) {
#if NATIVE_CPU
  typedef uint __attribute__((aligned(1))) LooseWord;
  if (is_contiguous && count == PACK) return *(global const LooseWord *)first;
#endif
  uint word = 0;
  UNROLL for (int i = 0; i < PACK; i++) {
    if (CPU_SCHEDULE && i >= count) break;
    const long at = i < count ? i * step : 0;  // a GPU's loads overlap only if no branch separates them
    const uint bits = PACK == 2 ? (uint)((global const ushort *)first)[at] << 16 * i
                                : (uint)((global const uchar *)first)[at] << 8 * i;
    word |= i < count ? bits : 0;
  }
  return word;
}

#if PACK == 2
#define AS_VALUE as_float
#else
#define AS_VALUE as_int
#endif

INLINE Value load_a_word(const Problem *problem, long m, long k, int count) {
  uint word = word_at(problem->a + ELEMENT(problem->a_layout, A_UNIT, m, k),
                      ELEMENT(problem->a_layout, A_UNIT, 0, 1), count, A_UNIT == BY_COLUMN);
#if A_IS_INT
  word ^= 0x80808080;
#endif
  return AS_VALUE(word);
}

INLINE Value load_b_word(const Problem *problem, long k, long n, int count) {
  return AS_VALUE(word_at(problem->b + ELEMENT(problem->b_layout, B_UNIT, k, n),
                          ELEMENT(problem->b_layout, B_UNIT, 1, 0), count, B_UNIT == BY_ROW));
}
#endif

#if B_UNIT != NEITHER && LANES > 1 && !ROUNDS_OPERANDS
#define ADDRESS_OF_B(problem, k, n) ((problem)->b + ELEMENT((problem)->b_layout, B_UNIT, k, n))
#define VECTOR_OF_B(problem, k, n) vector_at(ADDRESS_OF_B(problem, k, n))
#endif
#define address_of_c(problem, m, n) ((problem)->out + ELEMENT((problem)->out_layout, OUT_UNIT, m, n))
#define C_STEP(problem) ELEMENT((problem)->out_layout, OUT_UNIT, 0, 1)
#if OUT_UNIT == BY_COLUMN
#define PREFETCHES_C
#endif
#define PREFETCH_A(problem, m, k) PREFETCH((problem)->a + ELEMENT((problem)->a_layout, A_UNIT, m, k))
#define PREFETCH_B(problem, k, n) PREFETCH((problem)->b + ELEMENT((problem)->b_layout, B_UNIT, k, n))
