// Decodes the rows of a block-scaled table that `ids` name. A bad id yields zeros.
#include "core/status.cl"
#include "quantization/scaled_values.cl"

typedef struct {
  long count, rows, length, block, row_bytes, row_scales;
  long ids, out, elements, scales, tensor_scale;  // offsets
} Plan;

#define STRIP (CPU_SCHEDULE ? 4096 : SPAN)

KERNEL look_up(Plan plan, global const STORAGE(INDEX) *ids, global Stored *out, global const uchar *elements,
               global const Scale *scales, global const float *tensor_scales, global Status *status) {
  const long strips = max((plan.length + STRIP - 1) / STRIP, 1L);
  FOR_EACH_TASK(task, plan.count * strips) {
    const long place = task / strips, start = task % strips * STRIP, id = ids[plan.ids + place];
    const bool is_good = in_range(id, 0, plan.rows);
    if (!is_good) raise_flag(status);
    for (long first = start; first < min(start + STRIP, plan.length); first += SPAN) {
      Floats values = 0;
      if (is_good) {
        const float tensor_scale = tensor_scale_at(tensor_scales, plan.tensor_scale + (ROW_SCALES ? id : 0));
        values = row_values(elements + plan.elements + id * plan.row_bytes, scales + plan.scales + id * plan.row_scales,
                            tensor_scale, first, plan.length - first, plan.block);
      }
      store_values(values, out + plan.out + place * plan.length + first, plan.length - first);
    }
  }
}
