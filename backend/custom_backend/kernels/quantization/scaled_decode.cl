// Block-scaled elements to contiguous plain values.
#include "quantization/scaled_values.cl"
#include "core/walk.cl"

#define STRIP (CPU_SCHEDULE ? 4096 : SPAN)

KERNEL decode(Walk outer, Blocking shape, global Stored *values, global const uchar *elements,
              global const Scale *scales, global const float *tensor_scales) {
  const float tensor_scale = tensor_scale_at(tensor_scales, shape.tensor_scale_offset);
  const long width = ALONG_ROWS ? shape.length : shape.width, rows = ALONG_ROWS ? 1 : shape.length;
  const long strips = (width + STRIP - 1) / STRIP;
  FOR_EACH_TASK(task, outer.count * rows * strips) {
    const long line = task / strips, row = line % rows, start = task % strips * STRIP;
    const Run run = element_at(&outer, line / rows);
    global Stored *to = values + run.at[0] + row * shape.value_step;
    global const uchar *codes = elements + run.at[1] + row * shape.element_step;
    global const Scale *row_scales = scales + run.at[2] + row / BLOCK_SIZE(shape.block) * shape.scale_step;
#if ALONG_ROWS
#define DECODED(first, count) row_values((Row){codes, row_scales, tensor_scale, width, shape.block}, first, count)
#else
#define DECODED(first, count)                                  \
  element_values(load_codes(codes + BYTE_OF(first), count)) * \
      scale_values(load_scales(row_scales + first, count), (Uints)(uint)row, tensor_scale)
#endif
    const long end = min(start + STRIP, width);
    long first = start;
    for (; first + SPAN <= end; first += SPAN) {
      PREFETCH(to + first + 512);
      store_values(DECODED(first, SPAN), to + first, SPAN);
    }
    if (first < end) store_values(DECODED(first, end - first), to + first, end - first);
  }
}
