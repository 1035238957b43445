// Negative log likelihood. The walk goes over the samples; operand 0 is the target, and operand 1
// is class 0 of the scores or of their gradient. `nll_forward` checks the targets; `nll_backward` follows a check.
#include "core/arithmetic.cl"
#include "core/status.cl"
#include "core/walk.cl"

typedef struct {
  long ignore_index, stride;  // the target that counts for nothing, and the step between classes
  long weight_offset, weight_stride;
  long count, total_weight_offset;
} NllParams;

#define WEIGHT_OF(target) \
  (WEIGHTED ? DECODE(T, weight[params.weight_offset + (target) * params.weight_stride]) : 1)

#ifdef BUILD_nll_forward
// Each sample's loss, then each sample's weight. `checked_targets` gets the targets with 0 for those ignored.
// With a SUM dtype, each work-item adds up its own. If it is the SINGLE_ITEM one, it writes the two results.
KERNEL nll_forward(Walk walk, NllParams params, global Status *status, global const STORAGE(T) *weight,
            global const STORAGE(INDEX) *targets, global const STORAGE(T) *scores, global STORAGE(OUT) *out,
            global long *checked_targets
#if SINGLE_ITEM
            , global STORAGE(OUT) *total_weight
#endif
) {
#ifdef SUM
  VALUE(SUM) loss_sum = 0, weight_sum = 0;
#endif
  FOR_EACH_RUN(walk, run) for (long i = 0; i < run.length; i++) {
    const long target = targets[AT(walk, run, 0, i)], at = AT(walk, run, 2, i);
    PREFETCH(scores + AT(walk, run, 1, i + 32));
    Value factor = 0, loss = 0;
    checked_targets[at] = target == params.ignore_index ? 0 : target;
    if (target != params.ignore_index && !in_range(target, 0, params.count)) {
      raise_flag(status);
    } else if (target != params.ignore_index) {
      factor = WEIGHT_OF(target);
      loss = -DECODE(T, scores[AT(walk, run, 1, i) + target * params.stride]) * factor;
    }
#ifdef SUM
    loss_sum += loss, weight_sum += factor;
#else
    out[at] = loss;
    out[walk.count + at] = factor;
#endif
  }
#if SINGLE_ITEM
  *out = ENCODE(OUT, (Value)(AVERAGED ? loss_sum / weight_sum : loss_sum));
  *total_weight = ENCODE(OUT, (Value)weight_sum);
#elif defined(SUM)
  out[get_global_id(0)] = loss_sum;
  out[get_global_size(0) + get_global_id(0)] = weight_sum;
#endif
}
#endif

#ifdef BUILD_nll_backward
KERNEL nll_backward(Walk walk, NllParams params, global const Status *status, global const STORAGE(T) *weight,
              global const STORAGE(INDEX) *targets, global STORAGE(T) *out,
              global const STORAGE(T) *grad, global const STORAGE(T) *total_weight) {
  if (status->raised) return;
  const Value divisor = AVERAGED ? DECODE(T, total_weight[params.total_weight_offset]) : 1;
  FOR_EACH_RUN(walk, run) for (long i = 0; i < run.length; i++) {
    const long target = targets[AT(walk, run, 0, i)];
    if (target == params.ignore_index) continue;
    const Value sample_grad = -(DECODE(T, grad[AT(walk, run, 2, i)]) / divisor);
    out[AT(walk, run, 1, i) + target * params.stride] = ENCODE(T, WEIGHT_OF(target) * sample_grad);
  }
}
#endif
