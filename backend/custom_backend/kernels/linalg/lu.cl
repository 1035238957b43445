// LU factorisation with row exchanges. Pivots count from 1, as LAPACK's do.
#include "linalg/triangular.cl"

// Makes the exchanges that pivots[begin:end] list, or undoes them. One out of range is passed over.
INLINE void apply_pivots(MatrixRef x, int rows, global const int *pivots, int begin, int end, bool undoes) {
  for (int step = begin; step < end; step++) {
    const int i = undoes ? begin + end - 1 - step : step, other = pivots[i];
    if (other >= 1 && other <= rows) swap(&ELEM(x, i, 0), &ELEM(x, other - 1, 0));
  }
}

#ifdef BUILD_lu
// Of a small matrix, or of a panel whose corner is on the diagonal at `first`. It then solves for the
// `sides` columns of b, or of the identity if it `inverts`.
KERNEL lu(long count, long rows, long columns, BATCH(Value, a), BATCH(Value, source), BATCH(int, pivots),
          BATCH(int, info), long first, long pivoting, BATCH(Value, x), BATCH(Value, b), long sides, long inverts) {
  FORM_TEAM(team);
  FOR_EACH_MATRIX(number, count) {
    const MatrixRef a = COLUMNS(a);
    global int *pivots = START(pivots) + first;
    int failure = 0;
    load(a, MATRIX(source), rows, columns);
    for (int j = 0; j < min(rows, columns); j++) {
      const int row = find_largest(team, &ELEM(a, 0, j), j, pivoting ? rows : j + 1).index;
      TEAM_FOR(k, 0, columns) swap(&ELEM(a, j, k), &ELEM(a, row, k));
      if (IS_LEADER) pivots[j] = first + row + 1;
      SYNC;
      const Value pivot = ELEM(a, j, j);
      if (is_zero(pivot) && !failure) failure = first + j + 1;
      TEAM_FOR_INNER(i, j + 1, is_zero(pivot) ? 0 : rows) ELEM(a, i, j) = divide(ELEM(a, i, j), pivot);
      for (int k = j + 1; k < columns; k++) {
        team_axpy(submatrix(a, 0, k), -ELEM(a, j, k), submatrix(a, 0, j), j + 1, rows);
      }
      SYNC;
    }
    if (IS_LEADER && !(first && *START(info))) *START(info) = failure;

    TEAM_FOR(side, 0, sides) {
      const MatrixRef x = submatrix(MATRIX(x), 0, side);
      for (int i = 0; i < rows; i++) ELEM(x, i, 0) = inverts ? from_real(i == side) : ELEM(MATRIX(b), i, side);
      apply_pivots(x, rows, pivots, 0, rows, false);
      substitute_column(a, x, rows, false, true);
      substitute_column(a, x, rows, true, false);
    }
  }
}
#endif

#ifdef BUILD_swap_rows
KERNEL swap_rows(long count, long rows, long columns, BATCH(Value, x), BATCH(int, pivots), long begin, long end,
                     long undoes) {
  FOR_EACH_TASK(task, count * columns) {
    const long number = task / columns;
    apply_pivots(submatrix(MATRIX(x), 0, task % columns), rows, START(pivots), begin, end, undoes);
  }
}
#endif

#ifdef BUILD_determinant
// `product` is the determinant, or only its sign if the `logarithm` of its size is wanted.
KERNEL determinant(long count, long order, long columns, BATCH(Value, a), BATCH(int, pivots), BATCH(Value, product),
                   BATCH(Real, logarithm), long takes_logarithm) {
  FOR_EACH_TASK(number, count) {
    Value product = from_real(1);
    Real sum = 0, compensation = 0;
    for (int i = 0; i < order; i++) {
      Value factor = ELEM(MATRIX(a), i, i);
      if (takes_logarithm) {
        const Real size = modulus(factor), term = log(size) - compensation, next = sum + term;
        compensation = isfinite(next) ? (next - sum) - term : 0;
        sum = next;
#if T_IS_COMPLEX
        factor = size == 0 ? factor : factor / size;
#else
        factor = (factor > 0) - (factor < 0);
#endif
      }
      product = multiply(product, START(pivots)[i] == i + 1 ? factor : -factor);
    }
    *START(product) = product;
    if (takes_logarithm) *START(logarithm) = sum;
  }
}
#endif
