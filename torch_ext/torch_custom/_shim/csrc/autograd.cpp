// `register_autograd` sends every call of an op through Python. This keeps those without a gradient out of it.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "shim.h"

namespace shim {
namespace {

void differentiate_if_needed(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const auto wants_gradient = [](const c10::IValue& argument) {
    return argument.isTensorList() || (argument.isTensor() && argument.toTensor().requires_grad());
  };
  if (c10::GradMode::is_enabled() && std::any_of(arguments.begin(), arguments.end(), wants_gradient)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  }
  const at::AutoDispatchBelowAutograd below;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

}  // namespace

SHIM_EXPORT void custom_skip_idle_autograd(const char* name) {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "torch_custom", c10::DispatchKey::AutogradPrivateUse1, __FILE__, __LINE__);
  library.impl(name, torch::CppFunction::makeFromBoxedFunction<differentiate_if_needed>());
}

}  // namespace shim
