// Brings a matrix to a size near 1, so that the iterations on it neither overflow nor underflow.
#include "linalg/team.cl"

// What an iteration's `info` says, if it is not 0.
#define HAS_INFINITY (-1)
#define HAS_NAN 1
#define NOT_CONVERGED 2

// What one member has seen of a matrix.
typedef struct {
  Real size, nans;
} Extent;

// Of the columns from `first` to `end`. A HERMITIAN matrix is made from the lower triangle of `source`.
INLINE Extent load_measured(MatrixRef a, MatrixRef source, int rows, int first, int end) {
  Real size = 0, nans = 0;
  for (int j = first; j < end; j++) TEAM_FOR(i, 0, rows) {
#if HERMITIAN
    const Value stored = i < j ? conjugate(ELEM(source, j, i)) : ELEM(source, i, j);
    ELEM(a, i, j) = i == j ? from_real(real_part(stored)) : stored;
#else
    ELEM(a, i, j) = ELEM(source, i, j);
#endif
  }
  for (int j = first; j < end; j++) TEAM_FOR_INNER(i, 0, rows) {
    const Real own = abs1(ELEM(a, i, j) / 2);  // halved, or a complex one might overflow
    size = larger(size, own);
    nans += own != own;
  }
  return (Extent){size, nans};
}

// Returns the factor. It is NaN for a NaN and 0 for an infinity, and `a` is then zero, which ends any
// iteration at once.
INLINE Real rescale(Team team, MatrixRef a, Extent own, int rows, int first, int end) {
  const Real size = team_maximum(team, own.size);
  const Real scale = team_sum(team, own.nans) > 0 ? NAN : isinf(size) ? 0 : unit_scale(size);
  for (int j = first; j < end; j++) TEAM_FOR_INNER(i, 0, rows) {
    ELEM(a, i, j) = scale > 0 ? ELEM(a, i, j) * scale : (Value)0;
  }
  SYNC;
  return scale;
}

INLINE Real load_scaled(Team team, MatrixRef a, MatrixRef source, int rows, int columns) {
  return rescale(team, a, load_measured(a, source, rows, 0, columns), rows, 0, columns);
}

INLINE int info_code(Real scale, bool has_converged) {
  return scale != scale ? HAS_NAN : scale == 0 ? HAS_INFINITY : has_converged ? 0 : NOT_CONVERGED;
}

#ifdef BUILD_scale
KERNEL scale(long count, long rows, long columns, BATCH(Value, a), BATCH(Value, source), BATCH(Real, scales)) {
  FORM_TEAM(team);
  FOR_EACH_MATRIX(number, count) {
    const Real factor = load_scaled(team, COLUMNS(a), MATRIX(source), rows, columns);
    if (IS_LEADER) *START(scales) = factor;
  }
}
#endif

#ifdef BUILD_scale_in_parts
// A team for each part of a matrix's columns. One launch `measures` the parts, and the next scales them.
KERNEL scale_in_parts(long count, long rows, long columns, BATCH(Value, a), BATCH(Value, source), BATCH(Real, scales),
                      BATCH(Real, extents), long parts, long measures) {
  FORM_TEAM(team);
  FOR_EACH_MATRIX(task, count * parts) {
    const long number = task / parts, part = task % parts;
    const int first = part * columns / parts, end = (part + 1) * columns / parts;
    global Extent *extents = (global Extent *)START(extents);
    Extent own = load_measured(COLUMNS(a), MATRIX(source), rows, first, measures ? end : first);
    if (measures) {
      own.size = team_maximum(team, own.size);
      own.nans = team_sum(team, own.nans);
      if (IS_LEADER) extents[part] = own;
    } else {
      TEAM_FOR(other, 0, parts) own = (Extent){larger(own.size, extents[other].size), own.nans + extents[other].nans};
      const Real factor = rescale(team, COLUMNS(a), own, rows, first, end);
      if (IS_LEADER && part == 0) *START(scales) = factor;
    }
  }
}
#endif
