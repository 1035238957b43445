// Correlations whose groups have too few channels for a matrix product. Weights and partial
// gradients are arrays of (channel, k), or of (k, channel) with CHANNELS_LAST.
#include "patches.cl"

#define CHANNELS (plan.groups * plan.outputs)
#define PATCH (plan.inputs * plan.taps)
#define WEIGHT_AT(channel, k) (CHANNELS_LAST ? (k) * CHANNELS + (channel) : (channel) * PATCH + (k))
#define FIRST_INPUT(channel) (ONE_TO_ONE ? (channel) : (channel) / plan.outputs * plan.inputs)
#define BLOCK (CPU_SCHEDULE ? 128 : 1)  // channels that a task carries along

// Tasks are blocks of pixels by blocks of channels. Neighbours in memory are neighbouring tasks.
#define FOR_EACH_BLOCK                                                                       \
  for (long blocks = (CHANNELS + plan.tile_rows - 1) / plan.tile_rows, task = get_global_id(0), \
            part, first, count, low, channels;                                               \
       part = CHANNELS_LAST ? task / blocks : task % plan.parts,                             \
       low = (CHANNELS_LAST ? task % blocks : task / plan.parts) * plan.tile_rows,           \
       first = part * plan.part_length, count = min(plan.part_length, plan.pixels - first),  \
       channels = min(plan.tile_rows, CHANNELS - low), task < blocks * plan.parts;           \
       task += get_global_size(0))

#ifdef BUILD_correlate
KERNEL correlate(Plan plan, global const STORAGE(T) *input, global STORAGE(T) *dense,
                 global const STORAGE(T) *weight, global const STORAGE(T) *bias) {
  weight += plan.weight_at;
  FOR_EACH_BLOCK {
#if CPU_SCHEDULE && !CHANNELS_LAST
    Pixels pixels;
    Vector total[MOST_PIXELS / LANES];
    locate_pixels(&plan, &pixels, first, count);
    for (long channel = low; channel < low + channels; channel++) {
      const long first_input = FIRST_INPUT(channel);
      for (int v = 0; v < pixels.vectors; v++) total[v] = 0;
      prefetch_dense(&plan, dense, &pixels, channel);
      Place tap = {0};
      for (long k = 0; k < PATCH; k++, move_on(&tap, 1, plan.extent)) {
        const Line line = line_of(&plan, &pixels, tap, first_input);
        const Value factor = DECODE(T, weight[WEIGHT_AT(channel, k)]);
        if (!tap.axis[2]) prefetch_line(input, &pixels, line.at + plan.input.channel);
        FOR_EACH_PATCH_VECTOR(&plan, input, &pixels, line, total[v] = MULTIPLY_ADD(factor, patch, total[v]))
      }
      write_dense(&plan, dense, &pixels, channel, (const Value *)total, bias_of(&plan, bias, channel));
    }
#else
    const int lanes = CPU_SCHEDULE ? channels : 1;
    Place pixel = place_of(first, plan.length);
    for (long p = 0; p < count; p++, move_on(&pixel, 1, plan.length)) {
      Value total[BLOCK];
      VECTOR_LOOP for (int lane = 0; lane < BLOCK; lane++) total[lane] = 0;
      Place tap = {0};
      for (long t = 0; t < plan.taps; t++, move_on(&tap, 1, plan.extent)) {
        const long at = input_at(&plan, pixel, tap, 0);
        for (long c = 0; at >= 0 && c < (ONE_TO_ONE ? 1 : plan.inputs); c++) {
          const long k = CHANNELS_LAST ? t * plan.inputs + c : c * plan.taps + t;
          VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
            const long from = at + (FIRST_INPUT(low + lane) + c) * CHANNEL_STRIDE(plan.input);
            total[lane] = add_scaled(total[lane], DECODE(T, input[from]),
                                     DECODE(T, weight[WEIGHT_AT(low + lane, k)]));
          }
        }
      }
      global STORAGE(T) *row = dense + dense_at(&plan, pixel, low);
      if (plan.bias_at >= 0) VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
        total[lane] = add(total[lane], DECODE(T, bias[plan.bias_at + low + lane]));
      }
      VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) row[lane] = ENCODE(T, total[lane]);
    }
#endif
  }
}
#endif

#ifdef BUILD_weight_gradient
// Each part of the pixels gives a gradient of its own.
KERNEL weight_gradient(Plan plan, global const STORAGE(T) *input, global const STORAGE(T) *dense,
                       global Value *partials, global const STORAGE(T) *unused) {
  FOR_EACH_BLOCK {
    global Value *out = partials + part * CHANNELS * PATCH;
#if CPU_SCHEDULE && !CHANNELS_LAST
    Pixels pixels;
    Vector gradient[MOST_PIXELS / LANES];
    locate_pixels(&plan, &pixels, first, count);
    gradient[pixels.vectors - 1] = 0;
    for (long channel = low; channel < low + channels; channel++) {
      const long first_input = FIRST_INPUT(channel);
      read_dense(&plan, dense, &pixels, channel, (Value *)gradient);
      prefetch_dense(&plan, dense, &pixels, channel + 1);
      Place tap = {0};
      for (long k = 0; k < PATCH; k++, move_on(&tap, 1, plan.extent)) {
        const Line line = line_of(&plan, &pixels, tap, first_input);
        if (!tap.axis[2]) prefetch_line(input, &pixels, line.at + plan.input.channel);
        Vector total = 0;
        FOR_EACH_PATCH_VECTOR(&plan, input, &pixels, line, total = MULTIPLY_ADD(gradient[v], patch, total))
        out[WEIGHT_AT(channel, k)] = sum_of_lanes(total);
      }
    }
#else
    // A gpu's neighbouring items take neighbouring pixels, unless they take neighbouring channels.
    const bool interleaved = !CPU_SCHEDULE && !CHANNELS_LAST;
    const int lanes = CPU_SCHEDULE ? channels : 1;
    for (long k = 0; k < PATCH; k++) {
      const Place tap = tap_of(&plan, k);
      Value total[BLOCK];
      VECTOR_LOOP for (int lane = 0; lane < BLOCK; lane++) total[lane] = 0;
      Place pixel = place_of(first, plan.length);
      for (long p = interleaved ? part : first; p < (interleaved ? plan.pixels : first + count);
           p += interleaved ? plan.parts : 1, move_on(&pixel, 1, plan.length)) {
        if (interleaved) pixel = place_of(p, plan.length);
        const long at = input_at(&plan, pixel, tap, tap.outer), row = dense_at(&plan, pixel, low);
        if (at >= 0) VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
          const long from = at + FIRST_INPUT(low + lane) * CHANNEL_STRIDE(plan.input);
          total[lane] = add_scaled(total[lane], DECODE(T, input[from]), DECODE(T, dense[row + lane]));
        }
      }
      VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) out[WEIGHT_AT(low + lane, k)] = total[lane];
    }
#endif
  }
}
#endif
