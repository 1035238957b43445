// Householder reflectors I - tau v v^H, stored as LAPACK stores them: v[0] is 1, and is left out.
#include "linalg/team.cl"

// Finds the one whose adjoint takes x to a real multiple of the first axis. That multiple and v replace x.
INLINE Value make_reflector(Team team, MatrixRef x, int length) {
  const Value first = *x.at;
  Real size = 0, sum = 0;
  TEAM_FOR_INNER(i, 0, length) size = larger(size, abs1(ELEM(x, i, 0)));
  const Real scale = unit_scale(team_maximum(team, size));
  TEAM_FOR_INNER(i, 1, length) sum += squared(ELEM(x, i, 0) * scale);
  sum = team_sum(team, sum);
  const Value head = first * scale;
  const bool is_identity = sum == 0 && imaginary_part(head) == 0;
  const Real norm = sqrt(sum + squared(head)), image = signbit(real_part(head)) ? norm : -norm;
  const Value divisor = head - from_real(image);
  TEAM_FOR_INNER(i, 1, is_identity ? 0 : length) ELEM(x, i, 0) = divide(ELEM(x, i, 0) * scale, divisor);
  if (IS_LEADER && !is_identity) *x.at = from_real(image / scale);
  SYNC;
  return is_identity ? (Value)0 : -divisor / image;
}

INLINE Value reflector_at(MatrixRef v, int i) { return i ? ELEM(v, i, 0) : from_real(1); }

INLINE void reflect_column(MatrixRef x, MatrixRef v, Value tau, int length) {
  if (is_zero(tau)) return;
  const Value along = multiply(tau, *x.at + dot_conj(v, x, 1, length));
  *x.at -= along;
  axpy(x, -along, v, 1, length);
}

// x = Q x or Q^H x, where Q is the product of the reflectors below the diagonal of `packed`.
INLINE void reflect_by_all(MatrixRef x, MatrixRef packed, global const Value *taus, int count, int rows, bool adjoint) {
  for (int step = 0; step < count; step++) {
    const int j = adjoint ? step : count - 1 - step;
    reflect_column(submatrix(x, j, 0), submatrix(packed, j, j), adjoint ? conjugate(taus[j]) : taus[j], rows - j);
  }
}

// Clears the first column of `a` below its first row, and returns tau.
INLINE Value clear_column(Team team, MatrixRef a, int rows, int columns) {
  const Value tau = make_reflector(team, a, rows);
  TEAM_FOR(k, 1, columns) reflect_column(submatrix(a, 0, k), a, conjugate(tau), rows);
  SYNC;
  return tau;
}

// a -= tau (a v) v^H, down the columns, with conj(v) for v if it `conjugates`. `spare` holds a column.
INLINE void reflect_rows(MatrixRef a, MatrixRef v, Value tau, bool conjugates, int rows, int columns, global Value *spare) {
  TEAM_FOR_INNER(i, 0, rows) spare[i] = ELEM(a, i, 0);
  for (int k = 1; k < columns; k++) {
    const Value factor = conjugates ? conjugate(ELEM(v, k, 0)) : ELEM(v, k, 0);
    team_axpy(column_of(spare), factor, submatrix(a, 0, k), 0, rows);
  }
  for (int k = 0; k < columns; k++) {
    const Value factor = multiply(tau, conjugates ? reflector_at(v, k) : conjugate(reflector_at(v, k)));
    team_axpy(submatrix(a, 0, k), -factor, column_of(spare), 0, rows);
  }
  SYNC;
}
