// An inclusive scan along each line. The walk goes over the lines' first elements; its operands are
// out, input and, for an extreme that is INDEXED, the positions where it was last reached.
#include "core/arithmetic.cl"
#include "core/walk.cl"
#if IN_PAIRS
#include "core/float_pairs.cl"
#endif

typedef struct {
  long length, split_length, splits;
  long step[3];
} LineParams;

typedef struct {
  Value value;
#if INDEXED
  long index;
#elif IN_PAIRS
  Value low;
  int is_scaled;  // by SCALE_DOWN, since it is beyond float32's range or nearly
#endif
} State;

INLINE State state_of(Value value, long index) {
  State state = {value};
#if INDEXED
  state.index = index;
#endif
  return state;
}

#if T_IS_FLOAT
INLINE Value log_add_exp(Value a, Value b) {
  const Value high = maximum(a, b), low = minimum(a, b);
  return low == high && isinf(low) ? low : log1p(exp(low - high)) + high;
}
#elif T_IS_COMPLEX
INLINE Value log_add_exp(Value a, Value b) {
  if (any(isnan(a)) || any(isnan(b))) return (Value)NAN;
  const Value high = b.x > a.x ? b : a, low = b.x > a.x ? a : b;
  if (low.x == -INFINITY) return high.x == low.x ? low : high;
  if (low.x == INFINITY) return (Value)(low.x, atan2(sin(low.y) + sin(high.y), cos(low.y) + cos(high.y)));
  const Value power = exp(low.x - high.x) * (Value)(cos(low.y - high.y), sin(low.y - high.y));
  return high + (Value)(log1p(power.x * (2 + power.x) + power.y * power.y) / 2, atan2(power.y, 1 + power.x));
}
#endif

#if IN_PAIRS
#define SCALE_DOWN 0x1p-48f
#if T_IS_COMPLEX
#define SIZE_OF(value) fmax(fabs((value).x), fabs((value).y))
#else
#define SIZE_OF fabs
#endif

INLINE Pair scaled(State state, float factor) { return (Pair){state.value * factor, state.low * factor}; }

INLINE State combine(State a, State b) {
  if (!(a.is_scaled || b.is_scaled || SIZE_OF(a.value) + SIZE_OF(b.value) > 0x1p126f)) {
    const Pair sum = add_pairs(scaled(a, 1), scaled(b, 1));
    return (State){sum.high, sum.low, false};
  }
  const Pair sum = add_pairs(scaled(a, a.is_scaled ? 1 : SCALE_DOWN), scaled(b, b.is_scaled ? 1 : SCALE_DOWN));
  const float back = SIZE_OF(sum.high) > 0x1p126f * SCALE_DOWN ? 1 : 0x1p48f;
  return (State){sum.high * back, sum.low * back, back == 1};
}
#define VALUE_OF(state) ((state).value * ((state).is_scaled ? 0x1p48f : 1))
#else
// COMBINE is the combined value, or if INDEXED whether the later one wins.
INLINE State combine(State earlier, State later) {
  const Value a = earlier.value, b = later.value;
#if INDEXED && SELDOM_CHANGES
  if (UNLIKELY(COMBINE)) return later;  // a branch, since a select would make each step wait for the last
  return earlier;
#elif INDEXED
  return COMBINE ? later : earlier;
#else
  return state_of(COMBINE, 0);
#endif
}
#define VALUE_OF(state) (state).value
#endif

#define START state_of(IDENTITY, 0)
#define OFFSET(k, n) (AT(lines, run, k, lane) + (n) * line.step[k])
#define READ(n) state_of(LOADED(DECODE(INPUT, input[OFFSET(1, n)])), n)
#if INDEXED
#define WRITE(n, state) (out[OFFSET(0, n)] = ENCODE(OUT, (state).value), indices[OFFSET(2, n)] = (state).index)
#else
#define WRITE(n, state) (out[OFFSET(0, n)] = ENCODE(OUT, STORED(VALUE_OF(state))))
#endif

KERNEL cumulate(Walk lines, LineParams line, global STORAGE(OUT) *out, global const STORAGE(INPUT) *input,
                global long *indices, global State *split_carries, long only_carries) {
#if SHARED
  // A work-group takes one split of a line. With several splits, a first launch reduces each.
  local State shared[GROUP];
  const int lid = get_local_id(0), lane = 0;
  for (long task = get_group_id(0); task < lines.count * line.splits; task += get_num_groups(0)) {
    const Run run = element_at(&lines, task / line.splits);
    const long split = task % line.splits, end = min((split + 1) * line.split_length, line.length);
    State carry = START;
    for (long other = task - split; other < task && !only_carries; other++) {
      carry = combine(carry, split_carries[other]);
    }
    for (long first = split * line.split_length; first < end; first += GROUP) {
      const long n = first + lid;
      State prefix = n < end ? READ(n) : START;
      if (lid == 0) prefix = combine(carry, prefix);
      shared[lid] = prefix;
      barrier(CLK_LOCAL_MEM_FENCE);
      for (int distance = 1; distance < GROUP; distance *= 2) {
        if (lid >= distance) prefix = combine(shared[lid - distance], prefix);
        barrier(CLK_LOCAL_MEM_FENCE);
        shared[lid] = prefix;
        barrier(CLK_LOCAL_MEM_FENCE);
      }
      if (n < end && !only_carries) WRITE(n, prefix);
      carry = shared[GROUP - 1];
      barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (only_carries && lid == 0) split_carries[task] = carry;
  }
#elif CPU_SCHEDULE && LANES == 1
  const long share = (lines.count - 1) / get_global_size(0) + 1;
  FOR_EACH_RUN_BETWEEN(lines, run, get_global_id(0) * share, (get_global_id(0) + 1) * share) {
    OUTER_LOOP for (long lane = 0; lane < run.length; lane++) {
      State state = START;
      OUTER_LOOP for (long n = 0; n < line.length; n++) {
        state = combine(state, READ(n));
        WRITE(n, state);
      }
    }
  }
#else
  // A work-item carries LANES neighbouring lines along together.
  FOR_EACH_TASK(task, (lines.count + LANES - 1) / LANES) {
    FOR_EACH_RUN_BETWEEN(lines, run, task * LANES, (task + 1) * LANES) {
      const int lanes = LANES == 1 ? 1 : run.length;
      State states[LANES];
      for (int lane = 0; lane < lanes; lane++) states[lane] = START;
      for (long n = 0; n < line.length; n++) {
#if LANES > 1
        VECTOR_LOOP
#endif
        for (int lane = 0; lane < lanes; lane++) {
          states[lane] = combine(states[lane], READ(n));
          WRITE(n, states[lane]);
        }
      }
    }
  }
#endif
}
