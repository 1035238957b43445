// Samples an image or volume at the points of a grid. AXES counts its dimensions, width first.
// A point has TAPS inputs along each axis, and their products are its corners.
#include "core/types.cl"

typedef VALUE(T) Value;
#define LANES (CPU_SCHEDULE ? 32 : 1)
#define CORNERS (AXES == 2 ? TAPS * TAPS : TAPS * TAPS * TAPS)
enum { ZEROS, BORDER, REFLECTION };

typedef struct {
  long batch, channels, points, padding, align_corners;
  long input_at, batch_stride, channel_stride, size[3], stride[3];
  long grid_at, other_at;  // the grid and the other arrays are contiguous
} Layout;

typedef struct { long place[TAPS]; Value weight[TAPS], derivative[TAPS]; } Taps;  // place is -1 outside

// Moves a coordinate inside as the padding mode says, and scales its derivative to match.
INLINE Value padded(Value at, long size, const Layout *layout, Value *derivative) {
  if (layout->padding == ZEROS) return at;
  if (layout->padding == REFLECTION) {
    const Value low = layout->align_corners ? 0 : -0.5f, period = 2 * (size - layout->align_corners);
    const Value away = fabs(at - low), rest = period != 0 ? fmod(away, period) : 0;
    if ((at < low) != (rest > period - rest)) *derivative = -*derivative;
    at = fmin(rest, period - rest) + low;
  }
  if (!(at > 0 && at < size - 1)) *derivative = 0;
  return fmin(fmax(at, (Value)0), (Value)(size - 1));
}

INLINE long place_of(Value at, long size) { return at >= 0 && at < size ? min((long)at, size - 1) : -1; }

INLINE Taps taps_at(Value given, long size, const Layout *layout) {
  Value derivative = (Value)(size - layout->align_corners) / 2;
  const Value shift = layout->align_corners ? 0 : -0.5f;
  // The CPU fuses this for images only.
  Value at = AXES == 2 ? fma(given + 1, derivative, shift) : (given + 1) * derivative + shift;
  if (TAPS < 4) at = padded(at, size, layout, &derivative);
  const Value whole = TAPS == 1 ? rint(at) : floor(at), part = at - whole;
  Taps taps;
  UNROLL for (int tap = 0; tap < TAPS; tap++) {
#if TAPS == 4
    const Value a = -0.75f, d = tap < 2 ? part + (1 - tap) : (tap - 1) - part;
    const bool is_near = tap == 1 || tap == 2;
    Value unused = 0;
    taps.place[tap] = place_of(padded(whole + (tap - 1), size, layout, &unused), size);
    taps.weight[tap] = is_near ? fma(fma(a + 2, d, -a - 3) * d, d, (Value)1)
                               : ((a * d - 5 * a) * d + 8 * a) * d - 4 * a;
    taps.derivative[tap] = (tap < 2 ? derivative : -derivative) *
                      (is_near ? (3 * (a + 2) * d - 2 * (a + 3)) * d : (3 * a * d - 10 * a) * d + 8 * a);
#else
    taps.place[tap] = place_of(whole + tap, size);
    taps.weight[tap] = TAPS == 1 ? 1 : tap ? part : 1 - part;
    taps.derivative[tap] = TAPS == 1 ? 0 : tap ? derivative : -derivative;
#endif
  }
  return taps;
}

typedef struct { long at; Value weight, derivative[AXES]; } Corner;  // at is -1 outside

INLINE Corner corner_of(const Taps *taps, int number, const Layout *layout) {
  Corner corner = {0, 1};
  UNROLL for (int b = 0; b < AXES; b++) corner.derivative[b] = 1;
  UNROLL for (int a = 0; a < AXES; a++, number /= TAPS) {
    const int tap = number % TAPS;
    const long place = taps[a].place[tap];
    corner.at = place < 0 || corner.at < 0 ? -1 : corner.at + place * layout->stride[a];
    corner.weight *= taps[a].weight[tap];
    UNROLL for (int b = 0; b < AXES; b++) corner.derivative[b] *= a == b ? taps[a].derivative[tap] : taps[a].weight[tap];
  }
  return corner;
}

#if CPU_SCHEDULE
#define UNROLL_ON_GPU
#else
#define UNROLL_ON_GPU UNROLL  // or the taps would be in scratch memory
#endif

// A task is up to LANES points of one image.
#define FOR_EACH_BLOCK_OF_POINTS                                                              \
  for (long blocks = (layout.points + LANES - 1) / LANES, task = get_global_id(0), image, first, lanes; \
       image = task / blocks, first = task % blocks * LANES,                                  \
       lanes = min((long)LANES, layout.points - first), image < layout.batch;                 \
       task += get_global_size(0))
#define FOR_EACH_CORNER_OF_LANES(statement)                                                   \
  for (int lane = 0; lane < lanes; lane++) {                                                  \
    const long point = image * layout.points + first + lane;                                  \
    Taps taps[AXES];                                                                          \
    UNROLL for (int a = 0; a < AXES; a++) {                                                   \
      taps[a] = taps_at(DECODE(T, grid[layout.grid_at + point * AXES + a]), layout.size[a], &layout); \
    }                                                                                         \
    UNROLL_ON_GPU for (int k = 0; k < CORNERS; k++) {                                         \
      const Corner corner = corner_of(taps, k, &layout);                                      \
      statement                                                                               \
    }                                                                                         \
  }
#define PLANE (layout.input_at + image * layout.batch_stride + channel * layout.channel_stride)
#define ROW (layout.other_at + (image * layout.channels + channel) * layout.points + first)
#define LOAD(at) ((at) < 0 ? 0 : DECODE(T, input[PLANE + (at)]))

#ifdef BUILD_sample
KERNEL sample(Layout layout, global const STORAGE(T) *grid, global const STORAGE(T) *input,
              global STORAGE(T) *out) {
  FOR_EACH_BLOCK_OF_POINTS {
    long at[CORNERS][LANES];
    Value weight[CORNERS][LANES];
    FOR_EACH_CORNER_OF_LANES(at[k][lane] = corner.at; weight[k][lane] = corner.weight;)
    for (long channel = 0; channel < layout.channels; channel++) {
      VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
        Value acc = 0;
        UNROLL for (int k = 0; k < CORNERS; k++) {
          // On the CPU, a coordinate that is not finite gives NaN in an image, but not in a volume.
          if (AXES == 2 || at[k][lane] >= 0) acc += LOAD(at[k][lane]) * weight[k][lane];
        }
        out[ROW + lane] = ENCODE(T, acc);
      }
    }
  }
}
#endif

#ifdef BUILD_grid_gradient
KERNEL grid_gradient(Layout layout, global const STORAGE(T) *grid, global const STORAGE(T) *input,
                     global const STORAGE(T) *gradient, global STORAGE(T) *out) {
  FOR_EACH_BLOCK_OF_POINTS {
    long at[CORNERS][LANES];
    Value derivative[AXES][CORNERS][LANES], acc[AXES][LANES];
    FOR_EACH_CORNER_OF_LANES(at[k][lane] = corner.at; UNROLL for (int a = 0; a < AXES; a++) {
      derivative[a][k][lane] = corner.derivative[a];
      acc[a][lane] = 0;
    })
    for (long channel = 0; channel < layout.channels; channel++) {
      VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
        Value change[AXES] = {0};
        Value value[CORNERS];
        UNROLL for (int k = 0; k < CORNERS; k++) value[k] = LOAD(at[k][lane]);
        // Slopes add up to zero along their axis, so differences serve, and lose less to rounding.
        UNROLL for (int a = 0, apart = 1; a < AXES; a++, apart *= TAPS) {
          UNROLL for (int k = 0; k < CORNERS; k++) {
            const int base = k - k / apart % TAPS * apart;
            if (k != base && (AXES == 2 || at[k][lane] >= 0 || at[base][lane] >= 0)) {
              change[a] += (value[k] - value[base]) * derivative[a][k][lane];
            }
          }
        }
        const Value scale = DECODE(T, gradient[ROW + lane]);
        UNROLL for (int a = 0; a < AXES; a++) acc[a][lane] += change[a] * scale;
      }
    }
    for (int lane = 0; lane < lanes; lane++) UNROLL for (int a = 0; a < AXES; a++) {
      out[(image * layout.points + first + lane) * AXES + a] = ENCODE(T, acc[a][lane]);
    }
  }
}
#endif

#ifdef BUILD_list_corners
// For a scatter: each corner's slot and weight, corner by corner.
KERNEL list_corners(Layout layout, global const STORAGE(T) *grid, global STORAGE(SLOT) *slots,
                    global Value *weights) {
  FOR_EACH_BLOCK_OF_POINTS FOR_EACH_CORNER_OF_LANES(
      slots[k * layout.batch * layout.points + point] = corner.at;
      weights[k * layout.batch * layout.points + point] = corner.weight;)
}
#endif
