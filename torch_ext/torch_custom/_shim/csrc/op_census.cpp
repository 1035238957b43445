// Counts the ops that a program calls on the device, for `torch-custom run --json`. Only outermost
// ops count: they are what the program asked for, and what the gate has verdicts on.
#include <ATen/record_function.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "shim.h"

namespace shim::census {
namespace {

using Names = std::set<std::string>;

struct OutermostCall {
  const at::RecordFunction* op = nullptr;
  std::optional<c10::ScalarType> dtype{};  // empty until it shows a tensor on the device
  bool is_sparse = false;
  Names host_ops{};
};

struct Count {
  uint64_t calls = 0;
  Names host_ops;
};

std::atomic<bool> is_counting = false;
thread_local OutermostCall call;
std::mutex counts_mutex;
// By op, dtype and sparseness. Never freed, since threads may call ops while the process exits.
auto& counts = *new std::map<std::tuple<std::string, std::string, bool>, Count>;

bool is_inexact(c10::ScalarType dtype) { return c10::isFloatingType(dtype) || c10::isComplexType(dtype); }

// A call's dtype is its first floating one, else its first: masks and indices do not decide it.
void look_at(c10::ArrayRef<c10::IValue> values) {
  for (const auto& value : values) {
    if (value.isList()) look_at(value.toListRef());
    if (!value.isTensor()) continue;
    const auto& tensor = value.toTensor();
    if (!tensor.defined() || !tensor.is_privateuseone()) continue;
    if (!call.dtype || (!is_inexact(*call.dtype) && is_inexact(tensor.scalar_type())))
      call.dtype = tensor.scalar_type();
    call.is_sparse |= tensor.is_sparse() || tensor.is_sparse_csr();
  }
}

void add(const std::string& op, std::optional<c10::ScalarType> dtype, bool is_sparse, const Names& host_ops) {
  const std::string dtype_name(dtype ? c10::getDtypeNames(*dtype).first : "any");
  std::lock_guard lock(counts_mutex);
  auto& count = counts[{op, dtype_name, is_sparse}];
  count.calls++;
  count.host_ops.insert(host_ops.begin(), host_ops.end());
}

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& op) {
  if (!call.op && op.operator_name()) {  // autograd's nodes are recorded too, and have none
    call = {&op};
    look_at(c10::ArrayRef<c10::IValue>(op.inputs().data(), op.inputs().size()));
  }
  return nullptr;
}

void leave(const at::RecordFunction& op, at::ObserverContext*) {
  if (call.op != &op) return;
  call.op = nullptr;
  if (!call.dtype) look_at(op.outputs());  // a factory, or an upload
  if (call.dtype || !call.host_ops.empty())
    add(c10::toString(*op.operator_name()), call.dtype, call.is_sparse, call.host_ops);
}

}  // namespace

// Every op then has its arguments boxed, so this waits until it is asked for.
SHIM_EXPORT void custom_start_census() {
  if (is_counting.exchange(true)) return;
  at::addGlobalCallback(
      at::RecordFunctionCallback(enter, leave).needsInputs(true).needsOutputs(true).scopes({at::RecordScope::FUNCTION}));
}

SHIM_EXPORT void custom_census_fallback(const char* host_op) {
  if (call.op) call.host_ops.insert(host_op);
  else if (is_counting) add(host_op, std::nullopt, false, {host_op});
}

// A line for each count, with tabs between: op, dtype, layout, calls, then the ops that fell back.
SHIM_EXPORT const char* custom_census() {
  thread_local std::string text;
  std::lock_guard lock(counts_mutex);
  text.clear();
  for (const auto& [key, count] : counts) {
    const auto& [op, dtype, is_sparse] = key;
    text += op + "\t" + dtype + (is_sparse ? "\tsparse\t" : "\tdense\t") + std::to_string(count.calls);
    for (const auto& host_op : count.host_ops) text += "\t" + host_op;
    text += "\n";
  }
  return text.c_str();
}

}  // namespace shim::census
