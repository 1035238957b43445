// Eigenvalues and eigenvectors of any square matrix, through its Schur form. T is complex. Double shifts keep
// the unfinished part of a real matrix real, so its eigenvalues come out real or in exact conjugate pairs.
#include "linalg/reflectors.cl"
#include "linalg/scaling.cl"

#ifdef BUILD_balance
#define BALANCING_PASSES 8

// Whether row i has only zeros beside the diagonal, in the columns before `end`.
INLINE bool is_isolated(MatrixRef a, int i, int end) {
  // Its neighbours decide it at once for most rows of a triangle.
  if ((i > 0 && !is_zero(ELEM(a, i, i - 1))) || (i + 1 < end && !is_zero(ELEM(a, i, i + 1)))) return false;
  int j = 0;
  while (j < end && (j == i || is_zero(ELEM(a, i, j)))) j++;
  return j == end;
}

// Similarities that round nothing. Rows that show an eigenvalue move to the end, and row i comes from
// origins[i]. It is then divided by weights[i], and its column multiplied, to give the two like norms.
KERNEL balance(long count, long order, long columns, BATCH(Value, a), BATCH(int, origins), BATCH(Real, weights)) {
  FORM_TEAM(team);
  FOR_EACH_MATRIX(number, count) {
    const MatrixRef a = COLUMNS(a);
    global int *origins = START(origins);
    TEAM_FOR(i, 0, order) origins[i] = i, START(weights)[i] = 1;
    int end = order;
    for (bool moves = true; moves && end > 1; end -= moves) {
      Real last = 0;
      TEAM_FOR(back, 0, end) last = last == 0 && is_isolated(a, end - 1 - back, end) ? end - back : last;
      const int found = (int)team_maximum(team, last) - 1, row = found < 0 ? end - 1 : found;
      moves = found >= 0;
      TEAM_FOR(j, 0, order) swap(&ELEM(a, row, j), &ELEM(a, end - 1, j));
      SYNC;
      TEAM_FOR(i, 0, order) swap(&ELEM(a, i, row), &ELEM(a, i, end - 1));
      if (IS_LEADER) {
        const int origin = origins[row];
        origins[row] = origins[end - 1];
        origins[end - 1] = origin;
      }
      SYNC;
    }
    for (int step = 0; step < BALANCING_PASSES * end; step++) {
      const int j = step % end;
      Real down = 0, across = 0;
      TEAM_FOR(i, 0, end) down += abs1(ELEM(a, i, j)), across += abs1(ELEM(a, j, i));
      down = team_sum(team, down), across = team_sum(team, across);
      Real weight = down > NEGLIGIBLE && across > NEGLIGIBLE ? unit_scale(sqrt(2 * down / across)) : 1;
      if (down * weight + across / weight >= 0.95f * (down + across)) weight = 1;
      TEAM_FOR(i, 0, weight == 1 ? 0 : order) {
        if (i != j) ELEM(a, i, j) *= weight, ELEM(a, j, i) /= weight;
        else START(weights)[j] *= weight;
      }
      SYNC;
    }
  }
}
#endif

#ifdef BUILD_hessenberg
// Clears the columns from `begin` on below the subdiagonal, and leaves the reflectors there.
KERNEL hessenberg(long count, long order, long columns, BATCH(Value, a), BATCH(Value, taus), BATCH(Value, spare),
                  long begin) {
  FORM_TEAM(team);
  FOR_EACH_MATRIX(number, count) {
    const MatrixRef a = COLUMNS(a);
    for (int j = begin; j + 1 < order; j++) {
      const MatrixRef v = submatrix(a, j + 1, j);
      const Value tau = clear_column(team, v, order - j - 1, order - j);
      reflect_rows(submatrix(a, 0, j + 1), v, tau, false, order, order - j - 1, START(spare));
      if (IS_LEADER) START(taus)[j] = tau;
    }
  }
}
#endif

#ifdef BUILD_schur_sweeps
#define EXCEPTIONAL_SHIFT_PERIOD 10  // sweeps without a new eigenvalue, after which other shifts are tried

INLINE Value square_root(Value a) {
  const Real larger_part = sqrt((modulus(a) + fabs(a.x)) / 2);
  const Real other = larger_part == 0 ? 0 : a.y / (2 * larger_part);
  return a.x >= 0 ? (Value)(larger_part, other) : (Value)(fabs(other), a.y < 0 ? -larger_part : larger_part);
}

// Of a block [a, b; c, d]. An eigenvector of the first is (first - d, c).
typedef struct {
  Value first, second, first_minus_d;
} Pair;

INLINE Pair eigenvalues_of(MatrixRef block) {
  const Value a = ELEM(block, 0, 0), b = ELEM(block, 0, 1), c = ELEM(block, 1, 0), d = ELEM(block, 1, 1);
  const Real scale = unit_scale(larger(abs1(a - d), sqrt(abs1(b)) * sqrt(abs1(c))));
  const Value gap = (a - d) / 2 * scale, product = multiply(b * scale, c * scale);
  Value root = square_root(multiply(gap, gap) + product);
  if (gap.x * root.x + gap.y * root.y < 0) root = -root;
  const Value reach = (gap + root) / scale, first = d + reach;
  const bool is_real = a.y == 0 && b.y == 0 && c.y == 0 && d.y == 0;
  if (is_real && root.y != 0) return (Pair){first, conjugate(first), reach};
  return (Pair){first, is_zero(reach) ? a : d - divide(product, gap + root) / scale, reach};
}

INLINE bool deflates(MatrixRef a, int i, int high) {
  Real beside = abs1(ELEM(a, i - 1, i - 1)) + abs1(ELEM(a, i, i));
  if (beside == 0) beside = (i > 1 ? abs1(ELEM(a, i - 1, i - 2)) : 0) + (i < high ? abs1(ELEM(a, i + 1, i)) : 0);
  return abs1(ELEM(a, i, i - 1)) <= EPSILON / 2 * beside + NEGLIGIBLE;
}

typedef struct {
  Value x, y, z;
} Triple;

// The first column of (a - first)(a - second), up to a factor.
INLINE Triple shifted_column(MatrixRef a, Pair shifts) {
  const Value top = ELEM(a, 0, 0);
  const Real scale = unit_scale(abs1(top - shifts.second) + abs1(ELEM(a, 1, 0)));
  const Value below = ELEM(a, 1, 0) * scale;
  return (Triple){multiply(top - shifts.first, (top - shifts.second) * scale) + multiply(ELEM(a, 0, 1), below),
                  multiply(below, (top - shifts.first) + (ELEM(a, 1, 1) - shifts.second)),
                  multiply(below, ELEM(a, 2, 1))};
}

// As make_reflector, with tau in x.
INLINE Triple reflector_of(Triple of, Value *image) {
  const Real scale = unit_scale(abs1(of.x) + abs1(of.y) + abs1(of.z));
  const Value x = of.x * scale, y = of.y * scale, z = of.z * scale;
  const Real norm = sqrt(squared(x) + squared(y) + squared(z)), length = x.x < 0 ? norm : -norm;
  const Value divisor = x - from_real(length);
  const bool is_identity = is_zero(y) && is_zero(z);
  *image = is_identity ? of.x : from_real(length / scale);
  return is_identity ? (Triple){(Value)0, (Value)0, (Value)0} : (Triple){-divisor / length, divide(y, divisor), divide(z, divisor)};
}

INLINE void reflect_packets(Packet *x, Packet *y, Packet *z, Triple by) {
  if (by.x.y == 0 && by.y.y == 0 && by.z.y == 0) {  // as in a real matrix, which then takes half the steps
    const Packet along = by.x.x * fma((Packet)by.z.x, *z, fma((Packet)by.y.x, *y, *x));
    *x -= along, *y = fma((Packet)-by.y.x, along, *y), *z = fma((Packet)-by.z.x, along, *z);
    return;
  }
  const Packet sum = packet_fma(packet_fma(*x, conjugate(by.y), *y), conjugate(by.z), *z);
  const Packet along = packet_fma(0, conjugate(by.x), sum);
  *x -= along, *y = packet_fma(*y, -by.y, along), *z = packet_fma(*z, -by.z, along);
}

// Reflects the first two or three rows of some columns.
INLINE void reflect_lines(MatrixRef a, Triple by, bool has_third, int begin, int end) {
  FOR_EACH_PACKET(begin, end, a.column == 1 && has_third) {
    global Value *top = a.at + begin, *middle = top + a.row, *bottom = middle + a.row;
    Packet x = LOAD_PACKET(top), y = LOAD_PACKET(middle), z = LOAD_PACKET(bottom);
    reflect_packets(&x, &y, &z, by);
    STORE_PACKET(top, x), STORE_PACKET(middle, y), STORE_PACKET(bottom, z);
  }
  TEAM_FOR(j, begin, end) {
    Value along = plus_product(ELEM(a, 0, j), conjugate(by.y), ELEM(a, 1, j));
    if (has_third) along = plus_product(along, conjugate(by.z), ELEM(a, 2, j));
    along = multiply(conjugate(by.x), along);
    ELEM(a, 0, j) -= along;
    ELEM(a, 1, j) = minus_product(ELEM(a, 1, j), by.y, along);
    if (has_third) ELEM(a, 2, j) = minus_product(ELEM(a, 2, j), by.z, along);
  }
}

// A row's numbers lie far apart. So a core reflects the columns ahead of the sweep only once in RUN steps, with
// each column in a lane.
#if NATIVE_CPU && !TINY
#define RUN 16

INLINE void reflect_in_a_run(MatrixRef a, const Triple *by, int begin, int end) {
  for (int first = begin; first < end; first += PACKET_SIZE) {
    union {
      Packet rows[RUN + 2];
      Value cells[RUN + 2][PACKET_SIZE];
    } tile;
    UNROLL for (int j = 0; j < PACKET_SIZE; j++) UNROLL for (int i = 0; i < RUN + 2; i++) tile.cells[i][j] = ELEM(a, i, first + j);
    for (int i = 0; i < RUN; i++) reflect_packets(tile.rows + i, tile.rows + i + 1, tile.rows + i + 2, by[i]);
    UNROLL for (int j = 0; j < PACKET_SIZE; j++) UNROLL for (int i = 0; i < RUN + 2; i++) ELEM(a, i, first + j) = tile.cells[i][j];
  }
}
#endif

// One round of Francis's iteration: it begins no sweep after `room` steps. `progress` holds the last
// unfinished row, and the sweeps since that changed. A block of two is finished by a sweep of one step.
KERNEL schur_sweeps(long count, long order, long columns, BATCH(Value, a), BATCH(Value, z), long has_vectors,
                    BATCH(int, progress), long budget, long is_first, BATCH(Real, scales), BATCH(int, info)) {
  FOR_EACH_MATRIX(number, count) {
    const MatrixRef a = COLUMNS(a), z = COLUMNS(z);
    int high = is_first ? order - 1 : START(progress)[0], tries = is_first ? 0 : START(progress)[1];
    for (long left = budget; high > 0 && left > 0;) {
      int low = high;
      while (low > 0 && !deflates(a, low, high)) low--;
      const int steps = high - low;
      Pair pair = eigenvalues_of(submatrix(a, high - 1, high - 1));
      tries = steps > 1 ? tries + 1 : 0;
      if (steps > 1 && tries % EXCEPTIONAL_SHIFT_PERIOD == 0) {
        const Real size = abs1(ELEM(a, high, high - 1)) + abs1(ELEM(a, high - 1, high - 2));
        pair.first = ELEM(a, high, high) + size * (Value)(0.75f, 0.625f);
        pair.second = ELEM(a, high, high) + size * (Value)(0.75f, -0.625f);
      }
      Triple column = {pair.first_minus_d, ELEM(a, high, high - 1), (Value)0};
      if (steps > 1) column = shifted_column(submatrix(a, low, low), pair);
      SYNC;
      const int end = has_vectors ? order : high + 1;
#ifdef RUN
      Triple run[RUN];
#endif
      for (int k = low, ahead = end; k < high; k++) {
        const bool has_third = k + 2 <= high;
#ifdef RUN
        const int step = (k - low) % RUN;
        if (step == 0) ahead = k + RUN + 1 > high ? end : end - (end - k - RUN - 2) / PACKET_SIZE * PACKET_SIZE;
#endif
        if (k > low) column = (Triple){ELEM(a, k, k - 1), ELEM(a, k + 1, k - 1), has_third ? ELEM(a, k + 2, k - 1) : (Value)0};
        Value image;
        const Triple by = reflector_of(column, &image), mirrored = {conjugate(by.x), conjugate(by.y), conjugate(by.z)};
        reflect_lines(submatrix(a, k, 0), by, has_third, k, ahead);
#ifdef RUN
        run[step] = by;
        if (step == RUN - 1) reflect_in_a_run(submatrix(a, k - step, 0), run, ahead, end);
#endif
        SYNC;
        TEAM_FOR(i, 0, k > low ? 2 + has_third : 0) ELEM(a, k + i, k - 1) = i ? (Value)0 : image;
        reflect_lines(transposed(submatrix(a, 0, k)), mirrored, has_third, has_vectors ? 0 : low, min(k + 3, high) + 1);
        reflect_lines(transposed(submatrix(z, 0, k)), mirrored, has_third, 0, has_vectors ? order : 0);
        SYNC;
      }
      if (IS_LEADER && low) ELEM(a, low, low - 1) = 0;
      if (IS_LEADER && steps == 1) ELEM(a, low, low) = pair.first, ELEM(a, high, high) = pair.second, ELEM(a, high, low) = 0;
      SYNC;
      if (steps < 2) high = low - 1;
      left -= steps;
    }
    SYNC;
    if (IS_LEADER) {
      START(progress)[0] = high, START(progress)[1] = tries;
      *START(info) = info_code(*START(scales), high <= 0);
    }
  }
}
#endif

#ifdef BUILD_triangular_vectors
// The columns of x become eigenvectors of the upper triangle of `a`.
KERNEL triangular_vectors(long count, long order, long columns, BATCH(Value, x), BATCH(Value, a)) {
  FOR_EACH_TASK(task, count * order) {
    const long number = task / order, j = task % order;
    const MatrixRef a = COLUMNS(a);
    global Value *x = &ELEM(COLUMNS(x), 0, j);
    const Value value = ELEM(a, j, j);
    const Real least_gap = larger(EPSILON * abs1(value), sqrt(NEGLIGIBLE));  // for a repeated eigenvalue
    for (int i = 0; i < order; i++) x[i] = i < j ? -ELEM(a, i, j) : from_real(i == j);
    for (int k = j - 1; k >= 0; k--) {
      const Value gap = ELEM(a, k, k) - value;
      x[k] = divide(x[k], abs1(gap) < least_gap ? from_real(least_gap) : gap);
      if (abs1(x[k]) > 1024) {  // before it can overflow
        const Real scale = unit_scale(abs1(x[k]));
        for (int i = 0; i <= j; i++) x[i] *= scale;
      }
      axpy(column_of(x), -x[k], submatrix(a, 0, k), 0, k);
    }
  }
}
#endif

#ifdef BUILD_eigenpairs
// Undoes the scaling and the balancing. A vector gets the norm 1, and its largest element becomes real.
// In a real matrix, the vectors are then real or conjugate as the values are, with the upper value first.
KERNEL eigenpairs(long count, long order, long columns, BATCH(Value, a), BATCH(Value, values), BATCH(Value, vectors),
                  BATCH(Value, balanced), long has_vectors, BATCH(int, origins), BATCH(Real, weights),
                  BATCH(Real, scales), long is_real) {
  FOR_EACH_TASK(task, count * order) {
    const long number = task / order, j = task % order;
    const MatrixRef a = COLUMNS(a);
    int before = 0;  // pairs are neighbours, so an odd run of them before this value makes it a second
    while (is_real && before < j && ELEM(a, j - before - 1, j - before - 1).y != 0) before++;
    const bool is_second = before % 2;
    const Value own = ELEM(a, j - is_second, j - is_second);
    const bool mirrors = is_real && own.y != 0 && (own.y < 0) != is_second;
    START(values)[j] = ((mirrors ? conjugate(own) : own) + (Value)0) / *START(scales);
    if (!has_vectors) continue;

    global const Value *x = &ELEM(COLUMNS(balanced), 0, j - is_second);
    global const Real *weights = START(weights);
    Largest top = {0, 0};
    for (int i = 0; i < order; i++) {
      const Real size = modulus(x[i]) * weights[i];
      if (size > top.size) top.size = size, top.index = i;
    }
    const Value phase = conjugate(x[top.index]) / modulus(x[top.index]);
    const Value kept = (Value)(1, is_real && own.y == 0 ? 0 : mirrors ? -1 : 1);
    const Real scale = unit_scale(top.size);
    Real sum = 0;
    for (int i = 0; i < order; i++) sum += squared(multiply(x[i], phase) * weights[i] * scale * kept);
    for (int i = 0; i < order; i++) {
      const Value element = multiply(x[i], phase) * weights[i] * scale * kept / sqrt(sum);
      ELEM(COLUMNS(vectors), START(origins)[i], j) = i == top.index ? from_real(element.x) : element + (Value)0;
    }
  }
}
#endif
