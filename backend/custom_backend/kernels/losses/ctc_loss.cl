// The recursion of connectionist temporal classification, in logarithms. A sample's states are its
// labels with blanks around them. One work-group takes a sample, a time step at a time.
#include "core/arithmetic.cl"

INLINE Value log_sum_exp(Value a, Value b, Value c) {
  Value largest = maximum(maximum(a, b), c);
  if (largest == -INFINITY) largest = 0;
  return log(exp(a - largest) + exp(b - largest) + exp(c - largest)) + largest;
}

// `paths` and `emissions` are samples x steps x states, and `paths` starts as -inf. `skips` says
// whether a state may follow the one two before it. `direction` is 1, or -1 to go back in time.
KERNEL align(global Value *paths, global const Value *emissions, global const uchar *skips,
             global const long *lengths, long steps, long states, long direction) {
  const long sample = get_group_id(0), duration = lengths[2 * sample];
  const long used = 2 * lengths[2 * sample + 1] + 1;
  for (long step = 0; step < duration; step++) {
    const long row = (sample * steps + (direction > 0 ? step : duration - 1 - step)) * states;
    for (long n = get_local_id(0); n < used; n += GROUP) {
      const long state = direction > 0 ? n : used - 1 - n, before = row - direction * states + state;
      Value arrivals = n < 2 ? 0 : -INFINITY;
      if (step > 0) {
        const bool may_skip = n > 1 && skips[sample * states + state + (direction > 0 ? 0 : 2)];
        arrivals = log_sum_exp(paths[before], n > 0 ? paths[before - direction] : -INFINITY,
                               may_skip ? paths[before - 2 * direction] : -INFINITY);
      }
      paths[row + state] = arrivals + emissions[row + state];
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
  }
}
