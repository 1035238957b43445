// Reductions and softmax down the rows of each sequence. A task is LANES columns of one sequence.
// Rows are contiguous, and results fresh. The bounds have been checked, unless the flag is raised.
#include "core/functions.cl"
#include "core/status.cl"

typedef STORAGE(T) Element;
typedef struct {
  long count, rows, width;
  long offset, row_stride;  // of the values
} Sequences;

#define SEQUENCE_PARAMETERS \
  Sequences all, global const long *bounds, global const Status *status, global const Element *values
#define BLOCKS ((all.width + LANES - 1) / LANES)

// After a failed check, the first sequence has every row, so that no result is left unwritten.
#define TAKE_SEQUENCE(task)                                                          \
  const long sequence = task / BLOCKS, column = task % BLOCKS * LANES;               \
  const long start = status->raised ? 0 : bounds[sequence];                          \
  const long end = !status->raised ? bounds[sequence + 1] : sequence ? 0 : all.rows; \
  const int lanes = min(all.width - column, (long)LANES)
#if LANES == 1
#define FOR_EACH_LANE for (int lane = 0; lane < 1; lane++)
#else
#define FOR_EACH_LANE LANE_LOOP for (int lane = 0; lane < lanes; lane++)
#endif
#define FOR_EACH_ROW(first, end) OUTER_LOOP for (long row = first; row < (end); row++)
#define VALUE_AT DECODE(T, values[all.offset + row * all.row_stride + column + lane])
#define AT_ROW(row) ((row) * all.width + column + lane)

// In two levels, so that a long sequence loses few digits.
#define SUM_BLOCK 256
#define SUM_ROWS(total, term)                                                                    \
  Value total[LANES];                                                                            \
  FOR_EACH_LANE total[lane] = 0;                                                                 \
  OUTER_LOOP for (long first = start; first < end; first += SUM_BLOCK) {                         \
    Value part[LANES];                                                                           \
    FOR_EACH_LANE part[lane] = 0;                                                                \
    FOR_EACH_ROW(first, min(first + SUM_BLOCK, end)) FOR_EACH_LANE part[lane] = add(part[lane], term); \
    FOR_EACH_LANE total[lane] = add(total[lane], part[lane]);                                    \
  }

#ifdef BUILD_sum_rows
#if AVERAGES && T_IS_COMPLEX
#define FINISHED(sum) ((sum) / (Real)(end - start))
#elif AVERAGES
#define FINISHED(sum) divide(sum, (Value)(end - start))
#else
#define FINISHED(sum) (sum)
#endif

KERNEL sum_rows(SEQUENCE_PARAMETERS, global Element *out) {
  FOR_EACH_TASK(task, all.count * BLOCKS) {
    TAKE_SEQUENCE(task);
    SUM_ROWS(total, VALUE_AT)
    FOR_EACH_LANE out[AT_ROW(sequence)] = ENCODE(T, FINISHED(total[lane]));
  }
}
#endif

#ifdef BUILD_reduce_rows
INLINE Value combined(Value a, Value b) { return COMBINE; }
#if HAS_POSITIONS  // the first extreme wins, or the first NaN
#define NOTE_WINNER(held, next) winner[lane] = (held == held) & (next != held) ? row - start : winner[lane]
#else
#define NOTE_WINNER(held, next)
#endif

KERNEL reduce_rows(SEQUENCE_PARAMETERS, global Element *out, global long *positions, global const Element *if_empty) {
  FOR_EACH_TASK(task, all.count * BLOCKS) {
    TAKE_SEQUENCE(task);
    Value acc[LANES];
    long winner[LANES];
    FOR_EACH_LANE acc[lane] = DECODE(T, *if_empty);
    FOR_EACH_ROW(start, min(start + 1, end)) FOR_EACH_LANE acc[lane] = VALUE_AT;
    if (HAS_POSITIONS) FOR_EACH_LANE winner[lane] = 0;
    FOR_EACH_ROW(start + 1, end) FOR_EACH_LANE {
      const Value next = combined(acc[lane], VALUE_AT);
      NOTE_WINNER(acc[lane], next);
      acc[lane] = next;
    }
    FOR_EACH_LANE out[AT_ROW(sequence)] = ENCODE(T, acc[lane]);
    if (HAS_POSITIONS) FOR_EACH_LANE positions[AT_ROW(sequence)] = winner[lane];
  }
}
#endif

#ifdef BUILD_softmax_rows
KERNEL softmax_rows(SEQUENCE_PARAMETERS, global Element *out) {
  FOR_EACH_TASK(task, all.count * BLOCKS) {
    TAKE_SEQUENCE(task);
    Value largest[LANES];
    FOR_EACH_LANE largest[lane] = -INFINITY;
    FOR_EACH_ROW(start, end) FOR_EACH_LANE largest[lane] = maximum(largest[lane], VALUE_AT);
    SUM_ROWS(total, exp_of(VALUE_AT - largest[lane]))
    FOR_EACH_LANE total[lane] = 1 / total[lane];
    FOR_EACH_ROW(start, end) FOR_EACH_LANE out[AT_ROW(row)] = ENCODE(T, exp_of(VALUE_AT - largest[lane]) * total[lane]);
  }
}
#endif

#ifdef BUILD_softmax_rows_backward
// The values are the result's gradient.
KERNEL softmax_rows_backward(SEQUENCE_PARAMETERS, global Element *out, global const Element *weights, long first_weight) {
#define WEIGHT_AT DECODE(T, weights[first_weight + AT_ROW(row)])
  FOR_EACH_TASK(task, all.count * BLOCKS) {
    TAKE_SEQUENCE(task);
    SUM_ROWS(mean, VALUE_AT * WEIGHT_AT)
    FOR_EACH_ROW(start, end) FOR_EACH_LANE out[AT_ROW(row)] = ENCODE(T, WEIGHT_AT * (VALUE_AT - mean[lane]));
  }
}
#endif
