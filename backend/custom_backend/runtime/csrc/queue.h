// A device's in-order queue and its lock. Every launch and transfer passes here, from Python or from C++.
#pragma once

#include <pthread.h>

#include <atomic>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "opencl.h"

#pragma GCC visibility push(default)
namespace custom {

// Bytes among a launch's arguments that stand for something which may differ in a later call.
// variables.py makes them.
struct ArgumentPatch {
  enum Kind : uint32_t { kOffset, kFloat, kDouble, kLong, kPhiloxState };
  uint32_t at;
  Kind kind;
  int64_t source;  // an address in the operand, the position of the op's argument, or a draw's serial number
  int64_t unit;    // the bytes that an offset counts in
};

struct Grid {
  size_t rank, items[3], group[3];  // a group of 0 is left to the runtime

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

struct Upload {
  cl_mem buffer;
  size_t offset, bytes;
  const void* host;
};

// What the code that plans an op says about it. native.py repeats these.
enum class Note : int { kUncacheable, kSpecialize, kCheck, kErrorRecorded };
enum class Flag : int { kClear, kRaised, kUnread, kCaptured };

class Queue;

// The binding, which records and captures work. What it `takes` is not run.
struct Listener {
  virtual bool takes(Queue&, const Launch&) = 0;
  virtual bool takes(Queue&, const Upload&) = 0;
  // Only the answer to kCheck matters.
  virtual Flag note(Queue*, Note, int64_t address, const char* reason) = 0;
};

// Process-wide. native.py sees the same memory.
struct Shared {
  std::atomic<int64_t> launches, builds, uploads, upload_bytes, downloads, download_bytes, hits;
  std::atomic<bool> is_deferred, is_tracked;
};

extern "C" Shared custom_shared;
inline Shared& shared = custom_shared;
extern Listener* listener;
extern std::atomic<void (*)(Queue&, cl_kernel, cl_event)> launch_observer;

// Neither reports a failure: the queue's next wait does.
bool has_ended(cl_event);
void wait_and_release(cl_event);

class Queue {
 public:
  // Guarded by the lock, and seen by native.py. bounds.py explains the status record.
  struct State {
    cl_mem status = nullptr;
    int64_t status_bytes = 0, queued_launches = 0, schedule = 0, buffers_made = 0, deferring = 0;
    bool may_hold_stale_error = false, has_deferred_checks = false, is_forked = false, has_one_core = false, is_shared = false;
  } state;
  const int index;

  Queue(int index, cl_queue main, cl_queue inline_queue) : index(index), main_(main), inline_queue_(inline_queue) {}

  // Recursive. Its holder may call Python, so a thread that waits for it lets go of the GIL.
  void lock();
  void unlock();
  bool is_mine() const { return pthread_equal(owner_.load(std::memory_order_relaxed), pthread_self()); }
  bool defers_checks() const { return shared.is_deferred || (is_mine() && state.deferring); }
  void abandon();

  void launch(const Launch&);
  void upload(const Upload&);
  void download(void* host, cl_mem buffer, size_t offset, size_t bytes);
  // Returns at once. The event is the caller's to release.
  cl_event start_copy(cl_mem buffer, size_t offset, size_t bytes, void* host, bool writes_host);
  void finish();
  bool is_idle();

 private:
  struct Arguments {
    std::vector<char> data;
    int64_t buffers_made = -1;
  };

  bool may_run_inline();
  void keep_last(cl_event);
  void keep_last_large(cl_event);
  void set_arguments(const Launch&);
  template <typename Command>
  void wait(size_t bytes, Command);

  const cl_queue main_, inline_queue_;
  cl_event last_ = nullptr;  // none once the main queue is known to be empty
  cl_event last_large_ = nullptr;  // of several work-items, or a copy that nobody waits for
  std::unordered_map<cl_kernel, Arguments> arguments_;
  std::mutex mutex_;
  std::atomic<pthread_t> owner_{};
  int depth_ = 0;
};

}  // namespace custom
#pragma GCC visibility pop
