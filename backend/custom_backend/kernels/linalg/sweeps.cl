// Diagonalises a real band by implicit QR sweeps: a symmetric tridiagonal one if HERMITIAN, or else an upper
// bidiagonal one. d is its diagonal, e is beside that, and its size is near 1. Before including this,
// define the PRECISION that is wanted, and `Vectors`, which receives the rotations through
//
//   void begin_sweep(Vectors *, int start, int direction, int steps)
//   void apply_rotation(Vectors *, int side, int k, Rotation)     on the columns start + k direction, and the next
//
// Side 0 is the eigenvectors or the left singular vectors, and side 1 the right ones.
#include "linalg/rotation.cl"

// Rows after `end` are finished. The rest is the block that was swept last.
typedef struct {
  int end, low, high, direction;
} Progress;

INLINE Progress no_progress(int order) { return (Progress){order - 1, order, -1, 1}; }

// A sweep sees its block from the end where it starts.
#define D(k) d[(k) * direction]
#define E(k) e[(k) * direction]

#if HERMITIAN
INLINE bool deflates(Real off, Real before, Real after) {
  return off * off <= PRECISION * PRECISION / 4 * fabs(before * after) + SMALLEST;
}

INLINE void sweep(Vectors *vectors, global Real *d, global Real *e, int direction, int steps) {
  const Real corner = E(steps - 1), gap = (D(steps - 1) - D(steps)) / 2, reach = rotation_of(gap, corner).length;
  const Real shift = D(steps) - corner * (corner / (gap < 0 ? gap - reach : gap + reach));  // Wilkinson's
  Real lead = D(0) - shift, moved = 0;
  Rotation by = {1, 1, 0};
  for (int k = 0; k < steps; k++) {
    const Real off = by.cosine * E(k);
    by = rotation_of(lead, by.sine * E(k));
    if (k) E(k - 1) = by.length;
    const Real diagonal = D(k) - moved, mixed = fma(D(k + 1) - diagonal, by.sine, 2 * by.cosine * off);
    moved = by.sine * mixed;
    D(k) = diagonal + moved;
    lead = fma(by.cosine, mixed, -off);
    apply_rotation(vectors, 0, k, by);
  }
  D(steps) -= moved;
  E(steps - 1) = lead;
}
#else
INLINE bool deflates(Real off, Real before, Real after) {
  return fabs(off) <= PRECISION * (fabs(before) + fabs(after)) + NEGLIGIBLE;
}

// Upwards, a sweep works on the transpose.
INLINE void apply_rotations(Vectors *vectors, int direction, int k, Rotation of_rows, Rotation of_columns) {
  apply_rotation(vectors, direction < 0, k, of_rows);
  apply_rotation(vectors, direction > 0, k, of_columns);
}

// Demmel and Kahan's. It subtracts nothing, so small values stay accurate, and it moves a zero to the end.
INLINE void sweep_unshifted(Vectors *vectors, global Real *d, global Real *e, int direction, int steps) {
  Rotation right = {1, 0, 0}, left = {1, 0, 0};
  for (int k = 0; k < steps; k++) {
    right = rotation_of(D(k) * right.cosine, E(k));
    if (k) E(k - 1) = left.sine * right.length;
    left = rotation_of(left.cosine * right.length, D(k + 1) * right.sine);
    D(k) = left.length;
    apply_rotations(vectors, direction, k, left, right);
  }
  const Real last = D(steps) * right.cosine;
  D(steps) = last * left.cosine;
  E(steps - 1) = last * left.sine;
}

INLINE void sweep(Vectors *vectors, global Real *d, global Real *e, int direction, int steps) {
  Real least = fabs(D(steps)), most = least;
  for (int k = 0; k < steps; k++) {
    least = min(least, fabs(D(k)));
    most = larger(most, larger(fabs(D(k)), fabs(E(k))));
  }
  if (least <= PRECISION * most) {
    sweep_unshifted(vectors, d, e, direction, steps);
    return;
  }
  // The shift is the smaller singular value of the last two rows.
  const Real f = fabs(D(steps - 1)), g = E(steps - 1), h = fabs(D(steps));
  const Real shift = f * (2 * h / (rotation_of(f + h, g).length + rotation_of(f - h, g).length));
  Real diagonal = D(0), off = E(0), lead = (diagonal - shift) * (1 + shift / diagonal), bulge = off;
  for (int k = 0; k < steps; k++) {
    const Rotation right = rotation_of(lead, bulge);
    if (k) E(k - 1) = right.length;
    const Real above = fma(right.cosine, off, -right.sine * diagonal), below = right.cosine * D(k + 1);
    const Rotation left = rotation_of(fma(right.cosine, diagonal, right.sine * off), right.sine * D(k + 1));
    const Real next = k + 1 < steps ? E(k + 1) : 0;
    D(k) = left.length;
    lead = fma(left.cosine, above, left.sine * below);
    diagonal = fma(left.cosine, below, -left.sine * above);
    bulge = left.sine * next;
    off = left.cosine * next;
    apply_rotations(vectors, direction, k, left, right);
  }
  D(steps) = diagonal;
  E(steps - 1) = lead;
}
#endif

// Stops when all is finished, or before a sweep for which there is no `room`: one for each step, and one more.
INLINE void iterate(Vectors *vectors, Progress *at, global Real *d, global Real *e, long budget) {
  while (at->end > 0) {
    const int high = at->end;
    int low = high;
    while (low > 0 && !deflates(e[low - 1], d[low - 1], d[low])) low--;
    if (low) e[low - 1] = 0;
    if (low == high) {
      at->end--;
      continue;
    }
    budget -= high - low + 1;
    if (budget < 0) return;
    // A graded block keeps its small values only if it is swept from its large end.
    if (low > at->high || high < at->low) at->direction = fabs(d[low]) >= fabs(d[high]) ? 1 : -1;
    at->low = low, at->high = high;
    const int start = at->direction > 0 ? low : high;
    begin_sweep(vectors, start, at->direction, high - low);
    sweep(vectors, d + start, e + start - (at->direction < 0), at->direction, high - low);
  }
}
