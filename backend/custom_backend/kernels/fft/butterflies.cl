// The arithmetic of Fourier transforms. T is real, and `Vector` holds one of LANES lines in each lane.
#include "matmul/micro_kernel.cl"

typedef struct {
  Vector real, imaginary;
} Complex;

// A root of unity, from a table.
typedef struct {
  Value cosine, sine;
} Root;

INLINE Complex plus(Complex a, Complex b) { return (Complex){a.real + b.real, a.imaginary + b.imaginary}; }
INLINE Complex minus(Complex a, Complex b) { return (Complex){a.real - b.real, a.imaginary - b.imaginary}; }
INLINE Complex plus_i(Complex a, Complex b) { return (Complex){a.real - b.imaginary, a.imaginary + b.real}; }
INLINE Complex minus_i(Complex a, Complex b) { return (Complex){a.real + b.imaginary, a.imaginary - b.real}; }
INLINE Complex scaled(Complex a, Value by) { return (Complex){a.real * by, a.imaginary * by}; }
INLINE Complex plus_scaled(Complex a, Complex b, Value by) {
  return (Complex){fma(b.real, (Vector)by, a.real), fma(b.imaginary, (Vector)by, a.imaginary)};
}
INLINE Complex times_root(Complex a, Root by) { return plus_scaled(scaled(a, by.cosine), (Complex){-a.imaginary, a.real}, by.sine); }

INLINE void forward_4(Complex *a, Complex *b, Complex *c, Complex *d) {
  const Complex sum = plus(*a, *c), difference = minus(*a, *c), other_sum = plus(*b, *d), other_difference = minus(*b, *d);
  *a = plus(sum, other_sum), *b = minus_i(difference, other_difference);
  *c = minus(sum, other_sum), *d = plus_i(difference, other_difference);
}

// The forward transform of 2, 4 or 8 points.
INLINE void even_butterfly(Complex *y, Complex *x, const int radix) {
  if (radix == 2) {
    y[0] = plus(x[0], x[1]), y[1] = minus(x[0], x[1]);
  } else if (radix == 4) {
    forward_4(x, x + 1, x + 2, x + 3);
    UNROLL for (int p = 0; p < 4; p++) y[p] = x[p];
  } else {
    const Value half_root = (Value)0.70710678118654752440;
    forward_4(x, x + 2, x + 4, x + 6);
    forward_4(x + 1, x + 3, x + 5, x + 7);
    const Complex first = minus_i(x[3], x[3]), third = plus_i(x[7], x[7]);
    y[0] = plus(x[0], x[1]), y[4] = minus(x[0], x[1]);
    y[1] = plus_scaled(x[2], first, half_root), y[5] = plus_scaled(x[2], first, -half_root);
    y[2] = minus_i(x[4], x[5]), y[6] = plus_i(x[4], x[5]);
    y[3] = plus_scaled(x[6], third, -half_root), y[7] = plus_scaled(x[6], third, half_root);
  }
}

// A real signal of length 2 m is transformed as m complex points. This turns the points k and m - k of that
// transform into twice those of the signal's, or the other way. `root` is the kth of order 2 m, in that direction.
INLINE void untangle(Complex *low, Complex *high, Root root, bool is_forward) {
  const Complex mirrored = {high->real, -high->imaginary}, even = plus(*low, mirrored);
  const Root quarter = is_forward ? (Root){root.sine, -root.cosine} : (Root){-root.sine, root.cosine};
  const Complex odd = times_root(minus(*low, mirrored), quarter);
  *low = plus(even, odd);
  *high = (Complex){even.real - odd.real, odd.imaginary - even.imaginary};
}

// The same for the points 0 and m, whose imaginary parts are zero in the signal's transform.
INLINE void untangle_ends(Complex *low, Complex *high, bool is_forward) {
  const Vector a = low->real, b = is_forward ? low->imaginary : high->real;
  *high = (Complex){2 * (a - b), 0};
  *low = is_forward ? (Complex){2 * (a + b), 0} : (Complex){a + b, a - b};
}
