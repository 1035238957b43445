// The loops of generated kernels, in both schedules. generated.py defines the macros in capitals
// that are not defined here.
//
// A kernel's innermost dimension is cut into spans, and those into blocks of lanes. On the gpu
// schedule both are one element. A tile is a span or, where rows are reduced, a row. A reduction
// goes through steps, in one pass for each total that needs the one before. It may be SPLIT into
// parts: then each pass is a launch, or stage, of its own, and leaves its totals in `partials`.
#include "core/status.cl"
#include "core/types.cl"
#include "reductions/range.cl"

typedef VALUE(INDEX) Index;

INLINE long floor_div(long a, long b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }
INLINE long floor_mod(long a, long b) { return a - floor_div(a, b) * b; }

#if NATIVE_CPU && defined(__clang__)
// Left alone, a compiler unrolls a loop over a known count of lanes, and then vectorises one around it.
#define LANE_LOOP _Pragma("clang loop vectorize(assume_safety) vectorize_width(16) interleave_count(1) unroll(disable)")
#define OUTER_LOOP _Pragma("clang loop vectorize(disable) unroll(disable)")
#else
#define LANE_LOOP
#define OUTER_LOOP
#endif

#define SPANS(size) (((size) + SPAN - 1) / SPAN)
#define FOR_EACH_BLOCK(span, size)                                                               \
  OUTER_LOOP for (Index first = (span) * SPAN, end = min(first + SPAN, (Index)(size)), count;              \
       count = min(end - first, (Index)WIDTH), first < end; first += WIDTH)

#if NATIVE_CPU
// The last lanes make one masked vector. A compiler would take them one by one. The global
// offset is 0, and keeps the sum from becoming a bitwise or, which Intel's runtime takes for a gather.
#define FOR_EACH_LANE(body)                                                             \
  {                                                                                     \
    const long whole = count & ~15, tail = whole + get_global_offset(0);                \
    LANE_LOOP for (long lane = 0; lane < whole; lane++) { body }                        \
    if (whole < count) LANE_LOOP for (long rest = 0; rest < 16; rest++) {               \
      const long lane = tail + rest;                                                    \
      if (lane < count) { body }                                                        \
    }                                                                                   \
  }
#else
#define FOR_EACH_LANE(body) for (Index lane = 0; lane < (WIDTH == 1 ? 1 : count); lane++) { body }
#endif
// For code that seldom runs, and should be short.
#define FOR_EACH_LANE_IN_TURN(body) OUTER_LOOP for (Index lane = 0; lane < count; lane++) { body }
#define ARRAY(Type, name) Type name[WIDTH] __attribute__((aligned(WIDTH == 1 ? 8 : CACHE_LINE)))
#define FILL(array, value) LANE_LOOP for (int lane = 0; lane < WIDTH; lane++) array[lane] = value

// OpenCL's functions are called between the loops over lanes, on explicit vectors where those are faster.
#if NATIVE_CPU
#define FOR_EACH_VECTOR for (int vector = 0; vector * 16 < count; vector++)
#define PAD(array) for (int lane = count; lane % 16; lane++) array[lane] = array[0]
#define GET(array) vload16(vector, array)
#define PUT(array, value) vstore16(value, vector, array)
#else
#define FOR_EACH_VECTOR for (int vector = 0; vector < (WIDTH == 1 ? 1 : count); vector++)
#define PAD(array)
#define GET(array) array[vector]
#define PUT(array, value) array[vector] = value
#endif

#define PREFETCH_BLOCK(address) prefetch_row(address, count * sizeof *(address))

// An operand that is contiguous across the lanes is read in bands of 16 positions, and turned round.
#define BANDS(size) (((size) + 15) / 16)
#define FOR_EACH_IN_BAND(position, size) \
  OUTER_LOOP for (Index position = band * 16; position < min(band * 16 + 16, (Index)(size)); position++)
#define TURN(Type, turned, address, stride, size)                                                      \
  Type turned[16 * WIDTH] __attribute__((aligned(CACHE_LINE)));                                        \
  OUTER_LOOP for (Index from = 0; from < count; from += 16) {                                          \
    if (NATIVE_CPU && from + 16 <= count && band * 16 + 16 <= (size)) {                                \
      Type##16 rows[16], next[16];                                                                     \
      UNROLL for (int k = 0; k < 16; k++) rows[k] = vload16(0, (address) + (from + k) * (stride));     \
      UNROLL for (int turn = 0; turn < 4; turn++) {                                                    \
        UNROLL for (int k = 0; k < 8; k++) {                                                           \
          next[k] = (Type##16)(rows[2 * k].even, rows[2 * k + 1].even);                                \
          next[k + 8] = (Type##16)(rows[2 * k].odd, rows[2 * k + 1].odd);                              \
        }                                                                                              \
        UNROLL for (int k = 0; k < 16; k++) rows[k] = next[k];                                         \
      }                                                                                                \
      UNROLL for (int k = 0; k < 16; k++) vstore16(rows[k], 0, turned + k * WIDTH + from);             \
    } else {                                                                                           \
      OUTER_LOOP for (Index lane = from; lane < min(from + 16, count); lane++)                         \
        FOR_EACH_IN_BAND(k, size) turned[k % 16 * WIDTH + lane] = (address)[lane * (stride) + k % 16]; \
    }                                                                                                  \
  }

#if SPLIT
#define STAGE_PARAMETERS , long stage, long parts, long shares, global ulong *partials
#define SHARES shares
#define RUNS(pass) (stage < 0 || stage == (pass))
#define PARTIAL(Type, number, part, place, places) \
  ((global Type *)(partials + (number) * parts * (places)))[(part) * (places) + (place)]
#else
#define STAGE_PARAMETERS
#define SHARES 1
#define RUNS(pass) true
#endif

// A TEAM of work-items shares each tile. Those beyond the last tile idle along, to meet the barriers.
#if TEAM == 1
#define MEMBER 0
#define FOR_EACH_TILE(tiles) OUTER_LOOP FOR_EACH_TASK(task, (tiles) * SHARES)
#define IS_IDLE(tiles) false
#define OWN_TASK task
#else
#define MEMBER ((int)get_local_id(0) % TEAM)
#define FOR_EACH_TILE(tiles) \
  for (long lead = get_group_id(0) * (GROUP / TEAM); lead < (tiles) * SHARES; lead += get_global_size(0) / TEAM)
#define OWN_TASK (lead + (long)get_local_id(0) / TEAM)
#define IS_IDLE(tiles) (OWN_TASK >= (tiles) * SHARES)
#endif

#define TAKE_TILE(tiles)                                                  \
  const bool is_idle = IS_IDLE(tiles);                                    \
  const Index own_task = is_idle ? (tiles) * SHARES - 1 : OWN_TASK;       \
  const Index part = SPLIT ? own_task / (tiles) : 0, tile = own_task - part * (tiles); \
  const bool leads = !is_idle && MEMBER == 0

#define FOR_EACH_STEP(steps)                                                                  \
  OUTER_LOOP for (Index portion = ((steps) + SHARES - 1) / SHARES, step = part * portion + MEMBER,       \
             stop = is_idle ? 0 : min((part + 1) * portion, (Index)(steps));                  \
       step < stop; step += TEAM)
#define FOR_EACH_PART for (long other = MEMBER; other < parts; other += TEAM)

// FOLD joins a row's totals pairwise, each at j into that at i, until POOL(total)[LEADER] has them all.
// FOLD_TEAM is for totals whose lanes have been joined already.
#if TEAM == 1
#define DECLARE_POOL(Type, total)
#define POOL(total) total
#define SHARE(total)
#define LEADER 0
#define SYNC()
#define FOLD(join) for (int j = 1, i = 0; j < WIDTH; j++) { join }
#define FOLD_TEAM(join)
#else
#define DECLARE_POOL(Type, total) local Type total##_pool[GROUP]
#define POOL(total) total##_pool
#define SHARE(total) total##_pool[get_local_id(0)] = total[0]
#define LEADER (get_local_id(0) - MEMBER)
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define FOLD(join)                                     \
  SYNC();                                              \
  for (int reach = TEAM / 2; reach; reach /= 2) {      \
    const int i = get_local_id(0), j = i + reach;      \
    if (MEMBER < reach) { join }                       \
    SYNC();                                            \
  }
#define FOLD_TEAM FOLD
#endif

// Joins the lanes of one total of floats. JOIN is one of these, which serve vectors too.
#define JOIN_sum(a, b) ((a) + (b))
#define JOIN_prod(a, b) ((a) * (b))
#define JOIN_amax(a, b) ((b) != (b) || (a) < (b) ? (b) : (a))
#define JOIN_amin(a, b) ((b) != (b) || (b) < (a) ? (b) : (a))
#if WIDTH == 1
#define FOLD_LANES(Type, total, JOIN)
#else
#define FOLD_LANES(Type, total, JOIN)                                \
  {                                                                  \
    Type##16 all = vload16(0, total);                                \
    UNROLL for (int vector = 1; vector < WIDTH / 16; vector++) {     \
      const Type##16 next = vload16(vector, total);                  \
      all = JOIN(all, next);                                         \
    }                                                                \
    const Type##8 eight = JOIN(all.lo, all.hi);                      \
    const Type##4 four = JOIN(eight.lo, eight.hi);                   \
    const Type##2 two = JOIN(four.lo, four.hi);                      \
    total[0] = JOIN(two.x, two.y);                                   \
  }
#endif
