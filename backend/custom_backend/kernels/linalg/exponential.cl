// The exponential of a tiny matrix: Taylor's series on a / 2^s, which is then squared s times.
#include "linalg/team.cl"

// out = a b / divisor + diagonal I
INLINE void multiply_into(Grid out, Grid a, Grid b, Real divisor, Real diagonal, int order) {
  for (int j = 0; j < order; j++) for (int i = 0; i < order; i++) {
    Value total = 0;
    for (int k = 0; k < order; k++) total = plus_product(total, CELL(a, i, k), CELL(b, k, j));
    CELL(out, i, j) = total / divisor + from_real(i == j ? diagonal : 0);
  }
}

KERNEL exponential(long count, long order, long columns, BATCH(Value, out), BATCH(Value, a), BATCH(Value, spare),
                   long degree) {
  FOR_EACH_TASK(number, count) {
    const Grid a = GRID(a), out = GRID(out);
    Real norm = 0, poison = 0;
    for (int j = 0; j < order; j++) {
      Real sum = 0;
      for (int i = 0; i < order; i++) sum += modulus(CELL(a, i, j));
      norm = larger(norm, sum), poison += sum * 0;
    }
    const int squarings = norm >= 2 && poison == 0 ? ilogb(norm) : 0;
    const Real scale = ldexp((Real)1, -squarings / 2), rest = ldexp((Real)1, -squarings - -squarings / 2);
    const Grid scaled = COLUMNS(spare);
    Grid now = from_cell(scaled, 0, order), next = out;
    for (int j = 0; j < order; j++) for (int i = 0; i < order; i++) {
      CELL(scaled, i, j) = CELL(a, i, j) * scale * rest + poison;
      CELL(now, i, j) = from_real(i == j);
    }
    for (int term = degree; term > -squarings; term--) {
      multiply_into(next, term > 0 ? scaled : now, now, max(term, 1), term > 0, order);
      const Grid done = next;
      next = now, now = done;
    }
    load(out, now, order, order);
  }
}
