// Where queries are too few to fill a device, the gpu schedule cuts their keys into parts. Each part
// leaves its peak, the sum of its weights, and its totals before they are divided by that sum.
#include "attention/attention_operands.cl"
#include "matmul/launch_chunk.cl"

typedef struct {
  long count, length;
} Parts;

#define PART_PARAMETERS LaunchChunk chunk, Parts parts, global Value *partials
#define PART_PEAK 0
#define PART_SUM 1
#define PART_TOTALS 2

// `row` counts the queries of all heads.
INLINE global Value *part_of(const Plan *params, Parts parts, global Value *partials, long row, long part) {
  return partials + (row * parts.count + part) * (PART_TOTALS + params->value_width);
}

INLINE void store_norm(const Plan *params, Parts parts, global Value *partials, global Norm *norms, long row, long part,
                       Value peak, Value sum) {
  if (parts.count == 1) {
    norms[row] = (Norm){origin_of(peak), share_of(sum)};
  } else {
    global Value *own = part_of(params, parts, partials, row, part);
    own[PART_PEAK] = peak, own[PART_SUM] = sum;
  }
}

// NaN is passed over here. It spoils the sum all the same.
INLINE Value higher(Value peak, Value score) { return score > peak ? score : peak; }

#ifdef BUILD_join_parts
KERNEL join_parts(Plan params, Parts parts, global Value *partials, global STORAGE(T) *out, global Norm *norms) {
  FOR_EACH_TASK(task, params.batch * params.heads * params.queries * params.value_width) {
    const long row = task / params.value_width, d = task % params.value_width, head = row / params.queries;
    Value peak = -INFINITY, sum = 0, acc = 0;
    for (long part = 0; part < parts.count; part++) {
      peak = higher(peak, part_of(&params, parts, partials, row, part)[PART_PEAK]);
    }
    for (long part = 0; part < parts.count; part++) {
      global const Value *own = part_of(&params, parts, partials, row, part);
      const Value shrink = exp_of(own[PART_PEAK] - origin_of(peak));
      sum = fma(own[PART_SUM], shrink, sum);
      acc = fma(own[PART_TOTALS + d], shrink, acc);
    }
    ROW(out, params.out, head / params.heads, head % params.heads, row % params.queries)[d] = ENCODE(T, acc * share_of(sum));
    if (d == 0) norms[row] = (Norm){origin_of(peak), share_of(sum)};
  }
}
#endif
