// The plane rotation that takes (x, y) to (length, 0).
#include "linalg/numbers.cl"

typedef struct {
  Real cosine, sine, length;
} Rotation;

// The squares must not overflow.
INLINE Rotation rotation_of(Real x, Real y) {
  const Real square = fma(x, x, y * y);
  if (square > NEGLIGIBLE) {
    const Real length = sqrt(square);
    return (Rotation){x / length, y / length, length};
  }
  const Real scale = unit_scale(larger(fabs(x), fabs(y)));
  x *= scale, y *= scale;
  const Real length = sqrt(fma(x, x, y * y));
  return length == 0 ? (Rotation){1, 0, 0} : (Rotation){x / length, y / length, length / scale};
}
