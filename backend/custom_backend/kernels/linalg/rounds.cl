// A large band is diagonalised in rounds. In each, one work-item sweeps it and logs the rotations, and then many
// apply those to the vectors, each to its own rows. T is real. There is a log for each side, of pairs of numbers:
// a sweep's start and its signed steps, and then the cosine and the sine of each step.
#include "linalg/rotation.cl"
#include "linalg/scaling.cl"

#ifdef BUILD_log_sweeps
typedef VALUE(LOGGED) Logged;  // T may be wider, since errors add up over the many sweeps

typedef struct {
  global Logged *logs;
  long between_sides, sweep, next;
  int sides;  // 0 if no vectors are wanted
} Vectors;

INLINE void record(Vectors *vectors, int side, long entry, Logged first, Logged second) {
  global Logged *pair = vectors->logs + side * vectors->between_sides + 2 * entry;
  if (vectors->sides) pair[0] = first, pair[1] = second;
}

INLINE void begin_sweep(Vectors *vectors, int start, int direction, int steps) {
  for (int side = 0; side < vectors->sides; side++) record(vectors, side, vectors->next, start, direction * steps);
  vectors->sweep = vectors->next + 1;
  vectors->next += steps + 1;
}

INLINE void apply_rotation(Vectors *vectors, int side, int k, Rotation by) {
  record(vectors, side, vectors->sweep + k, by.cosine, by.sine);
}

#define PRECISION (LOGGED_BYTES == 4 ? FLT_EPSILON : EPSILON)
#include "linalg/sweeps.cl"

// The columns of `band` are d and e. Once a matrix has converged, its later rounds log nothing.
KERNEL log_sweeps(long count, long order, long columns, BATCH(Real, band), BATCH(int, progress), BATCH(Logged, logs),
                  long sides, long budget, long is_first, BATCH(Logged, scales), BATCH(int, info)) {
  FOR_EACH_TASK(number, count) {
    global Progress *kept = (global Progress *)START(progress);
    Progress progress = is_first ? no_progress(order) : *kept;
    Vectors vectors = {START(logs), logs_layout.column, 0, 0, sides};
    iterate(&vectors, &progress, START(band), START(band) + order, budget);
    begin_sweep(&vectors, 0, 1, 0);  // ends the log
    *kept = progress;
    *START(info) = info_code(*START(scales), progress.end == 0);
  }
}
#endif

#ifdef BUILD_apply_sweeps
#if NATIVE_CPU
#define PARTS 2
typedef REALS(16) Part;
#define LOAD_PART(n, from) vload16(n, from)
#define STORE_PART(value, n, to) vstore16(value, n, to)
#else
#define PARTS 1
typedef Real Part;
#define LOAD_PART(n, from) (from)[n]
#define STORE_PART(value, n, to) (to)[n] = (value)
#endif
#define OWN_ROWS (NATIVE_CPU ? STRIP : 1)

// Each side's vectors lie as [strips, order, STRIP], so that a sweep streams through a strip of their rows.
// The first round starts from the identity.
KERNEL apply_sweeps(long count, long length, long sides, BATCH(Real, strips), BATCH(Real, logs), long order,
                    long is_first) {
  const long per_side = NATIVE_CPU ? (order + STRIP - 1) / STRIP : order;
  FOR_EACH_TASK(task, count * sides * per_side) {
    const long number = task / (sides * per_side), side = task / per_side % sides, row = task % per_side * OWN_ROWS;
    global Real *strip = &ELEM(COLUMNS(strips), row / STRIP * STRIP * order + row % STRIP, side);
    global const Real *entry = &ELEM(COLUMNS(logs), 0, side);
    for (int j = 0; j < order && is_first; j++) INNER_FOR(i, 0, OWN_ROWS) strip[j * STRIP + i] = row + i == j;
    for (; entry[1] != 0; entry += 2) {
      const int steps = fabs(entry[1]), stride = entry[1] > 0 ? STRIP : -STRIP;
      global Real *column = strip + (long)entry[0] * STRIP;
      Part carried[PARTS];
      UNROLL for (int n = 0; n < PARTS; n++) carried[n] = LOAD_PART(n, column);
      for (int k = 0; k < steps; k++, column += stride) {
        entry += 2;
        const Part cosine = entry[0], sine = entry[1];
        UNROLL for (int n = 0; n < PARTS; n++) {
          const Part next = LOAD_PART(n, column + stride);
          STORE_PART(fma(cosine, carried[n], sine * next), n, column);
          carried[n] = fma(-sine, carried[n], cosine * next);
        }
      }
      UNROLL for (int n = 0; n < PARTS; n++) STORE_PART(carried[n], n, column);
    }
  }
}
#endif
