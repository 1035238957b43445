// Where queries are too few to fill a device, the gpu schedule cuts their keys into parts. Each part
// leaves its peak, the sum of its weights, and its totals before they are divided by that sum.
#include "attention/attention_operands.cl"
#include "matmul/portion.cl"

typedef struct {
  long count, length;
} Parts;

#define PART_PARAMETERS Portion portion, Parts parts, global Value *partials
#define PART_PEAK 0
#define PART_SUM 1
#define PART_TOTALS 2

// `row` counts the queries of all heads.
INLINE global Value *part_of(const Plan *plan, Parts parts, global Value *partials, long row, long part) {
  return partials + (row * parts.count + part) * (PART_TOTALS + plan->value_width);
}

INLINE void store_norm(const Plan *plan, Parts parts, global Value *partials, global Norm *norms, long row, long part,
                       Value peak, Value sum) {
  if (parts.count == 1) {
    norms[row] = (Norm){origin_of(peak), share_of(sum)};
  } else {
    global Value *own = part_of(plan, parts, partials, row, part);
    own[PART_PEAK] = peak, own[PART_SUM] = sum;
  }
}

// NaN is passed over here. It spoils the sum all the same.
INLINE Value higher(Value peak, Value score) { return score > peak ? score : peak; }

#ifdef BUILD_join_parts
KERNEL join_parts(Plan plan, Parts parts, global Value *partials, global STORAGE(T) *out, global Norm *norms) {
  FOR_EACH_TASK(task, plan.batch * plan.heads * plan.queries * plan.value_width) {
    const long row = task / plan.value_width, d = task % plan.value_width, head = row / plan.queries;
    Value peak = -INFINITY, sum = 0, total = 0;
    for (long part = 0; part < parts.count; part++) {
      peak = higher(peak, part_of(&plan, parts, partials, row, part)[PART_PEAK]);
    }
    for (long part = 0; part < parts.count; part++) {
      global const Value *own = part_of(&plan, parts, partials, row, part);
      const Value shrink = exp_of(own[PART_PEAK] - origin_of(peak));
      sum = fma(own[PART_SUM], shrink, sum);
      total = fma(own[PART_TOTALS + d], shrink, total);
    }
    ROW(out, plan.out, head / plan.heads, head % plan.heads, row % plan.queries)[d] = ENCODE(T, total * share_of(sum));
    if (d == 0) norms[row] = (Norm){origin_of(peak), share_of(sum)};
  }
}
#endif
