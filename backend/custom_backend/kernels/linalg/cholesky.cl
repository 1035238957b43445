// The Cholesky factor of a small matrix, or of a block on the diagonal that starts at row `first`.
#include "linalg/team.cl"

KERNEL cholesky(long count, long order, long columns, BATCH(Value, a), BATCH(Value, source), BATCH(int, info),
                long first) {
  FOR_EACH_MATRIX(number, count) {
    const Grid a = COLUMNS(a), source = GRID(source);
    int failure = 0;
    for (int j = 0; j < order; j++) {
      SHARE(i, 0, j) CELL(a, i, j) = 0;
      SHARE(i, j, order) CELL(a, i, j) = CELL(source, i, j);
      for (int k = 0; k < j; k++) {
        add_multiple_together(from_cell(a, 0, j), -conjugate(CELL(a, j, k)), from_cell(a, 0, k), j, order);
      }
      SYNC;
      const Real square = real_part(CELL(a, j, j)), root = sqrt(square);
      if (!(square > 0) && !failure) failure = first + j + 1;
      SYNC;
      SHARE_ALONG(i, j + 1, order) CELL(a, i, j) /= root;
      if (IS_LEADER) CELL(a, j, j) = from_real(root);
      SYNC;
    }
    if (IS_LEADER && !(first && *START(info))) *START(info) = failure;
  }
}
