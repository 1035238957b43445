// Reflects a matrix to a real band: tridiagonal if it is HERMITIAN, and otherwise upper bidiagonal, for
// which it must not be wide. The reflectors stay in the matrix, and `taus` has a column for each side.
#include "linalg/scaling.cl"
#include "linalg/reflectors.cl"

#if HERMITIAN
// Both triangles are kept, so that every loop runs down whole columns.
INLINE void reduce_to_band(Team team, MatrixRef a, int order, int columns, MatrixRef taus, global Value *w) {
  for (int j = 0; j + 1 < order; j++) {
    const MatrixRef v = submatrix(a, j + 1, j), rest = submatrix(a, j + 1, j + 1);
    const int length = order - j - 1;
    const Value tau = make_reflector(team, v, length), off_diagonal = *v.at;
    SYNC;
    if (IS_LEADER) *v.at = from_real(1), ELEM(taus, j, 0) = tau;
    SYNC;
    Real overlap = 0;
    TEAM_FOR(k, 0, length) {
      w[k] = multiply(tau, dot_conj(submatrix(rest, 0, k), v, 0, length));
      overlap += real_part(multiply(conjugate(w[k]), multiply(tau, v.at[k])));
    }
    overlap = team_sum(team, overlap);
    TEAM_FOR_INNER(i, 0, length) w[i] -= overlap / 2 * v.at[i];
    SYNC;
    for (int k = 0; k < length; k++) {
      const Value of_v = conjugate(w[k]), of_w = conjugate(v.at[k]);
      int done = 0;
      FOR_EACH_PACKET(done, length, true) {
        const Packet partly = packet_fma(LOAD_PACKET(&ELEM(rest, done, k)), -of_v, LOAD_PACKET(v.at + done));
        STORE_PACKET(&ELEM(rest, done, k), packet_fma(partly, -of_w, LOAD_PACKET(w + done)));
      }
      TEAM_FOR_INNER(i, done, length) {
        ELEM(rest, i, k) = minus_product(minus_product(ELEM(rest, i, k), v.at[i], of_v), w[i], of_w);
      }
    }
    SYNC;
    if (IS_LEADER) *v.at = off_diagonal;
  }
  SYNC;
}
#else
// The reflectors of the rows are those of the transpose's columns, so a = Q band G^T.
INLINE void reduce_to_band(Team team, MatrixRef a, int rows, int columns, MatrixRef taus, global Value *spare) {
  for (int j = 0; j + 1 < columns; j++) {
    const Value left = clear_column(team, submatrix(a, j, j), rows - j, columns - j);
    const MatrixRef v = transposed(submatrix(a, j, j + 1));
    const Value right = make_reflector(team, v, columns - j - 1);
    reflect_rows(submatrix(a, j + 1, j + 1), v, conjugate(right), true, rows - j - 1, columns - j - 1, spare);
    if (IS_LEADER) ELEM(taus, j, 0) = left, ELEM(taus, j, 1) = right;
  }
  const Value last = make_reflector(team, submatrix(a, columns - 1, columns - 1), rows - columns + 1);
  if (IS_LEADER) ELEM(taus, columns - 1, 0) = last;
}
#endif

#ifdef BUILD_to_band
KERNEL to_band(long count, long rows, long columns, BATCH(Value, a), BATCH(Value, taus), BATCH(Value, spare)) {
  FORM_TEAM(team);
  FOR_EACH_MATRIX(number, count) {
    reduce_to_band(team, COLUMNS(a), rows, columns, COLUMNS(taus), START(spare));
  }
}
#endif

// A large matrix is held as a - p q^T, and each reflector adds a column to p and q, in three launches:
// begin_reflection, the product q[:, used] = a^T w, and end_reflection.

#ifdef BUILD_begin_reflection
// Brings column j up to date from row `top`, and clears it below row `first`. The reflector is I - v w^T.
KERNEL begin_reflection(long count, long rows, long columns, BATCH(Value, a), BATCH(Value, p), BATCH(Value, q),
                        BATCH(Value, w), BATCH(Value, taus), long used, long j, long top, long first) {
  FORM_TEAM(team);
  FOR_EACH_MATRIX(number, count) {
    const MatrixRef p = COLUMNS(p), v = submatrix(MATRIX(a), 0, j), x = submatrix(p, 0, used);
    TEAM_FOR(i, top, rows) x.at[i] = ELEM(v, i, 0);
    apply_pending_update(x, p, COLUMNS(q), j, used, top, rows);
    SYNC;
    const Value tau = make_reflector(team, submatrix(x, first, 0), rows - first);
    TEAM_FOR(i, top, rows) {
      ELEM(v, i, 0) = x.at[i];
      if (i == first) x.at[i] = from_real(1);
      START(w)[i] = conjugate(multiply(tau, x.at[i]));
    }
    if (IS_LEADER) START(taus)[j] = tau;
  }
}
#endif

#ifdef BUILD_end_reflection
// A Hermitian matrix is reflected from both sides at once, which adds a second column.
KERNEL end_reflection(long count, long rows, long width, BATCH(Value, p), BATCH(Value, q), BATCH(Value, w),
                      BATCH(Value, overlaps), long columns, long used, long j, long first) {
  FORM_TEAM(team);
  FOR_EACH_MATRIX(number, count) {
    const MatrixRef p = COLUMNS(p), q = COLUMNS(q), w = COLUMNS(w), y = submatrix(q, 0, used);
    TEAM_FOR(k, 0, used) {
      Value acc = 0;
      INNER_FOR(i, first, rows) acc += multiply(ELEM(p, i, k), w.at[i]);
      START(overlaps)[k] = acc;
    }
    SYNC;
    apply_pending_update(y, q, transposed(COLUMNS(overlaps)), 0, used, j + 1, columns);
#if HERMITIAN
    Real overlap = 0;
    TEAM_FOR_INNER(i, first, rows) overlap += real_part(multiply(y.at[i], conjugate(w.at[i])));
    overlap = team_sum(team, overlap);
    TEAM_FOR_INNER(i, first, rows) {
      ELEM(q, i, used + 1) = conjugate(ELEM(p, i, used));
      y.at[i] -= overlap / 2 * ELEM(q, i, used + 1);
      ELEM(p, i, used + 1) = conjugate(y.at[i]);
    }
#endif
  }
}
#endif
