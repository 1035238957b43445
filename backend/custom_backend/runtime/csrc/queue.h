// A device's in-order queue and its lock. Every launch and transfer passes here, from Python or from C++.
//
// Note [The device lock]
//
// Each device has one recursive lock, which Python and C++ share. It is held for three reasons:
//
//   1. OpenCL sets a kernel's arguments and enqueues it in separate calls, and all threads share the kernels.
//   2. A checked op spans several launches and a read of the status record. Another thread's op in between
//      could be blamed for this one's bad index, or skip its own write. See Note [The status record].
//   3. It guards the device's plan cache and `Queue::State`.
//
// The holder may call into Python, so it may need the GIL. A thread that waits for the lock therefore releases
// the GIL first. The allocator's mutex is the opposite case: its holder never calls Python. A wait for the device
// releases this lock too, unless an outer caller holds it, so that other threads can go on enqueueing.
//
// Ctrl-C can interrupt any line of Python, even the first of an `__exit__`. So Python takes the lock only in a
// `with` statement on `Device.lock`, whose two methods are C functions and cannot be interrupted.
// `Device.deferring_lock` is the same lock, and also defers its holder's bounds checks, for compiled graphs.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "opencl.h"
#include "packed_weights.h"
#include "spin_watch.h"

#pragma GCC visibility push(default)
namespace custom {

// A place in a launch's arguments that is rewritten each time a plan runs. See Note [Plans and their keys].
struct ArgumentPatch {
  enum Kind : uint32_t { kOffset, kFloat, kDouble, kLong, kPhiloxState, kSize, kGridSize, kLoopOffset, kOrigin };
  uint32_t at;  // in `Launch::data`
  Kind kind;
  int64_t source;  // an address in the operand, the position of the op's argument, a draw's serial number, a register or a node
  // For an offset, the element size in bytes. For a size, its type's code in Python's `struct`. For an offset that moves
  // in a loop, the register of its step.
  int64_t unit;
};

struct Grid {
  size_t rank, items[3], group[3];  // a group of 0 is left to the runtime
  size_t is_divisible;              // into ranges of work-items: see Note [Kernels on the host's threads]

  size_t count() const { return items[0] * items[1] * items[2]; }
  bool operator==(const Grid&) const = default;
};

struct Launch {
  cl_kernel kernel;
  Grid grid;
  std::vector<uint16_t> sizes;  // of each argument, with 0 for a buffer
  std::vector<char> data;       // the arguments, end to end
  std::vector<ArgumentPatch> patches;
};

template <typename Value>
void fill(Launch& launch, uint32_t at, Value value) {
  std::memcpy(launch.data.data() + at, &value, sizeof value);
}

template <typename Value>
Value read_at(const Launch& launch, uint32_t at) {
  Value value;
  std::memcpy(&value, launch.data.data() + at, sizeof value);
  return value;
}

// Calls `visit` with each buffer among the arguments, its place in the data, and its position.
template <typename Visit>
void for_each_buffer(const Launch& launch, Visit visit) {
  uint32_t at = 0, position = 0;
  for (const uint16_t size : launch.sizes) {
    if (!size) visit(read_at<cl_mem>(launch, at), at, position);
    at += size ? size : sizeof(cl_mem);
    position++;
  }
}

struct Upload {
  cl_mem buffer;
  size_t offset, bytes;
  const void* host;
};

struct Download {
  cl_mem buffer;
  size_t offset, bytes;
  void* host;
};

// What Python tells the recording of an op.
enum class Note : int { kUncacheable, kSpecialize, kCheck, kErrorRecorded, kSizeRegister, kLoopStart, kLoopEnd, kWrite };
// What is known of the status record's flag where a check ends. kCaptured: nothing has run, and a graph will read it.
enum class Flag : int { kClear, kRaised, kUnread, kCaptured };

class Queue;

// A download of int64s that decide sizes.
struct SizeRead {
  cl_mem buffer;
  size_t offset, count;
  int64_t* values;
};

// The shim, which records work for plans and captures it for graphs. A command is not run if `takes` returns true.
struct Listener {
  virtual bool takes(Queue&, const Launch&) = 0;
  virtual bool takes(Queue&, const Upload&) = 0;
  virtual bool takes(Queue&, const Download&) = 0;  // only of one that the user has asked for
  // True if it has filled in the values, since this call has read them before. If not, `has_read` follows the download.
  virtual bool knows(const SizeRead&) = 0;
  virtual void has_read(Queue&, const SizeRead&) = 0;
  // Only the answer to kCheck matters.
  virtual Flag note(Queue*, Note, int64_t address, const char* reason) = 0;
};

// Where a launch may get the memory for a new packed copy. See Note [Packed weights].
struct PackingAllocator {
  virtual PackedCopy allocate(size_t bytes) = 0;  // null if it would rather not
};

// Process-wide. native.py sees the same memory.
struct Shared {
  std::atomic<int64_t> launches, builds, uploads, upload_bytes, downloads, download_bytes, hits;
  std::atomic<bool> is_deferred, is_tracked;
};

extern "C" Shared custom_shared;
inline Shared& shared = custom_shared;
extern Listener* listener;
// Told of each launch. One that has already run has no event, but the nanoseconds that it took.
extern std::atomic<void (*)(Queue&, cl_kernel, cl_event, int64_t)> launch_observer;

// Neither reports a failure: the queue's next wait does.
bool has_ended(cl_event);
void wait_and_release(cl_event);

class Queue {
 public:
  // Guarded by the lock, and shared with native.py. See Note [The status record].
  struct State {
    cl_mem status = nullptr;
    int64_t status_bytes = 0, flag_offset = 0, queued_launches = 0, schedule = 0, buffers_made = 0, deferring = 0;
    int64_t max_host_threads = 0;  // 0 leaves launches of several work-items to the runtime's pool
    int64_t host_threads_kept_until = 0;
    bool may_hold_stale_error = false, has_deferred_checks = false;
    bool is_forked = false, has_one_core = false, is_shared = false, has_svm_buffers = false;
  } state;
  const int index;
  PackedWeights packed_weights;

  Queue(int index, cl_queue main, std::vector<cl_queue> inline_queues)
      : index(index), main_(main), inline_queues_(std::move(inline_queues)) {}

  // See Note [The device lock].
  void lock();
  void unlock();
  bool is_mine() const { return pthread_equal(owner_.load(std::memory_order_relaxed), pthread_self()); }
  bool defers_checks() const { return shared.is_deferred || (is_mine() && state.deferring); }
  void abandon();

  // Bit n says that the kernel only reads the buffer that is its argument n.
  void set_const_arguments(cl_kernel, uint64_t bits);
  // Of the buffers among its arguments, null or not: those that it may write, or else those that it only reads.
  std::vector<cl_mem> buffers_of(const Launch&, bool are_written);
  void set_packer(cl_kernel, cl_kernel packer, size_t arguments);

  void launch(const Launch&, PackingAllocator* = nullptr);
  void upload(const Upload&);
  void download(void* host, cl_mem buffer, size_t offset, size_t bytes);
  // Returns at once. The event is the caller's to release.
  cl_event start_copy(cl_mem buffer, size_t offset, size_t bytes, void* host, bool writes_host);
  void finish();
  bool is_idle();

 private:
  struct Kernel {
    uint64_t const_arguments = 0;
    bool may_write(uint32_t position) const { return position >= 64 || !(const_arguments >> position & 1); }
    cl_kernel packer = nullptr;
    size_t packer_arguments = 0;
    std::vector<char> data;  // the arguments that it has now
    int64_t buffers_made = -1;
    bool was_short = false;  // its last launch that was shared among the host's threads
  };

  bool has_inline_queues() const { return !inline_queues_.empty() && !state.is_shared; }
  bool may_run_inline();
  char* host_address_of(cl_mem, size_t bytes);
  size_t host_threads_for(size_t items);
  void launch_with_packer(const Launch&, const Kernel&, PackingAllocator*);
  void run(const Launch&, Kernel&);
  void note_write(cl_mem);
  void launch_on_host_threads(const Launch&, Kernel&, size_t threads);
  void launch_in_queue(const Launch&);
  template <typename Command>
  void transfer(size_t bytes, Command);
  void keep_last(cl_event);
  void keep_last_large(cl_event);
  void set_arguments(const Launch&, Kernel&);
  template <typename Command>
  void wait(Command);

  const cl_queue main_;
  const std::vector<cl_queue> inline_queues_;  // one for each thread. Their commands run in the call that enqueues them
  cl_event last_ = nullptr;  // the newest command on the main queue, or null once that is known to be empty
  cl_event last_large_ = nullptr;  // the newest launch of several work-items, or asynchronous copy
  std::unordered_map<cl_kernel, Kernel> kernels_;
  SpinWatch spin_watch_;
  std::mutex mutex_;
  std::atomic<pthread_t> owner_{};
  int depth_ = 0;
};

}  // namespace custom
#pragma GCC visibility pop
