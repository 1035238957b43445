#include "recording.h"

#include <torch/library.h>

#include <set>

namespace shim {
namespace {

constexpr size_t kMostEvents = 32768, kLargestCopiedUpload = 4096;
constexpr uint64_t kOffsetStep = 4;  // code written for CUDA's generator, DTensor's for one, expects multiples of 4
std::atomic<int64_t> last_draw = 0;

bool is_number(const custom::ArgumentPatch& patch) {
  using custom::ArgumentPatch;
  return patch.kind == ArgumentPatch::kFloat || patch.kind == ArgumentPatch::kDouble || patch.kind == ArgumentPatch::kLong;
}

void record(custom::Queue& queue, Event event) {
  if (!Recording::is_active()) return;
  const auto device = Recording::innermost()->signature.device;
  if (device >= 0 && device != queue.index) return Recording::mark_all_uncacheable("it works on several devices");
  Recording::add(std::move(event));
}

struct Listener final : custom::Listener {
  bool takes(custom::Queue& queue, const Launch& launch) override {
    if (is_capturing(queue.index)) return capture(queue, RecordedLaunch(launch)), true;
    if (Recording::is_active()) record(queue, RecordedLaunch(launch));
    return Recording::is_dry_run();
  }

  bool takes(custom::Queue& queue, const custom::Upload& upload) override {
    const bool is_captured = is_capturing(queue.index);
    // A buffer that is not the allocator's is a table, which is written once and then kept.
    if (!(is_captured || Recording::is_active() || Recording::is_dry_run()) || !is_block(upload.buffer)) return false;
    Transfer transfer{upload};
    if ((is_captured || upload.bytes <= kLargestCopiedUpload) && !Recording::uploaded_from(upload.host)) {
      const auto* bytes = static_cast<const char*>(upload.host);
      transfer.copy.assign(bytes, bytes + upload.bytes);
    }
    is_captured ? capture(queue, std::move(transfer)) : record(queue, transfer);
    return is_captured || Recording::is_dry_run();
  }

  bool takes(custom::Queue& queue, const custom::Download& download) override {
    record(queue, download);
    return Recording::is_dry_run();
  }

  bool knows(const custom::SizeRead& read) override {
    Recording* const retried = Recording::retried;
    if (!retried || retried->downloaded.sizes.size() < read.count) return false;
    auto& sizes = retried->downloaded.sizes;
    std::copy_n(sizes.begin(), read.count, read.values);
    sizes.erase(sizes.begin(), sizes.begin() + read.count);
    if (sizes.empty() && !retried->downloaded.flags) Recording::retried = nullptr;
    return true;
  }

  void has_read(custom::Queue& queue, const custom::SizeRead& read) override {
    record(queue, SizeRead{read.buffer, read.offset, {read.values, read.values + read.count}});
  }

  custom::Flag note(custom::Queue* queue, custom::Note note, int64_t address, const char* reason) override {
    using custom::Flag, custom::Note;
    if (note == Note::kUncacheable) Recording::mark_all_uncacheable(reason);
    if (note == Note::kSpecialize) Recording::add(SpecializedOffset{static_cast<uintptr_t>(address)});
    if (note == Note::kSizeRegister) Recording::add(SizeRegister{address});
    if (note == Note::kLoopStart) Recording::add(LoopStart{address});
    if (note == Note::kLoopEnd) Recording::add(LoopEnd{});
    if (note == Note::kWrite && needs_guard(*queue, reinterpret_cast<custom::cl_mem>(address))) return Flag::kCaptured;
    if (note != Note::kCheck && note != Note::kErrorRecorded) return Flag::kUnread;
    const Event end = note == Note::kCheck ? Event(CheckEnd{}) : Event(ErrorRecorded{});
    if (is_capturing(queue->index)) return capture(*queue, end), Flag::kCaptured;
    record(*queue, end);
    if (Recording::is_dry_run()) return Flag::kClear;
    Recording* const retried = Recording::retried;
    if (note != Note::kCheck || !retried || !retried->downloaded.flags) return Flag::kUnread;
    return --retried->downloaded.flags ? Flag::kClear : Flag::kRaised;
  }
};

const bool is_listening = (custom::listener = new Listener());

TORCH_LIBRARY_FRAGMENT(_torch_custom, library) {
  library.def("draw(int index, Generator? generator) -> (int, int, int)",
              [](int64_t index, std::optional<at::Generator> given) {
                const auto device = static_cast<c10::DeviceIndex>(index);
                auto& generator = *given.value_or(default_generator(device)).unsafeGetGeneratorImpl();
                if (is_capturing(device)) {
                  const int64_t serial = ++last_draw;
                  capture(queue_of(device), Draw{serial, &generator});
                  return std::tuple<int64_t, int64_t, int64_t>(0, 0, serial);
                }
                const auto [state, serial] = draw_from(generator);
                return std::tuple<int64_t, int64_t, int64_t>(state.seed, state.offset, serial);
              });
}

}  // namespace

Recording::Recording(const Signature& signature, const char* refusal, Downloaded earlier)
    : signature(signature),
      refusal(refusal),
      downloaded(std::move(earlier)),
      outer_(innermost_),
      events_(outer_ ? outer_->events_ : &own_events_),
      first_(events_->size()) {
  innermost_ = this;
  live_ += !refusal;
  if (downloaded.flags || !downloaded.sizes.empty()) retried = this;
}

Recording::DryRun::DryRun()
    : innermost_(std::exchange(Recording::innermost_, nullptr)),
      retried_(std::exchange(retried, nullptr)),
      live_(std::exchange(Recording::live_, 0)) {
  is_dry_run_ = true;
}

Recording::DryRun::~DryRun() {
  Recording::innermost_ = innermost_, retried = retried_, Recording::live_ = live_;
  is_dry_run_ = false;
}

Recording::~Recording() {
  innermost_ = outer_;
  live_ -= !refusal;
  if (retried == this) retried = nullptr;
  if (!live_) events_->erase(events_->begin() + first_, events_->end());
  // To the outer ops, this one's numbers are constants.
  for (size_t n = first_; n < events_->size(); n++) {
    if (auto* launch = std::get_if<RecordedLaunch>(&(*events_)[n])) std::erase_if(launch->patches, is_number);
  }
}

void Recording::add(Event event) {
  if (!live_) return;
  if (innermost_->events_->size() == kMostEvents) return mark_all_uncacheable("it makes too many launches");
  innermost_->events_->push_back(std::move(event));
}

void Recording::mark_all_uncacheable(const char* reason) {
  if (!live_) return;
  // Few reasons exist, and a caller in Python may free its own.
  static auto& reasons = *new std::set<std::string, std::less<>>();
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  const char* lasting = reasons.emplace(reason).first->c_str();
  for (Recording* recording = innermost_; recording; recording = recording->outer_) {
    if (!recording->refusal) recording->refusal = lasting;
  }
  live_ = 0;
}

c10::TensorImpl* Recording::uploaded_from(const void* host) {
  const auto address = reinterpret_cast<uintptr_t>(host);
  for (Recording* recording = innermost_; recording; recording = recording->outer_) {
    for (const Operand& operand : recording->signature.host_operands) {
      if (operand.start <= address && address < operand.end) return operand.tensor;
    }
  }
  return nullptr;
}

void note_allocation(custom::cl_mem buffer, size_t bytes) {
  if (Recording::is_active()) Recording::add(Allocation{buffer, bytes});
}

void note_release(custom::cl_mem buffer) {
  if (Recording::is_active()) Recording::add(Release{buffer});
}

std::pair<PhiloxState, int64_t> draw_from(c10::GeneratorImpl& generator) {
  std::lock_guard lock(generator.mutex_);
  const PhiloxState state{generator.current_seed(), generator.get_offset()};
  if (!Recording::is_dry_run()) generator.set_offset(state.offset + kOffsetStep);
  const int64_t serial = ++last_draw;
  if (Recording::is_active()) Recording::add(Draw{serial, &generator});
  return {state, serial};
}

RecordedLaunch::RecordedLaunch(const Launch& launch) : Launch(launch) {
  for_each_buffer(launch, [&](custom::cl_mem buffer, uint32_t, uint32_t) {
    if (is_block(buffer)) return;
    custom::cl.RetainMemObject(buffer);
    tables.emplace_back(buffer, custom::cl.ReleaseMemObject);
  });
}

size_t bytes_of(const Table& table) {
  size_t bytes = 0;
  custom::cl.GetMemObjectInfo(table.get(), custom::kBufferSize, sizeof bytes, &bytes, nullptr);
  return bytes;
}

void download(custom::Queue& queue, void* host, custom::cl_mem buffer, size_t offset, size_t bytes,
              const char* purpose) {
  if (custom::shared.is_tracked) call_python("announce_download", {purpose, static_cast<int64_t>(bytes)});
  queue.download(host, buffer, offset, bytes);
}

bool is_flag_raised(custom::Queue& queue) {
  int32_t record[64];
  TORCH_INTERNAL_ASSERT(queue.state.status_bytes <= int64_t{sizeof record});
  download(queue, record, queue.state.status, 0, queue.state.status_bytes, "status");
  return record[queue.state.flag_offset / sizeof *record];
}

SHIM_EXPORT void custom_set_compiled_node(int64_t node) { compiled_node = node; }
SHIM_EXPORT int64_t custom_compiled_node() { return compiled_node; }

SHIM_EXPORT void custom_set_number_range(int position, double low, double high) {
  if (Recording* recording = Recording::innermost()) recording->ranges.push_back({position, low, high});
}

}  // namespace shim
