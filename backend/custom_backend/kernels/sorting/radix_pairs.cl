// One pass of a stable radix sort of (key, payload) pairs. Each work-group takes one chunk.
// `starts` is indexed by digit, then chunk: `histogram` fills it, and a scan runs in between. On the
// gpu schedule each digit has a scan of its own, and their totals follow the rest.
#include "core/group.cl"
#include "core/types.cl"

typedef STORAGE(KEY) Key;
#define DIGITS (1 << DIGIT_BITS)

INLINE int digit_of(Key key, long shift) { return (key >> shift) & (DIGITS - 1); }

#ifdef BUILD_histogram
KERNEL histogram(global const Key *keys, long count, long chunk, long shift, global long *starts) {
  const long begin = get_group_id(0) * chunk, end = min(begin + chunk, count);
#if CPU_SCHEDULE
  long counts[DIGITS] = {0};
  for (long i = begin; i < end; i++) counts[digit_of(keys[i], shift)]++;
#else
  local uint counts[DIGITS];  // radix_pairs.py keeps a chunk below 2^32
  for (int digit = get_local_id(0); digit < DIGITS; digit += GROUP) counts[digit] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (long i = begin + get_local_id(0); i < end; i += GROUP) {
    atomic_inc(&counts[digit_of(keys[i], shift)]);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
#endif
  for (int digit = get_local_id(0); digit < DIGITS; digit += GROUP) {
    starts[digit * get_num_groups(0) + get_group_id(0)] = counts[digit];
  }
}
#endif

#ifdef BUILD_scan_digits
KERNEL scan_digits(global long *starts, long chunks) {
  local long scratch[GROUP];
  const long digit = get_group_id(0), chunks_per_item = (chunks + GROUP - 1) / GROUP;
  const long begin = get_local_id(0) * chunks_per_item, end = min(begin + chunks_per_item, chunks);
  global long *own = starts + digit * chunks;
  long sum = 0, total;
  for (long i = begin; i < end; i++) sum += own[i];
  sum = sum_before(scratch, sum, &total);
  for (long i = begin; i < end; i++) {
    const long count = own[i];
    own[i] = sum;
    sum += count;
  }
  if (get_local_id(0) == 0) starts[DIGITS * chunks + digit] = total;
}
#endif

#ifdef BUILD_distribute
#if !CPU_SCHEDULE
// A byte for each of the 16 digits, which holds the count before any item of a group of at most 256.
DEFINE_GROUP_SCAN(counts_before, ulong2)

INLINE long count_of(ulong2 packed_counts, int digit) {
  return ((digit < 8 ? packed_counts.x : packed_counts.y) >> (digit % 8 * 8)) & 255;
}
#endif

KERNEL distribute(global const Key *keys, global const Key *payloads, global Key *sorted_keys,
                  global Key *sorted_payloads, long count, long chunk, long shift,
                  global const long *starts) {
  const long begin = get_group_id(0) * chunk, end = min(begin + chunk, count);
  const int lid = get_local_id(0);
#if CPU_SCHEDULE
  long next[DIGITS];
#else
  local long next[DIGITS];
  local ulong2 scratch[GROUP];
#endif
  for (int digit = lid; digit < DIGITS; digit += GROUP) {
    next[digit] = starts[digit * get_num_groups(0) + get_group_id(0)];
#if !CPU_SCHEDULE
    for (int lower = 0; lower < digit; lower++) next[digit] += starts[DIGITS * get_num_groups(0) + lower];
#endif
  }

#if CPU_SCHEDULE
  for (long i = begin; i < end; i++) {
    const long destination = next[digit_of(keys[i], shift)]++;
    sorted_keys[destination] = keys[i];
    sorted_payloads[destination] = payloads[i];
  }
#else
  for (long first = begin; first < end; first += GROUP) {
    const long i = first + lid;
    const Key key = i < end ? keys[i] : 0;
    const int digit = digit_of(key, shift);
    const ulong increment = (ulong)(i < end) << (digit % 8 * 8);
    ulong2 totals;
    const ulong2 before =
        counts_before(scratch, (ulong2)(digit < 8 ? increment : 0, digit < 8 ? 0 : increment), &totals);
    const long destination = next[digit] + count_of(before, digit);
    if (i < end) {
      sorted_keys[destination] = key;
      sorted_payloads[destination] = payloads[i];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    // A digit's last work-item advances its position. A count of 256 has wrapped to 0.
    if (i < end && (count_of(before, digit) + 1) % 256 == count_of(totals, digit)) next[digit] = destination + 1;
  }
#endif
}
#endif
