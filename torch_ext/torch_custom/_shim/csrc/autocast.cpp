// Applies the rules of autocast. _dispatch/autocast.py says which op has which.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <span>

#include "shim.h"

namespace shim {
namespace {

class Autocast final : public c10::OperatorKernel {
 public:
  enum Rule { kLowerPrecision, kFloat32, kFloat32SetOptDtype, kPromote };
  explicit Autocast(Rule rule) : rule_(rule) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::AutocastPrivateUse1);
    const auto& schema = op.schema().arguments();
    const std::span arguments(stack->end() - schema.size(), stack->end());
    const auto dtype = rule_ == kLowerPrecision ? at::autocast::get_autocast_dtype(kCustom)
                       : rule_ == kPromote  ? widest(arguments)
                                                : c10::kFloat;
    for (size_t n = 0; n < schema.size(); n++) {
      c10::IValue& value = arguments[n];
      if (rule_ == kFloat32SetOptDtype) {
        if (schema[n].name() == "dtype" && value.isNone() && is_eligible(arguments[0])) value = dtype;
      } else if (is_eligible(value)) {
        value = cast(schema[n].name() == "attn_mask" ? unexpanded(value.toTensor()) : value.toTensor(), dtype);
      } else if (value.isTensorList()) {
        auto tensors = value.toTensorVector();
        for (auto& tensor : tensors) tensor = is_eligible(tensor) ? cast(tensor, dtype) : tensor;
        value = std::move(tensors);
      }
    }
    op.callBoxed(stack);
  }

 private:
  static bool is_eligible(const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return false;
    const at::Tensor& tensor = value.toTensor();
    return tensor.is_floating_point() && tensor.scalar_type() != c10::kDouble && tensor.is_privateuseone();
  }

  static at::Tensor cast(const at::Tensor& tensor, c10::ScalarType dtype) {
    return at::autocast::cached_cast(dtype, tensor, kCustom);
  }

  static c10::ScalarType widest(std::span<c10::IValue> arguments) {
    std::optional<c10::ScalarType> found;
    for (const auto& value : arguments) {
      if (!is_eligible(value)) continue;
      found = found.value_or(value.toTensor().scalar_type());
      if (found != value.toTensor().scalar_type()) return c10::kFloat;
    }
    return found.value_or(c10::kFloat);
  }

  // A cast would write out a mask that is only broadcast.
  static at::Tensor unexpanded(at::Tensor mask) {
    for (int64_t dim = 0; dim < mask.dim() && !mask.requires_grad(); dim++) {
      if (mask.sym_stride(dim) == 0) mask = mask.slice(dim, 0, 1);
    }
    return mask;
  }

  const Rule rule_;
};

}  // namespace

SHIM_EXPORT void custom_autocast(const char* name, const char* rule_name) {
  static const std::map<std::string_view, Autocast::Rule> rules{{"lower_precision_fp", Autocast::kLowerPrecision},
                                                                {"fp32", Autocast::kFloat32},
                                                                {"fp32_set_opt_dtype", Autocast::kFloat32SetOptDtype},
                                                                {"promote", Autocast::kPromote}};
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::AutocastPrivateUse1, __FILE__, __LINE__);
  library.impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Autocast>(rules.at(rule_name))));
}

}  // namespace shim
