// Decodes the rows of a block-scaled table that `ids` name. A bad id yields zeros.
#include "core/status.cl"
#include "quantization/scaled_values.cl"

typedef struct {
  long count, rows, length, block, row_bytes, row_scales;
  long ids, out, elements, scales, tensor_scale;  // offsets
} LookupParams;

#define STRIP (CPU_SCHEDULE ? 4096 : SPAN)

KERNEL look_up(LookupParams params, global const STORAGE(INDEX) *ids, global Stored *out, global const uchar *elements,
               global const Scale *scales, global const float *tensor_scales, global Status *status) {
  const long strips = max((params.length + STRIP - 1) / STRIP, 1L);
  FOR_EACH_TASK(task, params.count * strips) {
    const long place = task / strips, start = task % strips * STRIP, id = ids[params.ids + place];
    const bool is_good = in_range(id, 0, params.rows);
    if (!is_good) raise_flag(status);
    for (long first = start; first < min(start + STRIP, params.length); first += SPAN) {
      Floats values = 0;
      if (is_good) {
        const float tensor_scale = tensor_scale_at(tensor_scales, params.tensor_scale + (ROW_SCALES ? id : 0));
        const Row row = {elements + params.elements + id * params.row_bytes, scales + params.scales + id * params.row_scales,
                         tensor_scale, params.length, params.block};
        values = row_values(row, first, params.length - first);
      }
      store_values(values, out + params.out + place * params.length + first, params.length - first);
    }
  }
}
