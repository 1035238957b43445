// The first `wanted` elements of each line in stable sorted order, and their places. The walk goes
// over the lines' first elements; its operands are the input, the values and the indices.
#include "core/types.cl"
#include "core/walk.cl"

typedef STORAGE(KEY) Key;
typedef STORAGE(POSITION) SortIndex;
#define MAX_KEY (~(Key)0)
#define MAX_POSITION (POSITION_BYTES == 8 ? LONG_MAX : UINT_MAX)

typedef struct {
  long length, wanted;
  long flip;  // all ones for descending order
  long step[3];
} LineParams;

// An unsigned number that sorts as the element does. NaN comes last, and the two zeros tie.
INLINE Key key_of(STORAGE(T) stored, long flip) {
  const VALUE(T) value = DECODE(T, stored);
  const Key sign = (Key)1 << (8 * sizeof(Key) - 1);
#if T_IS_FLOAT
#if KEY_BYTES == 8
  const Key bits = as_ulong(value);
#else
  const Key bits = as_uint(value);
#endif
  const Key key = value != value ? MAX_KEY : bits > sign ? ~bits : bits | sign;
#elif T_IS_INT
  const Key key = (Key)value ^ sign;
#else
  const Key key = value;
#endif
  return key ^ (Key)flip;
}

#define ELEMENT(n) input[run.at[0] + (n) * (UNIT_STEP ? 1 : line.step[0])]
#define KEY_AT(n) key_of(ELEMENT(n), line.flip)
#define STORE_RESULT(rank, position)                                    \
  {                                                             \
    values[run.at[1] + (rank) * line.step[1]] = ELEMENT(position); \
    indices[run.at[2] + (rank) * line.step[2]] = position;         \
  }

typedef struct {
  global Key *keys;
  global SortIndex *positions;
} Pairs;

#ifdef BUILD_sort_lines
#define FEW 128

INLINE void swap(Pairs *first, Pairs *other) {
  const Pairs kept = *first;
  *first = *other;
  *other = kept;
}

// Counts the keys before each: no branch to mispredict. There is room to pad them to 16.
INLINE void rank_sort(Pairs *pairs, Pairs *spare, int count) {
  const int padded = (count + 15) & ~15;
  for (int i = count; i < padded; i++) pairs->keys[i] = MAX_KEY;
  for (int first = 0; first < count; first += 16) {
    const PASTE(KEY_NAME, 16) mine = vload16(0, pairs->keys + first);
    const int16 numbers = first + (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    int16 before = 0;
    for (int other = 0; other < count; other++) {
      const Key key = pairs->keys[other];
      before -= convert_int16(key < mine) | (convert_int16(key == mine) & (other < numbers));
    }
    int ranks[16];
    vstore16(before, 0, ranks);
    for (int i = first; i < min(first + 16, count); i++) {
      spare->keys[ranks[i - first]] = pairs->keys[i];
      spare->positions[ranks[i - first]] = pairs->positions[i];
    }
  }
  swap(pairs, spare);
}

// A radix sort over only those bytes in which the keys' range shows.
INLINE void radix_sort(Pairs *pairs, Pairs *spare, long count) {
  Key low = MAX_KEY, high = 0;
  VECTOR_LOOP for (long i = 0; i < count; i++) {
    const Key key = pairs->keys[i];
    low = key < low ? key : low;
    high = key > high ? key : high;
  }
  for (int shift = 0; shift < 8 * sizeof(Key) && (high - low) >> shift; shift += 8) {
    const Pairs from = *pairs, to = *spare;
    SortIndex next[256] = {0}, total = 0;
    for (long i = 0; i < count; i++) next[((from.keys[i] - low) >> shift) & 255]++;
    for (int digit = 0; digit < 256; digit++) {
      total += next[digit];
      next[digit] = total - next[digit];
    }
    for (long i = 0; i < count; i++) {
      const Key key = from.keys[i];
      const SortIndex rank = next[((key - low) >> shift) & 255]++;
      to.keys[rank] = key;
      to.positions[rank] = from.positions[i];
    }
    swap(pairs, spare);
  }
}

// The cpu schedule. Each work-item has two buffers of `capacity` pairs. When one fills, it is sorted
// and cut down to those wanted, and only keys below the last of them can join.
KERNEL sort_lines(Walk lines, LineParams line, global const STORAGE(T) *input, global STORAGE(T) *values,
                   global long *indices, global Key *keys, global SortIndex *positions, long capacity) {
  const long mine = 2 * capacity * get_global_id(0);
  Pairs pairs = {keys + mine, positions + mine}, spare = {keys + mine + capacity, positions + mine + capacity};
  FOR_EACH_TASK(line_index, lines.count) {
    const Run run = element_at(&lines, line_index);
    long count = min(capacity, line.length), n = count;
    VECTOR_LOOP for (long i = 0; i < count; i++) {
      pairs.keys[i] = KEY_AT(i);
      pairs.positions[i] = i;
    }
    for (;;) {
      if (count <= FEW) rank_sort(&pairs, &spare, count);
      else radix_sort(&pairs, &spare, count);
      if (n == line.length) break;
      count = line.wanted;
      const Key bound = pairs.keys[count - 1];
      while (n < line.length && count + 32 <= capacity) {
        const long end = min(n + 32, line.length);
        int has_candidates = end - n < 32;
        if (!has_candidates) VECTOR_LOOP for (int i = 0; i < 32; i++) has_candidates |= KEY_AT(n + i) < bound;
        for (long i = n; has_candidates && i < end; i++) {
          const Key key = KEY_AT(i);
          pairs.keys[count] = key;
          pairs.positions[count] = i;
          count += key < bound;
        }
        n = end;
      }
    }
    for (long rank = 0; rank < line.wanted; rank++) STORE_RESULT(rank, (long)pairs.positions[rank])
  }
}
#endif

#ifdef BUILD_select_few
// The very first of a short line, as a router picks experts. A key and its place share one number.
KERNEL select_few(Walk lines, LineParams line, global const STORAGE(T) *input, global STORAGE(T) *values,
                  global long *indices) {
  FOR_EACH_TASK(line_index, lines.count) {
    const Run run = element_at(&lines, line_index);
    ulong best[KEPT];
    UNROLL for (int rank = 0; rank < KEPT; rank++) best[rank] = ULONG_MAX;
    for (uint n = 0; n < line.length; n++) {
      ulong moving = upsample(KEY_AT(n), n);
      UNROLL for (int rank = 0; rank < KEPT; rank++) {
        const ulong held = best[rank];
        best[rank] = min(held, moving);
        moving = max(held, moving);
      }
    }
    UNROLL for (int rank = 0; rank < KEPT; rank++) {
      if (rank < line.wanted) STORE_RESULT(rank, (long)(uint)best[rank])
    }
  }
}
#endif

// The gpu schedule: `sort_tiles` makes sorted runs, `merge_runs` doubles their width until one is
// left, and `collect` reads it. Each line has `length` pairs. Where few are wanted, nothing is merged:
// `sort_tiles` keeps only the first of each run, and is given those FROM_PAIRS until they make one run.
#ifdef BUILD_sort_tiles
// A bitonic sort in local memory. `width` is a power of two, and a tile holds whole runs.
KERNEL sort_tiles(Walk lines, LineParams line, global const STORAGE(T) *input, global Key *keys,
                   global SortIndex *positions, long width, long kept, long kept_length,
                   global const Key *earlier_keys, global const SortIndex *earlier_positions) {
  local Key tile_keys[TILE];
  local SortIndex tile_positions[TILE];
  const long padded = (line.length + width - 1) / width * width;
  for (long first = get_group_id(0) * TILE; first < lines.count * padded; first += get_num_groups(0) * TILE) {
    for (int slot = get_local_id(0); slot < TILE; slot += GROUP) {
      const long line_index = (first + slot) / padded, n = (first + slot) % padded;
      const bool exists = line_index < lines.count && n < line.length;
#if FROM_PAIRS
      tile_keys[slot] = exists ? earlier_keys[line_index * line.length + n] : MAX_KEY;
      tile_positions[slot] = exists ? earlier_positions[line_index * line.length + n] : MAX_POSITION;
#else
      const Run run = element_at(&lines, line_index);
      tile_keys[slot] = exists ? KEY_AT(n) : MAX_KEY;
      tile_positions[slot] = n;
#endif
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int size = 2; size <= width; size *= 2) {
      for (int distance = size / 2; distance > 0; distance /= 2) {
        for (int pair = get_local_id(0); pair < TILE / 2; pair += GROUP) {
          const int low = 2 * pair - (pair & (distance - 1));
          const int high = low ^ (distance == size / 2 ? size - 1 : distance);
          const Key a = tile_keys[low], b = tile_keys[high];
          const SortIndex first_position = tile_positions[low], second_position = tile_positions[high];
          if (b < a || (a == b && second_position < first_position)) {
            tile_keys[low] = b, tile_keys[high] = a;
            tile_positions[low] = second_position, tile_positions[high] = first_position;
          }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
      }
    }
    for (int slot = get_local_id(0); slot < TILE; slot += GROUP) {
      const long line_index = (first + slot) / padded, n = (first + slot) % padded;
      const long rank = n & (width - 1), to = line_index * kept_length + n / TILE * kept + rank;
      if (line_index < lines.count && n < line.length && rank < kept) {
        keys[to] = tile_keys[slot];
        positions[to] = tile_positions[slot];
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
#endif

#ifdef BUILD_merge_runs
// Each pair finds its rank in the neighbouring run. Those beyond the wanted ones drop out.
KERNEL merge_runs(LineParams line, long count, global const Key *keys, global const SortIndex *positions,
                  global Key *merged_keys, global SortIndex *merged_positions, long width) {
  FOR_EACH_TASK(at, count) {
    const long n = at % line.length, own = n & (width - 1), other = (n - own) ^ width;
    if (own >= line.wanted) continue;
    const Key key = keys[at];
    long low = 0, high = clamp(line.length - other, 0L, min(width, line.wanted));
    while (low < high) {
      const long middle = (low + high) / 2;
      const Key other_key = keys[at - n + other + middle];
      if (other_key < key || (other_key == key && other < n)) low = middle + 1;
      else high = middle;
    }
    const long to = at - (n & width) + low;
    merged_keys[to] = key;
    merged_positions[to] = positions[at];
  }
}
#endif

#ifdef BUILD_collect
KERNEL collect(Walk lines, LineParams line, global const STORAGE(T) *input, global STORAGE(T) *values,
               global long *indices, global const SortIndex *positions) {
  FOR_EACH_TASK(task, lines.count * line.wanted) {
    const long line_index = task / line.wanted, rank = task % line.wanted;
    const Run run = element_at(&lines, line_index);
    const long position = positions[line_index * line.length + rank];
    STORE_RESULT(rank, position)
  }
}
#endif
