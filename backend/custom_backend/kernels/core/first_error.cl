// Records the first index, in row-major order, that is out of range. Runs as one work-group.
#include "core/status.cl"
#include "core/types.cl"
#include "core/walk.cl"

KERNEL find(Walk walk, global const STORAGE(INDEX) *index, long low, long size, long stage,
            long site, long is_last, IndexShape shape, Origin origin, global Status *status) {
  // Core atomics are 32-bit, so the items elect the one that found the earliest bad index, which stores it.
  local int winner;
  const int me = get_local_id(0);
  const bool wanted = status->raised && !status->recorded;
  if (me == 0) winner = GROUP;
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);

  const long share = (walk.count + GROUP - 1) / GROUP;
  long position = me * share, value = 0;
  bool found = false;
  if (wanted) {
    for (Run run = run_between(&walk, position, position + share); run.length > 0 && !found;
         advance(&walk, &run)) {
      for (long i = 0; i < run.length && !found; i++) {
        value = index[AT(walk, run, 0, i)];
        found = !in_range(value, low, size);
        position += !found;
      }
    }
  }
  if (found) atomic_min(&winner, me);
  barrier(CLK_LOCAL_MEM_FENCE);

  const long precedence = (stage << 56) + position + 1;
  if (winner == me && (!status->precedence || precedence < status->precedence)) {
    status->precedence = precedence;
    status->site = site;
    status->position = position;
    status->value = value;
    status->low = low;
    status->size = size;
    status->shape = shape;
    status->origin = origin;
  }
  if (me == 0 && wanted && is_last) status->recorded = 1;
}
