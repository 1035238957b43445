// Draws categories by inverting each row's distribution. Weights become integers, 2^38 for the
// largest, so that sums are exact in any order and a weight of zero is never drawn.
// A row is folded into `columns` columns: `tally` sums them cumulatively, and `pick` bisects those.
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

#ifdef BUILD_tally
// A row has one work-group or, if it is SPLIT, one for each of its parts. Then the three stages are
// launches of their own, and `part_tops` and `part_sums` carry each part's results to the next.
#if SPLIT
#define PARTS parts
#define RUNS(number) (stage == (number))
#else
#define PARTS 1
#define RUNS(number) true
#endif

// `faults` gets two numbers a row: a bad weight, and no positive weight.
KERNEL tally(global const STORAGE(T) *weights, long offset, long rows, long row_stride, long width,
             long columns, global Real *largests, global long *totals, global uchar *faults,
             global Status *status
#if SPLIT
             , long stage, long parts, global Real *part_tops, global long *part_sums
#endif
) {
  local Real tops[GROUP];
  local long scratch[GROUP];
  const int me = get_local_id(0);
  for (long task = get_group_id(0); task < rows * PARTS; task += get_num_groups(0)) {
    const long row = task / PARTS, part = task % PARTS;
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
    VECTOR_LOOP for (long i = part * GROUP + me; i < (RUNS(0) ? width : 0); i += PARTS * GROUP) {
      const Real weight = DECODE(T, own[i]);
      const ORDINAL ordinal = PASTE(as_, ORDINAL)(weight >= 0 ? weight : (Real)INFINITY);
      top = ordinal > top ? ordinal : top;
    }
    tops[me] = AS_REAL(top);
#if SPLIT
    if (stage > 0 && me < parts) tops[me] = part_tops[row * parts + me];
#endif
    barrier(CLK_LOCAL_MEM_FENCE);
    Real largest = 0;
    for (int item = 0; item < GROUP; item++) largest = max(largest, tops[item]);
    barrier(CLK_LOCAL_MEM_FENCE);
    const bool is_valid = largest > 0 && largest < INFINITY;
    if (me == 0 && part == 0 && RUNS(1)) {
      faults[2 * row] = largest == INFINITY;
      faults[2 * row + 1] = largest == 0;
      largests[row] = is_valid ? largest : 0;
      if (!is_valid) raise_flag(status);
    }

    global long *sums = totals + row * columns;
    const long share = (columns + PARTS - 1) / PARTS, begin = part * share, end = min(begin + share, columns);
    const long summed = is_valid && RUNS(1) ? width : 0, scanned = RUNS(1) ? end : 0;
    for (long column = begin + me; column < scanned; column += GROUP) sums[column] = 0;
    for (long first = 0; first < summed; first += columns) {
      const long length = min(end, summed - first);
      VECTOR_LOOP for (long column = begin + me; column < length; column += GROUP) {
        sums[column] += fixed_point(own[first + column], largest);
      }
    }
    long before = 0;
    for (long first = begin; first < scanned; first += GROUP) {
      const long sum = first + me < end ? sums[first + me] : 0;
      long total = sum;
#if CPU_SCHEDULE
      const long earlier = 0;
#else
      const long earlier = sum_before(scratch, sum, &total);
#endif
      if (first + me < end) sums[first + me] = before + earlier + sum;
      before += total;
    }
#if SPLIT
    if (me == 0 && stage == 0) part_tops[task] = largest;
    if (me == 0 && stage == 1) part_sums[task] = before;
    sum_before(scratch, stage == 2 && me < part ? part_sums[row * parts + me] : 0, &before);
    for (long column = begin + me; stage == 2 && column < end; column += GROUP) sums[column] += before;
#endif
  }
}
#endif

#ifdef BUILD_pick
KERNEL pick(global const STORAGE(T) *weights, long offset, long rows, long row_stride, long width,
            long columns, global const Real *largests, global const long *totals, PhiloxState stream,
            long samples, global long *out, long out_offset) {
  FOR_EACH_TASK(task, rows * samples) {
    const long row = task / samples;
    global const STORAGE(T) *own = weights + offset + row * row_stride;
    global const long *sums = totals + row * columns;
    uint words[4];
    philox(stream, task, words);
    long left = mul_hi(upsample(words[0], words[1]), (ulong)sums[columns - 1]);
    long category = 0;
    if (largests[row] > 0) {
      for (long end = columns - 1; category < end;) {
        const long middle = (category + end) / 2;
        if (sums[middle] > left) end = middle;
        else category = middle + 1;
      }
      if (category) left -= sums[category - 1];
      while (category + columns < width && (left -= fixed_point(own[category], largests[row])) >= 0) {
        category += columns;
      }
    }
    out[out_offset + task] = category;
  }
}
#endif
