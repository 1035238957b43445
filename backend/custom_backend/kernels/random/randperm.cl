// The cpu schedule's way to sort positions by random keys. Keys are uniform, so two radix passes over
// their leading bits leave almost nothing to do. The order is that of a stable sort.
#include "core/common.cl"

// `keys` and `positions` lie in buckets by the keys' first `known` of `bits` bits. Bucket b starts at
// starts[b * step]. With no bits known there is one bucket, and neither array need be filled in.
KERNEL sort_buckets(global const ulong *keys, global const long *positions, global const long *starts,
                     global ulong *sorted_keys, global long *sorted_positions, global uint *cells,
                     long count, long bits, long known, long step) {
  FOR_EACH_TASK(bucket, 1L << known) {
    const long begin = known ? starts[bucket * step] : 0;
    const long end = known ? starts[(bucket + 1) * step] : count;
    const ulong size = end - begin;
    global uint *next = cells + begin;
#define REST(i) (keys[i] << (64 - bits + known))
#define CELL(i) ((REST(i) >> 32) * size >> 32)
    for (long i = 0; i < size; i++) next[i] = 0;
    for (long i = begin; i < end; i++) next[CELL(i)]++;
    for (uint i = 0, total = 0; i < size; i++) {
      total += next[i];
      next[i] = total - next[i];
    }
    for (long i = begin; i < end; i++) {
      const long to = begin + next[CELL(i)]++;
      sorted_keys[to] = REST(i);
      sorted_positions[to] = known ? positions[i] : i;
    }
    // Most cells hold one or two. Two passes of exchanges without branches order nearly all.
    for (int pass = 0; pass < 2 && size; pass++) {
      ulong key = sorted_keys[begin];
      long position = sorted_positions[begin];
      for (long i = begin + 1; i < end; i++) {
        const ulong other = sorted_keys[i];
        const long other_position = sorted_positions[i], swaps = -(long)(other < key);
        const ulong key_change = (key ^ other) & swaps;
        const long position_change = (position ^ other_position) & swaps;
        sorted_keys[i - 1] = key ^ key_change, sorted_positions[i - 1] = position ^ position_change;
        key = other ^ key_change, position = other_position ^ position_change;
      }
      sorted_keys[end - 1] = key, sorted_positions[end - 1] = position;
    }
    for (long i = begin + 1; i < end; i++) {
      const ulong key = sorted_keys[i];
      if (sorted_keys[i - 1] <= key) continue;
      const long position = sorted_positions[i];
      long to = i;
      for (; to > begin && sorted_keys[to - 1] > key; to--) {
        sorted_keys[to] = sorted_keys[to - 1], sorted_positions[to] = sorted_positions[to - 1];
      }
      sorted_keys[to] = key, sorted_positions[to] = position;
    }
  }
}
