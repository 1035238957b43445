// Corrects a transposed convolution whose weights are not all finite. The correlations put a zero where
// a tap has no input, and that zero times such a weight is NaN in outputs that it never reaches.
#include "convolution/correlation.cl"

// The weights' strides are ConvParams' weight_step between input channels, and the last three between taps.
KERNEL recompute_nans(ConvParams params, global const STORAGE(T) *input, global STORAGE(T) *dense, global const STORAGE(T) *weight,
                      global const int *is_needed, long deep, long down, long across, LaunchChunk chunk, EPILOGUE_PARAMETERS) {
  const Epilogue epilogue = EPILOGUE_OF(0, 0);
  if (!*is_needed) return;
  FOR_EACH_TASK(number, chunk.end - chunk.first) {
    const long task = chunk.first + number, channel = task / params.pixels, group = channel / params.outputs;
    const Coords pixel = coords_of(task % params.pixels, params.length);
    global STORAGE(T) *result = dense + dense_at(&params, pixel, channel);
    if (!isnan(DECODE(T, *result))) continue;
    global const STORAGE(T) *filter =
        weight + params.weight_at + group * params.weight_group + channel % params.outputs * params.weight_row;
    Value acc = 0;
    for (long k = 0; k < params.inputs * params.taps && acc == acc; k++) {
      const Coords tap = coords_of(k, params.extent);
      const long at = input_at(&params, pixel, tap, group * params.inputs + tap.outer);
      const long place = tap.outer * params.weight_step + tap.axis[0] * deep + tap.axis[1] * down + tap.axis[2] * across;
      if (at >= 0) acc += DECODE(T, input[at]) * DECODE(T, filter[place]);
    }
    store_dense(&epilogue, result, channel, 0, acc);
  }
}
