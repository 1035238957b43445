// The ambient state that is in every plan's key. See Note [Ambient state] in _dispatch/ambient.py.
#include <ATen/Context.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include "signature.h"

namespace shim {
namespace {

bool is_forward_ad_active() { return torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr; }

bool is_functorch_active(c10::DispatchKeySet included) {
  return included.has(c10::DispatchKey::FuncTorchDynamicLayerFrontMode) ||
         included.has(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
}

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
  visit("backward_pass", 1, is_in_backward_pass());
  visit("forward_ad", 1, is_forward_ad_active());
  visit("functorch", 1, is_functorch_active(keys.included_));
  visit("bfloat16_matmul", 1, context.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL) == at::Float32Precision::BF16);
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

bool is_in_backward_pass() { return torch::autograd::get_current_graph_task_id() != -1; }

bool are_transforms_active() {
  return is_functorch_active(c10::impl::tls_local_dispatch_key_set().included_) || is_forward_ad_active();
}

// Separated by spaces.
SHIM_EXPORT const char* custom_keyed_settings() {
  static std::string names;
  if (names.empty()) for_each_setting([](const char* name, int, uint64_t) { names.append(name).append(" "); });
  return names.c_str();
}

}  // namespace shim
