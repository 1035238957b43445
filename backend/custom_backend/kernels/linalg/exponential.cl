// The exponential of a tiny matrix: Taylor's series on a / 2^s, which is then squared s times.
#include "linalg/team.cl"

// out = a b / divisor + diagonal I
INLINE void multiply_into(MatrixRef out, MatrixRef a, MatrixRef b, Real divisor, Real diagonal, int order) {
  for (int j = 0; j < order; j++) for (int i = 0; i < order; i++) {
    Value acc = 0;
    for (int k = 0; k < order; k++) acc = plus_product(acc, ELEM(a, i, k), ELEM(b, k, j));
    ELEM(out, i, j) = acc / divisor + from_real(i == j ? diagonal : 0);
  }
}

KERNEL exponential(long count, long order, long columns, BATCH(Value, out), BATCH(Value, a), BATCH(Value, spare),
                   long degree) {
  FOR_EACH_TASK(number, count) {
    const MatrixRef a = MATRIX(a), out = MATRIX(out);
    Real norm = 0, poison = 0;
    for (int j = 0; j < order; j++) {
      Real sum = 0;
      for (int i = 0; i < order; i++) sum += modulus(ELEM(a, i, j));
      norm = larger(norm, sum), poison += sum * 0;
    }
    const int squarings = norm >= 2 && poison == 0 ? ilogb(norm) : 0;
    const Real scale = ldexp((Real)1, -squarings / 2), rest = ldexp((Real)1, -squarings - -squarings / 2);
    const MatrixRef scaled = COLUMNS(spare);
    MatrixRef now = submatrix(scaled, 0, order), next = out;
    for (int j = 0; j < order; j++) for (int i = 0; i < order; i++) {
      ELEM(scaled, i, j) = ELEM(a, i, j) * scale * rest + poison;
      ELEM(now, i, j) = from_real(i == j);
    }
    for (int term = degree; term > -squarings; term--) {
      multiply_into(next, term > 0 ? scaled : now, now, max(term, 1), term > 0, order);
      const MatrixRef done = next;
      next = now, now = done;
    }
    load(out, now, order, order);
  }
}
