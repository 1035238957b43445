// The ops that this thread is inside. It is how a download made by any kernel, PyTorch's composites
// and users' ops included, is told from the user's own.
#include <ATen/record_function.h>

#include <mutex>

#include "signature.h"

namespace shim {
namespace {

struct Call {
  const at::RecordFunction* op;
  uint64_t serial;
};

constexpr int kMaxDepth = 256;
thread_local Call calls[kMaxDepth];
thread_local int depth = 0;
thread_local uint64_t last_serial = 0;

std::unique_ptr<at::ObserverContext> enter_op(const at::RecordFunction& op) {
  if (depth < kMaxDepth) calls[depth++] = {&op, ++last_serial};
  return nullptr;
}

void leave_op(const at::RecordFunction& op, at::ObserverContext*) {
  if (depth > 0 && calls[depth - 1].op == &op) depth--;
}

}  // namespace

uint64_t op_stack_digest() {
  uint64_t digest = 0;
  for (int level = 0; level < depth; level++) digest = digest * 31 + std::hash<std::string_view>()(calls[level].op->name());
  return digest;
}

// Every op then pays a little, so this waits until a device is opened.
SHIM_EXPORT void custom_watch_ops() {
  static std::once_flag once;
  std::call_once(once, [] {
    at::addGlobalCallback(at::RecordFunctionCallback(enter_op, leave_op).scopes({at::RecordScope::FUNCTION}));
  });
}

// A line for each op, outermost first: a serial number, a space, then name.overload.
SHIM_EXPORT const char* custom_op_stack() {
  thread_local std::string text;
  text.clear();
  for (int level = 0; level < depth; level++) {
    const auto& [op, serial] = calls[level];
    text.append(std::to_string(serial)).append(" ").append(op->name());
    if (*op->overload_name()) text.append(".").append(op->overload_name());
    text.append("\n");
  }
  return text.c_str();
}

}  // namespace shim
