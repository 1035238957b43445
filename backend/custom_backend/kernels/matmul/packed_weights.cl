// Lays weights out as the micro-kernel reads them. See Note [Packed weights] in the runtime's packed_weights.h.
//
// Each matrix becomes panels of `width` columns and all of k. Within a panel, PACK elements of k lie side by side for each
// column in turn. What is left of `bytes` after the panels is zeros.
#include "core/types.cl"

#define PACKER_ITEMS 64

typedef struct {
  long bytes;
  long sources, offsets[3];
  long matrices, matrix_stride;  // in each source
  long columns, column_stride;
  long sizes[4], strides[4];  // of k, which may be several dimensions
  long width, last_column;    // the second is where the last panel starts
} Packing;

// PACKS_B is 1 for a kernel that packs as it goes if `packed` is null, and 2 for one that is always given panels.
#if PACKS_B
#define PACKED_PARAMETERS \
  global const char *packed, Packing packing, global const void *first_source, global const void *second_source, \
      global const void *third_source,
#define PACKED_MATRIX(item, k) \
  (packed ? packed + (item) * ((packing.columns + NR - 1) / NR) * (((k) + PACK - 1) / PACK) * PACKED_STEP : 0)
#else
#define PACKED_PARAMETERS
#define PACKED_MATRIX(item, k) 0
#endif

#ifdef BUILD_pack_weights
#define STRETCH 128  // elements of k in a task

INLINE STORAGE(T) converted(STORAGE(SOURCE) element) {
  return SOURCE_BYTES == T_BYTES ? element : ENCODE(T, DECODE(SOURCE, element));
}

INLINE long offset_of(const Packing *packing, long k) {
  long offset = 0;
  for (int dim = 3; k && dim >= 0; k /= packing->sizes[dim--]) offset += k % packing->sizes[dim] * packing->strides[dim];
  return offset;
}

KERNEL pack_weights(global STORAGE(T) *packed, Packing packing, global const STORAGE(SOURCE) *first,
                    global const STORAGE(SOURCE) *second, global const STORAGE(SOURCE) *third) {
  const long k = packing.sizes[0] * packing.sizes[1] * packing.sizes[2] * packing.sizes[3], depth = (k + PACK - 1) / PACK * PACK;
  const long across = (packing.columns + packing.width - 1) / packing.width, panels = packing.sources * packing.matrices * across;
  const int width = packing.width;
  long offsets[STRETCH], known = -1;
  FOR_EACH_TASK(task, (depth + STRETCH - 1) / STRETCH * panels) {
    const long panel = task % panels, top = task / panels * STRETCH, matrix = panel / across, source = matrix / packing.matrices;
    const long left = min(panel % across * width, packing.last_column);
    const int rows = min(k - top, (long)STRETCH), columns = min(packing.columns - left, (long)width);
    for (int d = 0; known != top && d < rows; d++) offsets[d] = offset_of(&packing, top + d);
    known = top;
    global const STORAGE(SOURCE) *from = (source == 0 ? first : source == 1 ? second : third) + packing.offsets[source] +
                                         matrix % packing.matrices * packing.matrix_stride + left * packing.column_stride;
    global STORAGE(T) *to = packed + (panel * depth + top) * width;
#define ELEMENT(d, j) to[(d) / PACK * PACK * width + (j) * PACK + (d) % PACK]
    for (long i = 0; (columns < width || rows % PACK) && i < min(depth - top, (long)STRETCH) * width; i++) to[i] = 0;
    if (packing.column_stride == 1) {
      for (uint d = 0; d < rows; d++) VECTOR_LOOP for (int j = 0; j < columns; j++) ELEMENT(d, j) = converted(from[offsets[d] + j]);
    } else for (int j = 0; j < columns; j++, from += packing.column_stride) {
      OUTER_LOOP for (uint d = 0; d < rows; d++) ELEMENT(d, j) = converted(from[offsets[d]]);
    }
  }
  for (long i = panels * depth * width; !get_global_id(0) && i < packing.bytes / T_BYTES; i++) packed[i] = 0;
}
#endif
