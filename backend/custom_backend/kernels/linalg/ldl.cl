// Bunch and Kaufman's factorisation of a symmetric or Hermitian matrix, in LAPACK's format:
// D has blocks of order 1 or 2, and both pivots of a block of 2 are negative.
#include "linalg/team.cl"

#define ALPHA ((Real)0.6403882032022076f)  // (1 + sqrt(17)) / 8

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
INLINE void current_column(MatrixRef x, MatrixRef a, MatrixRef p, MatrixRef q, int used, int j, int top, int order, bool hermitian) {
  TEAM_FOR(i, top, order) ELEM(x, i, 0) = i < j ? mirrored(ELEM(a, j, i), hermitian) : ELEM(a, i, j);
  apply_pending_update(x, p, q, j, used, top, order);
  SYNC;
  if (IS_LEADER) ELEM(x, j, 0) = on_diagonal(ELEM(x, j, 0), hermitian);
  SYNC;
}

// Moves row and column `from` of the lower triangle to the place `to`, whose own have been taken out.
INLINE void move_line(MatrixRef a, int from, int to, int order, bool hermitian) {
  TEAM_FOR(i, from, from == to ? 0 : order) {
    if (i == from) ELEM(a, to, to) = ELEM(a, from, from);
    else if (i < to) ELEM(a, to, i) = mirrored(ELEM(a, i, from), hermitian);
    else if (i > to) ELEM(a, i, to) = ELEM(a, i, from);
  }
}

// Factorises the columns from next[0] to `end`, or one further to finish a block. What remains of
// `a` still lacks the update p q^T, both of which are zero at first. `pair` holds two columns.
KERNEL ldl(long count, long order, long columns, BATCH(Value, a), BATCH(int, pivots), BATCH(int, info),
           BATCH(int, next), BATCH(Value, p), BATCH(Value, q), BATCH(Value, pair), long is_first, long end,
           long hermitian) {
  FORM_TEAM(team);
  FOR_EACH_MATRIX(number, count) {
    const MatrixRef a = COLUMNS(a), p = COLUMNS(p), q = COLUMNS(q), x = COLUMNS(pair), y = submatrix(x, 0, 1);
    int j = is_first ? 0 : *START(next), failure = is_first ? 0 : *START(info), used = 0;
    while (j < end) {
      current_column(x, a, p, q, used, j, j, order, hermitian);
      const Largest below = find_largest(team, x.at, j + 1, order);
      const int rival = min(below.index, (int)order - 1);
      current_column(y, a, p, q, used, rival, j, order, hermitian);
      Real beside = 0;
      TEAM_FOR(i, j, order) beside = larger(beside, i == rival ? 0 : abs1(y.at[i]));
      beside = team_maximum(team, beside);

      const Real own = abs1(x.at[j]);
      const bool is_singular = own != own || (own == 0 && below.size == 0);
      const bool stays = is_singular || below.size == 0 || own >= ALPHA * below.size * fmin(below.size / beside, 1);
      const bool is_pair = !stays && !(abs1(y.at[rival]) >= ALPHA * beside);
      const int last = j + is_pair, other = stays ? last : rival;
      const MatrixRef chosen = stays || is_pair ? x : y;
      if (is_singular && !failure) failure = j + 1;
      SYNC;
      move_line(a, last, other, order, hermitian);
      TEAM_FOR(k, 0, used) {
        swap(&ELEM(p, last, k), &ELEM(p, other, k));
        swap(&ELEM(q, last, k), &ELEM(q, other, k));
      }
      TEAM_FOR(k, 0, 2) swap(&ELEM(x, last, k), &ELEM(x, other, k));
      if (IS_LEADER) START(pivots)[j] = START(pivots)[last] = is_pair ? -other - 1 : other + 1;
      SYNC;

      TEAM_FOR(i, 0, order) {
        Value u = i < j ? (Value)0 : chosen.at[i], v = i < last ? (Value)0 : y.at[i];
        if (i > last) {
          ELEM(q, i, used) = mirrored(u, hermitian);
          if (is_pair) {
            ELEM(q, i, used + 1) = mirrored(v, hermitian);
            solve_block(x.at[j], mirrored(x.at[last], hermitian), y.at[last], hermitian, &u, &v);
            ELEM(p, i, used + 1) = v;
          } else if (!is_singular) {
            u = divide(u, chosen.at[j]);
          }
          ELEM(p, i, used) = u;
        }
        ELEM(a, i, j) = u;
        if (is_pair) ELEM(a, i, last) = v;
      }
      SYNC;
      used += 1 + is_pair;
      j = last + 1;
    }
    SYNC;
    // A block that reaches over the end has finished the next column, which the update must leave alone.
    TEAM_FOR(k, 0, j > end ? used : 0) ELEM(q, end, k) = 0;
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
KERNEL ldl_unpack(long count, long order, long columns, BATCH(Value, lower), BATCH(int, swaps), BATCH(Value, a),
                  BATCH(int, pivots)) {
  FOR_EACH_TASK(task, count * order) {
    const long number = task / order, j = task % order;
    global Value *column = &ELEM(COLUMNS(lower), 0, j);
    global const int *pivots = START(pivots);
    for (int first = 0, last; first < order; first = last + 1) {
      last = last_of_block(pivots, first, order);
      const int other = named_row(pivots[first], last, order);
      if (first > j) {
        swap(column + last, column + other);
      } else if (last >= j) {
        for (int i = 0; i < order; i++) column[i] = i > last ? ELEM(MATRIX(a), i, j) : (Value)0;
        START(swaps)[j] = 1 + (j == last ? other : j);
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
    const MatrixRef a = MATRIX(a);
    global Value *x = &ELEM(COLUMNS(x), 0, task % columns);
    for (int j = 0, last; j < order; j = last + 1) {
      last = last_of_block(START(pivots), j, order);
      Value u = x[j], v = x[last];
      if (last > j) solve_block(ELEM(a, j, j), ELEM(a, last, j), ELEM(a, last, last), hermitian, &u, &v);
      else u = v = divide(u, on_diagonal(ELEM(a, j, j), hermitian));
      x[j] = u, x[last] = v;
    }
  }
}
#endif
