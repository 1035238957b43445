// The Cholesky factor of a small matrix, or of a block on the diagonal that starts at row `first`.
#include "linalg/team.cl"

KERNEL cholesky(long count, long order, long columns, BATCH(Value, a), BATCH(Value, source), BATCH(int, info),
                long first) {
  FOR_EACH_MATRIX(number, count) {
    const MatrixRef a = COLUMNS(a), source = MATRIX(source);
    int failure = 0;
    for (int j = 0; j < order; j++) {
      TEAM_FOR(i, 0, j) ELEM(a, i, j) = 0;
      TEAM_FOR(i, j, order) ELEM(a, i, j) = ELEM(source, i, j);
      for (int k = 0; k < j; k++) {
        team_axpy(submatrix(a, 0, j), -conjugate(ELEM(a, j, k)), submatrix(a, 0, k), j, order);
      }
      SYNC;
      const Real square = real_part(ELEM(a, j, j)), root = sqrt(square);
      if (!(square > 0) && !failure) failure = first + j + 1;
      SYNC;
      TEAM_FOR_INNER(i, j + 1, order) ELEM(a, i, j) /= root;
      if (IS_LEADER) ELEM(a, j, j) = from_real(root);
      SYNC;
    }
    if (IS_LEADER && !(first && *START(info))) *START(info) = failure;
  }
}
