// Captures a device's launches in place of running them, and replays them on the same memory.
//
// Note [Checks in a graph]
//
// A replay that meets a bad index must leave all memory from before the capture as it was at that point. Memory that the
// capture allocated may hold anything. So launches go on past a check unread, as in deferred mode, while each writes only
// the latter, or takes the status record as const and so guards itself. Any other write, and the end of the graph, has the
// check before it read the flag. Pointwise kernels take the record where that saves a read: see `needs_guard`.
#if __has_include(<ATen/core/GraphImplInterface.h>)
#include <ATen/core/GraphImplInterface.h>
#define HAS_ACCELERATOR_GRAPH
#endif
#include <ATen/ThreadLocalPythonObjects.h>
#include <torch/library.h>

#include <fstream>
#include <unordered_set>

#include "commands.h"

namespace shim {
namespace {

class Graph;
// Each is guarded by its queue's lock, and may be read without it.
std::atomic<Graph*> captures[kMaxDevices];
std::atomic<uint64_t> capture_serials[kMaxDevices];
std::atomic<int> capture_count = 0;
std::atomic<uint64_t> last_pool = 0, last_capture = 0;

c10::MempoolId_t new_pool() { return {++last_pool, 0}; }

// A capture puts this key in its thread's local state. Autograd copies that state to whichever thread runs a
// backward pass, so the key tells the passes that the capture started from those of other threads.
using ThreadLocals = at::impl::ThreadLocalPythonObjects;
std::string key_of_capture(c10::DeviceIndex index) { return "custom." + std::to_string(capture_serials[index]); }

// torch 2.11 cannot erase a key. One that stays does no harm, since no later capture uses it.
template <typename Locals>
void forget(const std::string& key) {
  if constexpr (requires { Locals::erase(key); }) Locals::erase(key);
}

class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  ~Graph() { reset(); }

  void begin(c10::MempoolId_t pool) {
    TORCH_CHECK(state_ == kEmpty, "This graph already holds a capture. Make a new one, or call reset() first.");
    const auto device = checked_device(-1);
    call_python("prepare_capture", {device});
    custom::Queue& queue = queue_of(device);
    std::lock_guard lock(queue);
    TORCH_CHECK(!captures[device], "Another graph is being captured on custom:", int{device}, ".");
    device_ = device;
    pool_ = pool == c10::MempoolId_t{} ? new_pool() : pool;
    state_ = kCapturing;
    list_ = std::make_unique<CommandList>();
    capture_serials[device] = ++last_capture;
    ThreadLocals::set(key_of_capture(device), nullptr);
    captures[device] = this;
    capture_count++;
  }

  void end() {
    TORCH_CHECK(state_ == kCapturing, "capture_end() needs a capture_begin() before it.");
    std::lock_guard lock(queue_of(device_));
    forget<ThreadLocals>(key_of_capture(device_));
    captures[device_] = nullptr;
    capture_count--;
    list_->read_last_check();
    allocated_.clear();
    state_ = kCaptured;
  }

  void add(Event event) {
    std::visit(Match{
                   [&](RecordedLaunch& launch) {
                     for_each_buffer(launch, [&](custom::cl_mem buffer, uint32_t, uint32_t) { hold(buffer); });
                     if (writes_unguarded(launch)) list_->read_last_check();
                     const bool is_added = list_->add_launch(launch);
                     is_broken |= !is_added;
                     TORCH_CHECK(is_added, "A graph cannot use a random stream that was drawn before its capture.");
                   },
                   [&](Transfer& transfer) { add_upload(transfer); },
                   [&](Draw& draw) { list_->add_draw(draw.serial, draw.generator); },
                   [&](CheckEnd&) { list_->add_check(false); },
                   [&](Allocation& allocation) { allocated_.insert(allocation.buffer); },
                   [&](ErrorRecorded&) { list_->end_error_commands(); },
                   [](auto&) {},
               },
               event);
  }

  bool needs_guard(custom::cl_mem buffer) const {
    return list_->has_unread_check() && is_block(buffer) && !allocated_.contains(buffer);
  }

  void replay() {
    require_capture("replay");
    TORCH_CHECK(!is_capturing(device_), "A graph cannot be replayed during a capture.");
    Recording::mark_all_uncacheable("it replays a graph");
    custom::Queue& queue = queue_of(device_);
    if (queue.state.is_forked) call_python("synchronize", {device_});  // which says so
    std::unique_lock lock(queue);
    if (queue.state.may_hold_stale_error) call_python("prepare_replay", {device_});
    const bool follows_unread_checks = steps_optimizer && queue.state.has_deferred_checks;
    if (follows_unread_checks && translating(queue, [&] { return is_flag_raised(queue); })) return;
    const auto had_deferred_checks = queue.state.has_deferred_checks;
    if (translating(queue, [&] { return Interpreter(*list_, queue, {}).run(); })) {
      queue.state.has_deferred_checks = had_deferred_checks;  // its own have been read
      return;
    }
    TORCH_CHECK_INDEX(queue.state.has_deferred_checks, "An index is out of range, in the replay of a graph.");
    if (!custom::shared.is_deferred) call_python("synchronize", {device_});  // which raises the error
  }

  void reset() {
    if (state_ == kEmpty) return;
    std::lock_guard lock(queue_of(device_));  // another thread may be replaying it
    if (state_ == kCapturing) end();
    list_.reset();
    state_ = kEmpty;
    is_broken = steps_optimizer = false;
  }

  void require_capture(const char* action) const {
    TORCH_CHECK(state_ == kCaptured && !is_broken, action, "() needs a graph whose capture has succeeded.");
  }

  c10::MempoolId_t pool() const {
    TORCH_CHECK(state_ != kEmpty, "pool() needs a graph whose capture has succeeded.");
    return pool_;
  }

  // In Graphviz's format.
  void dump(const std::string& path) const {
    require_capture("debug_dump");
    std::ofstream file(path);
    file << "digraph {\n";
    int count = 0;
    for (const Command& command : list_->commands) {
      const auto* found = std::get_if<command::Launch>(&command);
      if (!found) continue;
      const Launch& launch = found->launch;
      file << "  " << count << " [label=\"" << name_of(launch.kernel) << ", " << launch.grid.count() << " items\"];\n";
      if (count++) file << "  " << count - 2 << " -> " << count - 1 << ";\n";
    }
    file << "}" << std::endl;
    TORCH_CHECK(file, "Cannot write ", path, ".");
  }

  bool is_broken = false;  // something was refused during the capture
  bool steps_optimizer = false;  // then it does nothing while an error is pending

 private:
  void hold(custom::cl_mem buffer) {
    if (is_block(buffer)) list_->blocks.try_emplace(buffer, buffer);
  }

  bool writes_unguarded(const Launch& launch) const {
    custom::Queue& queue = queue_of(device_);
    const auto is_exposed = [&](custom::cl_mem buffer) { return needs_guard(buffer); };
    return std::ranges::any_of(queue.buffers_of(launch, true), is_exposed) &&
           !std::ranges::count(queue.buffers_of(launch, false), queue.state.status);
  }

  void add_upload(Transfer& transfer) {
    if (needs_guard(transfer.buffer)) list_->read_last_check();
    hold(transfer.buffer);
    command::Upload upload{kNoSlot, transfer.buffer, transfer.offset, transfer.bytes, std::move(transfer.copy)};
    if (const auto* tensor = Recording::uploaded_from(transfer.host)) {
      const size_t offset = static_cast<const char*>(transfer.host) - static_cast<const char*>(tensor->storage().data());
      upload.source = command::Upload::Stored{tensor->storage(), offset};
    }
    list_->commands.push_back(std::move(upload));
  }

  enum { kEmpty, kCapturing, kCaptured } state_ = kEmpty;
  c10::DeviceIndex device_ = 0;
  c10::MempoolId_t pool_;
  std::unique_ptr<CommandList> list_;
  std::unordered_set<custom::cl_mem> allocated_;  // during the capture
};

Graph& graph_at(int64_t handle) { return *reinterpret_cast<Graph*>(handle); }

TORCH_LIBRARY_FRAGMENT(_torch_custom, library) {
  library.def("new_pool", [] { return static_cast<int64_t>(new_pool().first); });
  library.def("begin_capture", [](int64_t graph, int64_t first, int64_t second) { graph_at(graph).begin({first, second}); });
  library.def("end_capture", [](int64_t graph) { graph_at(graph).end(); });
  library.def("require_capture", [](int64_t graph) { graph_at(graph).require_capture("instantiate"); });
  library.def("replay_graph", [](int64_t graph) { graph_at(graph).replay(); });
  library.def("reset_graph", [](int64_t graph) { graph_at(graph).reset(); });
  library.def("dump_graph", [](int64_t graph, std::string path) { graph_at(graph).dump(path); });
  library.def("pool_of_graph", [](int64_t graph) { return std::tuple<int64_t, int64_t>(graph_at(graph).pool()); });
}

#ifdef HAS_ACCELERATOR_GRAPH
struct AcceleratorGraph final : at::GraphImplInterface {
  explicit AcceleratorGraph(const at::GraphImplArgs&) {}
  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode) override { graph.begin(pool); }
  void capture_end() override { graph.end(); }
  void instantiate() override { graph.require_capture("instantiate"); }
  void replay() override { graph.replay(); }
  void reset() override { graph.reset(); }
  c10::MempoolId_t pool() const override { return graph.pool(); }
  void enable_debug_mode() override {}
  void debug_dump(const std::string& path) override { graph.dump(path); }
  Graph graph;
};

using at::GraphImplRegistry, at::RegistererGraphImplRegistry;
REGISTER_GRAPH_IMPL(CUSTOM, AcceleratorGraph)
#endif

}  // namespace

// Other threads go on using the device.
bool is_capturing(c10::DeviceIndex index) {
  return capture_count && captures[index] && ThreadLocals::contains(key_of_capture(index));
}

bool needs_guard(custom::Queue& queue, custom::cl_mem buffer) {
  if (!is_capturing(queue.index)) return false;
  std::lock_guard lock(queue);
  const Graph* graph = captures[queue.index];
  return graph && graph->needs_guard(buffer);
}

void capture(custom::Queue& queue, Event event) {
  std::lock_guard lock(queue);
  if (Graph* graph = captures[queue.index]) graph->add(std::move(event));
}

c10::MempoolId_t pool_of_capture(c10::DeviceIndex index) {
  if (!is_capturing(index)) return {};
  std::lock_guard lock(queue_of(index));
  const Graph* graph = captures[index];
  return graph ? graph->pool() : c10::MempoolId_t{};
}

SHIM_EXPORT Graph* custom_new_graph() { return new Graph(); }
SHIM_EXPORT void custom_delete_graph(Graph* graph) { delete graph; }

SHIM_EXPORT void custom_note_captured_step() {
  for (c10::DeviceIndex index = 0; index < kMaxDevices; index++) {
    if (!is_capturing(index)) continue;
    std::lock_guard lock(queue_of(index));
    if (Graph* graph = captures[index]) graph->steps_optimizer = true;
  }
}

// Whether any of this thread's work is being captured. If `breaks`, that capture can no longer be replayed.
SHIM_EXPORT bool custom_is_capturing(bool breaks) {
  for (c10::DeviceIndex index = 0; capture_count && index < kMaxDevices; index++) {
    if (!is_capturing(index)) continue;
    std::lock_guard lock(queue_of(index));
    if (Graph* graph = captures[index]) graph->is_broken |= breaks;
    return true;
  }
  return false;
}

}  // namespace shim
