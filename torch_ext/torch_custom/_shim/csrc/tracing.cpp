#include "tracing.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

namespace shim {
namespace {

struct Trace {
  const Recording& recording;
  const std::vector<bool>& is_dynamic;
  Plan& plan;
  GeometryRegisters geometries{};
  bool is_abandoned = false;
};

thread_local Trace* current_trace = nullptr;

// The real call has resized these operands, so the trace gets new ones. They have the usual shape of an empty `out=`.
torch::jit::Stack with_grown_emptied(c10::ArrayRef<c10::IValue> arguments, const Signature& call, const Plan& exact) {
  torch::jit::Stack stack(arguments.begin(), arguments.end());
  for (const auto& [operand, fresh] : exact.grown) {
    const at::Tensor grown = tensor_of(call.operands[operand].tensor), empty = grown.new_empty({0});
    for (c10::IValue& argument : stack) {
      if (argument.isTensor() && argument.toTensor().is_same(grown)) argument = empty;
    }
  }
  return stack;
}

TORCH_LIBRARY_FRAGMENT(_torch_custom, library) {
  // The signature's tensors, its sizes, and which of those may change.
  library.def("trace_inputs() -> (Tensor[], int[], int[])", [] {
    TORCH_CHECK(current_trace, "No op is being traced.");
    const Signature& call = current_trace->recording.signature;
    std::vector<at::Tensor> tensors;
    for (c10::TensorImpl* tensor : call.tensors) tensors.push_back(tensor_of(tensor));
    return std::tuple(tensors, std::vector<int64_t>(call.sizes.begin(), call.sizes.end()),
                      std::vector<int64_t>(current_trace->is_dynamic.begin(), current_trace->is_dynamic.end()));
  });
}

}  // namespace

std::shared_ptr<Plan> trace_plan(const c10::OperatorHandle& op, c10::DispatchKey python_key, c10::ArrayRef<c10::IValue> arguments,
                                 const Signature& real_call, const std::vector<bool>& is_dynamic, const Plan& exact) {
  const auto& read = exact.sizes_read;
  const Recording::DryRun dry_run;
  auto plan = std::make_shared<Plan>();
  const torch::jit::Stack given = with_grown_emptied(arguments, real_call, exact);
  const Signature call = real_call.with_arguments(given);
  if (call.key != real_call.key || call.sizes != real_call.sizes) return nullptr;
  torch::jit::Stack stack = given;
  c10::SmallVector<Geometry, 4> before;
  for (const Operand& operand : call.operands) before.emplace_back(*operand.tensor);
  Recording recording(call, nullptr, {.sizes = {read.begin(), read.end()}});
  Trace trace{recording, is_dynamic, *plan};

  // Python's own clean-up of its mode can be skipped by an interrupt.
  const auto restore = c10::make_scope_exit([modes = at::impl::PythonTorchFunctionTLS::get_state()] {
    at::impl::PythonTorchFunctionTLS::set_state(modes);
    current_trace = nullptr;
  });
  at::impl::PythonTorchFunctionTLS::set_state({});
  current_trace = &trace;
  try {
    op.callBoxedForDispatchKey(python_key, stack);
  } catch (...) {
    if (trace.is_abandoned) return nullptr;
    throw;
  }
  if (recording.refusal || plan->sizes.instructions.empty()) return nullptr;
  if (make_plan(*plan, recording, before, stack, &trace.geometries)) return nullptr;
  return plan->admits(call, read) && difference_between(*plan, exact, call).empty() ? plan : nullptr;
}

// 0 outside a trace, 1 in the op that is being traced, and 2 in an op that this calls.
SHIM_EXPORT int custom_trace_depth() {
  return !current_trace ? 0 : Recording::innermost() == &current_trace->recording ? 1 : 2;
}

// The exception that Python is about to raise only ends the trace.
SHIM_EXPORT void custom_abandon_trace() { current_trace->is_abandoned = true; }

// Three words for each instruction.
SHIM_EXPORT void custom_set_size_program(const int64_t* words, size_t count) {
  for (size_t n = 0; n < count; n += 3) current_trace->plan.sizes.instructions.push_back({words[n], words[n + 1], words[n + 2]});
}

// The registers of a result's sizes, and then of its strides. Parts from 1 are a sparse one's indices and values.
SHIM_EXPORT void custom_set_result_registers(const c10::TensorImpl* tensor, int part, const int64_t* registers, size_t count) {
  if (part) tensor = parts_of(*tensor)[part - 1].unsafeGetTensorImpl();
  current_trace->geometries[tensor].assign(registers, registers + count);
}

}  // namespace shim
