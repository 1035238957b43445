// Serves an op with another key's kernel, for PyTorch's sparse ops that only keep books and touch no data.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "shim.h"

namespace shim {
namespace {

struct Redispatch final : c10::OperatorKernel {
  explicit Redispatch(c10::DispatchKey key) : keys(key) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    op.redispatchBoxed(keys, stack);
  }
  const c10::DispatchKeySet keys;
};

}  // namespace

SHIM_EXPORT void custom_redispatch(const char* name, const char* key, const char* other_key) {
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Redispatch>(c10::parseDispatchKey(other_key)));
  library.impl(name, torch::dispatch(c10::parseDispatchKey(key), std::move(kernel)));
}

}  // namespace shim
