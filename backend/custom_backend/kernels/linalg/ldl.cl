// Bunch and Kaufman's factorisation of a symmetric or Hermitian matrix, in LAPACK's format:
// D has blocks of order 1 or 2, and both pivots of a block of 2 are negative.
#include "linalg/team.cl"

#define GROWTH_BOUND ((Real)0.6403882032022076f)  // (1 + sqrt(17)) / 8

INLINE Value mirrored(Value x, bool hermitian) { return hermitian ? conjugate(x) : x; }
INLINE Value on_diagonal(Value x, bool hermitian) { return hermitian ? from_real(real_part(x)) : x; }

// Solves [first, mirrored(off); off, second] x = (u, v), scaled so that no product overflows.
INLINE void solve_block(Value first, Value off, Value second, bool hermitian, Value *u, Value *v) {
  const Value above = mirrored(off, hermitian), a = divide(first, above), d = divide(second, off);
  const Value x = divide(*u, above), y = divide(*v, off), determinant = multiply(a, d) - from_real(1);
  *u = divide(multiply(d, x) - y, determinant);
  *v = divide(multiply(a, y) - x, determinant);
}

#ifdef BUILD_ldl
// Rows from `top` of column j of a - p q^T, whose lower triangle is stored.
INLINE void current_column(Grid x, Grid a, Grid p, Grid q, int used, int j, int top, int order, bool hermitian) {
  SHARE(i, top, order) CELL(x, i, 0) = i < j ? mirrored(CELL(a, j, i), hermitian) : CELL(a, i, j);
  catch_up(x, p, q, j, used, top, order);
  SYNC;
  if (IS_LEADER) CELL(x, j, 0) = on_diagonal(CELL(x, j, 0), hermitian);
  SYNC;
}

// Moves row and column `from` of the lower triangle to the place `to`, whose own have been taken out.
INLINE void move_line(Grid a, int from, int to, int order, bool hermitian) {
  SHARE(i, from, from == to ? 0 : order) {
    if (i == from) CELL(a, to, to) = CELL(a, from, from);
    else if (i < to) CELL(a, to, i) = mirrored(CELL(a, i, from), hermitian);
    else if (i > to) CELL(a, i, to) = CELL(a, i, from);
  }
}

// Factorises the columns from next[0] to `end`, or one further to finish a block. What remains of
// `a` still lacks the update p q^T, both of which are zero at first. `pair` holds two columns.
KERNEL ldl(long count, long order, long columns, BATCH(Value, a), BATCH(int, pivots), BATCH(int, info),
           BATCH(int, next), BATCH(Value, p), BATCH(Value, q), BATCH(Value, pair), long is_first, long end,
           long hermitian) {
  FORM_TEAM(team);
  FOR_EACH_MATRIX(number, count) {
    const Grid a = COLUMNS(a), p = COLUMNS(p), q = COLUMNS(q), x = COLUMNS(pair), y = from_cell(x, 0, 1);
    int j = is_first ? 0 : *START(next), failure = is_first ? 0 : *START(info), used = 0;
    while (j < end) {
      current_column(x, a, p, q, used, j, j, order, hermitian);
      const Largest below = find_largest(team, x.at, j + 1, order);
      const int rival = min(below.index, (int)order - 1);
      current_column(y, a, p, q, used, rival, j, order, hermitian);
      Real beside = 0;
      SHARE(i, j, order) beside = larger(beside, i == rival ? 0 : magnitude(y.at[i]));
      beside = team_maximum(team, beside);

      const Real own = magnitude(x.at[j]);
      const bool is_singular = own != own || (own == 0 && below.size == 0);
      const bool stays = is_singular || below.size == 0 || own >= GROWTH_BOUND * below.size * fmin(below.size / beside, 1);
      const bool is_pair = !stays && !(magnitude(y.at[rival]) >= GROWTH_BOUND * beside);
      const int last = j + is_pair, other = stays ? last : rival;
      const Grid chosen = stays || is_pair ? x : y;
      if (is_singular && !failure) failure = j + 1;
      SYNC;
      move_line(a, last, other, order, hermitian);
      SHARE(k, 0, used) {
        exchange(&CELL(p, last, k), &CELL(p, other, k));
        exchange(&CELL(q, last, k), &CELL(q, other, k));
      }
      SHARE(k, 0, 2) exchange(&CELL(x, last, k), &CELL(x, other, k));
      if (IS_LEADER) START(pivots)[j] = START(pivots)[last] = is_pair ? -other - 1 : other + 1;
      SYNC;

      SHARE(i, 0, order) {
        Value u = i < j ? (Value)0 : chosen.at[i], v = i < last ? (Value)0 : y.at[i];
        if (i > last) {
          CELL(q, i, used) = mirrored(u, hermitian);
          if (is_pair) {
            CELL(q, i, used + 1) = mirrored(v, hermitian);
            solve_block(x.at[j], mirrored(x.at[last], hermitian), y.at[last], hermitian, &u, &v);
            CELL(p, i, used + 1) = v;
          } else if (!is_singular) {
            u = divide(u, chosen.at[j]);
          }
          CELL(p, i, used) = u;
        }
        CELL(a, i, j) = u;
        if (is_pair) CELL(a, i, last) = v;
      }
      SYNC;
      used += 1 + is_pair;
      j = last + 1;
    }
    SYNC;
    // A block that reaches over the end has finished the next column, which the update must leave alone.
    SHARE(k, 0, j > end ? used : 0) CELL(q, end, k) = 0;
    if (IS_LEADER) *START(next) = j, *START(info) = failure;
  }
}
#endif

// The last column of the block that starts at j.
INLINE int last_of_block(global const int *pivots, int j, int order) { return j + (pivots[j] < 0 && j + 1 < order); }

#ifdef BUILD_ldl_unpack
// The row that a pivot names. One out of range changes nothing.
INLINE int named_row(int pivot, int own, int order) {
  const int row = pivot < 0 ? ~pivot : pivot - 1;
  return pivot && row < order ? row : own;
}

// Gives L all the exchanges that came after its columns, which makes it triangular, and lists them as LU's are.
KERNEL ldl_unpack(long count, long order, long columns, BATCH(Value, lower), BATCH(int, exchanges), BATCH(Value, a),
                  BATCH(int, pivots)) {
  FOR_EACH_TASK(task, count * order) {
    const long number = task / order, j = task % order;
    global Value *column = &CELL(COLUMNS(lower), 0, j);
    global const int *pivots = START(pivots);
    for (int first = 0, last; first < order; first = last + 1) {
      last = last_of_block(pivots, first, order);
      const int other = named_row(pivots[first], last, order);
      if (first > j) {
        exchange(column + last, column + other);
      } else if (last >= j) {
        for (int i = 0; i < order; i++) column[i] = i > last ? CELL(GRID(a), i, j) : (Value)0;
        START(exchanges)[j] = 1 + (j == last ? other : j);
      }
    }
  }
}
#endif

#ifdef BUILD_solve_blocks
// x = D^-1 x
KERNEL solve_blocks(long count, long order, long columns, BATCH(Value, x), BATCH(Value, a), BATCH(int, pivots),
                    long hermitian) {
  FOR_EACH_TASK(task, count * columns) {
    const long number = task / columns;
    const Grid a = GRID(a);
    global Value *x = &CELL(COLUMNS(x), 0, task % columns);
    for (int j = 0, last; j < order; j = last + 1) {
      last = last_of_block(START(pivots), j, order);
      Value u = x[j], v = x[last];
      if (last > j) solve_block(CELL(a, j, j), CELL(a, last, j), CELL(a, last, last), hermitian, &u, &v);
      else u = v = divide(u, on_diagonal(CELL(a, j, j), hermitian));
      x[j] = u, x[last] = v;
    }
  }
}
#endif
