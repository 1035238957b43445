// See Note [Native gradients].
#include "autograd.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/custom_function.h>

#include "registration.h"
#include "shim.h"

namespace shim {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

bool requires_grad(const c10::IValue& value) {
  if (value.isTensorList()) return std::ranges::any_of(value.toListRef(), requires_grad);
  return value.isTensor() && value.toTensor().requires_grad();
}

bool takes_tensors(const c10::Argument& argument) {
  const c10::TypePtr& type = argument.type();
  return (type->containedTypeSize() ? type->containedType(0) : type)->kind() == c10::TensorType::Kind;
}

struct ForwardPass {
  std::string backward;
  variable_list results, saved;
  c10::impl::GenericList other_arguments{c10::AnyType::get()};
  std::vector<int64_t> positions;  // of the node's inputs, among the op's tensors
  int64_t tensors = 0;
};

}  // namespace

// Its name is that of the results' `grad_fn`.
struct Backward : torch::autograd::Function<Backward> {
  static variable_list forward(AutogradContext* context, at::TensorList, ForwardPass* pass) {
    context->save_for_backward(std::move(pass->saved));
    context->saved_data = {{"backward", pass->backward},
                           {"other_arguments", pass->other_arguments},
                           {"positions", pass->positions},
                           {"tensors", pass->tensors}};
    return std::move(pass->results);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const auto positions = context->saved_data["positions"].toIntVector();
    c10::List<bool> needed;
    needed.resize(context->saved_data["tensors"].toInt(), false);
    for (size_t n = 0; n < positions.size(); n++) needed[positions[n]] = context->needs_input_grad(n);
    c10::List<std::optional<at::Tensor>> saved;
    for (const at::Tensor& tensor : context->get_saved_variables()) {
      saved.push_back(tensor.defined() ? std::optional(tensor) : std::nullopt);
    }

    torch::jit::Stack stack{std::move(grads), std::move(saved), needed};
    for (const c10::IValue& argument : context->saved_data["other_arguments"].toListRef()) stack.push_back(argument);
    c10::Dispatcher::singleton().findSchemaOrThrow(context->saved_data["backward"].toStringRef().c_str(), "").callBoxed(stack);

    const auto found = stack.at(0).toListRef();
    variable_list gradients(positions.size() + 1);  // the last is for the ForwardPass
    for (size_t n = 0; n < positions.size(); n++) {
      if (needed[positions[n]] && found.at(positions[n]).isTensor()) gradients[n] = found[positions[n]].toTensor();
    }
    return gradients;
  }
};

bool records_gradient(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  return c10::GradMode::is_enabled() && std::ranges::any_of(torch::jit::last(stack, op.schema().arguments().size()), requires_grad);
}

NativeGradient::NativeGradient(const std::string& name)
    : forward_(c10::Dispatcher::singleton().findSchemaOrThrow((name + "_forward").c_str(), "")), backward_(name + "_backward") {}

bool NativeGradient::run(const c10::OperatorHandle& op, torch::jit::Stack& stack) const {
  const auto& schema = op.schema();
  const auto arguments = torch::jit::last(stack, schema.arguments().size());
  torch::jit::Stack call(arguments.begin(), arguments.end());
  {
    const at::NoGradGuard no_grad;
    forward_.callBoxed(call);
  }
  if (call.at(0).toListRef().empty()) return false;

  ForwardPass pass;
  pass.backward = backward_;
  for (const c10::IValue& item : call[0].toListRef()) {
    auto& list = pass.results.size() < schema.returns().size() ? pass.results : pass.saved;
    list.push_back(item.isTensor() ? item.toTensor() : at::Tensor());
  }
  call.clear();
  variable_list inputs;
  for (size_t n = 0; n < arguments.size(); n++) {
    if (!takes_tensors(schema.arguments()[n])) {
      pass.other_arguments.push_back(arguments[n]);
      continue;
    }
    for (const c10::IValue& tensor : arguments[n].isList() ? arguments[n].toListRef() : arguments.slice(n, 1)) {
      if (requires_grad(tensor)) inputs.push_back(tensor.toTensor()), pass.positions.push_back(pass.tensors);
      pass.tensors++;
    }
  }
  variable_list results = Backward::apply(at::TensorList(inputs), &pass);
  torch::jit::drop(stack, arguments.size());
  for (at::Tensor& result : results) stack.emplace_back(std::move(result));
  return true;
}

namespace {

struct Differentiable final : c10::OperatorKernel {
  Differentiable(const char* name, bool is_constant) : gradient(name), is_constant(is_constant) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
      TORCH_CHECK_NOT_IMPLEMENTED(is_constant || !argument.isTensor() || !argument.toTensor()._fw_grad(0).defined(),
                                  op.operator_name(), " has no forward-mode derivative.");
    }
    if (records_gradient(op, *stack) && gradient.run(op, *stack)) return;
    const at::AutoDispatchBelowAutograd below;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }

  const NativeGradient gradient;
  const bool is_constant;  // its derivative is zero
};

}  // namespace

// For an op of ours that has kernels below autograd, on every device.
SHIM_EXPORT void custom_differentiate(const char* name, const char* gradient, bool is_constant) {
  implement(name, c10::DispatchKey::Autograd, std::make_unique<Differentiable>(gradient, is_constant));
}

}  // namespace shim
