// Reflection and replication padding along three axes, and its gradient, in which each input gathers its own terms.
// The walk goes over `out`. Its operands are below; SOURCE_AT leaves out the three axes.
#include "core/arithmetic.cl"
#include "core/copy_run.cl"
#include "core/walk.cl"

enum { OUT_AT, SOURCE_AT, COORDINATE };

typedef struct { long size, before, after, stride; } Axis;  // `size` is without the padding, and `stride` is the source's
typedef struct { Axis axis[3]; } Axes;

// The part of a run in which all positions have their sources alike, `step` apart.
typedef struct { long first, end, step; } Interior;

#define PLACE(a, i) AT(*walk, *run, COORDINATE + a, i)

INLINE Interior interior_of(const Walk *walk, const Run *run, const Axes *axes, bool is_gradient) {
  Interior interior = {0, run->length, STEP(*walk, SOURCE_AT)};
#define NARROW(a)                                                                                        \
  if (STEP_CLASS(COORDINATE + a) == 1) {                                                                 \
    const Axis axis = axes->axis[a];                                                                     \
    const long low = !is_gradient ? axis.before : max(REFLECTS ? axis.before + 1 : 1, -axis.before);     \
    const long spare = !is_gradient ? -axis.before : max(REFLECTS ? axis.after + 1 : 1, -axis.after);    \
    interior.first = min(max(low - PLACE(a, 0), 0L), run->length);                                       \
    interior.end = min(max(axis.size - spare - PLACE(a, 0), interior.first), run->length);               \
    interior.step = axis.stride;                                                                         \
  }
  NARROW(0) NARROW(1) NARROW(2)
  return interior;
}

#ifdef BUILD_pad
INLINE long source_along(Axis axis, long place) {
  const long inside = place - axis.before, last = axis.size - 1;
  return (inside < 0 ? (REFLECTS ? -inside : 0) : inside > last ? (REFLECTS ? 2 * last - inside : last) : inside) * axis.stride;
}

INLINE long source_of(const Walk *walk, const Run *run, const Axes *axes, long i) {
  return AT(*walk, *run, SOURCE_AT, i) + source_along(axes->axis[0], PLACE(0, i)) +
         source_along(axes->axis[1], PLACE(1, i)) + source_along(axes->axis[2], PLACE(2, i));
}

KERNEL pad(Walk walk, global STORAGE(T) *out, global const STORAGE(T) *input, Axes axes) {
  FOR_EACH_RUN(walk, run) {
    Interior interior = interior_of(&walk, &run, &axes, false);
    if (STEP_CLASS(OUT_AT) != 1 || interior.step != 1) interior.end = interior.first;
    OUTER_LOOP for (long i = 0; i < interior.first; i++) out[AT(walk, run, OUT_AT, i)] = input[source_of(&walk, &run, &axes, i)];
    global const STORAGE(T) *inside = input + source_of(&walk, &run, &axes, interior.first);
    COPY_RUN(global, out + run.at[OUT_AT] + interior.first, inside, interior.end - interior.first);
    OUTER_LOOP for (long i = interior.end; i < run.length; i++) out[AT(walk, run, OUT_AT, i)] = input[source_of(&walk, &run, &axes, i)];
  }
}
#endif

#ifdef BUILD_pad_backward
// The padded positions that copy one input: a range, and a mirror image on either side, or -1.
typedef struct { long left, begin, end, right; } Copies;

INLINE Copies copies_of(Axis axis, long place) {
  const long length = axis.before + axis.size + axis.after, last = axis.size - 1;
  const long left = axis.before - place, right = axis.before + 2 * last - place;
  const long begin = !REFLECTS && place == 0 ? 0 : place + axis.before, end = !REFLECTS && place == last ? length : place + axis.before + 1;
  return (Copies){REFLECTS && place > 0 && left < length ? left : -1, min(max(begin, 0L), length), min(max(end, 0L), length),
                  REFLECTS && place < last && right < length ? right : -1};
}

#define FOR_EACH_COPY(copies, at)                                                                  \
  OUTER_LOOP for (long n = copies.begin - (copies.left >= 0), at;                                  \
                  at = n < copies.begin ? copies.left : n < copies.end ? n : copies.right, n < copies.end + (copies.right >= 0); n++)

INLINE void sum_copies(const Walk *walk, const Run *run, const Axes *axes, long first, int lanes, long step,
                       global STORAGE(T) *out, global const STORAGE(T) *gradient) {
  const Copies planes = copies_of(axes->axis[0], PLACE(0, first)), rows = copies_of(axes->axis[1], PLACE(1, first));
  const Copies columns = copies_of(axes->axis[2], PLACE(2, first));
  Value sums[CPU_SCHEDULE ? BLOCK : 1];
  VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) sums[lane] = 0;
  FOR_EACH_COPY(planes, d) FOR_EACH_COPY(rows, h) FOR_EACH_COPY(columns, w) {
    global const STORAGE(T) *terms =
        gradient + AT(*walk, *run, SOURCE_AT, first) + d * axes->axis[0].stride + h * axes->axis[1].stride + w * axes->axis[2].stride;
    VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) sums[lane] += DECODE(T, terms[lane * step]);
  }
  VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) out[AT(*walk, *run, OUT_AT, first + lane)] = ENCODE(T, sums[lane]);
}

// Where the only copy of a position is, or -1 if it has none or several.
INLINE long only_copy(const Walk *walk, const Run *run, const Axes *axes, long i) {
  long at = AT(*walk, *run, SOURCE_AT, i);
#define ADD_AXIS(a) {                                                                     \
    const Copies copies = copies_of(axes->axis[a], PLACE(a, i));                          \
    if (copies.left >= 0 || copies.right >= 0 || copies.end != copies.begin + 1) return -1; \
    at += copies.begin * axes->axis[a].stride;                                            \
  }
  ADD_AXIS(0) ADD_AXIS(1) ADD_AXIS(2)
  return at;
}

KERNEL pad_backward(Walk walk, global STORAGE(T) *out, global const STORAGE(T) *gradient, Axes axes) {
  FOR_EACH_RUN(walk, run) {
    const Interior interior = interior_of(&walk, &run, &axes, true);
    for (long i = 0; i < run.length;) {
      if (!CPU_SCHEDULE || i < interior.first || i >= interior.end || interior.step != 1) {
        sum_copies(&walk, &run, &axes, i++, 1, 0, out, gradient);
        continue;
      }
      const long at = STEP_CLASS(OUT_AT) == 1 ? only_copy(&walk, &run, &axes, i) : -1;
      const long lanes = at < 0 ? min(interior.end - i, (long)BLOCK) : interior.end - i;
      if (at < 0) sum_copies(&walk, &run, &axes, i, lanes, 1, out, gradient);
      else COPY_RUN(global, out + run.at[OUT_AT] + i, gradient + at, lanes);
      i += lanes;
    }
  }
}
#endif
