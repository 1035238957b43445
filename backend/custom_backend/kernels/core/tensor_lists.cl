// Lets one launch of an elementwise kernel serve TENSORS sets of dense operands. tensor_lists.py fills it in.
//
// The kernel declares WALKS, and a LIST for each parameter that differs between the sets. Inside FOR_EACH_TENSOR
// it has a `walk`, and each TAKE gives it a parameter by its name. Without TENSORS, there is one set of any layout.
#include "core/walk.cl"

#ifndef TENSORS
#define WALKS Walk walk
#define LIST(type, name) , type name
#define TAKE(type, name)
#define FOR_EACH_TENSOR
#else

// The tensors lie end to end in one range of positions, of which each work-group has a chunk.
typedef struct {
  long chunk;
  long start[TENSORS], end[TENSORS];
  long offset[OPERANDS][TENSORS];
} Walks;

#define WALKS Walks walks
#define NUMBERED(number, type, name) , type name##_##number
#define LIST(type, name) EACH_TENSOR(NUMBERED, type, name)

// Chains of choices, since a GPU would keep an array that is indexed at run time in scratch memory.
#define OR_PARAMETER(number, type, name) tensor == number ? name##_##number:
#define TAKE(type, name) type const name = EACH_TENSOR(OR_PARAMETER, type, name) name##_0;
#define OR_ELEMENT(number, type, array) tensor == number ? array[number]:
#define ELEMENT_OF(array) (EACH_TENSOR(OR_ELEMENT, long, array) 0)

INLINE int tensors_before(const Walks *walks, long position) {
  int count = 0;
  UNROLL for (int tensor = 0; tensor < TENSORS; tensor++) count += walks->end[tensor] <= position;
  return count;
}

// Over the part of one tensor that lies in this group's chunk.
INLINE Walk part_of(const Walks *walks, int tensor) {
  const long start = ELEMENT_OF(walks->start), chunk_start = get_group_id(0) * walks->chunk;
  const long first = max(start, chunk_start), last = min(ELEMENT_OF(walks->end), chunk_start + walks->chunk);
  Walk walk;
  walk.count = walk.chunk = walk.size[0] = max(last - first, 0L);
  UNROLL for (int k = 0; k < OPERANDS; k++) {
    walk.stride[k][0] = STEP_CLASS(k);
    walk.offset[k] = ELEMENT_OF(walks->offset[k]) + (first - start) * STEP_CLASS(k);
  }
  return walk;
}

#define FOR_EACH_TENSOR                                                                             \
  for (int tensor = tensors_before(&walks, get_group_id(0) * walks.chunk),                          \
           last_tensor = tensors_before(&walks, (get_group_id(0) + 1) * walks.chunk - 1);           \
       tensor <= min(last_tensor, TENSORS - 1); tensor++)                                           \
    for (Walk walk = part_of(&walks, tensor); walk.count; walk.count = 0)

#undef FOR_EACH_RUN
#if CPU_SCHEDULE
#define FOR_EACH_RUN(walk, run) FOR_EACH_RUN_BETWEEN(walk, run, 0, (walk).count)
#else
#define FOR_EACH_RUN(walk, run)                                                        \
  for (long position = get_local_id(0); position < (walk).count; position += GROUP)    \
    for (Run run = element_at(&(walk), position); run.length; run.length = 0)
#endif
#endif
