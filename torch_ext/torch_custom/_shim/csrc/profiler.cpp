// Times each kernel while torch.profiler runs.
#if __has_include(<torch/csrc/profiler/standalone/privateuse1_profiler.h>)
#define USE_KINETO
#define FMT_HEADER_ONLY
#include <libkineto.h>
#include <output_base.h>
#include <torch/csrc/profiler/standalone/privateuse1_profiler.h>
#endif

#include <chrono>

#include "shim.h"

namespace shim {
namespace {

#ifdef USE_KINETO
using libkineto::ActivityType;

struct Timed {
  custom::Queue* queue;
  custom::cl_kernel kernel;
  custom::cl_event event;  // null if the launch ran on the host's threads, and so on its clock
  int64_t noted, op;  // on the host's clock, just after it was queued
  int64_t queued = 0, start = 0, end = 0;
};

thread_local std::vector<uint64_t> profiled_ops;  // those that this thread is inside
std::mutex timed_mutex;
std::vector<Timed>& timed_launches = *new std::vector<Timed>();

void note_launch(custom::Queue& queue, custom::cl_kernel kernel, custom::cl_event event, int64_t duration) {
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  if (event) custom::cl.RetainEvent(event);
  std::lock_guard lock(timed_mutex);
  timed_launches.push_back({&queue, kernel, event, now.count(), profiled_ops.empty() ? 0 : int64_t(profiled_ops.back())});
  if (!event) timed_launches.back().start = now.count() - duration, timed_launches.back().end = now.count();
}

// Waits for them, and moves their times to the host's clock.
void read_times(std::vector<Timed>& launches) {
  std::map<custom::Queue*, int64_t> leads;  // the least gap is nearest the clocks' difference
  for (Timed& timed : launches) {
    if (!timed.event) continue;
    if (!leads.contains(timed.queue)) translating(*timed.queue, [&] { timed.queue->finish(); });
    for (auto [name, time] : {std::pair(custom::kQueuedAt, &timed.queued), std::pair(custom::kStartedAt, &timed.start),
                              std::pair(custom::kEndedAt, &timed.end)}) {
      custom::cl.GetEventProfilingInfo(timed.event, name, sizeof *time, time, nullptr);
    }
    custom::cl.ReleaseEvent(timed.event);
    auto& lead = leads.try_emplace(timed.queue, INT64_MAX).first->second;
    lead = std::min(lead, timed.noted - timed.queued);
  }
  for (Timed& timed : launches) {
    if (timed.event) timed.start += leads[timed.queue], timed.end += leads[timed.queue];
  }
}

class Session final : public libkineto::IActivityProfilerSession {
 public:
  void start() override { custom::launch_observer = note_launch; }

  void stop() override {
    custom::launch_observer = nullptr;
    {
      std::lock_guard lock(timed_mutex);
      timed_ = std::exchange(timed_launches, {});
    }
    read_times(timed_);
  }

  void pushCorrelationId(uint64_t id) override { profiled_ops.push_back(id); }

  void popCorrelationId() override {
    if (!profiled_ops.empty()) profiled_ops.pop_back();
  }

  void processTrace(libkineto::ActivityLogger& logger) override { processTrace(logger, nullptr, 0, 0); }

  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback find_op, int64_t,
                    int64_t) override {
    static const libkineto::TraceSpan span(0, 0, "custom");
    int32_t count = 0;
    for (const Timed& timed : timed_) {
      trace_->emplace_activity(span, ActivityType::CONCURRENT_KERNEL, "custom::" + name_of(timed.kernel));
      auto& kernel = *trace_->activities.back();
      kernel.id = ++count;
      kernel.device = timed.queue->index;
      kernel.startTime = timed.start;
      kernel.endTime = timed.end;
      kernel.linked = find_op ? find_op(static_cast<int32_t>(timed.op)) : nullptr;
      logger.handleGenericActivity(kernel);
    }
  }

  std::vector<std::string> errors() override { return {}; }
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override { return nullptr; }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return std::move(trace_); }

 private:
  std::vector<Timed> timed_;
  std::unique_ptr<libkineto::CpuTraceBuffer> trace_ = std::make_unique<libkineto::CpuTraceBuffer>();
};

class Profiler final : public libkineto::IActivityProfiler {
  using Activities = std::set<ActivityType>;
  using AnySession = std::unique_ptr<libkineto::IActivityProfilerSession>;

 public:
  const std::string& name() const override { return name_; }
  const Activities& availableActivities() const override { return activities_; }

  AnySession configure(const Activities& wanted, const libkineto::Config&) override {
    return wanted.contains(ActivityType::CONCURRENT_KERNEL) ? std::make_unique<Session>() : nullptr;
  }

  AnySession configure(int64_t, int64_t, const Activities& wanted, const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  std::string name_ = "custom";
  Activities activities_ = {ActivityType::CONCURRENT_KERNEL};
};

REGISTER_PRIVATEUSE1_PROFILER(Profiler);
#endif

}  // namespace

std::string name_of(custom::cl_kernel kernel) {
  char name[256] = {};
  custom::cl.GetKernelInfo(kernel, custom::kKernelName, sizeof name - 1, name, nullptr);
  return name;
}

}  // namespace shim
