// Traces an op's Python to make a dynamic plan. See Note [Plans for changing sizes].
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "plan.h"

namespace shim {

// With the queue's lock held, after the call has run and made `exact`.
// `is_dynamic` says which of the call's sizes may change. Null if there can be no such plan.
std::shared_ptr<Plan> trace_plan(const c10::OperatorHandle&, c10::DispatchKey python_key, c10::ArrayRef<c10::IValue> arguments,
                                 const Signature&, const std::vector<bool>& is_dynamic, const Plan& exact);

}  // namespace shim
