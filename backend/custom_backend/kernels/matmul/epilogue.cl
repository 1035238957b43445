// Note [Epilogues]
//
// Every GEMM and convolution finishes its accumulators here, on their way to memory:
//
//   out[m, n] = fused(alpha acc + beta bias[m, n])
//
// A kernel takes EPILOGUE_PARAMETERS, makes an Epilogue of them, and hands it single accumulators or runs along n.
//
// `fused` is the identity, unless torch.compile has put text in front of the file. That text defines FUSES and:
//
//   EACH_OPERAND(DO)         DO(dtype, name) for the further tensors that it reads
//   EACH_FULL_OPERAND(DO)    DO(name) for those that are as large as the result
//   EACH_COLUMN_VALUE(DO)    DO(type, name) for what depends on n alone, such as a batch norm's scale
//   COLUMN_STATEMENTS        compute those, once for each tile, in prepare_columns
//   ELEMENT_STATEMENTS       turn ACC into a RESULT
//
// Both kinds of statements work on a chunk of neighbouring columns, because OpenCL's functions are fast only on explicit vectors.
#include "core/arithmetic.cl"
#include "matmul/matrix.cl"

#ifndef OUT
#define OUT T
#endif
#ifndef BIAS
#define BIAS T
#endif
#ifndef BIAS_STEP  // between columns. 2 stands for any other, and -1 for no bias at all
#define BIAS_STEP -1
#endif
#ifndef FUSES
#define FUSES 0
#define EACH_OPERAND(DO)
#define EACH_FULL_OPERAND(DO)
#define EACH_COLUMN_VALUE(DO)
#define COLUMN_STATEMENTS
#define ELEMENT_STATEMENTS EACH_LANE RESULT(ACC);
#endif

#if NATIVE_CPU && defined(__clang__) && (FUSES || LANES > 1)
#define CHUNK (FUSES ? 16 : LANES)
#define EACH_LANE                                                                                          \
  _Pragma("clang loop vectorize(assume_safety) vectorize_width(CHUNK) interleave_count(1) unroll(disable)") \
  for (int i = 0; i < count; i++)
#define GET(array) vload16(0, array)
#define PUT(array, value) vstore16(value, 0, array)
#else
#define CHUNK 1
#define EACH_LANE for (int i = 0; i < 1; i++)
#define GET(array) (array)[0]
#define PUT(array, value) (array)[0] = value
#endif
#if CPU_SCHEDULE && TILE_COLUMNS > 256
#define MAX_RUN TILE_COLUMNS
#elif CPU_SCHEDULE
#define MAX_RUN 256
#else
#define MAX_RUN 1
#endif

#define OPERAND_FIELDS(dtype, name) global const STORAGE(dtype) *name; long name##_row;
#define OPERAND_PARAMETERS_OF(dtype, name) , global const STORAGE(dtype) *name, long name##_offset, long name##_row
#define OPERAND_VALUES(dtype, name) , name + name##_offset, name##_row
#define COLUMN_ARRAY(type, name) type name[MAX_RUN + CHUNK] __attribute__((aligned(4 * CHUNK)));

typedef struct {
  global const STORAGE(BIAS) *bias;  // or null
  long bias_row, bias_column;
  Value alpha, beta;
  long first_row, first_column;  // of the whole result, where m and n count from a part of it
  EACH_OPERAND(OPERAND_FIELDS)
} Epilogue;

typedef struct {
  long first;
  EACH_COLUMN_VALUE(COLUMN_ARRAY)
} Columns;

#define EPILOGUE_PARAMETERS \
  global const STORAGE(BIAS) *bias, Matrix bias_layout, Value alpha, Value beta EACH_OPERAND(OPERAND_PARAMETERS_OF)
// For a matrix of the batch. Of the splits of a split-K, only the first adds the bias.
#define EPILOGUE_OF(item, split)                                                                                 \
  {(split) || !bias ? 0 : bias + bias_layout.offset + (item) * bias_layout.batch, bias_layout.row, bias_layout.column, \
   alpha, beta, 0, 0 EACH_OPERAND(OPERAND_VALUES)}
#define PLAIN_EPILOGUE {0, 0, 0, 1, 0, 0, 0}

INLINE Value with_bias(const Epilogue *epilogue, long m, long n, Value acc) {
#if T_IS_COMPLEX
  if (!equal(epilogue->alpha, (Value)(1, 0))) acc = multiply(acc, epilogue->alpha);  // 1 times an infinity is NaN
#elif !FUSES
  acc = multiply(acc, epilogue->alpha);
#endif
  if (BIAS_STEP < 0 || (!FUSES && !epilogue->bias)) return acc;
  const long at = m * epilogue->bias_row + n * (BIAS_STEP == 2 ? epilogue->bias_column : BIAS_STEP);
  return add_scaled(acc, DECODE(BIAS, epilogue->bias[at]), epilogue->beta);
}

// What generated statements name.
#define OPERAND(dtype, name, row, column) DECODE(dtype, epilogue->name[(row) * epilogue->name##_row + (column)])
#define COLUMN_VALUES(name) (columns->name + (MAX_RUN > 1 ? n - columns->first : 0))  // a constant keeps it in registers
#define ACC with_bias(epilogue, m, n + i, accs[i])
#define RESULT(value) to[i * step] = ENCODE(OUT, value)

// The columns may be out of range.
INLINE void prefetch_for_store(const Epilogue *epilogue, global const STORAGE(OUT) *to, long m, long n, const int width) {
#define PREFETCH_OPERAND(name) prefetch_row(epilogue->name + m * epilogue->name##_row + n, width * sizeof *epilogue->name);
  EACH_FULL_OPERAND(PREFETCH_OPERAND)
  prefetch_row(to, width * sizeof *to);
}

// For at most MAX_RUN columns.
INLINE void prepare_columns(Columns *columns, const Epilogue *epilogue, long first, int width) {
  columns->first = first + epilogue->first_column;
  for (long n = columns->first; FUSES && n < columns->first + width; n += CHUNK) {
    const int count = min(columns->first + width - n, (long)CHUNK);
    COLUMN_STATEMENTS
  }
}

INLINE void store_chunk(const Epilogue *epilogue, const Columns *columns, global STORAGE(OUT) *to, long step, long m, long n,
                        const Value *accs, int count) {
  m += epilogue->first_row, n += epilogue->first_column;
  ELEMENT_STATEMENTS
}

INLINE void store_element(const Epilogue *epilogue, global STORAGE(OUT) *to, long m, long n, Value acc) {
  Columns columns;
  prepare_columns(&columns, epilogue, n, 1);
  store_chunk(epilogue, &columns, to, 1, m, n, &acc, 1);
}
#define store_c(problem, m, n, acc) store_element(&(problem)->epilogue, address_of_c(problem, m, n), m, n, acc)

// `width` prepared columns from n, in each of `rows` rows from m. Their accumulators are `pitch` apart.
INLINE void store_block(const Epilogue *epilogue, const Columns *columns, global STORAGE(OUT) *const *targets, long step, long m,
                        long n, const Value *accs, int pitch, int rows, int width) {
#if CHUNK > 1 && !defined(BIAS_IS_OUT)
  // A whole last chunk that overlaps the one before it is faster than a loop over what is left.
  if (step == 1 && width >= CHUNK) {
    OUTER_LOOP for (int next = 0; next < width; next += CHUNK) {
      const long j = min(next, width - CHUNK);
      // Inside, so that the columns' values stay in registers.
      OUTER_LOOP for (int r = 0; r < rows; r++) store_chunk(epilogue, columns, targets[r] + j, 1, m + r, n + j, accs + r * pitch + j, CHUNK);
    }
    return;
  }
#endif
  const int most = CHUNK == 1 || FUSES ? CHUNK : width;
  OUTER_LOOP for (int r = 0; r < rows; r++) {
#if CHUNK == 1
    VECTOR_LOOP
#endif
    for (int j = 0; j < width; j += most) {
      store_chunk(epilogue, columns, targets[r] + j * step, step, m + r, n + j, accs + r * pitch + j, min(width - j, most));
    }
  }
}

INLINE void store_run(const Epilogue *epilogue, const Columns *columns, global STORAGE(OUT) *to, long step, long m, long n,
                      const Value *accs, int width) {
  store_block(epilogue, columns, &to, step, m, n, accs, 0, 1, width);
}
