// For kernels that pass over a contiguous row of floats several times. A TEAM of work-items shares
// a row, and each takes a Pack at a time: one item and 16 values on the cpu schedule, many items
// and one value on the gpu's. There, long rows that are too few for the device are SPLIT: the team is
// several groups, and each pass is a launch, or stage, which leaves its groups' totals for later ones.
#include "core/arithmetic.cl"

typedef struct {
  long count, length;
  long channels, groups;  // for group norm: channels in a row, and rows in a sample
  long offset[8];         // of each array, in the order of the kernel's arguments
} Rows;

#if CPU_SCHEDULE
typedef local Value *Shared;
#define WIDTH 16
#if T_BYTES == 8
typedef double16 Pack;
#define LANE_NUMBERS (long16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#define IS_LIVE(left) (LANE_NUMBERS < (left))
#else
typedef float16 Pack;
#define LANE_NUMBERS (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#define IS_LIVE(left) (LANE_NUMBERS < (int)(left))
#endif

#define float32_load(at) vload16(0, at)
#define float64_load(at) vload16(0, at)
#define float16_load(at) vload_half16(0, (global const half *)(at))
#define bfloat16_load(at) as_float16(convert_uint16(vload16(0, at)) << 16)
#define float32_store(at, pack) vstore16(pack, 0, at)
#define float64_store(at, pack) vstore16(pack, 0, at)
#define float16_store(at, pack) vstore_half16_rte(pack, 0, (global half *)(at))
#define bfloat16_store(at, pack) vstore16(to_bfloat16s(pack), 0, at)

INLINE ushort16 to_bfloat16s(float16 pack) {
  const uint16 bits = as_uint16(pack);
  return convert_ushort16(pack != pack ? (uint16)0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

// `left` counts the elements from `at` to the end of the row. Lanes beyond it load zeros.
#define DEFINE_LOAD(name, dtype)                                                  \
  INLINE Pack name(global const STORAGE(dtype) *at, long left) {                  \
    if (left >= WIDTH) return PASTE(dtype, _load)(at);                            \
    Value lanes[WIDTH];                                                           \
    VECTOR_LOOP for (int lane = 0; lane < WIDTH; lane++) {                        \
      lanes[lane] = lane < (int)left ? DECODE(dtype, at[lane]) : 0;               \
    }                                                                             \
    return vload16(0, lanes);                                                     \
  }

INLINE void store(global STORAGE(T) *at, long left, Pack pack) {
  if (left >= WIDTH) {
    PASTE(T, _store)(at, pack);
    return;
  }
  Value lanes[WIDTH];
  vstore16(pack, 0, lanes);
  VECTOR_LOOP for (int lane = 0; lane < WIDTH; lane++) {
    if (lane < (int)left) at[lane] = ENCODE(T, lanes[lane]);
  }
}

INLINE Pack padded(Pack pack, long left, Value filler) {
  return left >= WIDTH ? pack : select((Pack)filler, pack, IS_LIVE(left));
}

#define DEFINE_ACROSS_TEAM(name, JOIN, identity)        \
  INLINE Value name(Shared shared, Pack pack) {         \
    pack.lo = JOIN(pack.lo, pack.hi);                   \
    pack.s0123 = JOIN(pack.s0123, pack.s4567);          \
    pack.s01 = JOIN(pack.s01, pack.s23);                \
    return JOIN(pack.s0, pack.s1);                      \
  }

#define FOR_EACH_ROW(row, n)                                                                \
  local Value *const shared = 0;                                                            \
  for (long share = (rows.count + get_global_size(0) - 1) / get_global_size(0),             \
            row = get_global_id(0) * share, last = min(row + share, rows.count), n = rows.length; \
       row < last; row++)

#else
#define WIDTH 1
typedef Value Pack;

#define DEFINE_LOAD(name, dtype) \
  INLINE Pack name(global const STORAGE(dtype) *at, long left) { return DECODE(dtype, *at); }
INLINE void store(global STORAGE(T) *at, long left, Pack pack) { *at = ENCODE(T, pack); }
INLINE Pack padded(Pack pack, long left, Value filler) { return pack; }

#define DEFINE_IN_GROUP(name, JOIN)                                             \
  INLINE Value name(local Value *shared, Pack pack) {                           \
    const int me = get_local_id(0);                                             \
    shared[me] = pack;                                                          \
    barrier(CLK_LOCAL_MEM_FENCE);                                               \
    for (int reach = TEAM / 2; reach > 0; reach /= 2) {                         \
      if (me % TEAM < reach) shared[me] = JOIN(shared[me], shared[me + reach]); \
      barrier(CLK_LOCAL_MEM_FENCE);                                             \
    }                                                                           \
    const Value joined = shared[me - me % TEAM];                                \
    barrier(CLK_LOCAL_MEM_FENCE);                                               \
    return joined;                                                              \
  }

#if SPLIT
#define JOINS 3  // the most that a kernel makes
typedef struct {
  local Value *in_group;
  global Value *totals;  // of the row's next join, one for each part
  int stage, parts, pass;
} Progress;
typedef Progress *Shared;

// The result counts only in the stages after this pass's own.
#define DEFINE_ACROSS_TEAM(name, JOIN, identity)                                              \
  DEFINE_IN_GROUP(name##_in_group, JOIN)                                                      \
  INLINE Value name(Shared shared, Pack pack) {                                               \
    global Value *totals = shared->totals;                                                    \
    shared->totals += shared->parts;                                                          \
    const int me = get_local_id(0);                                                           \
    if (shared->pass < shared->stage) pack = me < shared->parts ? totals[me] : (identity);    \
    const Value joined = name##_in_group(shared->in_group, pack);                             \
    if (shared->pass == shared->stage && me == 0) totals[get_group_id(0) % shared->parts] = joined; \
    return joined;                                                                            \
  }

#define STAGE_PARAMETERS , long stage, long parts, global Value *totals
#define FOR_EACH_ROW(row, n)                                                  \
  local Value in_group[GROUP];                                                \
  const long row = (uint)get_group_id(0) / (uint)parts, n = rows.length;      \
  Progress progress = {in_group, totals + row * JOINS * parts, stage, parts, 0}; \
  const Shared shared = &progress;
#define NEXT_PASS progress.pass++
#define IS_AT_WORK (progress.pass == stage)
// In another stage's pass, every member starts beyond the row.
#define MEMBER (IS_AT_WORK ? (long)get_global_id(0) - row * SPAN : rows.length)
#define SPAN (parts * GROUP)

#else
typedef local Value *Shared;
#define DEFINE_ACROSS_TEAM(name, JOIN, identity) DEFINE_IN_GROUP(name, JOIN)

// A team beyond the last row must still meet its group's barriers. It gets an empty row 0.
#define FOR_EACH_ROW(row, n)                                                               \
  local Value shared[GROUP];                                                               \
  for (long first = get_group_id(0) * (GROUP / TEAM), row, n;                              \
       row = first + get_local_id(0) / TEAM, n = row < rows.count ? rows.length : 0,       \
            row = n ? row : 0, first < rows.count;                                         \
       first += get_num_groups(0) * (GROUP / TEAM))
#endif
#endif

#if !SPLIT
#define STAGE_PARAMETERS
#define NEXT_PASS
#define IS_AT_WORK true
#define MEMBER (get_local_id(0) % TEAM)
#define SPAN (TEAM * WIDTH)
#endif

#define LEADS(n) (MEMBER == 0 && (n) > 0)
#define FOR_EACH_PACK(i, n) for (long i = MEMBER * WIDTH; i < (n); i += SPAN)
#define LOOK_AHEAD(at) PREFETCH((global const char *)(at) + 2048)

#define PLUS(a, b) ((a) + (b))
#define LARGER(a, b) ((a) < (b) ? (b) : (a))
DEFINE_LOAD(load, T)
DEFINE_ACROSS_TEAM(team_sum, PLUS, 0)
DEFINE_ACROSS_TEAM(team_max, LARGER, -INFINITY)

// Runs BODY for each pack `i`, and sums what it puts in `one` and `other`, lane by lane. Summing in
// blocks keeps a long row accurate.
#define SUM_PACKS(i, n, ones, others, BODY)                     \
  Pack ones = 0, others = 0;                                    \
  for (long block = 0; block < (n); block += 64 * SPAN) {       \
    Pack block_ones = 0, block_others = 0;                      \
    const long end = min(block + 64 * SPAN, (n));               \
    for (long i = block + MEMBER * WIDTH; i < end; i += SPAN) { \
      Pack one = 0, other = 0;                                  \
      BODY                                                      \
      block_ones += padded(one, (n) - i, 0);                    \
      block_others += padded(other, (n) - i, 0);                \
    }                                                           \
    ones += block_ones;                                         \
    others += block_others;                                     \
  }
