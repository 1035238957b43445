// Strided plain values to block-scaled elements.
#include "quantization/scaled_rules.cl"
#include "core/walk.cl"

#define PARAMETERS                                                                         \
  Walk outer, Blocking shape, global const Stored *values, global uchar *elements,         \
      global Scale *scales, global const float *tensor_scales, Recipe recipe

// What is left of a row. A loop that knows it to be `whole` vectors has no calls in it, and so keeps
// its values in registers.
#define LEFT(count) (whole ? SPAN : (count))

#ifdef BUILD_encode_rows
#define VALUE_STEP (UNIT_STEP ? 1 : shape.value_step)
#define LOAD(first) as_input(load_values(row + (first) * VALUE_STEP, VALUE_STEP, LEFT(shape.length - (first))))

// Writes the codes of neighbours in a row, and gives what they add to a HiF4 scale word.
INLINE uint encode_run(Floats run, Floats factor, const Recipe *recipe, global uchar *codes, long first, long count) {
  uint doublings = 0;
#if HIF4
  const Uints single = magnitudes(run), of_2 = max(single, SWAP_1(single)), of_4 = max(of_2, SWAP_2(of_2));
  doublings = bits_of_any_lane(choose_doublings(max(of_4, SWAP_4(of_4)), of_4, LANE_NUMBERS + (uint)first, &factor));
#endif
  store_codes(element_codes(run, factor, recipe), codes + BYTE_OF(first), count);
  return doublings;
}

#if CPU_SCHEDULE
// Takes SPAN blocks at a time, so that their scales are chosen in one vector.
INLINE void encode_batch(global const Stored *row, global uchar *codes, global Scale *scales, const Blocking shape,
                         const Recipe *recipe, float tensor_scale, long first_block, const bool whole) {
  const long block = BLOCK_SIZE(shape.block);
  const int blocks = LEFT(min(shape.blocks - first_block, (long)SPAN));
  Uints largest[SPAN];
  for (int b = 0; b < SPAN; b++) {
    Uints most = 0;
    if (b < blocks) {
      for (long i = 0; i < block; i += SPAN) most = max(most, magnitudes(LOAD((first_block + b) * block + i)));
    }
    largest[b] = most;
  }
  UNROLL for (int count = SPAN / 2; count > 0; count /= 2) {
    UNROLL for (int b = 0; b < count; b++) {
      const Uints first = largest[2 * b], second = largest[2 * b + 1];
      largest[b] = max((Uints)(first.even, second.even), (Uints)(first.odd, second.odd));
    }
  }

  Floats factor;
  float factors[SPAN];
  uint words[SPAN];
  WIDE(vstore)(choose_scales(largest[0], recipe, tensor_scale, &factor), 0, words);
  WIDE(vstore)(factor, 0, factors);
  for (int b = 0; b < blocks; b++) {
    for (long i = 0; i < block; i += SPAN) {
      const long first = (first_block + b) * block + i;
      if (UNIT_STEP) PREFETCH(row + first + 2048);
      const uint doublings = encode_run(LOAD(first), (Floats)factors[b], recipe, codes, first, LEFT(shape.length - first));
      if (HIF4) words[b] |= doublings;
    }
  }
  store_scales(WIDE(vload)(0, words), scales + first_block, blocks);
}

KERNEL encode_rows(PARAMETERS) {
  const float tensor_scale = tensor_scale_at(tensor_scales, shape.tensor_scale_offset);
  const long batches = (shape.blocks + SPAN - 1) / SPAN;
  FOR_EACH_TASK(task, outer.count * batches) {
    const long line = outer.count == 1 ? 0 : task / batches, first_block = (task - line * batches) * SPAN;
    const Run run = element_at(&outer, line);
#define ENCODE_BATCH(whole) \
  encode_batch(values + run.at[0], elements + run.at[1], scales + run.at[2], shape, &recipe, tensor_scale, first_block, whole)
    if (UNIT_STEP && (first_block + SPAN) * shape.block <= shape.length) ENCODE_BATCH(true);
    else ENCODE_BATCH(false);
  }
}

#else
// A team of neighbouring work-items shares each block.
#define TEAM (USUAL_BLOCK / SPAN)

KERNEL encode_rows(PARAMETERS) {
  local uint shared[GROUP];
  const bool whole = false;
  const float tensor_scale = tensor_scale_at(tensor_scales, shape.tensor_scale_offset);
  const int lid = get_local_id(0), member = lid % TEAM, leader = lid - member;
  const long block = BLOCK_SIZE(shape.block), count = outer.count * shape.blocks;
  for (long base = get_group_id(0) * (GROUP / TEAM); base < count; base += get_global_size(0) / TEAM) {
    const long task = base + lid / TEAM, b = task % shape.blocks;
    const Run run = element_at(&outer, min(task, count - 1) / shape.blocks);
    global const Stored *row = values + run.at[0];
    const long start = b * block + member * SPAN, end = task < count ? min((b + 1) * block, shape.length) : 0;

    Uints most = 0;
    for (long first = start; first < end; first += USUAL_BLOCK) most = max(most, magnitudes(LOAD(first)));
    shared[lid] = largest_lane(most);
    barrier(CLK_LOCAL_MEM_FENCE);
    uint largest = 0;
    for (int second = 0; second < TEAM; second++) largest = max(largest, shared[leader + second]);
    barrier(CLK_LOCAL_MEM_FENCE);

    Floats factor;
    uint word = choose_scales((Uints)largest, &recipe, tensor_scale, &factor).s0;
    for (long first = start; first < end; first += USUAL_BLOCK) {
      word |= encode_run(LOAD(first), factor, &recipe, elements + run.at[1], first, shape.length - first);
    }
#if HIF4
    shared[lid] = word;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int second = 0; second < TEAM; second++) word |= shared[leader + second];
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    if (member == 0 && task < count) scales[run.at[2] + b] = word;
  }
}
#endif
#endif

#ifdef BUILD_encode_columns
// Blocks run down the columns, one in each lane. A task goes twice over a strip of them.
#define STRIP (CPU_SCHEDULE ? 64 : 1)
#define COLUMN_STEP (UNIT_STEP ? 1 : shape.column_step)
#define LOAD(row, v) \
  as_input(load_values(from + (row) * shape.value_step + (v) * SPAN * COLUMN_STEP, COLUMN_STEP, LEFT(width - (v) * SPAN)))
#define STORE(row, v, codes) \
  store_codes(codes, to + (row) * shape.element_step + BYTE_OF((v) * SPAN), LEFT(width - (v) * SPAN))

// The values at `next` are fetched meanwhile.
INLINE void encode_strip(global const Stored *from, global const Stored *next, global uchar *to, global Scale *scales,
                         const Blocking shape, const Recipe *recipe, float tensor_scale, int rows, int width,
                         const bool whole) {
  const int vectors = CPU_SCHEDULE ? (width + SPAN - 1) / SPAN : 1;
  Uints words[STRIP];
  Floats factors[STRIP];
  for (int v = 0; v < vectors; v++) words[v] = 0;
  for (int row = 0; row < rows; row++) {
    for (int v = 0; v < vectors; v++) words[v] = max(words[v], magnitudes(LOAD(row, v)));
  }
  for (int v = 0; v < vectors; v++) words[v] = choose_scales(words[v], recipe, tensor_scale, &factors[v]);

#if HIF4
  for (int top = 0; top < rows; top += 8) {
    for (int v = 0; v < vectors; v++) {
      Floats group[8];
      Uints of_4[2] = {(Uints)0, (Uints)0};
      for (int i = 0; i < min(8, rows - top); i++) {
        if (UNIT_STEP) PREFETCH(next + (top + i) * shape.value_step + v * SPAN);
        group[i] = LOAD(top + i, v);
        of_4[i / 4] = max(of_4[i / 4], magnitudes(group[i]));
      }
      for (int i = 0; i < min(8, rows - top); i++) {
        Floats factor = factors[v];
        words[v] |= choose_doublings(max(of_4[0], of_4[1]), of_4[i / 4], (Uints)(top + i), &factor);
        STORE(top + i, v, element_codes(group[i], factor, recipe));
      }
    }
  }
#else
  for (int row = 0; row < rows; row++) {
    for (int v = 0; v < vectors; v++) {
      if (UNIT_STEP) PREFETCH(next + row * shape.value_step + v * SPAN);
      STORE(row, v, element_codes(LOAD(row, v), factors[v], recipe));
    }
  }
#endif
  for (int v = 0; v < vectors; v++) store_scales(words[v], scales + v * SPAN, LEFT(width - v * SPAN));
}

KERNEL encode_columns(PARAMETERS) {
  const float tensor_scale = tensor_scale_at(tensor_scales, shape.tensor_scale_offset);
  const long block = BLOCK_SIZE(shape.block), strips = (shape.width + STRIP * SPAN - 1) / (STRIP * SPAN);
  FOR_EACH_TASK(task, outer.count * shape.blocks * strips) {
    const long column = task % strips * STRIP * SPAN, b = task / strips % shape.blocks;
    const Run run = element_at(&outer, task / strips / shape.blocks);
    const int rows = min(block, shape.length - b * block), width = min(shape.width - column, (long)STRIP * SPAN);
    global const Stored *from = values + run.at[0] + b * block * shape.value_step + column * COLUMN_STEP;
    global const Stored *next = from + (column + width < shape.width ? width : block * shape.value_step - column);
    global uchar *to = elements + run.at[1] + b * block * shape.element_step + BYTE_OF(column);
    global Scale *strip_scales = scales + run.at[2] + b * shape.scale_step + column;
    if (CPU_SCHEDULE && UNIT_STEP && width % SPAN == 0) {
      encode_strip(from, next, to, strip_scales, shape, &recipe, tensor_scale, rows, width, true);
    } else {
      encode_strip(from, next, to, strip_scales, shape, &recipe, tensor_scale, rows, width, false);
    }
  }
}
#endif
