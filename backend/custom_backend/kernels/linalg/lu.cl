// LU factorisation with row exchanges. Pivots count from 1, as LAPACK's do.
#include "linalg/triangular.cl"

// Makes the exchanges that pivots[begin:end] list, or undoes them. One out of range is passed over.
INLINE void exchange_listed(Grid x, int rows, global const int *pivots, int begin, int end, bool undoes) {
  for (int step = begin; step < end; step++) {
    const int i = undoes ? begin + end - 1 - step : step, other = pivots[i];
    if (other >= 1 && other <= rows) exchange(&CELL(x, i, 0), &CELL(x, other - 1, 0));
  }
}

#ifdef BUILD_lu
// Of a small matrix, or of a panel whose corner is on the diagonal at `first`. It then solves for the
// `sides` columns of b, or of the identity if it `inverts`.
KERNEL lu(long count, long rows, long columns, BATCH(Value, a), BATCH(Value, source), BATCH(int, pivots),
          BATCH(int, info), long first, long exchanges, BATCH(Value, x), BATCH(Value, b), long sides, long inverts) {
  FORM_TEAM(team);
  FOR_EACH_MATRIX(number, count) {
    const Grid a = COLUMNS(a);
    global int *pivots = START(pivots) + first;
    int failure = 0;
    load(a, GRID(source), rows, columns);
    for (int j = 0; j < min(rows, columns); j++) {
      const int row = find_largest(team, &CELL(a, 0, j), j, exchanges ? rows : j + 1).index;
      SHARE(k, 0, columns) exchange(&CELL(a, j, k), &CELL(a, row, k));
      if (IS_LEADER) pivots[j] = first + row + 1;
      SYNC;
      const Value pivot = CELL(a, j, j);
      if (is_zero(pivot) && !failure) failure = first + j + 1;
      SHARE_ALONG(i, j + 1, is_zero(pivot) ? 0 : rows) CELL(a, i, j) = divide(CELL(a, i, j), pivot);
      for (int k = j + 1; k < columns; k++) {
        add_multiple_together(from_cell(a, 0, k), -CELL(a, j, k), from_cell(a, 0, j), j + 1, rows);
      }
      SYNC;
    }
    if (IS_LEADER && !(first && *START(info))) *START(info) = failure;

    SHARE(side, 0, sides) {
      const Grid x = from_cell(GRID(x), 0, side);
      for (int i = 0; i < rows; i++) CELL(x, i, 0) = inverts ? from_real(i == side) : CELL(GRID(b), i, side);
      exchange_listed(x, rows, pivots, 0, rows, false);
      substitute_column(a, x, rows, false, true);
      substitute_column(a, x, rows, true, false);
    }
  }
}
#endif

#ifdef BUILD_exchange_rows
KERNEL exchange_rows(long count, long rows, long columns, BATCH(Value, x), BATCH(int, pivots), long begin, long end,
                     long undoes) {
  FOR_EACH_TASK(task, count * columns) {
    const long number = task / columns;
    exchange_listed(from_cell(GRID(x), 0, task % columns), rows, START(pivots), begin, end, undoes);
  }
}
#endif

#ifdef BUILD_determinant
// `product` is the determinant, or only its sign if the `logarithm` of its size is wanted.
KERNEL determinant(long count, long order, long columns, BATCH(Value, a), BATCH(int, pivots), BATCH(Value, product),
                   BATCH(Real, logarithm), long takes_logarithm) {
  FOR_EACH_TASK(number, count) {
    Value product = from_real(1);
    Real sum = 0, lost = 0;
    for (int i = 0; i < order; i++) {
      Value factor = CELL(GRID(a), i, i);
      if (takes_logarithm) {
        const Real size = modulus(factor), term = log(size) - lost, next = sum + term;
        lost = isfinite(next) ? (next - sum) - term : 0;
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
