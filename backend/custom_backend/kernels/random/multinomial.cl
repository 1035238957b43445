// Draws categories by inverting each row's distribution. Weights become integers, 2^38 for the
// largest, so that sums are exact in any order and a weight of zero is never drawn.
// A row is cut into `columns` blocks: `cumulative_weights` scans their sums, and `sample` bisects
// those.
#include "core/group.cl"
#include "random/philox.cl"
#include "core/status.cl"
#include "core/types.cl"

typedef VALUE(T) Real;

// In two halves, because conversions to long are not vectorised.
INLINE long fixed_point(STORAGE(T) weight, Real largest) {
  const Real upper = DECODE(T, weight) / largest * 0x1p19f;
  const int whole = upper;
  return ((long)whole << 19) + (int)((upper - whole) * 0x1p19f);
}

#ifdef BUILD_cumulative_weights
// A row has one work-group or, if it is SPLIT, one for each of its splits. Then the three stages are
// launches of their own, and `split_maxima` and `split_sums` carry each split's results to the next.
#if SPLIT
#define SPLITS splits
#define RUNS(number) (stage == (number))
#else
#define SPLITS 1
#define RUNS(number) true
#endif

// `faults` gets two numbers a row: a bad weight, and no positive weight.
KERNEL cumulative_weights(global const STORAGE(T) *weights, long offset, long rows, long row_stride, long width,
             long columns, global Real *row_maxima, global long *prefix_sums, global uchar *faults,
             global Status *status
#if SPLIT
             , long stage, long splits, global Real *split_maxima, global long *split_sums
#endif
) {
  local Real maxima[GROUP];
  local long scratch[GROUP];
  const int lid = get_local_id(0);
  for (long task = get_group_id(0); task < rows * SPLITS; task += get_num_groups(0)) {
    const long row = task / SPLITS, split = task % SPLITS;
    global const STORAGE(T) *own = weights + offset + row * row_stride;
    // Weights that are valid are ordered as their bits are, and any other counts as infinite.
#if T_BYTES == 8
#define ORDINAL long
#define AS_REAL as_double
#else
#define ORDINAL int
#define AS_REAL as_float
#endif
    ORDINAL top = 0;
    VECTOR_LOOP for (long i = split * GROUP + lid; i < (RUNS(0) ? width : 0); i += SPLITS * GROUP) {
      const Real weight = DECODE(T, own[i]);
      const ORDINAL ordinal = PASTE(as_, ORDINAL)(weight >= 0 ? weight : (Real)INFINITY);
      top = ordinal > top ? ordinal : top;
    }
    maxima[lid] = AS_REAL(top);
#if SPLIT
    if (stage > 0 && lid < splits) maxima[lid] = split_maxima[row * splits + lid];
#endif
    barrier(CLK_LOCAL_MEM_FENCE);
    Real largest = 0;
    for (int item = 0; item < GROUP; item++) largest = max(largest, maxima[item]);
    barrier(CLK_LOCAL_MEM_FENCE);
    const bool is_valid = largest > 0 && largest < INFINITY;
    if (lid == 0 && split == 0 && RUNS(1)) {
      faults[2 * row] = largest == INFINITY;
      faults[2 * row + 1] = largest == 0;
      row_maxima[row] = is_valid ? largest : 0;
      if (!is_valid) raise_flag(status);
    }

    global long *sums = prefix_sums + row * columns;
    const long split_length = (columns + SPLITS - 1) / SPLITS, begin = split * split_length, end = min(begin + split_length, columns);
    const long summed = is_valid && RUNS(1) ? width : 0, scanned = RUNS(1) ? end : 0;
    for (long column = begin + lid; column < scanned; column += GROUP) sums[column] = 0;
    for (long first = 0; first < summed; first += columns) {
      const long length = min(end, summed - first);
      VECTOR_LOOP for (long column = begin + lid; column < length; column += GROUP) {
        sums[column] += fixed_point(own[first + column], largest);
      }
    }
    long before = 0;
    for (long first = begin; first < scanned; first += GROUP) {
      const long sum = first + lid < end ? sums[first + lid] : 0;
      long total = sum;
#if CPU_SCHEDULE
      const long earlier = 0;
#else
      const long earlier = sum_before(scratch, sum, &total);
#endif
      if (first + lid < end) sums[first + lid] = before + earlier + sum;
      before += total;
    }
#if SPLIT
    if (lid == 0 && stage == 0) split_maxima[task] = largest;
    if (lid == 0 && stage == 1) split_sums[task] = before;
    sum_before(scratch, stage == 2 && lid < split ? split_sums[row * splits + lid] : 0, &before);
    for (long column = begin + lid; stage == 2 && column < end; column += GROUP) sums[column] += before;
#endif
  }
}
#endif

#ifdef BUILD_sample
KERNEL sample(global const STORAGE(T) *weights, long offset, long rows, long row_stride, long width,
            long columns, global const Real *row_maxima, global const long *prefix_sums, PhiloxState rng_state,
            long samples, global long *out, long out_offset) {
  FOR_EACH_TASK(task, rows * samples) {
    const long row = task / samples;
    global const STORAGE(T) *own = weights + offset + row * row_stride;
    global const long *sums = prefix_sums + row * columns;
    uint words[4];
    philox(rng_state, task, words);
    long left = mul_hi(upsample(words[0], words[1]), (ulong)sums[columns - 1]);
    long category = 0;
    if (row_maxima[row] > 0) {
      for (long end = columns - 1; category < end;) {
        const long middle = (category + end) / 2;
        if (sums[middle] > left) end = middle;
        else category = middle + 1;
      }
      if (category) left -= sums[category - 1];
      while (category + columns < width && (left -= fixed_point(own[category], row_maxima[row])) >= 0) {
        category += columns;
      }
    }
    out[out_offset + task] = category;
  }
}
#endif
