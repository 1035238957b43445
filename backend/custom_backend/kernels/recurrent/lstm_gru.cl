// The pointwise part of LSTM and GRU cells. Every array is contiguous, with a row for each sample,
// and holds its gates side by side in PyTorch's order.
#include "core/functions.cl"

#if CPU_SCHEDULE
#define FOR_EACH_UNIT(row, j) FOR_EACH_TASK(row, rows) VECTOR_LOOP for (long j = 0; j < width; j++)
#else
#define FOR_EACH_UNIT(row, j) \
  FOR_EACH_TASK(unit, rows * width) for (long row = unit / width, j = unit % width; row >= 0; row = -1)
#endif
#define IN(name) global const STORAGE(T) *name, long name##_at
#define OUT(name) global STORAGE(T) *name, long name##_at
#define PART(array, parts, n) array[array##_at + (row * (parts) + (n)) * width + j]
#define GET(array, parts, n) DECODE(T, PART(array, parts, n))
#define PUT(array, parts, n, value) PART(array, parts, n) = ENCODE(T, value)
#define BIASED(array, bias, parts, n) (GET(array, parts, n) + (HAS_BIAS ? DECODE(T, bias[bias##_at + (n) * width + j]) : 0))

INLINE Value sigmoid_of(Value a) { return 1 / (1 + exp_of(-a)); }

#ifdef BUILD_lstm
KERNEL lstm(long rows, long width, IN(input), IN(hidden), IN(cell), IN(input_bias), IN(hidden_bias), OUT(next_hidden),
            OUT(next_cell), OUT(gates)) {
#define GATE(n) (BIASED(input, input_bias, 4, n) + BIASED(hidden, hidden_bias, 4, n))
  FOR_EACH_UNIT(row, j) {
    const Value input_gate = sigmoid_of(GATE(0)), forget_gate = sigmoid_of(GATE(1));
    const Value cell_gate = tanh_of(GATE(2)), output_gate = sigmoid_of(GATE(3));
    const Value state = forget_gate * GET(cell, 1, 0) + input_gate * cell_gate;
    PUT(next_hidden, 1, 0, output_gate * tanh_of(state));
    PUT(next_cell, 1, 0, state);
    PUT(gates, 4, 0, input_gate), PUT(gates, 4, 1, forget_gate), PUT(gates, 4, 2, cell_gate), PUT(gates, 4, 3, output_gate);
  }
}
#endif

#ifdef BUILD_lstm_backward
KERNEL lstm_backward(long rows, long width, IN(grad_hy), IN(grad_cy), IN(cell), IN(next_cell), IN(gates),
                     OUT(grad_gates), OUT(grad_cx)) {
  FOR_EACH_UNIT(row, j) {
    const Value input_gate = GET(gates, 4, 0), forget_gate = GET(gates, 4, 1), cell_gate = GET(gates, 4, 2), output_gate = GET(gates, 4, 3);
    const Value squashed = tanh_of(GET(next_cell, 1, 0)), grad = GET(grad_hy, 1, 0);
    const Value state = grad * output_gate * fma(-squashed, squashed, 1) + GET(grad_cy, 1, 0);
    PUT(grad_gates, 4, 0, state * cell_gate * (1 - input_gate) * input_gate);
    PUT(grad_gates, 4, 1, state * GET(cell, 1, 0) * (1 - forget_gate) * forget_gate);
    PUT(grad_gates, 4, 2, state * input_gate * fma(-cell_gate, cell_gate, 1));
    PUT(grad_gates, 4, 3, grad * squashed * (1 - output_gate) * output_gate);
    PUT(grad_cx, 1, 0, state * forget_gate);
  }
}
#endif

#ifdef BUILD_gru
KERNEL gru(long rows, long width, IN(input), IN(hidden), IN(state), IN(input_bias), IN(hidden_bias), OUT(next_state),
           OUT(saved)) {
#define GATE(n) (BIASED(input, input_bias, 3, n) + BIASED(hidden, hidden_bias, 3, n))
  FOR_EACH_UNIT(row, j) {
    const Value reset_gate = sigmoid_of(GATE(0)), update_gate = sigmoid_of(GATE(1));
    const Value hidden_new = BIASED(hidden, hidden_bias, 3, 2), old = GET(state, 1, 0);
    const Value new_gate = tanh_of(BIASED(input, input_bias, 3, 2) + reset_gate * hidden_new);
    PUT(next_state, 1, 0, new_gate + update_gate * (old - new_gate));
    PUT(saved, 5, 0, reset_gate), PUT(saved, 5, 1, update_gate), PUT(saved, 5, 2, new_gate);
    PUT(saved, 5, 3, old), PUT(saved, 5, 4, hidden_new);
  }
}
#endif

#ifdef BUILD_gru_backward
KERNEL gru_backward(long rows, long width, IN(grad_hy), IN(saved), OUT(grad_input_gates), OUT(grad_hidden_gates), OUT(grad_hx)) {
  FOR_EACH_UNIT(row, j) {
    const Value reset_gate = GET(saved, 5, 0), update_gate = GET(saved, 5, 1), new_gate = GET(saved, 5, 2);
    const Value grad = GET(grad_hy, 1, 0), grad_new = grad * (1 - update_gate) * fma(-new_gate, new_gate, 1);
    const Value grad_reset = grad_new * GET(saved, 5, 4) * (1 - reset_gate) * reset_gate;
    const Value grad_update = grad * (GET(saved, 5, 3) - new_gate) * (1 - update_gate) * update_gate;
    PUT(grad_input_gates, 3, 0, grad_reset), PUT(grad_input_gates, 3, 1, grad_update), PUT(grad_input_gates, 3, 2, grad_new);
    PUT(grad_hidden_gates, 3, 0, grad_reset), PUT(grad_hidden_gates, 3, 1, grad_update), PUT(grad_hidden_gates, 3, 2, grad_new * reset_gate);
    PUT(grad_hx, 1, 0, grad * update_gate);
  }
}
#endif
