// The GEMM inner loop of the gpu schedule. A work-group multiplies lines that lie in local memory, and
// its work-items hold the accumulators in registers. A line runs along k, so it is a row of A or a
// column of B. Define STAGE_WORDS first. Tile sizes must be constants, or the accumulators would spill.
#define WORDS_AT_ONCE (T_BYTES > 4 ? 16 / T_BYTES : 4)
#include "matmul/matrix_units.cl"

#define PITCH_OF(words) ((words) + WORDS_AT_ONCE)  // which spreads the lines over the memory banks
#define PITCH PITCH_OF(DEPTH)
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
#define NO_UNROLL _Pragma("nounroll")
// For a loop with barriers that runs at least once. PoCL copies all that follows one that may not.
#define FOR_EACH_STEP(Index, at, first, end, step) \
  NO_UNROLL for (Index at = (first), goes_on = true; goes_on; at += (step), goes_on = at < (end))

// One unit of each wave makes a patch, and a tile is whole patches, numbered row by row.
#define PATCH_ROWS (GROUP / WAVE / WAVES_ACROSS * UNIT_ROWS)
#define PATCH_COLUMNS (WAVES_ACROSS * UNIT_COLUMNS)
#define WAVE_ROW (WAVE_NUMBER / WAVES_ACROSS * UNIT_ROWS)
#define WAVE_COLUMN (WAVE_NUMBER % WAVES_ACROSS * UNIT_COLUMNS)

// The lines of B come first.
typedef struct {
  Value words[STAGE_WORDS] ALIGNED;
} Stage;

// A work-item's accumulators, in a tile of that many columns.
#define ACC_COUNT(rows, columns) ((rows) * (columns) / GROUP)
#define FOR_EACH_ACC_OF(i, rows, columns) UNROLL for (int i = 0; i < ACC_COUNT(rows, columns); i++)
// An array's element for accumulator i. It is at a constant distance from the first's, so one register
// addresses them all.
#define AT_ACC(array, i, columns, row_pitch, column_pitch)                                               \
  ((array) + ((WAVE_ROW + LANE_ROW) * (row_pitch) + (WAVE_COLUMN + LANE_COLUMN) * (column_pitch)))        \
      [((i) / UNIT_ACCS / ((columns) / PATCH_COLUMNS) * PATCH_ROWS + ACC_ROW((i) % UNIT_ACCS)) * (row_pitch) + \
       ((i) / UNIT_ACCS % ((columns) / PATCH_COLUMNS) * PATCH_COLUMNS + ACC_COLUMN((i) % UNIT_ACCS)) * (column_pitch)]

// This work-item's share of at least `depth` words of the first `used` of `count` lines. Loads are
// coalesced, and several are in flight if no branch separates them. The loop's bound is not a constant,
// or Intel's compiler would unroll it and give every address a register.
#define FOR_EACH_STAGED(line, d, count, used, depth, is_along_k, statement)                       \
  NO_UNROLL for (int batch = 0; batch < ((is_along_k) ? (used) * DEPTH : ROUNDED_UP(depth) * (count)); \
                 batch += LOADS_AT_ONCE * GROUP) {                                                \
    UNROLL for (int turn = 0; turn < LOADS_AT_ONCE; turn++) {                                     \
      const uint at = batch + turn * GROUP + (int)get_local_id(0);                                \
      const uint run = (is_along_k) ? DEPTH : WORDS_AT_ONCE, runs = at / run;                     \
      const int line = (is_along_k) ? runs : runs % (count);                                      \
      const int d = at % run + ((is_along_k) ? 0 : runs / (count) * run);                         \
      if ((count) * DEPTH % (LOADS_AT_ONCE * GROUP) == 0 || at < (count) * DEPTH) statement;      \
    }                                                                                             \
  }
#define STAGED_TOGETHER LARGER(UNIT_DEPTH, WORDS_AT_ONCE)
#define ROUNDED_UP(depth) (((depth) + STAGED_TOGETHER - 1) & -STAGED_TOGETHER)
#define LOADS_AT_ONCE (PACK == 4 ? 1 : 4)  // words

// The word of a value and, where PACK is 2, of the next, both rounded to T.
#if PACK == 2
#define WORD_OF(first, second) as_float((uint)ENCODE(T, first) | (uint)ENCODE(T, second) << 16)
#else
#define WORD_OF(first, second) (first)
#endif

// Whether this work-item takes part in a partly filled tile. A matrix unit needs all its lanes.
INLINE bool is_active(int rows, int columns) { return WAVE > 1 || (WAVE_ROW < rows && WAVE_COLUMN < columns); }

// Adds the products of the first `depth` words of each line. Zeros must follow those, up to a whole unit.
// Compilers load each fragment of B once. Mesa 25's llvmpipe gets an array of them wrong.
#define DEFINE_GROUP_GEMM(name, rows, columns)                                                     \
  INLINE void name(Value *accs, local const Value *a, int a_pitch, local Stage *stage, int depth) { \
    local const Value *b = stage->words + WAVE_COLUMN * PITCH;                                        \
    a += WAVE_ROW * a_pitch;                                                                          \
    NO_UNROLL for (int d = 0; d < depth; d += UNIT_DEPTH) {                                           \
      UNROLL for (int r = 0; r < (rows) / PATCH_ROWS; r++) {                                          \
        const FragmentOfA of_a = fragment_of_a(a + d + r * PATCH_ROWS * a_pitch, a_pitch);            \
        UNROLL for (int c = 0; c < (columns) / PATCH_COLUMNS; c++) {                                  \
          const FragmentOfB of_b = fragment_of_b(b + d + c * PATCH_COLUMNS * PITCH, PITCH);           \
          multiply_fragments(accs + (r * ((columns) / PATCH_COLUMNS) + c) * UNIT_ACCS, of_a, of_b); \
        }                                                                                             \
      }                                                                                               \
    }                                                                                                 \
  }

// Runs `statement` for each accumulator in the first `count` rows and `width` columns. They pass
// through local memory, a row of patches at a time, so that stores are coalesced.
#define FOR_EACH_OUTPUT(r, c, acc, accs, rows, columns, count, width, stage, statement)       \
  FOR_EACH_STEP(int, top, 0, count, PATCH_ROWS) {                                                   \
    barrier(CLK_LOCAL_MEM_FENCE);                                                                   \
    FOR_EACH_ACC_OF(i, PATCH_ROWS, columns) {                                                         \
      Value chosen = (accs)[i];                                                                   \
      UNROLL for (int row = PATCH_ROWS; row < (rows); row += PATCH_ROWS) {                          \
        const Value other = (accs)[ACC_COUNT(row, columns) + i];                                       \
        chosen = row == top ? other : chosen;                                                       \
      }                                                                                             \
      AT_ACC((stage)->words, i, columns, columns, 1) = chosen;                                     \
    }                                                                                               \
    barrier(CLK_LOCAL_MEM_FENCE);                                                                   \
    NO_UNROLL for (uint at = get_local_id(0); at < min((count) - top, PATCH_ROWS) * (columns); at += GROUP) { \
      const int r = top + at / (columns), c = at % (columns);                                       \
      const Value acc = (stage)->words[at];                                                       \
      if (c < (width)) statement;                                                                   \
    }                                                                                               \
  }
