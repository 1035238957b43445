// Deformable convolution as im2col, whose columns matmuls then take. Each tap of the filter reads between four pixels.
//
// Every array is contiguous:
//   images   [image, y, x, channel]
//   offsets  [image, offset group, tap, 2, position], and the mask likewise without the 2
//   columns  [image, group, position, tap, channel in the group]
// A segment is a run of channels that are in one group of each kind, and a task takes up to LANES of one.
#define LINES_ARE_CONTIGUOUS 1
#include "core/inner_product.cl"

typedef struct {
  long images, channels, height, width, out_height, out_width, filter_height, filter_width;
  long stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x;
  long groups, offset_groups, segment, has_mask;
  long first_offset, first_mask;
} DeformParams;

#define DEFORM_PARAMETERS \
  DeformParams params, global Value *images, global const Value *offsets, global const Value *mask, global Value *columns
#define TAPS (params.filter_height * params.filter_width)
#define POSITIONS (params.out_height * params.out_width)
#define BLOCKS_A_SEGMENT ((params.segment + LANES - 1) / LANES)
#define BLOCKS (params.channels / params.segment * BLOCKS_A_SEGMENT)
#define FOR_EACH_CORNER(k) UNROLL for (int k = 0; k < 4; k++)
#define FOR_EACH_TAP(tap, i, j) \
  for (long i = 0, tap = 0; i < params.filter_height; i++) OUTER_LOOP for (long j = 0; j < params.filter_width; j++, tap++)

typedef struct {
  long pixel[4];  // in `images`, less the channel. A corner that is outside the image is `absent`
  bool absent[4];
  Value down, across;  // from the first corner
  Value factor;        // the mask's
  long at;             // in the mask
} Sample;

INLINE Sample sample_of(DeformParams params, global const Value *offsets, global const Value *mask, long image, long offset_group,
                        long out_y, long out_x, long i, long j) {
  const long line = ((image * params.offset_groups + offset_group) * params.filter_height + i) * params.filter_width + j;
  const long position = out_y * params.out_width + out_x;
  global const Value *offset = offsets + params.first_offset + 2 * line * POSITIONS + position;
  const Value y = (out_y * params.stride_y - params.pad_y + i * params.dilation_y) + offset[0];
  const Value x = (out_x * params.stride_x - params.pad_x + j * params.dilation_x) + offset[POSITIONS];
  // Far outside, or at NaN, every corner is absent. NaN then stays in the weights.
  const Value near_y = y < -2 ? -2 : y > params.height ? params.height : y, near_x = x < -2 ? -2 : x > params.width ? params.width : x;
  const Value top = floor(near_y), left = floor(near_x);
  const long first_row = top == top ? (long)top : -2, first_column = left == left ? (long)left : -2;
  Sample sample = {.down = near_y - top, .across = near_x - left, .at = line * POSITIONS + position};
  sample.factor = params.has_mask ? mask[params.first_mask + sample.at] : 1;
  FOR_EACH_CORNER(k) {
    const long row = first_row + k / 2, column = first_column + k % 2;
    sample.absent[k] = (ulong)row >= params.height || (ulong)column >= params.width;
    sample.pixel[k] = sample.absent[k] ? 0 : ((image * params.height + row) * params.width + column) * params.channels;
  }
  return sample;
}

INLINE Value weight_of(const Sample *sample, int k) {
  return (k / 2 ? sample->down : 1 - sample->down) * (k % 2 ? sample->across : 1 - sample->across);
}

// Where a channel of the first tap lies in `columns`. The next tap is a group's width further.
INLINE long column_of(DeformParams params, long image, long position, long channel) {
  const long width = params.channels / params.groups, group = channel / width;
  return ((image * params.groups + group) * POSITIONS + position) * TAPS * width + channel - group * width;
}

#define TAKE_BLOCK(block)                                                                       \
  const long within = (block) % BLOCKS_A_SEGMENT * LANES, channel = (block) / BLOCKS_A_SEGMENT * params.segment + within; \
  const long offset_group = channel / (params.channels / params.offset_groups), group_width = params.channels / params.groups; \
  const int lanes = LANES == 1 ? 1 : min(params.segment - within, (long)LANES)

#ifdef BUILD_deformable_im2col
KERNEL deformable_im2col(DEFORM_PARAMETERS) {
  FOR_EACH_TASK(task, params.images * POSITIONS * BLOCKS) {
    const long image = task / BLOCKS / POSITIONS, position = task / BLOCKS % POSITIONS;
    const long out_y = position / params.out_width, out_x = position % params.out_width;
    TAKE_BLOCK(task % BLOCKS);
    global Value *first = columns + column_of(params, image, position, channel);
    FOR_EACH_TAP(tap, i, j) {
      const Sample sample = sample_of(params, offsets, mask, image, offset_group, out_y, out_x, i, j);
      const Value a = weight_of(&sample, 0), b = weight_of(&sample, 1), c = weight_of(&sample, 2), d = weight_of(&sample, 3);
      VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
        Value values[4];
        FOR_EACH_CORNER(k) {
          const Value value = images[sample.pixel[k] + channel + lane];
          values[k] = sample.absent[k] ? 0 : value;
        }
        first[tap * group_width + lane] = sample.factor * (a * values[0] + b * values[1] + c * values[2] + d * values[3]);
      }
    }
  }
}
#endif

#ifdef BUILD_deformable_col2im
// Adds the columns of some positions to `images`. A task owns its channels of one image, so it needs no atomics.
KERNEL deformable_col2im(DEFORM_PARAMETERS, long first_position, long end_position) {
  FOR_EACH_TASK(task, params.images * BLOCKS) {
    const long image = task / BLOCKS;
    TAKE_BLOCK(task % BLOCKS);
    for (long position = first_position; position < end_position; position++) {
      const long out_y = position / params.out_width, out_x = position % params.out_width;
      global const Value *first = columns + column_of(params, image, position, channel);
      FOR_EACH_TAP(tap, i, j) {
        const Sample sample = sample_of(params, offsets, mask, image, offset_group, out_y, out_x, i, j);
        FOR_EACH_CORNER(k) {
          const Value weight = weight_of(&sample, k);
          if (sample.absent[k] || weight == 0) continue;
          VECTOR_LOOP for (int lane = 0; lane < lanes; lane++) {
            images[sample.pixel[k] + channel + lane] += sample.factor * weight * first[tap * group_width + lane];
          }
        }
      }
    }
  }
}
#endif

#ifdef BUILD_offset_gradient
// `columns` holds their gradient. A task is one position of an offset group.
KERNEL offset_gradient(DEFORM_PARAMETERS, global Value *grad_offsets, global Value *grad_mask) {
  const long width = params.channels / params.offset_groups, group_width = params.channels / params.groups;
  FOR_EACH_TASK(task, params.images * params.offset_groups * POSITIONS) {
    const long position = task % POSITIONS, out_y = position / params.out_width, out_x = position % params.out_width;
    const long image = task / POSITIONS / params.offset_groups, offset_group = task / POSITIONS % params.offset_groups;
    FOR_EACH_TAP(tap, i, j) {
      const Sample sample = sample_of(params, offsets, mask, image, offset_group, out_y, out_x, i, j);
      Value dots[4] = {0}, interpolated = 0;
      for (long channel = offset_group * width; channel < (offset_group + 1) * width; channel += params.segment) {
        global const Value *grad = columns + column_of(params, image, position, channel) + tap * group_width;
        FOR_EACH_CORNER(k) {
          if (!sample.absent[k]) dots[k] += inner_product(grad, 1, images + sample.pixel[k] + channel, 1, params.segment);
        }
      }
      FOR_EACH_CORNER(k) interpolated += weight_of(&sample, k) * dots[k];
      global Value *grad_offset = grad_offsets + 2 * sample.at - position;
      grad_offset[0] = sample.factor * (sample.across * (dots[3] - dots[1]) + (1 - sample.across) * (dots[2] - dots[0]));
      grad_offset[POSITIONS] = sample.factor * (sample.down * (dots[3] - dots[2]) + (1 - sample.down) * (dots[1] - dots[0]));
      if (params.has_mask) grad_mask[sample.at] = interpolated;
    }
  }
}
#endif
