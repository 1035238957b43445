// Steps through OPERANDS strided arrays of one shape. walk.py fills it in; dimension 0 is innermost.
#include "core/common.cl"

typedef struct {
  long offset[OPERANDS];
  long count;  // positions in all
  long chunk;  // consecutive positions for each work-group, where a kernel divides them so
  long size[RANK];
  long stride[OPERANDS][RANK];
} Walk;

// Consecutive positions along dimension 0.
typedef struct {
  long at[OPERANDS];  // each operand's element at the first position
  long coordinate[RANK];
  long length;
  long left;  // positions in this run and those after it
} Run;

// STEPS holds a base-4 digit for each operand: its stride along dimension 0 if that is 0 or 1,
// 3 for -1, else 2. Knowing it at compile time is what lets a loop over a run be vectorised.
#define STEP_CLASS(operand) ((STEPS >> (2 * (operand))) & 3)
#define STEP(walk, operand) \
  (STEP_CLASS(operand) == 2 ? (walk).stride[operand][0] : STEP_CLASS(operand) == 3 ? -1 : STEP_CLASS(operand))
#define AT(walk, run, operand, i) ((run).at[operand] + (i) * STEP(walk, operand))

#if FEW_POSITIONS  // a GPU has no instruction for 64-bit products, and a long routine for quotients
typedef uint Position;
#else
typedef ulong Position;
#endif

INLINE Run run_between(const Walk *walk, long begin, long end) {
  Run run;
  UNROLL for (int k = 0; k < OPERANDS; k++) run.at[k] = walk->offset[k];
  Position rest = begin;
  UNROLL for (int d = 0; d < RANK; d++) {
    const Position size = walk->size[d], outer = d < RANK - 1 && rest >= size ? rest / size : 0;
    run.coordinate[d] = rest - outer * size;
    UNROLL for (int k = 0; k < OPERANDS; k++) run.at[k] += run.coordinate[d] * walk->stride[k][d];
    rest = outer;
  }
  run.left = max(min(end, walk->count) - begin, 0L);
  run.length = min(run.left, walk->size[0] - run.coordinate[0]);
  return run;
}

INLINE Run element_at(const Walk *walk, long position) {
  Run run = run_between(walk, position, position + 1);
  run.length = 1;
  return run;
}

INLINE void advance(const Walk *walk, Run *run) {
  if (!NATIVE_CPU || UNLIKELY(run->coordinate[0] != 0)) {
    UNROLL for (int k = 0; k < OPERANDS; k++) run->at[k] -= run->coordinate[0] * walk->stride[k][0];
  }
  run->coordinate[0] = 0;
  bool carry = true;
  UNROLL for (int d = 1; d < RANK; d++) {
    if (carry) {
      carry = ++run->coordinate[d] == walk->size[d] && d < RANK - 1;
      UNROLL for (int k = 0; k < OPERANDS; k++) run->at[k] += walk->stride[k][d];
      if (carry) {
        run->coordinate[d] = 0;
        UNROLL for (int k = 0; k < OPERANDS; k++) run->at[k] -= walk->size[d] * walk->stride[k][d];
      }
    }
  }
  run->left -= run->length;
  run->length = min(run->left, walk->size[0]);
}

#define FOR_EACH_RUN_BETWEEN(walk, run, begin, end) \
  for (Run run = run_between(&(walk), begin, end); run.length > 0; advance(&(walk), &run))

#define FOR_EACH_RUN_OF_CHUNK(walk, run, number) \
  FOR_EACH_RUN_BETWEEN(walk, run, (number) * (walk).chunk, ((number) + 1) * (walk).chunk)

// A core's own prefetcher keeps too few reads in flight, and stops at every page. Going through a
// run in blocks, and asking ahead for each contiguous operand, streams about a third faster.
#ifndef BLOCK
#define BLOCK 64
#endif
#define FOR_EACH_BLOCK(run, first, last)                                        \
  for (long first = 0, last; last = min(first + BLOCK, (run).length), first < (run).length; \
       first += BLOCK)
#define PREFETCH_AHEAD(run, operand, array, first, last)                                  \
  if (STEP_CLASS(operand) == 1)                                                           \
  prefetch_row((array) + (run).at[operand] + (first) + 8 * BLOCK, BLOCK * sizeof *(array))

// This work-item's share of the walk: long runs on the cpu schedule, single elements on the gpu's.
#if CPU_SCHEDULE
#define FOR_EACH_RUN(walk, run) FOR_EACH_RUN_OF_CHUNK(walk, run, (long)get_global_id(0))
#else
#define FOR_EACH_RUN(walk, run)          \
  FOR_EACH_TASK(position, (walk).count)  \
    for (Run run = element_at(&(walk), position); run.length; run.length = 0)
#endif
