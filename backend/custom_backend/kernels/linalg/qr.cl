// QR factorisation by reflectors, and products with its Q.
#include "linalg/reflectors.cl"

#ifdef BUILD_qr
// Of a small matrix or a panel. It then writes the first rows of R and columns of Q, if any are wanted.
KERNEL qr(long count, long rows, long columns, BATCH(Value, a), BATCH(Value, source), BATCH(Value, taus),
          BATCH(Value, q), long q_columns, BATCH(Value, r), long r_rows) {
  FORM_TEAM(team);
  FOR_EACH_MATRIX(number, count) {
    const MatrixRef a = COLUMNS(a);
    const int rank = min(rows, columns);
    load(a, MATRIX(source), rows, columns);
    for (int j = 0; j < rank; j++) {
      const Value tau = clear_column(team, submatrix(a, j, j), rows - j, columns - j);
      if (IS_LEADER) START(taus)[j] = tau;
    }
    SYNC;
    TEAM_FOR(j, 0, columns) {
      for (int i = 0; i < r_rows; i++) ELEM(COLUMNS(r), i, j) = i <= j ? ELEM(a, i, j) : (Value)0;
    }
    TEAM_FOR(j, 0, q_columns) {
      const MatrixRef x = submatrix(COLUMNS(q), 0, j);
      set_unit(x, j, rows);
      reflect_by_all(x, a, START(taus), min(j + 1, rank), rows, false);
    }
  }
}
#endif

#ifdef BUILD_reflect
KERNEL reflect(long count, long rows, long columns, BATCH(Value, x), BATCH(Value, packed), BATCH(Value, taus),
               long reflectors, long adjoint) {
  FOR_EACH_TASK(task, count * columns) {
    const long number = task / columns;
    reflect_by_all(submatrix(MATRIX(x), 0, task % columns), MATRIX(packed), START(taus), reflectors, rows, adjoint);
  }
}
#endif

#ifdef BUILD_unpack_reflectors
#define PIECE (CPU_SCHEDULE ? 1024 : 1)

// Each reflector becomes I - v w^T.
KERNEL unpack_reflectors(long count, long rows, long columns, BATCH(Value, v), BATCH(Value, w), BATCH(Value, packed),
                         BATCH(Value, taus), long adjoint) {
  const long pieces = (rows + PIECE - 1) / PIECE;
  FOR_EACH_TASK(task, count * columns * pieces) {
    const long number = task / (columns * pieces), j = task / pieces % columns, first = task % pieces * PIECE;
    const MatrixRef v = COLUMNS(v), w = COLUMNS(w), packed = MATRIX(packed);
    const Value tau = adjoint ? conjugate(START(taus)[j]) : START(taus)[j];
    const int end = min(first + PIECE, rows), stored = min(max(first, j + 1), (long)end);
    for (int i = first; i < stored; i++) ELEM(v, i, j) = from_real(i == j);
    for (int i = stored; i < end; i++) ELEM(v, i, j) = ELEM(packed, i, j);
    INNER_FOR(i, first, end) ELEM(w, i, j) = multiply(tau, conjugate(ELEM(v, i, j)));
  }
}
#endif
