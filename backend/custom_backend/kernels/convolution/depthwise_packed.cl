// Depthwise correlation with channels last on a CPU, where each channel has one filter.
//
// A strip of pixels by a panel of channels stays in registers. A table holds the address of each tap of each pixel, which
// in the padding is that of the zeros after the packed weights. So one loop serves any filter, stride and edge.
#include "convolution/correlation.cl"

#define PANEL 16      // channels
#define PARTS (PANEL / LANES)
#define STRIP 6       // pixels
#define MAX_TAPS 128
#define MAX_PANELS 16  // of a task

typedef global const STORAGE(T) *Address;

INLINE void locate_taps(const ConvParams *params, Address input, Address zeros, const long *distances, Coords pixel,
                        Address (*table)[STRIP], int p) {
  const Coords last = {0, {params->extent[0] - 1, params->extent[1] - 1, params->extent[2] - 1}};
  const long at = input_at(params, pixel, (Coords){0}, 0);
  if (at >= 0 && input_at(params, pixel, last, 0) >= 0) {
    OUTER_LOOP for (int t = 0; t < params->taps; t++) table[t][p] = input + at + distances[t];
    return;
  }
  Coords tap = {0};
  for (int t = 0; t < params->taps; t++, advance(&tap, 1, params->extent)) {
    const long found = input_at(params, pixel, tap, 0);
    table[t][p] = found < 0 ? zeros : input + found;
  }
}

// A task is `split_length` pixels by `tile_rows` panels.
KERNEL correlate(PACKED_PARAMETERS ConvParams params, Address input, global STORAGE(OUT) *dense, Address unpacked,
                 EPILOGUE_PARAMETERS) {
  const Epilogue epilogue = EPILOGUE_OF(0, 0);
  const int taps = params.taps, channels = params.groups, panels = (channels + PANEL - 1) / PANEL;
  const int blocks = (panels + params.tile_rows - 1) / params.tile_rows;
  const Address weights = (Address)packed, zeros = weights + (long)panels * taps * PANEL;
  Address table[MAX_TAPS][STRIP];
  Value results[STRIP][MAX_PANELS * PANEL] ALIGNED;
  long distances[MAX_TAPS];
  Coords tap = {0};
  for (int t = 0; t < taps; t++, advance(&tap, 1, params.extent)) {
    distances[t] = 0;
    FOR_EACH_AXIS(a) distances[t] += tap.axis[a] * params.dilation[a] * params.input.axis[a];
  }
  FOR_EACH_TASK(task, params.splits * blocks) {
    // The last panel ends with the channels, and so may overlap the one before.
    const int first_panel = task % blocks * params.tile_rows, end_panel = min(first_panel + (int)params.tile_rows, panels);
    const int low = min(first_panel * PANEL, channels - PANEL), width = min(end_panel * PANEL, channels) - low;
    const long first = task / blocks * params.split_length, end = min(first + params.split_length, params.pixels);
    Columns columns;
    prepare_columns(&columns, &epilogue, low, width);
    Coords pixel = coords_of(first, params.length);
    for (long m = first; m < end; m += STRIP) {
      const int count = min(end - m, (long)STRIP);
      long targets[STRIP];
      OUTER_LOOP for (int p = 0; p < STRIP; p++) {
        locate_taps(&params, input, zeros, distances, pixel, table, p);
        targets[p] = dense_at(&params, pixel, low);
        if (m + p + 1 < end) advance(&pixel, 1, params.length);
      }
      for (int panel = first_panel; panel < end_panel; panel++) {
        const int channel = min(panel * PANEL, channels - PANEL);
        Vector acc[STRIP][PARTS];
        UNROLL for (int p = 0; p < STRIP; p++) UNROLL for (int v = 0; v < PARTS; v++) acc[p][v] = 0;
        OUTER_LOOP for (int t = 0; t < taps; t++) {
          UNROLL for (int v = 0; v < PARTS; v++) {
            const Vector factor = read_vector(weights + ((long)panel * taps + t) * PANEL + v * LANES);
            UNROLL for (int p = 0; p < STRIP; p++) acc[p][v] = fma(factor, read_vector(table[t][p] + channel + v * LANES), acc[p][v]);
          }
        }
        UNROLL for (int p = 0; p < STRIP; p++) UNROLL for (int v = 0; v < PARTS; v++) {
          STORE_ANYWHERE(acc[p][v], results[p] + channel - low + v * LANES);
        }
      }
      for (int p = 0; p < count; p++) store_run(&epilogue, &columns, dense + targets[p], 1, m + p, low, results[p], width);
    }
  }
}
