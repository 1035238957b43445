// Solves small triangular systems by substitution, in place. Only the triangle of `a` is read.
#include "linalg/team.cl"

// An upper system is a lower one whose equations and unknowns are numbered from the end.
INLINE void make_lower(MatrixRef *a, MatrixRef *x, int order, bool upper) {
  if (!upper) return;
  *a = (MatrixRef){&ELEM(*a, order - 1, order - 1), -a->row, -a->column};
  *x = (MatrixRef){&ELEM(*x, order - 1, 0), -x->row, x->column};
}

INLINE void substitute_column(MatrixRef a, MatrixRef x, int order, bool upper, bool unit_diagonal) {
  make_lower(&a, &x, order, upper);
  for (int i = 0; i < order; i++) {
    Value known = 0;  // summed apart, since these terms are often small beside the right side
    for (int j = 0; j < i; j++) known = plus_product(known, ELEM(a, i, j), ELEM(x, j, 0));
    const Value rest = ELEM(x, i, 0) - known;
    ELEM(x, i, 0) = unit_diagonal ? rest : divide(rest, ELEM(a, i, i));
  }
}

#ifdef BUILD_substitute
KERNEL substitute(long count, long order, long columns, BATCH(Value, x), BATCH(Value, a), long upper,
                  long unit_diagonal) {
  FOR_EACH_TASK(task, count * columns) {
    const long number = task / columns;
    substitute_column(MATRIX(a), submatrix(MATRIX(x), 0, task % columns), order, upper, unit_diagonal);
  }
}
#endif

#ifdef BUILD_substitute_many
#define PIECE (VECTORS * PACKET_SIZE)

// On the cpu schedule: a piece of the columns at a time, one in each lane.
KERNEL substitute_many(long count, long order, long columns, BATCH(Value, x), BATCH(Value, a), long upper,
                       long unit_diagonal) {
  const long pieces = (columns + PIECE - 1) / PIECE;
  union {
    Packet vectors[MAX_ORDER][VECTORS];
    Value cells[MAX_ORDER][PIECE];
  } tile;
  FOR_EACH_TASK(task, count * pieces) {
    const long number = task / pieces, first = task % pieces * PIECE;
    const int width = min(columns - first, (long)PIECE);
    MatrixRef a = MATRIX(a), x = submatrix(MATRIX(x), 0, first);
    make_lower(&a, &x, order, upper);
    for (int i = 0; i < order && width < PIECE; i++) UNROLL for (int v = 0; v < VECTORS; v++) tile.vectors[i][v] = 0;
    if (x.column == 1) for (int i = 0; i < order; i++) INNER_FOR(c, 0, width) tile.cells[i][c] = x.at[i * x.row + c];
    else for (int c = 0; c < width; c++) for (int i = 0; i < order; i++) tile.cells[i][c] = ELEM(x, i, c);

    for (int i = 0; i < order; i++) {
      Packet rest[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) rest[v] = 0;
      for (int j = 0; j < i; j++) {
        const Value factor = -ELEM(a, i, j);
        UNROLL for (int v = 0; v < VECTORS; v++) rest[v] = packet_fma(rest[v], factor, tile.vectors[j][v]);
      }
      UNROLL for (int v = 0; v < VECTORS; v++) rest[v] += tile.vectors[i][v];
#if T_IS_COMPLEX
      UNROLL for (int v = 0; v < VECTORS; v++) tile.vectors[i][v] = rest[v];
      const Value divisor = unit_diagonal ? from_real(1) : ELEM(a, i, i);
      for (int c = 0; c < width && !unit_diagonal; c++) tile.cells[i][c] = divide(tile.cells[i][c], divisor);
#else
      UNROLL for (int v = 0; v < VECTORS; v++) tile.vectors[i][v] = unit_diagonal ? rest[v] : rest[v] / ELEM(a, i, i);
#endif
    }

    if (x.column == 1) for (int i = 0; i < order; i++) INNER_FOR(c, 0, width) x.at[i * x.row + c] = tile.cells[i][c];
    else for (int c = 0; c < width; c++) for (int i = 0; i < order; i++) ELEM(x, i, c) = tile.cells[i][c];
  }
}
#endif
