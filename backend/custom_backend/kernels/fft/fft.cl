// Stockham's fast Fourier transform of lines that fit in local or private memory. A bundle of lines is loaded,
// goes through all its passes, and is stored. On the cpu schedule each line has a lane of the vectors; on the
// gpu's, the points of a bundle's lines alternate in memory. The walk's operands are out and in.
#include "core/walk.cl"
#include "fft/butterflies.cl"

// Where the points of a line lie, in real numbers. `width` of those make the unit of the walk's offsets.
typedef struct {
  long width, step, to_imaginary;
} Spacing;

typedef struct {
  Spacing out, source;
  int length, bundle, is_forward;
  int is_real;  // then the table has the roots of twice the order, and one side has one more point
  int passes;
  int radices[12];
} FftParams;

#define MAX_LINES 64  // in a bundle of the gpu schedule

#if CPU_SCHEDULE
#define SHARED
#define SYNC
#define GROUP_FOR(i, count) for (int i = 0; i < (count); i++)
#define GROUP_FOR_2D(i, is, j, js) for (int i = 0; i < (is); i++) for (int j = 0; j < (js); j++)
#define LINES LANES
#else
#define SHARED local
#define SYNC barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define GROUP_FOR(i, count) for (int i = get_local_id(0); i < (count); i += GROUP)
#define GROUP_FOR_2D(i, is, j, js) \
  for (int n = get_local_id(0), i, j; i = n / (js), j = n % (js), i < (is); n += GROUP)
#define LINES MAX_LINES
#endif

// Combines `radix` transforms of length `done` into one. `run` points in a row are treated alike.
typedef struct {
  SHARED Complex *to, *from;
  global const Root *roots;
  int done, run, root_step;  // the last leads to the next root of order done * radix
  bool is_forward;
} Pass;

INLINE Complex twiddled(const Pass *pass, int radix, int j, int q, int k) {
  const Complex x = pass->from[(j * radix + q) * pass->run + k];
  return j && q ? times_root(x, pass->roots[j * q * pass->root_step]) : x;
}

#define RESULT(pass, p, j, k) (pass)->to[((p) * (pass)->done + (j)) * (pass)->run + (k)]

INLINE void even_pass(const Pass *pass, const int radix) {
  GROUP_FOR_2D(j, pass->done, k, pass->run) {
    Complex x[8], y[8];
    UNROLL for (int q = 0; q < 8; q++) if (q < radix) x[q] = twiddled(pass, radix, j, q, k);
    even_butterfly(y, x, radix);
    UNROLL for (int p = 0; p < 8; p++) if (p < radix) RESULT(pass, pass->is_forward ? p : -p & (radix - 1), j, k) = y[p];
  }
}

// In an odd radix, results p and radix - p share their products, of the sums and the differences of inputs q and
// radix - q. Their cosines add up to -1/2, so the first sum is taken from the others: a constant then cancels exactly.
// `x` is room for the radix's points, and EACH_PAIR counts from 1 to half the radix.
#define ODD_BUTTERFLY(pass, radix, j, k, x, stride, EACH_PAIR)                                    \
  Complex dc = twiddled(pass, radix, j, 0, k), first_sum;                                        \
  EACH_PAIR(q) {                                                                                  \
    const Complex a = twiddled(pass, radix, j, q, k), b = twiddled(pass, radix, j, radix - q, k);   \
    if (q == 1) first_sum = plus(a, b), x[0] = plus_scaled(dc, first_sum, -0.5f);              \
    dc = plus(dc, plus(a, b));                                                              \
    x[q * stride] = minus(plus(a, b), first_sum), x[(radix - q) * stride] = minus(a, b);          \
  }                                                                                               \
  RESULT(pass, 0, j, k) = dc;                                                                  \
  EACH_PAIR(p) {                                                                                  \
    Complex even = x[0], odd;                                                                       \
    int power = 0;                                                                                \
    EACH_PAIR(q) {                                                                                \
      power += power + p < radix ? p : p - radix;                                                 \
      const Root root = pass->roots[power * pass->done * pass->root_step];                        \
      const Complex difference = x[(radix - q) * stride];                                           \
      if (q > 1) even = plus_scaled(even, x[q * stride], root.cosine);                            \
      odd = q > 1 ? plus_scaled(odd, difference, root.sine) : scaled(difference, root.sine);      \
    }                                                                                             \
    RESULT(pass, p, j, k) = plus_i(even, odd), RESULT(pass, radix - p, j, k) = minus_i(even, odd); \
  }

#define FEW_PAIRS(q) UNROLL for (int q = 1; q < 4; q++) if (2 * q < radix)
#define MANY_PAIRS(q) for (int q = 1; 2 * q < radix; q++)

// Up to 7, in registers.
INLINE void odd_pass(const Pass *pass, const int radix) {
  GROUP_FOR_2D(j, pass->done, k, pass->run) {
    Complex x[7];
    ODD_BUTTERFLY(pass, radix, j, k, x, 1, FEW_PAIRS)
  }
}

// Any odd radix, in the place of its inputs.
INLINE void wide_pass(const Pass *pass, int radix) {
  GROUP_FOR_2D(j, pass->done, k, pass->run) {
    SHARED Complex *x = pass->from + j * radix * pass->run + k;
    ODD_BUTTERFLY(pass, radix, j, k, x, pass->run, MANY_PAIRS)
  }
}

INLINE void untangle_all(SHARED Complex *points, global const Root *roots, int length, int bundle, bool is_forward) {
  GROUP_FOR_2D(k, length / 2 + 1, line, bundle) {
    Complex low = points[k * bundle + line], high = points[(k || !is_forward ? length - k : 0) * bundle + line];
    if (k) untangle(&low, &high, roots[k], is_forward);
    else untangle_ends(&low, &high, is_forward);
    points[k * bundle + line] = low, points[(length - k) * bundle + line] = high;
  }
}

// Copies between a bundle and its `lines`, which begin at `starts`. Stores are scaled.
#if LANES > 1
INLINE void move(Complex *points, global Value *data, const long *starts, int lines, Spacing spacing, int count, int bundle,
                 const bool stores, Value scale) {
  Value *cells = (Value *)points;
  int k = 0;
  bool are_neighbours = lines == LANES && spacing.to_imaginary == 1;
  for (int line = 1; line < lines; line++) are_neighbours &= starts[line] == starts[0] + 2 * line;
  if (are_neighbours) {
    for (global Value *at = data + starts[0]; k < count; k++, at += spacing.step) {
      prefetch_row(at + 16 * spacing.step, sizeof(Complex));
      if (stores) {
        Vector low, high;
        low.even = points[k].real.lo, low.odd = points[k].imaginary.lo;
        high.even = points[k].real.hi, high.odd = points[k].imaginary.hi;
        PASTE(vstore, LANES)(low * scale, 0, at), PASTE(vstore, LANES)(high * scale, 1, at);
      } else {
        const Vector low = PASTE(vload, LANES)(0, at), high = PASTE(vload, LANES)(1, at);
        points[k] = (Complex){(Vector)(low.even, high.even), (Vector)(low.odd, high.odd)};
      }
    }
  }
  for (; spacing.step == 2 && spacing.to_imaginary == 1 && k + LANES / 2 <= count; k += LANES / 2) {
    Vector square[LANES] ALIGNED;
    if (stores) transpose_square(cells + 2 * k * LANES, LANES, (Value *)square, LANES);
    UNROLL for (int line = 0; line < LANES; line++) {
      global Value *at = data + starts[line] + 2 * k;
      PREFETCH(at + 4 * LANES);
      if (!stores) square[line] = PASTE(vload, LANES)(0, at);
      else if (line < lines) PASTE(vstore, LANES)(square[line] * scale, 0, at);
    }
    if (!stores) transpose_square((Value *)square, LANES, cells + 2 * k * LANES, LANES);
  }
  for (; k < count; k++) for (int line = 0; line < (stores ? lines : LANES); line++) {
    global Value *at = data + starts[line] + k * spacing.step;
    Value *cell = cells + 2 * k * LANES + line;
    if (stores) at[0] = cell[0] * scale, at[spacing.to_imaginary] = cell[LANES] * scale;
    else cell[0] = at[0], cell[LANES] = at[spacing.to_imaginary];
  }
}
#else
INLINE void move(SHARED Complex *points, global Value *data, SHARED const long *starts, int lines, Spacing spacing,
                 int count, int bundle, const bool stores, Value scale) {
  const bool runs_along = spacing.step <= 2;  // neighbouring items take neighbours in global memory
  GROUP_FOR(n, count * bundle) {
    const int line = runs_along ? n / count : n % bundle, k = runs_along ? n % count : n / bundle;
    global Value *at = data + starts[line] + k * spacing.step;
    SHARED Complex *point = points + k * bundle + line;
    if (!stores) *point = (Complex){at[0], at[spacing.to_imaginary]};
    else if (line < lines) at[0] = point->real * scale, at[spacing.to_imaginary] = point->imaginary * scale;
  }
}
#endif

// A GPU would copy the parameters to scratch memory to index it.
INLINE int radix_of(const FftParams *params, int number) {
#if CPU_SCHEDULE
  return params->radices[number];
#else
  int radix = 0;
  UNROLL for (int each = 0; each < sizeof params->radices / sizeof(int); each++) radix += (each == number) * params->radices[each];
  return radix;
#endif
}

// `out` may be `in`. A bundle that is not full repeats its last line.
KERNEL fourier_lines(Walk walk, FftParams params, global Value *out, global Value *in, global const Root *roots, Value scale) {
  SHARED Complex memory[2][CAPACITY] ALIGNED;
  SHARED long starts[2][LINES];
  const int bundle = CPU_SCHEDULE ? 1 : params.bundle, each = bundle * LANES;
#if CPU_SCHEDULE
  FOR_EACH_TASK(task, (walk.count + each - 1) / each) {
#else
  {
    const long task = get_group_id(0);
#endif
    const int lines = min(walk.count - task * each, (long)each);
    GROUP_FOR(line, each) {
      const Run run = element_at(&walk, task * each + min(line, lines - 1));
      starts[0][line] = run.at[0] * params.out.width, starts[1][line] = run.at[1] * params.source.width;
    }
    SYNC;
    const bool from_half = params.is_real && !params.is_forward, to_half = params.is_real && params.is_forward;
    move(memory[0], in, starts[1], lines, params.source, params.length + from_half, bundle, false, 1);
    SYNC;
    if (from_half) untangle_all(memory[0], roots, params.length, bundle, false);
    SYNC;
    for (int number = 0, done = 1; number < params.passes; number++) {
      const int radix = radix_of(&params, number), rest = params.length / (done * radix);
      const Pass pass = {memory[~number & 1], memory[number & 1], roots, done, rest * bundle, rest << params.is_real,
                         params.is_forward};
      if (radix == 8) even_pass(&pass, 8);
      else if (radix == 4) even_pass(&pass, 4);
      else if (radix == 2) even_pass(&pass, 2);
      else if (radix == 3) odd_pass(&pass, 3);
      else if (radix == 5) odd_pass(&pass, 5);
      else if (radix == 7) odd_pass(&pass, 7);
      else wide_pass(&pass, radix);
      done *= radix;
      SYNC;
    }
    SHARED Complex *result = memory[params.passes & 1];
    if (to_half) untangle_all(result, roots, params.length, bundle, true);
    SYNC;
    move(result, out, starts[0], lines, params.out, params.length + to_half, bundle, true, to_half ? scale / 2 : scale);
  }
}
