// The dispatcher's entry to each op: runs a plan, or has Python make one. See Note [Plans and their keys].
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_local_scalar_dense_native.h>

#include "autograd.h"
#include "plan_cache.h"
#include "registration.h"
#include "tracing.h"

namespace shim {
namespace {

// A trace allocates all that the call did once more. Beside this much work, a miss costs little.
constexpr size_t kMaxTracedBytes = 32 << 20;
constexpr const char* kNewField[kFields] = {"a new shape",          "a new dtype",   "new strides",
                                            "a new argument value", "a new overlap", "a new mode"};
enum class Replay : int { kOff, kOn, kVerify };
constexpr std::array<std::string_view, 3> kReplayNames{"0", "1", "verify"};  // values of TORCH_CUSTOM_REPLAY
std::atomic<Replay> replay_mode = Replay::kOn;
PlanCache* const plans_by_device = new PlanCache[kMaxDevices];

const char* reason_to_plan_anew(const Signature& call) {
  if (replay_mode == Replay::kOff) return "TORCH_CUSTOM_REPLAY is 0";
  if (call.refusal) return call.refusal;
  if (queue_of(call.device).state.is_forked) return "the process was forked";
  if (is_capturing(call.device)) return "a graph is being captured";
  if (Recording::is_dry_run()) return "it is being traced";
  return Recording::retried ? "an op around it started again" : nullptr;
}

// Python then has to clear the status record or raise its error first.
bool is_check_pending(const Plan& plan, const custom::Queue::State& state, const Signature& call) {
  if (plan.downloads && state.has_deferred_checks) return true;
  return plan.uses_status && (state.may_hold_stale_error || (state.has_deferred_checks && !call.is_deferred));
}

class Entry : public c10::OperatorKernel {
 public:
  Entry(Traits traits, c10::DispatchKey key) : traits_(traits), python_key_(python_key_for(key)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    const Signature call(this, traits_, torch::jit::last(*stack, count));
    if (const char* reason = reason_to_plan_anew(call)) return without_plan(op, *stack, call, reason);

    custom::Queue& queue = queue_of(call.device);
    std::unique_lock lock(queue);
    Downloaded downloaded;
    c10::SmallVector<c10::IValue, 4> results;
    while (true) {  // again only if a plan is not for the sizes that it has read
      bool is_known;
      const auto plan = plans_by_device[call.device].find(call, downloaded.sizes, is_known);
      const char* const reason = plan                        ? nullptr
                                 : !downloaded.sizes.empty() ? "a new size that it read"
                                 : is_known                  ? "a new number or offset that steers it"
                                                             : what_is_new(call);
      for (size_t field = 0; field < kFields; field++) previous_[field].store(call.digests[field], std::memory_order_relaxed);
      if (!plan) {
        // The lock keeps the operands as they were when their sizes were read.
        if (downloaded.sizes.empty()) lock.unlock();
        return plan_and_keep(op, *stack, call, reason, downloaded);
      }
      if (is_check_pending(*plan, queue.state, call)) return without_plan(op, *stack, call, "an earlier check is pending");
      if (replay_mode == Replay::kVerify) return verify(op, *stack, call, *plan);
      if (translating(queue, [&] { return plan->run(call, queue, downloaded, results); })) break;
      // Python finds the bad index and raises the exception. The lock keeps the indices as they are.
      if (downloaded.flags) return without_plan(op, *stack, call, "a check failed", downloaded);
    }
    lock.unlock();
    custom::shared.hits++;
    torch::jit::drop(*stack, count);
    for (auto& result : results) stack->push_back(std::move(result));
  }

 private:
  const char* what_is_new(const Signature& call) const {
    if (!previous_[kMode]) return "its first call";
    const auto field = std::mismatch(previous_.begin(), previous_.end(), call.digests.begin()).first - previous_.begin();
    return field < kFields ? kNewField[field] : "its plan was evicted";
  }

  // Fills in `plan`, if there is one, or returns why it cannot.
  const char* in_python(const c10::OperatorHandle& op, torch::jit::Stack& stack, Recording& recording, Plan* plan) {
    TORCH_CHECK_NOT_IMPLEMENTED(op.hasKernelForDispatchKey(python_key_), "Could not run ", op.operator_name(),
                                " on the custom device, because Python is shutting down.");
    const Signature& call = recording.signature;
    c10::SmallVector<Geometry, 4> before;
    for (size_t n = 0; plan && n < call.operands.size(); n++) before.emplace_back(*call.operands[n].tensor);
    op.callBoxedForDispatchKey(python_key_, stack);
    if (recording.refusal) return recording.refusal;
    if (call.settings != current_settings()) return "a setting changed meanwhile";
    return make_plan(*plan, recording, before, torch::jit::last(stack, op.schema().returns().size()));
  }

  // The signature points into the arguments, and the call takes them off the stack.
  static c10::SmallVector<c10::IValue, 8> arguments_of(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
    const auto arguments = torch::jit::last(stack, op.schema().arguments().size());
    return c10::SmallVector<c10::IValue, 8>(arguments.begin(), arguments.end());
  }

  static void count_miss(const c10::OperatorHandle& op, const char* reason) {
    if (custom::shared.is_tracked && !Recording::is_dry_run()) call_python("count_miss", {c10::toString(op.operator_name()), reason});
  }

  void without_plan(const c10::OperatorHandle& op, torch::jit::Stack& stack, const Signature& call, const char* reason,
                    const Downloaded& downloaded = {}) {
    const auto held = arguments_of(op, stack);
    {
      Recording recording(call, reason, downloaded);
      in_python(op, stack, recording, nullptr);
    }
    count_miss(op, reason);
  }

  const char* plan_anew(const c10::OperatorHandle& op, torch::jit::Stack& stack, const Signature& call, Plan& plan,
                        const Downloaded& downloaded = {}) {
    Recording recording(call, nullptr, downloaded);
    return in_python(op, stack, recording, &plan);
  }

  void plan_and_keep(const c10::OperatorHandle& op, torch::jit::Stack& stack, const Signature& call, const char* reason,
                     const Downloaded& downloaded) {
    const auto held = arguments_of(op, stack);
    auto plan = std::make_shared<Plan>();
    const char* refusal = plan_anew(op, stack, call, *plan, downloaded);
    if (!refusal) {
      std::lock_guard lock(queue_of(call.device));
      // One that has read sizes is for those alone, which no key holds.
      if (plan->sizes_read.empty()) refusal = plans_by_device[call.device].keep(call, plan);
      if (!refusal) trace_if_due(op, held, call, *plan);
    }
    count_miss(op, refusal ? refusal : reason);
  }

  void trace_if_due(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, const Signature& call,
                    const Plan& exact) {
    const auto& state = queue_of(call.device).state;
    if (exact.allocated_bytes() > kMaxTracedBytes || Signature::fields_left_out) return;
    if (state.may_hold_stale_error || is_check_pending(exact, state, call)) return;
    if (at::globalContext().deterministicAlgorithms()) return;  // C++ would then fill new memory, unseen
    PlanCache& plans = plans_by_device[call.device];
    const auto is_dynamic = plans.sizes_to_trace(call, !exact.sizes_read.empty(), replay_mode == Replay::kVerify);
    if (!is_dynamic) return;
    if (auto plan = trace_plan(op, python_key_, arguments, call, *is_dynamic, exact)) plans.keep(call, std::move(plan));
  }

  // The call runs in Python, and the cached plan must be what that run would have left.
  void verify(const c10::OperatorHandle& op, torch::jit::Stack& stack, const Signature& call, Plan& cached) {
    const auto held = arguments_of(op, stack);
    Plan fresh;
    const char* const refusal = plan_anew(op, stack, call, fresh);
    // The sizes that it has now read may be another variant's.
    if (!refusal && !cached.admits(call, fresh.sizes_read)) return count_miss(op, "a new size that it read");
    const std::string difference =
        refusal ? c10::str("this call can have none, since ", refusal) : difference_between(cached, fresh, call);
    TORCH_CHECK(difference.empty(), "TORCH_CUSTOM_REPLAY=verify found a wrong plan for ", op.operator_name(), ": ",
                difference, ".");
    custom::shared.hits++;
  }

  const Traits traits_;
  const c10::DispatchKey python_key_;
  std::array<std::atomic<uint64_t>, kFields> previous_{};  // digests of the last call, to say why a call missed
};

// A composite whose calls with a gradient go to a `NativeGradient`, unless that declines them.
class DifferentiableEntry final : public Entry {
 public:
  DifferentiableEntry(Traits traits, c10::DispatchKey key, const char* name) : Entry(traits, key), gradient_(name) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    if (!records_gradient(op, *stack) || are_transforms_active() || !gradient_.run(op, *stack)) Entry::operator()(op, keys, stack);
  }

 private:
  const NativeGradient gradient_;
};

// `item()`: one download, and nothing to plan.
class ReadElement final : public Entry {
 public:
  using Entry::Entry;

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const Traits none{};
    const Signature call(this, none, stack->back());
    const auto dtype = stack->back().toTensor().scalar_type();
    // No boxed value holds all of uint64 in every version.
    if (reason_to_plan_anew(call) || call.regions.empty() || dtype == c10::kUInt64 ||
        queue_of(call.device).state.has_deferred_checks) {
      return Entry::operator()(op, keys, stack);
    }
    Recording::mark_all_uncacheable("it reads from the device");
    const at::Tensor host = at::detail::empty_cpu({}, dtype);
    custom::Queue& queue = queue_of(call.device);
    const Region& element = call.regions[0];
    translating(queue, [&] {
      download(queue, host.mutable_data_ptr(), element.buffer, offset_in_block(element.start), host.itemsize(), "scalar");
    });
    custom::shared.hits++;
    stack->back() = at::native::_local_scalar_dense_cpu(host);
  }
};

}  // namespace

// Puts the entry in front of the op's Python kernel. `gradient` is null, or the name that a `NativeGradient` takes.
SHIM_EXPORT void custom_serve(const char* name, const char* key_name, uint64_t parameters, uint64_t sizes, uint64_t transfers,
                              uint64_t written, bool is_composite, const char* gradient) {
  const Traits traits{parameters, sizes, transfers, written, is_composite};
  const c10::DispatchKey key = c10::parseDispatchKey(key_name);
  if (gradient) return implement(name, key, std::make_unique<DifferentiableEntry>(traits, key, gradient));
  if (std::string_view(name) == "aten::_local_scalar_dense") return implement(name, key, std::make_unique<ReadElement>(traits, key));
  implement(name, key, std::make_unique<Entry>(traits, key));
}

SHIM_EXPORT const char* custom_python_key(const char* key) { return c10::toString(python_key_for(c10::parseDispatchKey(key))); }

// Returns the previous mode's name, or null if no mode has this name.
SHIM_EXPORT const char* custom_exchange_replay_mode(const char* name) {
  const auto found = std::ranges::find(kReplayNames, name);
  if (found == kReplayNames.end()) return nullptr;
  return kReplayNames[static_cast<int>(replay_mode.exchange(Replay(found - kReplayNames.begin())))].data();
}

SHIM_EXPORT size_t custom_plan_bytes(int index) {
  std::lock_guard lock(queue_of(index));
  return plans_by_device[index].bytes();
}

// For tests. Drops every plan.
SHIM_EXPORT void custom_reset_plans(size_t most_bytes, unsigned fields_left_out) {
  for (c10::DeviceIndex index = 0; index < kMaxDevices; index++) {
    if (!is_open(index)) continue;
    std::lock_guard lock(queue_of(index));
    plans_by_device[index].reset(most_bytes ? most_bytes : PlanCache::kUsualBytes);
  }
  Signature::fields_left_out = fields_left_out;
}

}  // namespace shim
