#include "queue.h"

#include <cstring>
#include <new>
#include <utility>

#include "host_threads.h"

extern "C" {  // from the running interpreter, so that its headers need not be installed
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace custom {

OpenCL custom_opencl;
Shared custom_shared;
Listener* listener = nullptr;
const ThreadPool* thread_pool = nullptr;
std::atomic<void (*)(Queue&, cl_kernel, cl_event, int64_t)> launch_observer = nullptr;

constexpr int64_t kMaxQueuedLaunches = 1024;  // behind a slow kernel, each holds host memory
constexpr size_t kSmallTransfer = 64 << 10, kTransferChunk = 256 << 10;
constexpr Grid kPackerGrid{1, {64, 1, 1}, {1, 0, 0}, true};  // PACKER_ITEMS in packed_weights.cl

template <typename Wait>
static void without_gil(Wait wait) {
  void* const python_thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  wait();
  if (python_thread) PyEval_RestoreThread(python_thread);
}

void Queue::lock() {
  if (!is_mine()) {
    if (!mutex_.try_lock()) without_gil([&] { mutex_.lock(); });
    owner_.store(pthread_self(), std::memory_order_relaxed);
  }
  depth_++;
}

void Queue::unlock() {
  if (--depth_) return;
  owner_.store({}, std::memory_order_relaxed);
  mutex_.unlock();
}

// In a forked child, where the lock's holder may not exist.
void Queue::abandon() {
  state.is_forked = true;
  new (&packed_weights) PackedWeights();
  if (is_mine()) return;
  new (&mutex_) std::mutex();
  owner_ = pthread_t{};
  depth_ = 0;
}

// Forgets an event once it has ended.
static bool is_done(cl_event& event) {
  if (!event) return true;
  int32_t status;
  check(cl.GetEventInfo(event, kEventStatus, sizeof status, &status, nullptr));
  if (status <= 0) cl.ReleaseEvent(std::exchange(event, nullptr));
  if (status < 0) throw Failure{kEndedAbnormally};
  return !event;
}

bool has_ended(cl_event event) {
  int32_t status;
  return cl.GetEventInfo(event, kEventStatus, sizeof status, &status, nullptr) || status <= 0;
}

void wait_and_release(cl_event event) {
  without_gil([&] { on_large_stack([&] { return cl.WaitForEvents(1, &event); }); });
  cl.ReleaseEvent(event);
}

// Waking a worker costs more than a small command does, and on one core it only competes with the caller.
// The order holds, because nothing is pending before such a command, and it is done when its call returns.
bool Queue::may_run_inline() { return has_inline_queues() && has_large_stack() && is_done(last_); }

// 0 if the work is for the runtime's pool.
size_t Queue::host_threads_for(size_t items) {
  if (!state.max_host_threads || !thread_pool || !has_inline_queues() || !has_large_stack()) return 0;
  if (items == 1) return is_done(last_);
  const int64_t threads = std::min(state.max_host_threads, thread_pool->threads());
  const bool is_limited = threads < state.max_host_threads || threads == 1;
  return is_limited || spin_watch_.may_be_spinning(state.host_threads_kept_until) ? std::min<size_t>(items, threads) : 0;
}

void Queue::keep_last(cl_event event) {
  if (!event) return;
  if (const cl_event before = std::exchange(last_, event)) cl.ReleaseEvent(before);
}

void Queue::keep_last_large(cl_event event) {
  if (inline_queues_.empty()) return;
  cl.RetainEvent(event);
  if (const cl_event before = std::exchange(last_large_, event)) cl.ReleaseEvent(before);
}

// A kernel keeps its arguments, so only changed ones are set. A new buffer may have a freed one's handle.
void Queue::set_arguments(const Launch& launch, Kernel& last) {
  const bool is_known = last.buffers_made == state.buffers_made && last.data.size() == launch.data.size();
  last.buffers_made = -1;
  size_t at = 0;
  for (uint32_t position = 0; position < launch.sizes.size(); position++) {
    const size_t size = launch.sizes[position] ? launch.sizes[position] : sizeof(cl_mem);
    if (!is_known || std::memcmp(&last.data[at], &launch.data[at], size)) {
      check(cl.SetKernelArg(launch.kernel, position, size, &launch.data[at]));
    }
    if (!launch.sizes[position] && last.may_write(position)) note_write(read_at<cl_mem>(launch, at));
    at += size;
  }
  last.data = launch.data;
  last.buffers_made = state.buffers_made;
}

std::vector<cl_mem> Queue::buffers_of(const Launch& launch, bool are_written) {
  std::vector<cl_mem> buffers;
  const Kernel& kernel = kernels_[launch.kernel];
  for_each_buffer(launch, [&](cl_mem buffer, uint32_t, uint32_t position) {
    if (kernel.may_write(position) == are_written) buffers.push_back(buffer);
  });
  return buffers;
}

void Queue::note_write(cl_mem buffer) {
  if (!packed_weights.is_empty()) packed_weights.note_write(buffer);
}

void Queue::set_const_arguments(cl_kernel kernel, uint64_t bits) {
  std::lock_guard guard(*this);
  kernels_[kernel].const_arguments = bits;
}

void Queue::set_packer(cl_kernel kernel, cl_kernel packer, size_t arguments) {
  std::lock_guard guard(*this);
  kernels_[kernel].packer = packer;
  kernels_[kernel].packer_arguments = arguments;
}

void Queue::launch(const Launch& launch, PackingAllocator* allocator) {
  std::lock_guard guard(*this);
  if (listener && listener->takes(*this, launch)) return;
  Kernel& kernel = kernels_[launch.kernel];
  kernel.packer ? launch_with_packer(launch, kernel, allocator) : run(launch, kernel);
}

// See Note [Packed weights].
void Queue::launch_with_packer(const Launch& given, const Kernel& kernel, PackingAllocator* allocator) {
  Launch launch = given;  // the allocator may call Python, and a finalizer there may patch the original
  Launch packing{kernel.packer, kPackerGrid, {launch.sizes.begin(), launch.sizes.begin() + kernel.packer_arguments}, {}, {}};
  const size_t first_source = sizeof(cl_mem) + launch.sizes[1], end = first_source + (kernel.packer_arguments - 2) * sizeof(cl_mem);
  packing.data.assign(launch.data.begin(), launch.data.begin() + end);
  fill(packing, 0, kernel.packer);
  PackedWeights::Key key{{packing.data.begin(), packing.data.end()}, {}};
  for (size_t at = first_source; at < end; at += sizeof(cl_mem)) {
    if (const auto source = read_at<cl_mem>(launch, at)) key.sources.push_back(source);
  }

  auto [copy, is_due] = packed_weights.read(key);
  const bool is_packed = copy != nullptr;
  const size_t bytes = read_at<int64_t>(launch, sizeof(cl_mem));
  if (is_due && allocator) copy = allocator->allocate(bytes);
  if (copy) fill(launch, 0, copy.get());
  const auto memory = read_at<cl_mem>(launch, 0);
  if (memory) std::fill(&launch.data[first_source], &launch.data[end], 0);  // each buffer adds to a launch's cost
  if (memory && !is_packed) {
    fill(packing, 0, memory);
    run(packing, kernels_[packing.kernel]);
    if (copy) packed_weights.keep(key, copy, bytes);
  }
  run(launch, kernels_[launch.kernel]);
}

void Queue::run(const Launch& launch, Kernel& kernel) {
  set_arguments(launch, kernel);
  const size_t threads = launch.grid.is_divisible ? host_threads_for(launch.grid.items[0]) : 0;
  threads ? launch_on_host_threads(launch, kernel, threads) : launch_in_queue(launch);
  shared.launches++;
}

// See Note [Kernels on the host's threads].
void Queue::launch_on_host_threads(const Launch& launch, Kernel& kernel, size_t threads) {
  if (!is_done(last_)) finish();
  const auto observer = launch_observer.load(std::memory_order_relaxed);
  const auto start = observer || threads > 1 ? std::chrono::steady_clock::now() : std::chrono::steady_clock::time_point();
  const size_t items = launch.grid.items[0];
  const auto run_range = [&](size_t thread, size_t first, size_t count) {
    const size_t offset[] = {first, items}, size[] = {count, 1}, group[] = {1, 1};
    return cl.EnqueueNDRangeKernel(inline_queues_[thread], launch.kernel, 2, offset, size, group, 0, nullptr, nullptr);
  };
  if (threads > 1) {
    check(share_among_threads(items, threads, kernel.was_short, spin_watch_, run_range));
    kernel.was_short = std::chrono::steady_clock::now() - start < kShortRange;
  } else {
    check(run_range(0, 0, items));
  }
  if (observer) observer(*this, launch.kernel, nullptr, (std::chrono::steady_clock::now() - start).count());
}

void Queue::launch_in_queue(const Launch& launch) {
  const auto observer = launch_observer.load(std::memory_order_relaxed);
  const bool is_small = (launch.grid.count() == 1 || state.has_one_core) && !observer && has_inline_queues();
  // Drain a queue that holds only small launches. Otherwise each would find it busy, and none would ever run inline.
  if (is_small && last_ && is_done(last_large_)) finish();
  const bool runs_inline = is_small && may_run_inline();
  const Grid& grid = launch.grid;
  cl_event event = nullptr;
  check(cl.EnqueueNDRangeKernel(runs_inline ? inline_queues_[0] : main_, launch.kernel, grid.rank, nullptr, grid.items,
                                grid.group[0] ? grid.group : nullptr, 0, nullptr, runs_inline ? nullptr : &event));
  if (observer) observer(*this, launch.kernel, event, 0);
  if (!is_small) keep_last_large(event);
  keep_last(event);
  if (!runs_inline) check(cl.Flush(main_));  // a driver may hold a launch until then
  if (++state.queued_launches >= kMaxQueuedLaunches) finish();
}

// Blocks and never polls, because Intel's runtime uses the waiting thread as a worker. Other threads may enqueue meanwhile.
template <typename Command>
void Queue::wait(Command command) {
  std::unique_lock guard(*this);
  state.queued_launches = 0;
  guard.unlock();
  check(on_large_stack(command));
  guard.lock();
  is_done(last_);  // a wait can succeed though a kernel was killed
}

// With the lock held. Null unless the buffer lies in fine-grained shared virtual memory and no command is pending.
// The host may then copy the bytes itself, which saves a small transfer the cost of a command.
char* Queue::host_address_of(cl_mem buffer, size_t bytes) {
  if (!state.has_svm_buffers || state.is_shared || bytes > kSmallTransfer || !is_done(last_)) return nullptr;
  uint32_t uses_svm = 0;
  char* address = nullptr;
  check(cl.GetMemObjectInfo(buffer, kUsesSvmPointer, sizeof uses_svm, &uses_svm, nullptr));
  if (uses_svm) check(cl.GetMemObjectInfo(buffer, kHostPointer, sizeof address, &address, nullptr));
  return address;
}

// `command(queue, first, count)` moves those bytes, and returns when they have arrived.
template <typename Command>
void Queue::transfer(size_t bytes, Command command) {
  const size_t chunks = (bytes + kTransferChunk - 1) / kTransferChunk;
  if (std::lock_guard guard(*this); may_run_inline()) {
    state.queued_launches = 0;
    const size_t threads = host_threads_for(chunks);
    if (threads > 1) {
      return check(share_among_threads(chunks, threads, false, spin_watch_, [&](size_t thread, size_t first, size_t count) {
        const size_t start = first * kTransferChunk;
        return command(inline_queues_[thread], start, std::min(count * kTransferChunk, bytes - start));
      }));
    }
    if (threads || bytes <= kSmallTransfer || state.has_one_core) return check(command(inline_queues_[0], 0, bytes));
  }
  wait([&] { return command(main_, 0, bytes); });
}

// A blocking write returns once the host's memory is free again, which may be before the buffer is
// written: a driver may keep a copy. That suits a small one, and a large one is waited for.
void Queue::upload(const Upload& upload) {
  if (listener && listener->takes(*this, upload)) return;
  note_write(upload.buffer);
  const auto write = [&](cl_queue queue, size_t first, size_t count, bool blocks, cl_event* event) {
    return cl.EnqueueWriteBuffer(queue, upload.buffer, blocks, upload.offset + first, count,
                                 static_cast<const char*>(upload.host) + first, 0, nullptr, event);
  };
  if (upload.bytes > kSmallTransfer) {
    transfer(upload.bytes, [&](cl_queue queue, size_t first, size_t count) {
      const int32_t code = write(queue, first, count, queue != main_, nullptr);
      return code || queue != main_ ? code : cl.Finish(queue);
    });
  } else if (std::lock_guard guard(*this); char* const address = host_address_of(upload.buffer, upload.bytes)) {
    std::memcpy(address + upload.offset, upload.host, upload.bytes);
  } else if (may_run_inline()) {
    check(write(inline_queues_[0], 0, upload.bytes, true, nullptr));
  } else {
    cl_event event = nullptr;
    check(on_large_stack([&] { return write(main_, 0, upload.bytes, true, &event); }));
    keep_last(event);
  }
  note_write(upload.buffer);  // another thread may have packed it meanwhile
  shared.uploads++;
  shared.upload_bytes += upload.bytes;
}

void Queue::download(void* host, cl_mem buffer, size_t offset, size_t bytes) {
  if (std::unique_lock guard(*this); const char* const address = host_address_of(buffer, bytes)) {
    std::memcpy(host, address + offset, bytes);
    state.queued_launches = 0;
  } else {
    guard.unlock();
    transfer(bytes, [&](cl_queue queue, size_t first, size_t count) {
      return cl.EnqueueReadBuffer(queue, buffer, true, offset + first, count, static_cast<char*>(host) + first, 0,
                                  nullptr, nullptr);
    });
  }
  shared.downloads++;
  shared.download_bytes += bytes;
}

cl_event Queue::start_copy(cl_mem buffer, size_t offset, size_t bytes, void* host, bool writes_host) {
  std::lock_guard guard(*this);
  if (!writes_host) note_write(buffer);
  cl_event event = nullptr;
  check(writes_host ? cl.EnqueueReadBuffer(main_, buffer, false, offset, bytes, host, 0, nullptr, &event)
                    : cl.EnqueueWriteBuffer(main_, buffer, false, offset, bytes, host, 0, nullptr, &event));
  cl.RetainEvent(event);
  keep_last_large(event);
  keep_last(event);
  cl.Flush(main_);  // the caller must get the event whatever happens, and a failure will show again
  (writes_host ? shared.downloads : shared.uploads)++;
  (writes_host ? shared.download_bytes : shared.upload_bytes) += bytes;
  return event;
}

void Queue::finish() {
  wait([&] { return cl.Finish(main_); });
}

bool Queue::is_idle() {
  std::lock_guard guard(*this);
  return is_done(last_);
}

}  // namespace custom
