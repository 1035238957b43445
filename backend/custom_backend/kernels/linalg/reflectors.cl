// Householder reflectors I - tau v v^H, stored as LAPACK stores them: v[0] is 1, and is left out.
#include "linalg/team.cl"

// Finds the one whose adjoint takes x to a real multiple of the first axis. That multiple and v replace x.
INLINE Value make_reflector(Team team, Grid x, int length) {
  const Value first = *x.at;
  Real size = 0, sum = 0;
  SHARE_ALONG(i, 0, length) size = larger(size, magnitude(CELL(x, i, 0)));
  const Real scale = unit_scale(team_maximum(team, size));
  SHARE_ALONG(i, 1, length) sum += squared(CELL(x, i, 0) * scale);
  sum = team_sum(team, sum);
  const Value head = first * scale;
  const bool is_identity = sum == 0 && imaginary_part(head) == 0;
  const Real norm = sqrt(sum + squared(head)), image = signbit(real_part(head)) ? norm : -norm;
  const Value divisor = head - from_real(image);
  SHARE_ALONG(i, 1, is_identity ? 0 : length) CELL(x, i, 0) = divide(CELL(x, i, 0) * scale, divisor);
  if (IS_LEADER && !is_identity) *x.at = from_real(image / scale);
  SYNC;
  return is_identity ? (Value)0 : -divisor / image;
}

INLINE Value reflector_at(Grid v, int i) { return i ? CELL(v, i, 0) : from_real(1); }

INLINE void reflect_column(Grid x, Grid v, Value tau, int length) {
  if (is_zero(tau)) return;
  const Value along = multiply(tau, *x.at + inner_product(v, x, 1, length));
  *x.at -= along;
  add_multiple(x, -along, v, 1, length);
}

// x = Q x or Q^H x, where Q is the product of the reflectors below the diagonal of `packed`.
INLINE void reflect_by_all(Grid x, Grid packed, global const Value *taus, int count, int rows, bool adjoint) {
  for (int step = 0; step < count; step++) {
    const int j = adjoint ? step : count - 1 - step;
    reflect_column(from_cell(x, j, 0), from_cell(packed, j, j), adjoint ? conjugate(taus[j]) : taus[j], rows - j);
  }
}

// Clears the first column of `a` below its first row, and returns tau.
INLINE Value clear_column(Team team, Grid a, int rows, int columns) {
  const Value tau = make_reflector(team, a, rows);
  SHARE(k, 1, columns) reflect_column(from_cell(a, 0, k), a, conjugate(tau), rows);
  SYNC;
  return tau;
}

// a -= tau (a v) v^H, down the columns, with conj(v) for v if it `conjugates`. `spare` holds a column.
INLINE void reflect_rows(Grid a, Grid v, Value tau, bool conjugates, int rows, int columns, global Value *spare) {
  SHARE_ALONG(i, 0, rows) spare[i] = CELL(a, i, 0);
  for (int k = 1; k < columns; k++) {
    const Value factor = conjugates ? conjugate(CELL(v, k, 0)) : CELL(v, k, 0);
    add_multiple_together(column_of(spare), factor, from_cell(a, 0, k), 0, rows);
  }
  for (int k = 0; k < columns; k++) {
    const Value factor = multiply(tau, conjugates ? reflector_at(v, k) : conjugate(reflector_at(v, k)));
    add_multiple_together(from_cell(a, 0, k), -factor, column_of(spare), 0, rows);
  }
  SYNC;
}
