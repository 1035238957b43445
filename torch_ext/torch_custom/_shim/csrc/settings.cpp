// The ambient state that is in every plan's key. See Note [Ambient state] in _dispatch/ambient.py.
#include <ATen/Context.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "signature.h"

namespace torch::autograd {  // their headers bring in all of autograd
TORCH_API int get_current_graph_task_id();
struct TORCH_API ForwardADLevel {
  static std::shared_ptr<ForwardADLevel> try_get_by_idx(uint64_t index);
};
}  // namespace torch::autograd

namespace shim {
namespace {

// Calls `visit` with each setting's name, the bits that it takes, and its value. PyTorch's own composites, which
// an op may call, read some that our ops never ask for.
template <typename Visit>
void for_each_setting(Visit visit) {
  using c10::DispatchKey;
  const auto& context = at::globalContext();
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  visit("current_device", 8, current_device());
  visit("default_dtype", 8, static_cast<int>(c10::get_default_dtype_as_scalartype()));
  visit("autocast_dtype", 8, static_cast<int>(at::autocast::get_autocast_dtype(kCustom)));
  visit("autocast", 1, !keys.excluded_.has(DispatchKey::AutocastPrivateUse1));
  visit("grad_mode", 1, c10::GradMode::is_enabled());
  visit("backward_pass", 1, torch::autograd::get_current_graph_task_id() != -1);
  visit("forward_ad", 1, torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr);
  visit("functorch", 1,
        keys.included_.has(DispatchKey::FuncTorchDynamicLayerFrontMode) ||
            keys.included_.has(DispatchKey::FuncTorchDynamicLayerBackMode));
  visit("deterministic", 2, context.deterministicAlgorithms() << 1 | context.deterministicAlgorithmsWarnOnly());
  visit("fill_uninitialized_memory", 1, context.deterministicFillUninitializedMemory());
  visit("fused_attention", 2, context.userEnabledFlashSDP() << 1 | context.userEnabledMemEfficientSDP());
  visit("math_attention", 2, context.userEnabledMathSDP() << 1 | context.allowFP16BF16ReductionMathSDP());
}

}  // namespace

uint64_t current_settings() {
  uint64_t word = 0;
  for_each_setting([&](const char*, int bits, uint64_t value) { word = word << bits | value; });
  return word;
}

// Separated by spaces.
SHIM_EXPORT const char* custom_keyed_settings() {
  static std::string names;
  if (names.empty()) for_each_setting([](const char* name, int, uint64_t) { names.append(name).append(" "); });
  return names.c_str();
}

}  // namespace shim
