// Optimizer steps in one pass over a parameter (operand 0), its gradient (1) and its states.
#include "core/functions.cl"
#include "core/status.cl"
#include "core/tensor_lists.cl"

#define READ(array, operand) DECODE(T, array[AT(walk, run, operand, i)])
#define WRITE(array, operand, value) array[AT(walk, run, operand, i)] = ENCODE(T, value)

#ifdef BUILD_update
#define ADAM 0
#define SGD 1
#define ADAGRAD 2

// A moment keeps `first` of itself and gains `first_gain` of what is new. The host supplies the gain
// and the logarithm, which lose digits if they are worked out from a rounded 0.999.
typedef struct {
  Value lr, lr_decay, decay, decoupled_decay, eps;
  Value first, first_gain, first_log, second, second_gain, second_log;
  Value maximize, nesterov, is_first_step;
} Settings;

typedef struct {
  long lr, scale, overflow;  // each is an offset, or -1 for none
} Scalars;

// A step count is `given_step` if `step_at` is -1, and else on the device.
#define EACH_PARAMETER(DO)                                                                                    \
  DO(global STORAGE(T) *, parameters) DO(global STORAGE(T) *, grads) DO(global STORAGE(T) *, states)          \
  DO(global STORAGE(T) *, squares) DO(global STORAGE(T) *, max_squares)                                       \
  DO(global const float *, steps) DO(long, step_at) DO(Value, given_step)

INLINE void update_tensor(Walk walk, Settings given, Value lr, bool unscales, Value scale, Value step,
                          global STORAGE(T) *parameters, global STORAGE(T) *grads, global STORAGE(T) *states,
                          global STORAGE(T) *squares, global STORAGE(T) *max_squares) {
  const Value step_size = RULE == ADAM ? lr / -expm1(step * given.first_log) : lr / (1 + (step - 1) * given.lr_decay);
  const Value correction = sqrt(-expm1(step * given.second_log));
  FOR_EACH_RUN(walk, run) FOR_EACH_BLOCK(run, first, last) {
    PREFETCH_AHEAD(run, 0, parameters, first, last);
    PREFETCH_AHEAD(run, 1, grads, first, last);
    if (unscales) {
      VECTOR_LOOP for (long i = first; i < last; i++) WRITE(grads, 1, READ(grads, 1) / scale);
    }
    VECTOR_LOOP for (long i = first; i < last; i++) {
      const Value parameter = READ(parameters, 0);
      Value grad = given.maximize != 0 ? -READ(grads, 1) : READ(grads, 1);
      grad = given.decay != 0 ? fma(parameter, given.decay, grad) : grad;
#if RULE == ADAM
      const Value old = READ(states, 2), mean = fma(given.first_gain, grad - old, old);
      Value square = fma(given.second_gain * grad, grad, READ(squares, 3) * given.second);
      WRITE(states, 2, mean);
      WRITE(squares, 3, square);
#if OPERANDS == 5
      square = maximum(square, READ(max_squares, 4));
      WRITE(max_squares, 4, square);
#endif
      const Value change = mean / (sqrt(square) / correction + given.eps);
#elif RULE == ADAGRAD
      const Value square = fma(grad, grad, READ(states, 2));
      WRITE(states, 2, square);
      const Value change = grad / (sqrt(square) + given.eps);
#elif OPERANDS == 3
      const Value velocity = given.is_first_step != 0 ? grad : fma(given.first_gain, grad, READ(states, 2) * given.first);
      WRITE(states, 2, velocity);
      const Value change = given.nesterov != 0 ? fma(given.first, velocity, grad) : velocity;
#else
      const Value change = grad;
#endif
      WRITE(parameters, 0, fma(-step_size, change, parameter * (1 - lr * given.decoupled_decay)));
    }
  }
}

KERNEL update(WALKS EACH_PARAMETER(LIST), Settings given, Scalars at, global const float *rates, global const float *scales,
              global const float *overflows, global const Status *status) {
  if (status->raised || (at.overflow >= 0 && overflows[at.overflow] == 1)) return;
  const Value lr = at.lr < 0 ? given.lr : rates[at.lr], scale = at.scale < 0 ? 1 : scales[at.scale];
  FOR_EACH_TENSOR {
    EACH_PARAMETER(TAKE)
    const Value step = step_at < 0 ? given_step : steps[step_at];
    update_tensor(walk, given, lr, at.scale >= 0, scale, step, parameters, grads, states, squares, max_squares);
  }
}
#endif

#ifdef BUILD_unscale
KERNEL unscale(WALKS LIST(global STORAGE(T) *, grads), global const float *factors, global float *found,
               long factor_offset, long found_offset) {
  const Value factor = factors[factor_offset];
  int overflowed = 0;
  FOR_EACH_TENSOR {
    TAKE(global STORAGE(T) *, grads)
    FOR_EACH_RUN(walk, run) {
      VECTOR_LOOP for (long i = 0; i < run.length; i++) {
        const Value grad = READ(grads, 0);
        overflowed |= !(grad > -INFINITY && grad < INFINITY);
        WRITE(grads, 0, grad * factor);
      }
    }
  }
  if (overflowed) atomic_xchg(found + found_offset, 1.0f);
}
#endif
