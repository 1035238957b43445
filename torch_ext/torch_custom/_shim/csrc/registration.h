// Registers boxed C++ kernels for ops that Python names.
#pragma once

#include <torch/library.h>

#include <map>

namespace shim {

// `name` is "namespace::op.overload".
template <typename Kernel>
void implement(const char* name, c10::DispatchKey key, std::unique_ptr<Kernel> kernel) {
  static auto& libraries = *new std::map<std::string, torch::Library>();
  const std::string space(name, std::string_view(name).find(':'));
  auto& library = libraries.try_emplace(space, torch::Library::IMPL, space, std::nullopt, __FILE__, __LINE__).first->second;
  library.impl(name, torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
}

}  // namespace shim
