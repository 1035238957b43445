// Checks one index array, and turns it into slots that later kernels can trust.
#include "core/status.cl"
#include "core/types.cl"
#include "core/walk.cl"

#ifdef BUILD_check
KERNEL check(Walk walk, global const STORAGE(INDEX) *index, long low, long size,
             global Status *status) {
  int bad = 0;
  FOR_EACH_RUN(walk, run) {
    VECTOR_LOOP for (long i = 0; i < run.length; i++) {
      bad |= !in_range(index[AT(walk, run, 0, i)], low, size);
    }
  }
  if (bad) raise_flag(status);
}
#endif

#ifdef BUILD_resolve
// slot = index * weight, added to the slot so far with ADD_TO_SLOTS. With UNRAVEL the index counts
// a whole array's elements, and this launch takes one digit of it. The index `skipped` gets the
// largest slot, which writes pass over.
KERNEL resolve(Walk walk, global STORAGE(SLOT) *slots, global const STORAGE(INDEX) *index, long low,
               long size, long weight, long divisor, long modulus, long skipped,
               global Status *status) {
  int bad = 0;
  FOR_EACH_RUN(walk, run) FOR_EACH_BLOCK(run, first, last) {
    PREFETCH_AHEAD(run, 1, index, first, last);
#if STEP_CLASS(1) == 2 && !UNRAVEL
    UNROLLED_LOOP
#else
    VECTOR_LOOP
#endif
    for (long i = first; i < last; i++) {
      const long given = index[AT(walk, run, 1, i)];
      const bool valid = in_range(given, low, size);
      bad |= !valid;
      long slot = valid ? wrapped(given, size) : 0;
#if UNRAVEL && DIVIDES_IN_FLOAT64
      slot = int64_quotient(slot, divisor);
      slot -= int64_quotient(slot, modulus) * modulus;
#elif UNRAVEL
      slot = slot / divisor % modulus;
#endif
#if WEIGHTED
      slot *= weight;
#endif
#if ADD_TO_SLOTS
      slot += slots[AT(walk, run, 0, i)];
#endif
      slots[AT(walk, run, 0, i)] = slot == skipped ? -1 : slot;
    }
  }
  if (bad) raise_flag(status);
}
#endif
