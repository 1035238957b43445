// Mends a transposed convolution whose weights are not all finite. The correlations put a zero where
// a tap has no input, and that zero times such a weight is NaN in outputs that it never reaches.
#include "convolution/correlation.cl"

// The weights' strides are the plan's weight_step between input channels, and the last three between taps.
KERNEL mend(Plan plan, global const STORAGE(T) *input, global STORAGE(T) *dense, global const STORAGE(T) *weight,
            global const STORAGE(T) *bias, global const int *is_needed, long deep, long down, long across,
            Portion portion) {
  if (!*is_needed) return;
  FOR_EACH_TASK(number, portion.end - portion.first) {
    const long task = portion.first + number, channel = task / plan.pixels, group = channel / plan.outputs;
    const Place pixel = place_of(task % plan.pixels, plan.length);
    global STORAGE(T) *result = dense + dense_at(&plan, pixel, channel);
    if (!isnan(DECODE(T, *result))) continue;
    global const STORAGE(T) *filter =
        weight + plan.weight_at + group * plan.weight_group + channel % plan.outputs * plan.weight_row;
    Value total = bias_of(&plan, bias, channel);
    for (long k = 0; k < plan.inputs * plan.taps && total == total; k++) {
      const Place tap = place_of(k, plan.extent);
      const long at = input_at(&plan, pixel, tap, group * plan.inputs + tap.outer);
      const long place = tap.outer * plan.weight_step + tap.axis[0] * deep + tap.axis[1] * down + tap.axis[2] * across;
      if (at >= 0) total += DECODE(T, input[at]) * DECODE(T, filter[place]);
    }
    *result = ENCODE(T, total);
  }
}
