// Serves ops with PyTorch's own C++ kernels where those fit, so that the usual call stays out of Python.
#include <ATen/core/dispatch/Dispatcher.h>

#include "registration.h"
#include "signature.h"

namespace shim {
namespace {

// For sparse ops whose CPU kernel touches no element itself, but keeps books and calls other ops.
struct Redispatch final : c10::OperatorKernel {
  Redispatch(c10::DispatchKey key, c10::DispatchKey cpu_key) : python_key(python_key_for(key)), cpu_keys(cpu_key) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const torch::jit::Stack before = *stack;
    try {
      return op.redispatchBoxed(cpu_keys, stack);
    } catch (const c10::Error& error) {  // for some arguments, such a kernel needs a helper that only the CPU has
      const bool lacks_helper = error.msg().find("DispatchStub: missing kernel") != std::string::npos;
      if (!lacks_helper || !op.hasKernelForDispatchKey(python_key)) throw;
    }
    *stack = before;
    op.callBoxedForDispatchKey(python_key, *stack);
  }

  const c10::DispatchKey python_key;
  const c10::DispatchKeySet cpu_keys;
};

struct CompositeUnlessTransformed final : c10::OperatorKernel {
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    using c10::DispatchKey;
    const auto key = are_transforms_active() ? python_key_for(DispatchKey::PrivateUse1) : DispatchKey::CompositeImplicitAutograd;
    op.callBoxedForDispatchKey(key, *stack);
  }
};

}  // namespace

SHIM_EXPORT void custom_redispatch(const char* name, const char* key_name, const char* cpu_key) {
  const c10::DispatchKey key = c10::parseDispatchKey(key_name);
  implement(name, key, std::make_unique<Redispatch>(key, c10::parseDispatchKey(cpu_key)));
}

SHIM_EXPORT void custom_serve_under_transforms(const char* name, const char* key) {
  implement(name, c10::parseDispatchKey(key), std::make_unique<CompositeUnlessTransformed>());
}

}  // namespace shim
