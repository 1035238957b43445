// The loops of generated kernels, in both schedules. generated.py defines the macros in capitals
// that are not defined here.
//
// A kernel's innermost dimension is cut into spans, and those into blocks of lanes. On the gpu schedule
// both are one element. A tile is a span or, where rows are reduced, a row. A reduction makes one pass
// over its row for each accumulator that depends on the one before. It may be SPLIT: then each pass is
// a launch, or stage, of its own, and leaves its accumulators in `partials`.
#include "core/status.cl"
#include "core/types.cl"
#include "reductions/range.cl"

typedef VALUE(INDEX) Index;

INLINE long floor_div(long a, long b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }
INLINE long floor_mod(long a, long b) { return a - floor_div(a, b) * b; }

#define SPANS(size) (((size) + SPAN - 1) / SPAN)
#define FOR_EACH_BLOCK(span, size)                                                               \
  OUTER_LOOP for (Index first = (span) * SPAN, end = min(first + SPAN, (Index)(size)), count;              \
       count = min(end - first, (Index)WIDTH), first < end; first += WIDTH)

#if NATIVE_CPU
// The last lanes make one masked vector. A compiler would take them one by one. The global
// offset is 0, and keeps the sum from becoming a bitwise or, which Intel's runtime takes for a gather.
#define FOR_EACH_LANE(body)                                                             \
  {                                                                                     \
    const long whole = count & ~15, tail = whole + get_global_offset(2);                \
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
#define FOR_EACH_LANE_SERIALLY(body) OUTER_LOOP for (Index lane = 0; lane < count; lane++) { body }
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

// An operand that is contiguous across the lanes is read in bands of 16 positions, and transposed.
#define BANDS(size) (((size) + 15) / 16)
#define FOR_EACH_IN_BAND(position, size) \
  OUTER_LOOP for (Index position = band * 16; position < min(band * 16 + 16, (Index)(size)); position++)
#define TRANSPOSE_BAND(Type, transposed, address, stride, size)                                                      \
  Type transposed[16 * WIDTH] __attribute__((aligned(CACHE_LINE)));                                        \
  OUTER_LOOP for (Index from = 0; from < count; from += 16) {                                          \
    if (NATIVE_CPU && from + 16 <= count && band * 16 + 16 <= (size)) {                                \
      Type##16 rows[16], next[16];                                                                     \
      UNROLL for (int k = 0; k < 16; k++) rows[k] = vload16(0, (address) + (from + k) * (stride));     \
      UNROLL for (int level = 0; level < 4; level++) {                                                    \
        UNROLL for (int k = 0; k < 8; k++) {                                                           \
          next[k] = (Type##16)(rows[2 * k].even, rows[2 * k + 1].even);                                \
          next[k + 8] = (Type##16)(rows[2 * k].odd, rows[2 * k + 1].odd);                              \
        }                                                                                              \
        UNROLL for (int k = 0; k < 16; k++) rows[k] = next[k];                                         \
      }                                                                                                \
      UNROLL for (int k = 0; k < 16; k++) vstore16(rows[k], 0, transposed + k * WIDTH + from);             \
    } else {                                                                                           \
      OUTER_LOOP for (Index lane = from; lane < min(from + 16, count); lane++)                         \
        FOR_EACH_IN_BAND(k, size) transposed[k % 16 * WIDTH + lane] = (address)[lane * (stride) + k % 16]; \
    }                                                                                                  \
  }

#if SPLIT
#define STAGE_PARAMETERS , long stage, long splits, long tasks_per_tile, global ulong *partials
#define TASKS_PER_TILE tasks_per_tile
#define RUNS(pass) (stage < 0 || stage == (pass))
#define PARTIAL(Type, number, split, output_index, outputs) \
  ((global Type *)(partials + (number) * splits * (outputs)))[(split) * (outputs) + (output_index)]
#else
#define STAGE_PARAMETERS
#define TASKS_PER_TILE 1
#define RUNS(pass) true
#endif

// A TEAM of work-items shares each tile. Those beyond the last tile do no work, but still reach the barriers.
#if TEAM == 1
#define MEMBER 0
#define FOR_EACH_TILE(tiles) OUTER_LOOP FOR_EACH_TASK(task, (tiles) * TASKS_PER_TILE)
#define IS_IDLE(tiles) false
#define OWN_TASK task
#else
#define MEMBER ((int)get_local_id(0) % TEAM)
#define FOR_EACH_TILE(tiles) \
  for (long lead = get_group_id(0) * (GROUP / TEAM); lead < (tiles) * TASKS_PER_TILE; lead += get_global_size(0) / TEAM)
#define OWN_TASK (lead + (long)get_local_id(0) / TEAM)
#define IS_IDLE(tiles) (OWN_TASK >= (tiles) * TASKS_PER_TILE)
#endif

#define TAKE_TILE(tiles)                                                  \
  const bool is_idle = IS_IDLE(tiles);                                    \
  const Index own_task = is_idle ? (tiles) * TASKS_PER_TILE - 1 : OWN_TASK;       \
  const Index split = SPLIT ? own_task / (tiles) : 0, tile = own_task - split * (tiles); \
  const bool is_leader = !is_idle && MEMBER == 0

#define FOR_EACH_STEP(steps)                                                                  \
  OUTER_LOOP for (Index steps_per_split = ((steps) + TASKS_PER_TILE - 1) / TASKS_PER_TILE, step = split * steps_per_split + MEMBER,       \
             stop = is_idle ? 0 : min((split + 1) * steps_per_split, (Index)(steps));                  \
       step < stop; step += TEAM)
#define FOR_EACH_SPLIT for (long other = MEMBER; other < splits; other += TEAM)

// REDUCE_ROW combines a row's accumulators pairwise, each at j into that at i, until
// TEAM_ACCS(acc)[LEADER] has them all. REDUCE_TEAM is for accumulators whose lanes have been combined
// already.
#if TEAM == 1
#define DECLARE_TEAM_ACCS(Type, acc)
#define TEAM_ACCS(acc) acc
#define PUBLISH(acc)
#define LEADER 0
#define SYNC()
#define REDUCE_ROW(combine) for (int j = 1, i = 0; j < WIDTH; j++) { combine }
#define REDUCE_TEAM(combine)
#else
#define DECLARE_TEAM_ACCS(Type, acc) local Type acc##_team[GROUP]
#define TEAM_ACCS(acc) acc##_team
#define PUBLISH(acc) acc##_team[get_local_id(0)] = acc[0]
#define LEADER (get_local_id(0) - MEMBER)
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define REDUCE_ROW(combine)                                     \
  SYNC();                                              \
  for (int distance = TEAM / 2; distance; distance /= 2) {      \
    const int i = get_local_id(0), j = i + distance;      \
    if (MEMBER < distance) { combine }                       \
    SYNC();                                            \
  }
#define REDUCE_TEAM REDUCE_ROW
#endif

// Reduces the lanes of one float accumulator. COMBINE is one of these, which serve vectors too.
#define COMBINE_sum(a, b) ((a) + (b))
#define COMBINE_prod(a, b) ((a) * (b))
#define COMBINE_amax(a, b) ((b) != (b) || (a) < (b) ? (b) : (a))
#define COMBINE_amin(a, b) ((b) != (b) || (b) < (a) ? (b) : (a))
#if WIDTH == 1
#define REDUCE_LANES(Type, acc, COMBINE)
#else
#define REDUCE_LANES(Type, acc, COMBINE)                                \
  {                                                                  \
    Type##16 all = vload16(0, acc);                                \
    UNROLL for (int vector = 1; vector < WIDTH / 16; vector++) {     \
      const Type##16 next = vload16(vector, acc);                  \
      all = COMBINE(all, next);                                         \
    }                                                                \
    const Type##8 eight = COMBINE(all.lo, all.hi);                      \
    const Type##4 four = COMBINE(eight.lo, eight.hi);                   \
    const Type##2 two = COMBINE(four.lo, four.hi);                      \
    acc[0] = COMBINE(two.x, two.y);                                   \
  }
#endif
