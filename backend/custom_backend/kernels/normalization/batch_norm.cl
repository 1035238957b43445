// Batch norm's statistics. T is the dtype of sums, INPUT of activations, PARAMETER of the vectors.
// A pointwise formula then applies each channel's coefficients.
// A split whose sums leave T's range is summed again in the WIDE dtype, in which splits are also
// combined.
#include "core/types.cl"

typedef VALUE(T) Value;
typedef VALUE(WIDE) Wide;
// Of one split of a channel: sums of a and of a * (x - centre), where a is x - centre or the gradient.
typedef struct { Wide centre, sum, dot_sum; } Sums;

#ifdef BUILD_partial_sums
#include "core/walk.cl"

#define LANES (CPU_SCHEDULE ? 64 : 1)
#define ROWS_AHEAD 16
#define ACCUMULATE(lane, centre, input_at, gradient_at) {                             \
    const Value centred = DECODE(INPUT, input[input_at]) - (centre);                  \
    const Value a = BACKWARD ? DECODE(INPUT, gradient[gradient_at]) : centred;        \
    sum[lane] += a;                                                                   \
    dot_sum[lane] += a * centred;                                                     \
  }
// A forward task first finds its split's mean, so that the squares do not cancel.
#define FOR_EACH_PASS for (int pass = BACKWARD; pass < 2; pass++)
#define FIRST_CENTRE(channel) (BACKWARD ? DECODE(PARAMETER, means[channel]) : 0)

COLD Sums retry_wide(const Walk *walk, global const STORAGE(INPUT) *input,
                 global const STORAGE(INPUT) *gradient, long begin, long count,
                 Sums first) {
  Sums sums = {BACKWARD ? first.centre : 0, 0, 0};
  FOR_EACH_PASS {
    sums.sum = sums.dot_sum = 0;
    FOR_EACH_RUN_BETWEEN(*walk, run, begin, begin + count) for (long i = 0; i < run.length; i++) {
      const Wide centred = DECODE(INPUT, input[AT(*walk, run, 0, i)]) - sums.centre;
      const Wide a = BACKWARD ? DECODE(INPUT, gradient[AT(*walk, run, 1, i)]) : centred;
      sums.sum += a;
      sums.dot_sum += a * centred;
      if (!isfinite(sums.dot_sum)) return first;
    }
    if (!pass) sums.centre = sums.sum / count;
  }
  return sums;
}

// Below `min_squares`, squares that underflowed would matter beside epsilon.
#define STORE_SUMS(at, centre, sum, dot_sum, input_at, gradient_at) {                                   \
    Sums sums = {centre, sum, dot_sum};                                                                 \
    if (WIDE_BYTES > T_BYTES && !(fabs(sum) <= FLT_MAX && fabs(dot_sum) <= FLT_MAX && fabs(dot_sum) >= min_squares)) \
      sums = retry_wide(&walk, input + (input_at), gradient + (gradient_at), begin, count, sums);           \
    out[at] = sums;                                                                                     \
  }

// The walk goes over one channel of input and gradient.
KERNEL partial_sums(Walk walk, global Sums *out, global const STORAGE(INPUT) *input,
                 global const STORAGE(INPUT) *gradient, global const STORAGE(PARAMETER) *means,
                 long means_at, long channels, long input_stride, long gradient_stride,
                 long split_length, Value min_squares) {
  const long splits = (walk.count + split_length - 1) / split_length;
  Value sum[LANES], dot_sum[LANES];
  means += means_at;
#if ACROSS_CHANNELS
  const long blocks = (channels + LANES - 1) / LANES;
  FOR_EACH_TASK(task, blocks * splits) {
    const long split = task / blocks, first = task % blocks * LANES, begin = split * split_length;
    const int lanes = min((long)LANES, channels - first);
    const long count = min(split_length, walk.count - begin);
    Value centre[LANES];
    for (int lane = 0; lane < lanes; lane++) centre[lane] = FIRST_CENTRE(first + lane);
    FOR_EACH_PASS {
      for (int lane = 0; lane < lanes; lane++) sum[lane] = dot_sum[lane] = 0;
      // The first pass asks for rows to come, the second for the next task's.
      const long ahead = pass == BACKWARD ? ROWS_AHEAD : first + LANES < channels ? 0 : split_length;
      const long column = pass == BACKWARD ? first : first + LANES < channels ? first + LANES : 0;
      // Several rows at once save loads and stores of the sums.
#define ACCUMULATE_ROWS(rows)                                                                                  \
  for (; row + rows <= run.length; row += rows) {                                                              \
    UNROLL for (int i = 0; i < rows; i++) {                                                                    \
      prefetch_row(input + AT(walk, run, 0, row + i + ahead) + column, lanes * sizeof *input);                 \
      if (BACKWARD) prefetch_row(gradient + AT(walk, run, 1, row + i + ahead) + column, lanes * sizeof *input); \
    }                                                                                                          \
    VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) UNROLL for (int i = 0; i < rows; i++) {               \
      ACCUMULATE(lane, centre[lane], AT(walk, run, 0, row + i) + first + lane, AT(walk, run, 1, row + i) + first + lane) \
    }                                                                                                          \
  }
      FOR_EACH_RUN_BETWEEN(walk, run, begin, begin + count) {
        long row = 0;
        if (NATIVE_CPU) ACCUMULATE_ROWS(8)
        ACCUMULATE_ROWS(1)
      }
      if (!pass) for (int lane = 0; lane < lanes; lane++) centre[lane] = sum[lane] / count;
    }
    for (int lane = 0; lane < lanes; lane++) {
      STORE_SUMS(split * channels + first + lane, centre[lane], sum[lane], dot_sum[lane], first + lane, first + lane)
    }
  }
#else
#if CPU_SCHEDULE
  FOR_EACH_TASK(task, channels * splits) {
#else
  local Value shared[2][GROUP];
  const int lid = get_local_id(0);
  for (long task = get_group_id(0); task < channels * splits; task += get_num_groups(0)) {
#endif
    const long split = task / channels, channel = task % channels, begin = split * split_length;
    const long count = min(split_length, walk.count - begin);
    const long input_at = channel * input_stride, gradient_at = channel * gradient_stride;
    Value centre = FIRST_CENTRE(channel);
    FOR_EACH_PASS {
      VECTOR_LOOP for (int lane = 0; lane < LANES; lane++) sum[lane] = dot_sum[lane] = 0;
#if CPU_SCHEDULE
      FOR_EACH_RUN_BETWEEN(walk, run, begin, begin + count) FOR_EACH_BLOCK(run, first, end) {
        PREFETCH_AHEAD(run, 0, input + input_at, first, end);
        if (BACKWARD) PREFETCH_AHEAD(run, 1, gradient + gradient_at, first, end);
        VECTOR_LOOP for (int lane = 0; lane < end - first; lane++) {
          ACCUMULATE(lane, centre, input_at + AT(walk, run, 0, first + lane),
                     gradient_at + AT(walk, run, 1, first + lane))
        }
      }
      UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
        for (int lane = 0; lane < distance; lane++) {
          sum[lane] += sum[lane + distance];
          dot_sum[lane] += dot_sum[lane + distance];
        }
      }
#else
      for (long n = lid; n < count; n += GROUP) {
        const Run run = element_at(&walk, begin + n);
        ACCUMULATE(0, centre, input_at + run.at[0], gradient_at + run.at[1])
      }
      shared[0][lid] = sum[0];
      shared[1][lid] = dot_sum[0];
      for (int distance = GROUP / 2; distance > 0; distance /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (lid < distance) UNROLL for (int k = 0; k < 2; k++) shared[k][lid] += shared[k][lid + distance];
      }
      barrier(CLK_LOCAL_MEM_FENCE);
      sum[0] = shared[0][0];
      dot_sum[0] = shared[1][0];
      barrier(CLK_LOCAL_MEM_FENCE);
#endif
      if (!pass) centre = sum[0] / count;
    }
    if (!get_local_id(0)) STORE_SUMS(task, centre, sum[0], dot_sum[0], input_at, gradient_at)
  }
#endif
}

#else
typedef struct {
  long offset, stride;
} VectorLayout;

// A vector's offset and stride. An absent one has the offset -1.
#define VECTOR(name) global STORAGE(PARAMETER) *name, VectorLayout name##_at
#define HAS(name) (name##_at.offset >= 0)
#define ELEMENT(name) name[name##_at.offset + channel * name##_at.stride]
#define READ(name, otherwise) (HAS(name) ? DECODE(PARAMETER, ELEMENT(name)) : (otherwise))
#define WRITE(name, value) if (HAS(name)) ELEMENT(name) = ENCODE(PARAMETER, (Value)(value))

// A channel has one work-item or, where its splits are many, a whole group: BY_GROUPS.
#if BY_GROUPS
#define FOR_EACH_CHANNEL   \
  local Wide shared[GROUP]; \
  for (long channel = get_group_id(0); channel < channels; channel += get_num_groups(0))
#define FOR_EACH_SPLIT for (long split = get_local_id(0); split < splits; split += GROUP)
#define REDUCE_IN_GROUP(acc) acc.value = group_sum(shared, acc.value)
#define IS_LEADER (get_local_id(0) == 0)

INLINE Wide group_sum(local Wide *shared, Wide own) {
  const int lid = get_local_id(0);
  shared[lid] = own;
  for (int distance = GROUP / 2; distance > 0; distance /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lid < distance) shared[lid] += shared[lid + distance];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  own = shared[0];
  barrier(CLK_LOCAL_MEM_FENCE);
  return own;
}
#else
#define FOR_EACH_CHANNEL \
  for (long channel = get_global_id(0); channel < channels; channel += get_global_size(0))
#define FOR_EACH_SPLIT for (long split = 0; split < splits; split++)
#define REDUCE_IN_GROUP(acc)
#define IS_LEADER true
#endif

// Kahan's compensated sum, unless a wider dtype makes that needless.
typedef struct { Wide value, compensation; } KahanSum;
INLINE void add_to(KahanSum *acc, Wide value) {
#if WIDE_BYTES > T_BYTES
  acc->value += value;
#else
  const Wide corrected = value - acc->compensation, next = acc->value + corrected;
  acc->compensation = isfinite(next) ? (next - acc->value) - corrected : 0;
  acc->value = next;
#endif
}

#ifdef BUILD_forward_coefficients
// With no splits, the running statistics are used and not updated.
KERNEL forward_coefficients(global Value *out, global const Sums *sums, long channels, long splits,
                            long split_length, long count, Value momentum, Value epsilon,
                            VECTOR(weight), VECTOR(bias), VECTOR(running_mean), VECTOR(running_var),
                            VECTOR(saved_mean), VECTOR(saved_invstd), VECTOR(saved_var)) {
  FOR_EACH_CHANNEL {
    KahanSum acc = {0, 0}, squares = {0, 0};
    FOR_EACH_SPLIT {
      const Sums partial = sums[split * channels + channel];
      add_to(&acc, partial.centre * ((Wide)min(split_length, count - split * split_length) / count));
      if (isfinite(partial.centre)) add_to(&acc, partial.sum / count);
    }
    REDUCE_IN_GROUP(acc);
    FOR_EACH_SPLIT {
      const Sums partial = sums[split * channels + channel];
      const Wide off = partial.centre - acc.value, length = min(split_length, count - split * split_length);
      add_to(&squares, partial.dot_sum + off * (2 * partial.sum + length * off));
    }
    REDUCE_IN_GROUP(squares);
    if (!IS_LEADER) continue;
    Wide mean = READ(running_mean, 0), variance = READ(running_var, 0);
    if (splits) {
      const Wide old_mean = mean, old_variance = variance;
      mean = acc.value;
      if (squares.value < 0) squares.value = 0;
      variance = squares.value / count;
      WRITE(running_mean, momentum * mean + (1 - momentum) * old_mean);
      WRITE(running_var, momentum * (squares.value / (count - 1)) + (1 - momentum) * old_variance);
    }
    const Wide invstd = splits && variance == 0 && epsilon == 0 ? 0 : 1 / sqrt(variance + epsilon);
    WRITE(saved_mean, mean);
    WRITE(saved_invstd, invstd);
    WRITE(saved_var, variance);
    out[channel] = mean / 2;  // halves, because a distance can exceed the largest value
    out[channels + channel] = 2 * invstd * READ(weight, 1);
    out[2 * channels + channel] = READ(bias, 0);
  }
}
#endif

#ifdef BUILD_backward_coefficients
// `invstd_or_var` is the saved inverse deviation, or with `is_variance` the running variance.
KERNEL backward_coefficients(global Value *out, global const Sums *sums, long channels, long splits,
                             long count, long is_variance, Value epsilon, VECTOR(weight),
                             VECTOR(mean), VECTOR(invstd_or_var), VECTOR(weight_gradient),
                             VECTOR(bias_gradient)) {
  FOR_EACH_CHANNEL {
    KahanSum sum = {0, 0}, dot_sum = {0, 0};
    FOR_EACH_SPLIT {
      add_to(&sum, sums[split * channels + channel].sum);
      add_to(&dot_sum, sums[split * channels + channel].dot_sum);
    }
    REDUCE_IN_GROUP(sum);
    REDUCE_IN_GROUP(dot_sum);
    if (!IS_LEADER) continue;
    const Wide invstd = is_variance ? 1 / sqrt(READ(invstd_or_var, 0) + epsilon) : READ(invstd_or_var, 0);
    WRITE(weight_gradient, dot_sum.value * invstd);
    WRITE(bias_gradient, sum.value);
    out[channel] = READ(mean, 0) / 2;
    out[channels + channel] = invstd * READ(weight, 1);
    out[2 * channels + channel] = sum.value / count;
    // Rounded step by step as on the CPU, unless that leaves the range: the gradient cancels against it.
    const Value dot = dot_sum.value, projection_scale = dot * (Value)invstd * (Value)invstd / count;
    const bool holds = isnormal(dot) && isnormal(projection_scale);
    out[3 * channels + channel] = 2 * (holds ? projection_scale : dot_sum.value * invstd * invstd / count);
  }
}
#endif
#endif
