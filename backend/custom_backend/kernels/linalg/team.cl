// One team works on each matrix of a batch: a single work-item if SOLO, or else a work-group.
// Members meet at SYNC and in the team_ functions, so all of them must reach each of those.
#include "linalg/numbers.cl"
#include "matmul/matrix.cl"

typedef struct {
  global Value *at;
  long row, column;  // strides
} MatrixRef;

#define ELEM(grid, i, j) (grid).at[(i) * (grid).row + (j) * (grid).column]

// A kernel's parameter, and then its part for the matrix `number`. COLUMNS knows that they are contiguous.
#define BATCH(Type, name) global Type *name##_data, Matrix name##_layout
#define START(name) (name##_data + name##_layout.offset + number * name##_layout.batch)
#define MATRIX(name) ((MatrixRef){START(name), name##_layout.row, name##_layout.column})
#define COLUMNS(name) ((MatrixRef){START(name), 1, name##_layout.column})

INLINE MatrixRef submatrix(MatrixRef a, int i, int j) { return (MatrixRef){&ELEM(a, i, j), a.row, a.column}; }
INLINE MatrixRef transposed(MatrixRef a) { return (MatrixRef){a.at, a.column, a.row}; }
INLINE MatrixRef column_of(global Value *x) { return (MatrixRef){x, 1, 0}; }

INLINE void swap(global Value *a, global Value *b) {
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
#define INNER_FOR(i, begin, end) VECTOR_LOOP for (int i = (begin); i < (end); i++)
#define SUM_BLOCK 512
#else
#define INNER_FOR(i, begin, end) for (int i = (begin); i < (end); i++)
#define SUM_BLOCK 16
#endif

// Compilers make no vectors of complex numbers, so such a loop starts with these, if its operands are contiguous.
#if NATIVE_CPU && !TINY && T_IS_COMPLEX
#define FOR_EACH_PACKET(i, end, are_contiguous) for (; (are_contiguous) && i + PACKET_SIZE <= (end); i += PACKET_SIZE)
#else
#define FOR_EACH_PACKET(i, end, are_contiguous) while (false)
#endif

// TEAM_FOR deals a loop's iterations out among the members, and TEAM_FOR_INNER does so for an innermost one.
#if SOLO
typedef int Team;
#define FORM_TEAM(team) const Team team = 0
#define FOR_EACH_MATRIX(number, count) FOR_EACH_TASK(number, count)
#define IS_LEADER true
#define SYNC
#define TEAM_FOR(i, begin, end) for (int i = (begin); i < (end); i++)
#define TEAM_FOR_INNER INNER_FOR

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
#define TEAM_FOR(i, begin, end) for (int i = (begin) + MEMBER; i < (end); i += GROUP)
#define TEAM_FOR_INNER TEAM_FOR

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
  TEAM_FOR(i, begin, end) {
    if (abs1(x[i]) > found.size) found = (Largest){abs1(x[i]), i};
  }
  return team_largest(team, found);
}

// The sum of conj(x) y, over their first columns. It goes in stretches, which keeps a long sum accurate.
INLINE Value dot_conj(MatrixRef x, MatrixRef y, int begin, int end) {
  Value acc = 0;
#if NATIVE_CPU && !TINY && T_IS_COMPLEX
  while (x.row == 1 && y.row == 1 && begin + PACKET_SIZE <= end) {
    const int last = min(begin + SUM_BLOCK * PACKET_SIZE, end);
    Packet alike = 0, crossed = 0;
    FOR_EACH_PACKET(begin, last, true) {
      const Packet first = LOAD_PACKET(x.at + begin), second = LOAD_PACKET(y.at + begin);
      alike = fma(first, second, alike), crossed = fma(first, SWAPPED_PARTS(second), crossed);
    }
    Packet sums;
    sums.even = alike.even + alike.odd, sums.odd = crossed.even - crossed.odd;
    const REALS(4) two = (sums.lo.lo + sums.lo.hi) + (sums.hi.lo + sums.hi.hi);
    acc += two.lo + two.hi;
  }
#endif
  for (int first = begin; first < end; first += SUM_BLOCK) {
    const int last = min(first + SUM_BLOCK, end);
    Value sum = 0;
    INNER_FOR(i, first, last) sum += multiply(conjugate(ELEM(x, i, 0)), ELEM(y, i, 0));
    acc += sum;
  }
  return acc;
}

// x += factor y, over their first columns, by one member.
INLINE void axpy(MatrixRef x, Value factor, MatrixRef y, int begin, int end) {
  FOR_EACH_PACKET(begin, end, x.row == 1 && y.row == 1) {
    STORE_PACKET(x.at + begin, packet_fma(LOAD_PACKET(x.at + begin), factor, LOAD_PACKET(y.at + begin)));
  }
  INNER_FOR(i, begin, end) ELEM(x, i, 0) = plus_product(ELEM(x, i, 0), factor, ELEM(y, i, 0));
}

// Likewise by all, each with its TEAM_FOR.
INLINE void team_axpy(MatrixRef x, Value factor, MatrixRef y, int begin, int end) {
#if SOLO
  axpy(x, factor, y, begin, end);
#else
  TEAM_FOR(i, begin, end) ELEM(x, i, 0) = plus_product(ELEM(x, i, 0), factor, ELEM(y, i, 0));
#endif
}

// x -= p[:, :count] q[j, :count]^T: what column j of a matrix still lacks of the update p q^T.
INLINE void apply_pending_update(MatrixRef x, MatrixRef p, MatrixRef q, int j, int count, int begin, int end) {
  for (int k = 0; k < count; k++) team_axpy(x, -ELEM(q, j, k), submatrix(p, 0, k), begin, end);
}

// The source may be `a` itself.
INLINE void load(MatrixRef a, MatrixRef source, int rows, int columns) {
  for (int j = 0; j < columns && a.at != source.at; j++) TEAM_FOR(i, 0, rows) ELEM(a, i, j) = ELEM(source, i, j);
  SYNC;
}

// Column j of the identity.
INLINE void set_unit(MatrixRef x, int j, int rows) {
  for (int i = 0; i < rows; i++) ELEM(x, i, 0) = from_real(i == j);
}
