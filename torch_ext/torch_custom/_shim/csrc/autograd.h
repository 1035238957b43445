// Note [Native gradients]
//
// An `autograd.Function` in Python costs more than a small kernel does, in both passes, and no plan can repeat it. So one
// C++ node serves all our ops, and knows nothing of any. _dispatch/gradients.py gives each op two more, which have plans:
//
//   NAME_forward(the op's arguments) -> the results, then the tensors to save. An empty list declines the call.
//   NAME_backward(the results' gradients, the saved tensors, which gradients are needed, the other arguments) -> gradients
//
// The last two lists have an item for each tensor among the op's arguments, absent ones included. Both ops are composites,
// so tracers see the ops inside them, and so does autograd when it records the backward pass for a second derivative.
//
// A saved tensor is an argument, a result, or one that shares memory with neither. A view of one would lose the common
// version counter when a plan repeats the call, and an in-place change would then go unnoticed.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace shim {

// Whether grad mode is on, and one of the op's arguments requires a gradient.
bool records_gradient(const c10::OperatorHandle&, const torch::jit::Stack&);

class NativeGradient {
 public:
  explicit NativeGradient(const std::string& name);
  // False, with the stack unchanged, if the forward op has declined the call.
  bool run(const c10::OperatorHandle&, torch::jit::Stack&) const;

 private:
  const c10::OperatorHandle forward_;
  const std::string backward_;
};

}  // namespace shim
