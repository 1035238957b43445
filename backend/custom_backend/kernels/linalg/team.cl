// One team works on each matrix of a batch: a single work-item if SOLO, or else a work-group.
// Members meet at SYNC and in the team_ functions, so all of them must reach each of those.
#include "linalg/numbers.cl"
#include "matmul/matrix.cl"

typedef struct {
  global Value *at;
  long row, column;  // strides
} Grid;

#define CELL(grid, i, j) (grid).at[(i) * (grid).row + (j) * (grid).column]

// A kernel's parameter, and then its part for the matrix `number`. COLUMNS knows that they are contiguous.
#define BATCH(Type, name) global Type *name##_data, Matrix name##_layout
#define START(name) (name##_data + name##_layout.offset + number * name##_layout.batch)
#define GRID(name) ((Grid){START(name), name##_layout.row, name##_layout.column})
#define COLUMNS(name) ((Grid){START(name), 1, name##_layout.column})

INLINE Grid from_cell(Grid a, int i, int j) { return (Grid){&CELL(a, i, j), a.row, a.column}; }
INLINE Grid transposed(Grid a) { return (Grid){a.at, a.column, a.row}; }
INLINE Grid column_of(global Value *x) { return (Grid){x, 1, 0}; }

INLINE void exchange(global Value *a, global Value *b) {
  const Value kept = *a;
  *a = *b;
  *b = kept;
}

typedef struct {
  Real size;
  int index;
} Largest;

// A loop of one member, whose iterations are independent. In TINY matrices, vectors only cost time.
#if NATIVE_CPU && !TINY && !T_IS_COMPLEX
#define ALONG(i, begin, end) VECTOR_LOOP for (int i = (begin); i < (end); i++)
#define STRETCH 512
#else
#define ALONG(i, begin, end) for (int i = (begin); i < (end); i++)
#define STRETCH 16
#endif

// Compilers make no vectors of complex numbers, so such a loop starts with these, if its operands are contiguous.
#if NATIVE_CPU && !TINY && T_IS_COMPLEX
#define BY_NUMBERS(i, end, are_contiguous) for (; (are_contiguous) && i + NUMBERS <= (end); i += NUMBERS)
#else
#define BY_NUMBERS(i, end, are_contiguous) while (false)
#endif

// SHARE deals a loop's iterations out among the members, and SHARE_ALONG does so for an innermost one.
#if SOLO
typedef int Team;
#define FORM_TEAM(team) const Team team = 0
#define FOR_EACH_MATRIX(number, count) FOR_EACH_TASK(number, count)
#define IS_LEADER true
#define SYNC
#define SHARE(i, begin, end) for (int i = (begin); i < (end); i++)
#define SHARE_ALONG ALONG

INLINE Real team_sum(Team team, Real own) { return own; }
INLINE Largest team_largest(Team team, Largest own) { return own; }
#else
#define GATHERERS (GROUP < 8 ? GROUP : 8)
typedef local Largest *Team;
#define FORM_TEAM(team) local Largest team[GROUP + GATHERERS]
#define FOR_EACH_MATRIX(number, count) const long number = get_group_id(0);
#define MEMBER ((int)get_local_id(0))
#define IS_LEADER (MEMBER == 0)
#define SYNC barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define SHARE(i, begin, end) for (int i = (begin) + MEMBER; i < (end); i += GROUP)
#define SHARE_ALONG SHARE

// A tie keeps the earlier. Field by field, since Mesa 25's llvmpipe mixes up the members' copies of a struct.
INLINE void join_with(Real *size, int *index, local const Largest *other, bool adds) {
  const bool wins = other->size > *size || (other->size == *size && other->index < *index);
  *index = wins ? other->index : *index;
  *size = adds ? *size + other->size : wins ? other->size : *size;
}

INLINE Largest team_join(Team team, Real size, int index, bool adds) {
  team[MEMBER].size = size, team[MEMBER].index = index;
  SYNC;
  if (MEMBER < GATHERERS) {
    for (int i = MEMBER + GATHERERS; i < GROUP; i += GATHERERS) join_with(&size, &index, team + i, adds);
    team[GROUP + MEMBER].size = size, team[GROUP + MEMBER].index = index;
  }
  SYNC;
  size = team[GROUP].size, index = team[GROUP].index;
  for (int i = 1; i < GATHERERS; i++) join_with(&size, &index, team + GROUP + i, adds);
  return (Largest){size, index};
}

INLINE Real team_sum(Team team, Real own) { return team_join(team, own, 0, true).size; }
INLINE Largest team_largest(Team team, Largest own) { return team_join(team, own.size, own.index, false); }
#endif

INLINE Real team_maximum(Team team, Real own) { return team_largest(team, (Largest){own, 0}).size; }

// The first element of the greatest magnitude in x[begin:end], or `begin` if none is above 0.
INLINE Largest find_largest(Team team, global const Value *x, int begin, int end) {
  Largest found = {0, begin};
  SHARE(i, begin, end) {
    if (magnitude(x[i]) > found.size) found = (Largest){magnitude(x[i]), i};
  }
  return team_largest(team, found);
}

// The sum of conj(x) y, over their first columns. It goes in stretches, which keeps a long sum accurate.
INLINE Value inner_product(Grid x, Grid y, int begin, int end) {
  Value total = 0;
#if NATIVE_CPU && !TINY && T_IS_COMPLEX
  while (x.row == 1 && y.row == 1 && begin + NUMBERS <= end) {
    const int last = min(begin + STRETCH * NUMBERS, end);
    Numbers alike = 0, crossed = 0;
    BY_NUMBERS(begin, last, true) {
      const Numbers first = NUMBERS_AT(x.at + begin), second = NUMBERS_AT(y.at + begin);
      alike = fma(first, second, alike), crossed = fma(first, SWAPPED_PARTS(second), crossed);
    }
    Numbers sums;
    sums.even = alike.even + alike.odd, sums.odd = crossed.even - crossed.odd;
    const REALS(4) two = (sums.lo.lo + sums.lo.hi) + (sums.hi.lo + sums.hi.hi);
    total += two.lo + two.hi;
  }
#endif
  for (int first = begin; first < end; first += STRETCH) {
    const int last = min(first + STRETCH, end);
    Value sum = 0;
    ALONG(i, first, last) sum += multiply(conjugate(CELL(x, i, 0)), CELL(y, i, 0));
    total += sum;
  }
  return total;
}

// x += factor y, over their first columns, by one member.
INLINE void add_multiple(Grid x, Value factor, Grid y, int begin, int end) {
  BY_NUMBERS(begin, end, x.row == 1 && y.row == 1) {
    PUT_NUMBERS(x.at + begin, plus_multiples(NUMBERS_AT(x.at + begin), factor, NUMBERS_AT(y.at + begin)));
  }
  ALONG(i, begin, end) CELL(x, i, 0) = plus_product(CELL(x, i, 0), factor, CELL(y, i, 0));
}

// Likewise by all, each with its SHARE.
INLINE void add_multiple_together(Grid x, Value factor, Grid y, int begin, int end) {
#if SOLO
  add_multiple(x, factor, y, begin, end);
#else
  SHARE(i, begin, end) CELL(x, i, 0) = plus_product(CELL(x, i, 0), factor, CELL(y, i, 0));
#endif
}

// x -= p[:, :count] q[j, :count]^T: what column j of a matrix still lacks of the update p q^T.
INLINE void catch_up(Grid x, Grid p, Grid q, int j, int count, int begin, int end) {
  for (int k = 0; k < count; k++) add_multiple_together(x, -CELL(q, j, k), from_cell(p, 0, k), begin, end);
}

// The source may be `a` itself.
INLINE void load(Grid a, Grid source, int rows, int columns) {
  for (int j = 0; j < columns && a.at != source.at; j++) SHARE(i, 0, rows) CELL(a, i, j) = CELL(source, i, j);
  SYNC;
}

// Column j of the identity.
INLINE void set_unit(Grid x, int j, int rows) {
  for (int i = 0; i < rows; i++) CELL(x, i, 0) = from_real(i == j);
}
