// Captures a device's launches in place of running them, and replays them on the same memory.
#if __has_include(<ATen/core/GraphImplInterface.h>)
#include <ATen/core/GraphImplInterface.h>
#define HAS_ACCELERATOR_GRAPH
#endif
#include <torch/library.h>

#include <fstream>
#include <thread>
#include <unordered_set>

#include "recording.h"

namespace torch::autograd {  // its header brings in all of autograd
TORCH_API int get_current_graph_task_id();
}

namespace shim {
namespace {

class Graph;
// Each is guarded by its queue's lock, and may be read without it.
std::atomic<Graph*> captures[kMaxDevices];
std::atomic<std::thread::id> capturing_threads[kMaxDevices];
std::atomic<int> capture_count = 0;
std::atomic<uint64_t> last_pool = 0;

c10::MempoolId_t new_pool() { return {++last_pool, 0}; }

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
    capturing_threads[device] = std::this_thread::get_id();
    captures[device] = this;
    capture_count++;
  }

  void end() {
    TORCH_CHECK(state_ == kCapturing, "capture_end() needs a capture_begin() before it.");
    std::lock_guard lock(queue_of(device_));
    captures[device_] = nullptr;
    capture_count--;
    state_ = kCaptured;
  }

  void add(Event event) {
    Step step{std::move(event)};
    std::visit(Match{
                   [&](Launch& launch) { for_each_buffer(launch, [&](custom::cl_mem one, uint32_t) { hold(one); }); },
                   [&](Transfer& transfer) {
                     hold(transfer.buffer);
                     if (const auto* source = Recording::uploaded_from(transfer.host)) {
                       step.host = source->storage();
                       step.host_offset = static_cast<const char*>(transfer.host) - static_cast<const char*>(step.host.data());
                     }
                   },
                   [&](Draw& draw) { step.generator = c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(draw.generator); },
                   [](auto&) {},
               },
               step.event);
    steps_.push_back(std::move(step));
  }

  void replay() {
    require_capture("replay");
    TORCH_CHECK(!is_capturing(device_), "A graph cannot be replayed during a capture.");
    Recording::spoil_all("it replays a graph");
    custom::Queue& queue = queue_of(device_);
    if (queue.state.is_forked) call_python("synchronize", {device_});  // which says so
    std::unique_lock lock(queue);
    if (queue.state.is_dirty) call_python("prepare_replay", {device_});
    const bool is_clear = translating(queue, [&] { return run(queue); });
    if (!is_clear && !custom::shared.is_deferred) call_python("synchronize", {device_});  // which raises the error
  }

  void reset() {
    if (state_ == kEmpty) return;
    std::lock_guard lock(queue_of(device_));  // another thread may be replaying it
    if (state_ == kCapturing) end();
    steps_.clear();
    tables_.clear();
    for (const custom::cl_mem buffer : held_) let_go(buffer);
    held_.clear();
    state_ = kEmpty;
    is_broken = false;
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
    for (const Step& step : steps_) {
      const auto* launch = std::get_if<Launch>(&step.event);
      if (!launch) continue;
      file << "  " << count << " [label=\"" << name_of(launch->kernel) << ", " << launch->grid.count() << " items\"];\n";
      if (count++) file << "  " << count - 2 << " -> " << count - 1 << ";\n";
    }
    file << "}" << std::endl;
    TORCH_CHECK(file, "Cannot write ", path, ".");
  }

  bool is_broken = false;  // something was refused during the capture

 private:
  struct Step {
    Event event;
    c10::intrusive_ptr<c10::GeneratorImpl> generator;
    c10::Storage host;  // an upload reads this anew in each replay
    size_t host_offset = 0;
  };

  // The allocator gives such a block to no other tensor, except within this graph's pool.
  void hold(custom::cl_mem buffer) {
    if (!is_block(buffer)) {
      tables_.try_emplace(buffer, retained(buffer));
    } else if (held_.insert(buffer).second) {
      hold_block(buffer);
    }
  }

  // Stops at the first check that fails, so that nothing after it runs.
  bool run(custom::Queue& queue) {
    std::unordered_map<int64_t, std::pair<Stream, int64_t>> draws;
    bool is_sealing = false, has_failed = false;
    for (Step& step : steps_) {
      if (auto* launch = std::get_if<Launch>(&step.event)) {
        if (is_sealing && !has_failed) continue;
        enqueue(queue, *launch, draws);
      } else if (auto* transfer = std::get_if<Transfer>(&step.event)) {
        TORCH_CHECK(!step.host || step.host_offset + transfer->bytes <= step.host.nbytes(),
                    "A CPU tensor that the graph uploads has shrunk.");
        const void* host = step.host ? static_cast<const char*>(step.host.data()) + step.host_offset : transfer->copy.data();
        queue.upload({transfer->buffer, transfer->offset, transfer->bytes, host});
      } else if (auto* draw = std::get_if<Draw>(&step.event)) {
        draws[draw->serial] = draw_from(*step.generator);
      } else if (std::holds_alternative<CheckEnd>(step.event)) {
        queue.state.is_dirty = is_sealing = true;
        has_failed = is_flag_raised(queue);
      } else {
        queue.state.is_unsettled |= has_failed;
        queue.state.is_dirty = is_sealing = false;
        if (has_failed) return false;
      }
    }
    return true;
  }

  static void enqueue(custom::Queue& queue, Launch& launch, const auto& draws) {
    for (const custom::Hole& hole : launch.holes) {
      if (hole.kind == custom::Hole::kStream) fill(launch, hole.at, draws.at(hole.source).first);
    }
    queue.launch(launch);
  }

  enum { kEmpty, kCapturing, kCaptured } state_ = kEmpty;
  c10::DeviceIndex device_ = 0;
  c10::MempoolId_t pool_;
  std::vector<Step> steps_;
  std::unordered_set<custom::cl_mem> held_;
  std::unordered_map<custom::cl_mem, Retained> tables_;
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

// The thread that began it, and autograd's on its behalf. Other threads go on using the device.
bool is_capturing(c10::DeviceIndex index) {
  return capture_count && captures[index] &&
         (capturing_threads[index] == std::this_thread::get_id() || torch::autograd::get_current_graph_task_id() != -1);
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
