// For kernels that pass over a contiguous row of floats several times. A TEAM of work-items shares
// a row, and each takes a Pack at a time: one item and 16 values on the cpu schedule, many items
// and one value on the gpu's. There, long rows that are too few for the device are SPLIT: the team is
// several groups, and each pass is a launch, or stage, which leaves its groups' partial sums for later ones.
#include "core/arithmetic.cl"
#include "core/vector_loads.cl"

typedef struct {
  long count, length;
  long channels, groups;  // for group norm: channels in a row, and rows in a sample
  long offset[8];         // of each array, in the order of the kernel's arguments
} RowsParams;

#if CPU_SCHEDULE
typedef local Value *Shared;
#define WIDTH 16
#if T_BYTES == 8
typedef double16 Vec;
#define LANE_NUMBERS (long16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#define IS_LIVE(left) (LANE_NUMBERS < (left))
#else
typedef float16 Vec;
#define LANE_NUMBERS (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#define IS_LIVE(left) (LANE_NUMBERS < (int)(left))
#endif

#define DEFINE_LOAD(name, dtype) DEFINE_PARTIAL_LOAD(Vec, name, dtype)

INLINE void store(global STORAGE(T) *at, long left, Vec vec) {
  if (left >= WIDTH) {
    PASTE(T, _store)(at, vec);
    return;
  }
  Value lanes[WIDTH];
  vstore16(vec, 0, lanes);
  LANE_LOOP for (int lane = 0; lane < WIDTH; lane++) {
    if (lane < (int)left) at[lane] = ENCODE(T, lanes[lane]);
  }
}

INLINE Vec padded(Vec vec, long left, Value filler) {
  return left >= WIDTH ? vec : select((Vec)filler, vec, IS_LIVE(left));
}

#define DEFINE_ACROSS_TEAM(name, COMBINE, identity)        \
  INLINE Value name(Shared shared, Vec vec) {         \
    vec.lo = COMBINE(vec.lo, vec.hi);                   \
    vec.s0123 = COMBINE(vec.s0123, vec.s4567);          \
    vec.s01 = COMBINE(vec.s01, vec.s23);                \
    return COMBINE(vec.s0, vec.s1);                      \
  }

#define FOR_EACH_ROW(row, n)                                                                \
  local Value *const shared = 0;                                                            \
  for (long rows_per_item = (rows.count + get_global_size(0) - 1) / get_global_size(0),             \
            row = get_global_id(0) * rows_per_item, last = min(row + rows_per_item, rows.count), n = rows.length; \
       row < last; row++)

#else
#define WIDTH 1
typedef Value Vec;

#define DEFINE_LOAD(name, dtype) \
  INLINE Vec name(global const STORAGE(dtype) *at, long left) { return DECODE(dtype, *at); }
INLINE void store(global STORAGE(T) *at, long left, Vec vec) { *at = ENCODE(T, vec); }
INLINE Vec padded(Vec vec, long left, Value filler) { return vec; }

#define DEFINE_IN_GROUP(name, COMBINE)                                             \
  INLINE Value name(local Value *shared, Vec vec) {                           \
    const int lid = get_local_id(0);                                             \
    shared[lid] = vec;                                                          \
    barrier(CLK_LOCAL_MEM_FENCE);                                               \
    for (int distance = TEAM / 2; distance > 0; distance /= 2) {                         \
      if (lid % TEAM < distance) shared[lid] = COMBINE(shared[lid], shared[lid + distance]); \
      barrier(CLK_LOCAL_MEM_FENCE);                                             \
    }                                                                           \
    const Value reduced = shared[lid - lid % TEAM];                                \
    barrier(CLK_LOCAL_MEM_FENCE);                                               \
    return reduced;                                                              \
  }

#if SPLIT
#define MAX_REDUCTIONS 3  // the most that a kernel makes
typedef struct {
  local Value *in_group;
  global Value *partials;  // of the row's next reduction, one for each split
  int stage, splits, pass;
} Progress;
typedef Progress *Shared;

// The result counts only in the stages after this pass's own.
#define DEFINE_ACROSS_TEAM(name, COMBINE, identity)                                              \
  DEFINE_IN_GROUP(name##_in_group, COMBINE)                                                      \
  INLINE Value name(Shared shared, Vec vec) {                                               \
    global Value *partials = shared->partials;                                                    \
    shared->partials += shared->splits;                                                          \
    const int lid = get_local_id(0);                                                           \
    if (shared->pass < shared->stage) vec = lid < shared->splits ? partials[lid] : (identity);    \
    const Value reduced = name##_in_group(shared->in_group, vec);                             \
    if (shared->pass == shared->stage && lid == 0) partials[get_group_id(0) % shared->splits] = reduced; \
    return reduced;                                                                            \
  }

#define STAGE_PARAMETERS , long stage, long splits, global Value *partials
#define FOR_EACH_ROW(row, n)                                                  \
  local Value in_group[GROUP];                                                \
  const long row = (uint)get_group_id(0) / (uint)splits, n = rows.length;      \
  Progress progress = {in_group, partials + row * MAX_REDUCTIONS * splits, stage, splits, 0}; \
  const Shared shared = &progress;
#define NEXT_PASS progress.pass++
#define IS_ACTIVE_PASS (progress.pass == stage)
// In another stage's pass, every member starts beyond the row.
#define MEMBER (IS_ACTIVE_PASS ? (long)get_global_id(0) - row * SPAN : rows.length)
#define SPAN (splits * GROUP)

#else
typedef local Value *Shared;
#define DEFINE_ACROSS_TEAM(name, COMBINE, identity) DEFINE_IN_GROUP(name, COMBINE)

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
#define IS_ACTIVE_PASS true
#define MEMBER (get_local_id(0) % TEAM)
#define SPAN (TEAM * WIDTH)
#endif

#define IS_LEADER(n) (MEMBER == 0 && (n) > 0)
#define FOR_EACH_VEC(i, n) for (long i = MEMBER * WIDTH; i < (n); i += SPAN)
#define PREFETCH_NEXT(at) PREFETCH((global const char *)(at) + 2048)

#define PLUS(a, b) ((a) + (b))
#define LARGER(a, b) ((a) < (b) ? (b) : (a))
DEFINE_LOAD(load, T)
DEFINE_ACROSS_TEAM(team_sum, PLUS, 0)
DEFINE_ACROSS_TEAM(team_max, LARGER, -INFINITY)

// Runs BODY for each pack `i`, and sums what it puts in `term` and `second_term`, lane by lane. Summing in
// blocks keeps a long row accurate.
#define SUM_VECS(i, n, sums, second_sums, BODY)                     \
  Vec sums = 0, second_sums = 0;                                    \
  for (long block = 0; block < (n); block += 64 * SPAN) {       \
    Vec block_sums = 0, block_second_sums = 0;                      \
    const long end = min(block + 64 * SPAN, (n));               \
    for (long i = block + MEMBER * WIDTH; i < end; i += SPAN) { \
      Vec term = 0, second_term = 0;                                  \
      BODY                                                      \
      block_sums += padded(term, (n) - i, 0);                    \
      block_second_sums += padded(second_term, (n) - i, 0);                \
    }                                                           \
    sums += block_sums;                                         \
    second_sums += block_second_sums;                                     \
  }
