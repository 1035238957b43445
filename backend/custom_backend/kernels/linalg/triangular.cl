// Solves small triangular systems by substitution, in place. Only the triangle of `a` is read.
#include "linalg/team.cl"

// An upper system is a lower one whose equations and unknowns are numbered from the end.
INLINE void make_lower(Grid *a, Grid *x, int order, bool upper) {
  if (!upper) return;
  *a = (Grid){&CELL(*a, order - 1, order - 1), -a->row, -a->column};
  *x = (Grid){&CELL(*x, order - 1, 0), -x->row, x->column};
}

INLINE void substitute_column(Grid a, Grid x, int order, bool upper, bool unit_diagonal) {
  make_lower(&a, &x, order, upper);
  for (int i = 0; i < order; i++) {
    Value known = 0;  // summed apart, since these terms are often small beside the right side
    for (int j = 0; j < i; j++) known = plus_product(known, CELL(a, i, j), CELL(x, j, 0));
    const Value rest = CELL(x, i, 0) - known;
    CELL(x, i, 0) = unit_diagonal ? rest : divide(rest, CELL(a, i, i));
  }
}

#ifdef BUILD_substitute
KERNEL substitute(long count, long order, long columns, BATCH(Value, x), BATCH(Value, a), long upper,
                  long unit_diagonal) {
  FOR_EACH_TASK(task, count * columns) {
    const long number = task / columns;
    substitute_column(GRID(a), from_cell(GRID(x), 0, task % columns), order, upper, unit_diagonal);
  }
}
#endif

#ifdef BUILD_substitute_many
#define PIECE (VECTORS * NUMBERS)

// On the cpu schedule: a piece of the columns at a time, one in each lane.
KERNEL substitute_many(long count, long order, long columns, BATCH(Value, x), BATCH(Value, a), long upper,
                       long unit_diagonal) {
  const long pieces = (columns + PIECE - 1) / PIECE;
  union {
    Numbers vectors[LARGEST_ORDER][VECTORS];
    Value cells[LARGEST_ORDER][PIECE];
  } tile;
  FOR_EACH_TASK(task, count * pieces) {
    const long number = task / pieces, first = task % pieces * PIECE;
    const int width = min(columns - first, (long)PIECE);
    Grid a = GRID(a), x = from_cell(GRID(x), 0, first);
    make_lower(&a, &x, order, upper);
    for (int i = 0; i < order && width < PIECE; i++) UNROLL for (int v = 0; v < VECTORS; v++) tile.vectors[i][v] = 0;
    if (x.column == 1) for (int i = 0; i < order; i++) ALONG(c, 0, width) tile.cells[i][c] = x.at[i * x.row + c];
    else for (int c = 0; c < width; c++) for (int i = 0; i < order; i++) tile.cells[i][c] = CELL(x, i, c);

    for (int i = 0; i < order; i++) {
      Numbers rest[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) rest[v] = 0;
      for (int j = 0; j < i; j++) {
        const Value factor = -CELL(a, i, j);
        UNROLL for (int v = 0; v < VECTORS; v++) rest[v] = plus_multiples(rest[v], factor, tile.vectors[j][v]);
      }
      UNROLL for (int v = 0; v < VECTORS; v++) rest[v] += tile.vectors[i][v];
#if T_IS_COMPLEX
      UNROLL for (int v = 0; v < VECTORS; v++) tile.vectors[i][v] = rest[v];
      const Value divisor = unit_diagonal ? from_real(1) : CELL(a, i, i);
      for (int c = 0; c < width && !unit_diagonal; c++) tile.cells[i][c] = divide(tile.cells[i][c], divisor);
#else
      UNROLL for (int v = 0; v < VECTORS; v++) tile.vectors[i][v] = unit_diagonal ? rest[v] : rest[v] / CELL(a, i, i);
#endif
    }

    if (x.column == 1) for (int i = 0; i < order; i++) ALONG(c, 0, width) x.at[i * x.row + c] = tile.cells[i][c];
    else for (int c = 0; c < width; c++) for (int i = 0; i < order; i++) CELL(x, i, c) = tile.cells[i][c];
  }
}
#endif
