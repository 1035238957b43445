// Copies between pinned memory and a device that have been started and not waited for. While there is
// one, an op on the host that would race with it waits, so `non_blocking` changes no op's result.
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <deque>
#include <mutex>
#include <string_view>

#include "shim.h"

namespace shim::copies {
namespace {

struct Copy {
  const char *start, *end;
  bool writes_host;
  int device;
  custom::cl_event event;

  bool touches(const void* address, size_t bytes) const {
    const auto* first = static_cast<const char*>(address);
    return first < end && start < first + bytes;
  }
};

std::mutex mutex;
auto& running = *new std::deque<Copy>();  // the oldest first
size_t running_bytes = 0;
at::CallbackHandle watch = 0;

void forget_ended() {
  while (!running.empty() && custom::has_ended(running.front().event)) {
    custom::cl.ReleaseEvent(running.front().event);
    running_bytes -= running.front().end - running.front().start;
    running.pop_front();
    if (running.empty()) at::disableCallback(watch);
  }
}

// Reading races only with a download. The queue of `device` keeps its own copies in order.
void wait(const void* address, size_t bytes, bool writes, int device) {
  std::vector<custom::cl_event> events;
  {
    std::lock_guard lock(mutex);
    for (const Copy& copy : running) {
      if (!copy.touches(address, bytes) || !(writes || copy.writes_host) || copy.device == device) continue;
      custom::cl.RetainEvent(copy.event);
      events.push_back(copy.event);
    }
  }
  for (const custom::cl_event event : events) custom::wait_and_release(event);
}

size_t span_bytes(const at::Tensor& tensor) {
  int64_t last = 0;
  for (int64_t d = 0; d < tensor.dim(); d++) last += (tensor.size(d) - 1) * tensor.stride(d);
  return (last + 1) * tensor.element_size();
}

// The device of a copy that will itself only be queued, or -1.
int queueing_device(const at::RecordFunction& op) {
  const auto inputs = op.inputs();
  if (std::string_view(op.name()) != "aten::copy_" || inputs.size() != 3) return -1;
  if (!inputs[1].isTensor() || !inputs[2].isBool() || !inputs[2].toBool()) return -1;
  for (const c10::IValue& side : inputs.slice(0, 2)) {
    if (side.toTensor().is_privateuseone()) return side.toTensor().get_device();
  }
  return -1;
}

void wait_for_operand(const at::RecordFunction& op, size_t position, const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || !tensor.has_storage() || tensor.is_nested()) return;
  if (tensor.key_set().has_any(c10::python_ks) || !tensor.numel()) return;
  if (!is_pinned(tensor.storage().data())) return;
  const std::string_view name = op.name();
  if (name == "aten::is_pinned" || name == "aten::_to_copy") return;  // whose copy_ is seen
  const auto schema = op.operator_schema();
  const c10::AliasInfo* alias =
      schema && position < schema->arguments().size() ? schema->arguments()[position].alias_info() : nullptr;
  // numpy() and tolist() call this view op, and then use the memory themselves.
  const bool writes = name == "aten::resolve_conj" || (alias && alias->isWrite());
  if (writes || !alias) wait(tensor.const_data_ptr(), span_bytes(tensor), writes, queueing_device(op));
}

std::unique_ptr<at::ObserverContext> before_op(const at::RecordFunction& op) {
  {
    std::lock_guard lock(mutex);
    forget_ended();
    if (running.empty()) return nullptr;
  }
  size_t position = 0;
  for (const c10::IValue& input : op.inputs()) {
    if (input.isTensor()) wait_for_operand(op, position, input.toTensor());
    for (const c10::IValue& item : input.isList() ? input.toListRef() : c10::ArrayRef<c10::IValue>()) {
      if (item.isTensor()) wait_for_operand(op, position, item.toTensor());
    }
    position++;
  }
  return nullptr;
}

void add(const Copy& copy) {
  std::lock_guard lock(mutex);
  forget_ended();
  if (!watch) {
    watch = at::addGlobalCallback(
        at::RecordFunctionCallback(before_op).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  } else if (running.empty()) {
    at::reenableCallback(watch);
  }
  running.push_back(copy);
  running_bytes += copy.end - copy.start;
}

}  // namespace
}  // namespace shim::copies

namespace shim {

bool is_being_copied(const void* address, size_t bytes) {
  std::lock_guard lock(copies::mutex);
  copies::forget_ended();
  return std::any_of(copies::running.begin(), copies::running.end(),
                     [&](const auto& copy) { return copy.touches(address, bytes) && !custom::has_ended(copy.event); });
}

void lock_copies() { copies::mutex.lock(); }

// The queues are drained before a fork, and a child must not touch their events.
void unlock_copies(bool is_child) {
  if (is_child) copies::running.clear(), copies::running_bytes = 0;
  copies::mutex.unlock();
}

void wait_for_copies(const void* address, size_t bytes, bool writes) { copies::wait(address, bytes, writes, -1); }

SHIM_EXPORT void custom_wait_for_copies(const void* address, size_t bytes, bool writes) {
  wait_for_copies(address, bytes, writes);
}

SHIM_EXPORT size_t custom_bytes_being_copied() {
  std::lock_guard lock(copies::mutex);
  copies::forget_ended();
  return copies::running_bytes;
}

// Gives an OpenCL status code.
SHIM_EXPORT int32_t custom_start_copy(custom::Queue* queue, custom::cl_mem buffer, size_t offset, size_t bytes,
                                      char* host, bool writes_host) {
  try {
    const custom::cl_event event = queue->start_copy(buffer, offset, bytes, host, writes_host);
    copies::add({host, host + bytes, writes_host, queue->index, event});
    return 0;
  } catch (const custom::Failure& failure) {
    return failure.code;
  }
}

}  // namespace shim
