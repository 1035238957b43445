// Brings a matrix to a size near 1, so that the iterations on it neither overflow nor underflow.
#include "linalg/team.cl"

// What an iteration's `info` says, if it is not 0.
#define HAS_INFINITY (-1)
#define HAS_NAN 1
#define NOT_CONVERGED 2

// Returns the factor. It is NaN for a NaN and 0 for an infinity, and `a` is then zero, which ends any
// iteration at once. A HERMITIAN matrix is made from the lower triangle of `source`.
INLINE Real load_scaled(Team team, Grid a, Grid source, int rows, int columns) {
  Real size = 0, nans = 0;
  for (int j = 0; j < columns; j++) SHARE(i, 0, rows) {
#if HERMITIAN
    const Value stored = i < j ? conjugate(CELL(source, j, i)) : CELL(source, i, j);
    CELL(a, i, j) = i == j ? from_real(real_part(stored)) : stored;
#else
    CELL(a, i, j) = CELL(source, i, j);
#endif
  }
  for (int j = 0; j < columns; j++) SHARE_ALONG(i, 0, rows) {
    const Real own = magnitude(CELL(a, i, j) / 2);  // halved, or a complex one might overflow
    size = larger(size, own);
    nans += own != own;
  }
  size = team_maximum(team, size);
  const Real scale = team_sum(team, nans) > 0 ? NAN : isinf(size) ? 0 : unit_scale(size);
  for (int j = 0; j < columns; j++) SHARE_ALONG(i, 0, rows) {
    CELL(a, i, j) = scale > 0 ? CELL(a, i, j) * scale : (Value)0;
  }
  SYNC;
  return scale;
}

INLINE int verdict(Real scale, bool has_converged) {
  return scale != scale ? HAS_NAN : scale == 0 ? HAS_INFINITY : has_converged ? 0 : NOT_CONVERGED;
}

#ifdef BUILD_scale
KERNEL scale(long count, long rows, long columns, BATCH(Value, a), BATCH(Value, source), BATCH(Real, scales)) {
  FORM_TEAM(team);
  FOR_EACH_MATRIX(number, count) {
    const Real factor = load_scaled(team, COLUMNS(a), GRID(source), rows, columns);
    if (IS_LEADER) *START(scales) = factor;
  }
}
#endif
