// Depthwise correlation with channels last on a CPU, where each channel has one filter.
//
// A strip of pixels by a panel of channels stays in registers. At an edge, a table holds the address of each tap of each
// pixel, which in the padding is that of the zeros after the packed weights. So one loop serves any filter and stride.
#include "convolution/correlation.cl"

#define PANEL 16      // channels
#define PARTS (PANEL / LANES)
#define STRIP 6       // pixels
#define MAX_TAPS 128

typedef global const STORAGE(T) *Address;

// A word holds two bfloat16s, which widen without a shuffle. The even channels then have one vector, and the odd ones the other.
#define SPLITS_PAIRS (IS_BFLOAT16 && PARTS == 2)

INLINE Vector read_part(Address panel, const int part) {
#if SPLITS_PAIRS
  return AS_FLOAT_ACC(part ? load_words(panel) & 0xffff0000 : load_words(panel) << 16);
#else
  return read_vector(panel + part * LANES);
#endif
}

// Without `distances` between taps, the table has a row for each tap.
INLINE void multiply_strip(Address weights, int taps, Address (*table)[STRIP], const long *distances, int channel, Value *results) {
  Vector acc[STRIP][PARTS];
  UNROLL for (int p = 0; p < STRIP; p++) UNROLL for (int v = 0; v < PARTS; v++) acc[p][v] = 0;
  int t = 0;
  OUTER_LOOP do {
    const long shift = channel + (distances ? distances[t] : 0);
    Vector factors[PARTS];
    UNROLL for (int v = 0; v < PARTS; v++) factors[v] = read_part(weights + t * PANEL, v);
    UNROLL for (int p = 0; p < STRIP; p++) UNROLL for (int v = 0; v < PARTS; v++) {
      acc[p][v] = fma(factors[v], read_part(table[distances ? 0 : t][p] + shift, v), acc[p][v]);
    }
  } while (++t < taps);
  UNROLL for (int p = 0; p < STRIP; p++) {
#if SPLITS_PAIRS
    float16 both;
    both.even = acc[p][0], both.odd = acc[p][1];
    vstore16(both, 0, results + p * MAX_RUN);
#else
    UNROLL for (int v = 0; v < PARTS; v++) STORE_ANYWHERE(acc[p][v], results + p * MAX_RUN + v * LANES);
#endif
  }
}

// Fills a pixel's column of the table. `first` is the address of its first tap, or null unless all its taps are inside.
INLINE void locate_taps(const ConvParams *params, Address input, Address zeros, const long *distances, Coords pixel, Address first,
                        Address *column) {
  if (first) {
    OUTER_LOOP for (int t = 0; t < params->taps; t++) column[t * STRIP] = first + distances[t];
    return;
  }
  Coords tap = {0};
  for (int t = 0; t < params->taps; t++, advance(&tap, 1, params->extent)) {
    const long found = input_at(params, pixel, tap, 0);
    column[t * STRIP] = found < 0 ? zeros : input + found;
  }
}

// A task is `split_length` pixels by `tile_rows` panels, which are at most MAX_RUN channels.
KERNEL correlate(PACKED_PARAMETERS ConvParams params, Address input, global STORAGE(OUT) *dense, Address unpacked,
                 EPILOGUE_PARAMETERS) {
  const Epilogue epilogue = EPILOGUE_OF(0, 0);
  const int taps = params.taps, channels = params.groups, panels = (channels + PANEL - 1) / PANEL;
  const int blocks = (panels + params.tile_rows - 1) / params.tile_rows;
  const Address weights = (Address)packed, zeros = weights + (long)panels * taps * PANEL;
  Address table[MAX_TAPS][STRIP];
  Value results[STRIP * MAX_RUN] ALIGNED;
  long distances[MAX_TAPS];
  Coords tap = {0};
  for (int t = 0; t < taps; t++, advance(&tap, 1, params.extent)) {
    distances[t] = 0;
    FOR_EACH_AXIS(a) distances[t] += tap.axis[a] * params.dilation[a] * params.input.axis[a];
  }
  const Coords last_tap = {0, {params.extent[0] - 1, params.extent[1] - 1, params.extent[2] - 1}};
  const long ahead = distances[taps - 1] + STRIP * params.step[2] * params.input.axis[2];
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
      global STORAGE(OUT) *targets[STRIP];
      Coords pixels[STRIP];
      bool is_inside = true;
      OUTER_LOOP for (int p = 0; p < STRIP; p++) {
        const long at = input_at(&params, pixel, (Coords){0}, 0);
        const bool has_all_taps = at >= 0 && input_at(&params, pixel, last_tap, 0) >= 0;
        table[0][p] = has_all_taps ? input + at : 0;
        is_inside &= has_all_taps;
        pixels[p] = pixel, targets[p] = dense + dense_at(&params, pixel, low);
        if (m + p + 1 < end) advance(&pixel, 1, params.length);
      }
      OUTER_LOOP for (int p = 0; !is_inside && p < STRIP; p++) {
        locate_taps(&params, input, zeros, distances, pixels[p], table[0][p], table[0] + p);
      }
      for (int panel = first_panel; panel < end_panel; panel++) {
        const int channel = min(panel * PANEL, channels - PANEL);
        const Address filters = weights + (long)panel * taps * PANEL;
        UNROLL for (int p = 0; p < STRIP; p++) {
          PREFETCH(table[0][p] + channel + ahead);
          PREFETCH(targets[p] + channel - low);
        }
        if (is_inside) multiply_strip(filters, taps, table, distances, channel, results + channel - low);
        else multiply_strip(filters, taps, table, 0, channel, results + channel - low);
      }
      store_block(&epilogue, &columns, targets, 1, m, low, results, MAX_RUN, count, width);
    }
  }
}
