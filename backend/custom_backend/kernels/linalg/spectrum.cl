// Eigenvalues of a HERMITIAN matrix, or else singular values, with their vectors: a = left diag(values) right^T.
#include "linalg/band.cl"
#include "linalg/rotation.cl"

#define SIDES (HERMITIAN ? 1 : 2)

INLINE Real reported(Real value, Real scale) { return (HERMITIAN ? value : fabs(value)) / scale; }

// A singular value gives its sign to its right vector. A matrix that is not finite has no vectors.
INLINE Real sign_of(int side, Real value, Real scale) { return !(scale > 0) ? NAN : side && value < 0 ? -1 : 1; }

// Eigenvalues ascend, and singular values descend.
INLINE bool precedes(Real a, Real b) { return HERMITIAN ? a < b : fabs(a) > fabs(b); }

#ifdef BUILD_small_spectrum
typedef struct {
  MatrixRef left, right;
  int rows, start, direction;
} Vectors;

INLINE void begin_sweep(Vectors *vectors, int start, int direction, int steps) {
  vectors->start = start, vectors->direction = direction;
}

INLINE void apply_rotation(Vectors *vectors, int side, int k, Rotation by) {
  const MatrixRef z = submatrix(side ? vectors->right : vectors->left, 0, vectors->start + k * vectors->direction);
  for (int i = 0; i < vectors->rows; i++) {
    const Value x = ELEM(z, i, 0), y = ELEM(z, i, vectors->direction);
    ELEM(z, i, 0) = by.cosine * x + by.sine * y;
    ELEM(z, i, vectors->direction) = by.cosine * y - by.sine * x;
  }
}

#define PRECISION EPSILON
#include "linalg/sweeps.cl"

// All the steps for a matrix in one work-item. `wanted` is the number of columns of `left`, or 0 for no vectors.
KERNEL small_spectrum(long count, long rows, long order, BATCH(Value, a), BATCH(Value, source), BATCH(Real, values),
                      BATCH(Value, left), BATCH(Value, right), long wanted, BATCH(int, info), BATCH(Value, taus),
                      BATCH(Real, band), long budget) {
  FORM_TEAM(team);
  FOR_EACH_MATRIX(number, count) {
    const MatrixRef a = COLUMNS(a), left = MATRIX(left), right = MATRIX(right), taus = COLUMNS(taus);
    global Real *d = START(band);
    const Real scale = load_scaled(team, a, MATRIX(source), rows, order);
    reduce_to_band(team, a, rows, order, taus, (global Value *)d);
    for (int i = 0; i < order; i++) d[i] = real_part(ELEM(a, i, i));
    for (int i = 1; i < order; i++) d[order + i - 1] = real_part(HERMITIAN ? ELEM(a, i, i - 1) : ELEM(a, i - 1, i));

    Vectors vectors = {left, right, wanted ? order : 0};
    for (int j = 0; j < wanted; j++) set_unit(submatrix(left, 0, j), j, rows);
    for (int j = 0; j < vectors.rows && !HERMITIAN; j++) set_unit(submatrix(right, 0, j), j, order);
    Progress progress = no_progress(order);
    iterate(&vectors, &progress, d, d + order, budget);
    *START(info) = info_code(scale, progress.end == 0);

    for (int j = 0; j < order; j++) {
      int next = j;
      for (int k = j + 1; k < order; k++) next = precedes(d[k], d[next]) ? k : next;
      const Real value = d[next];
      d[next] = d[j];
      START(values)[j] = reported(value, scale);
      for (int i = 0; i < vectors.rows; i++) {
        swap(&ELEM(left, i, j), &ELEM(left, i, next));
        if (!HERMITIAN) swap(&ELEM(right, i, j), &ELEM(right, i, next));
        ELEM(left, i, j) *= sign_of(0, value, scale);
        if (!HERMITIAN) ELEM(right, i, j) *= sign_of(1, value, scale);
      }
    }
    for (int j = 0; j < wanted; j++) {
      const int top = HERMITIAN;
      reflect_by_all(submatrix(left, top, j), submatrix(a, top, 0), taus.at, order - top, rows - top, false);
    }
    for (int j = 0; j < vectors.rows && !HERMITIAN; j++) {
      reflect_by_all(submatrix(right, 1, j), submatrix(transposed(a), 1, 0), &ELEM(taus, 0, 1), order - 1, order - 1, false);
    }
  }
}
#endif

#ifdef BUILD_arrange
// After rounds.cl: puts each value in its place, and its vectors in the first rows of `left` and `right`.
KERNEL arrange(long count, long rows, long columns, BATCH(Value, left), BATCH(Value, right), BATCH(Real, values),
               BATCH(Real, band), BATCH(Real, strips), BATCH(Real, scales), long order, long has_vectors) {
  FORM_TEAM(team);
  FOR_EACH_MATRIX(task, count * order) {
    const long number = task / order, j = task % order;
    global const Real *d = START(band);
    int place = 0;
    TEAM_FOR_INNER(k, 0, j) place += !precedes(d[j], d[k]);
    TEAM_FOR_INNER(k, j + 1, order) place += precedes(d[k], d[j]);
    place = team_sum(team, place);  // exact, at any order that is allowed
    if (IS_LEADER) START(values)[place] = reported(d[j], *START(scales));
    for (int side = 0; side < SIDES && has_vectors; side++) {
      const MatrixRef target = submatrix(side ? MATRIX(right) : MATRIX(left), 0, place);
      global const Real *column = START(strips) + side * strips_layout.column + j * STRIP;
      // The cosine of a small angle rounds up to 1, so many such rotations lengthen a vector.
      Real square = 0;
      TEAM_FOR(strip, 0, (order + STRIP - 1) / STRIP) {
        const int top = strip * STRIP;
        Real sum = 0;
        for (int i = 0; i < min(order - top, (long)STRIP); i++) sum = fma(column[top * order + i], column[top * order + i], sum);
        square += sum;
      }
      const Real factor = sign_of(side, d[j], *START(scales)) / sqrt(team_sum(team, square));
      TEAM_FOR(i, 0, order) ELEM(target, i, 0) = from_real(factor * column[(uint)i / STRIP * STRIP * order + (uint)i % STRIP]);
    }
  }
}
#endif
