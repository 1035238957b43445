// Raises the flag unless every element `a` meets CONDITION.
#include "status.cl"
#include "types.cl"
#include "walk.cl"

KERNEL screen(Walk walk, global const STORAGE(T) *values, global Status *status) {
  int bad = 0;
  FOR_EACH_RUN(walk, run) {
    VECTOR_LOOP for (long i = 0; i < run.length; i++) {
      const VALUE(T) a = DECODE(T, values[AT(walk, run, 0, i)]);
      bad |= !(CONDITION);
    }
  }
  if (bad) raise_flag(status);
}
