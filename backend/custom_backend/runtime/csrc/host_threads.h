// Note [Kernels on the host's threads]
//
// After a parallel CPU op, PyTorch's OpenMP threads spin for milliseconds. A CPU runtime's own workers would then
// compete with them for the cores, and run at half speed. So where the runtime can execute a command on the thread that
// enqueues it (cl_intel_exec_by_local_thread), our kernels run on PyTorch's threads, and its own pool stays asleep.
// They also do whenever PyTorch is limited to fewer threads than there are cores.
//
// While those threads sleep, the runtime's pool is about a tenth faster, because Python then runs ahead of the kernels.
// So the queue uses it then, and SpinWatch tells the two states apart.
//
// Each thread has an inline queue, and launches ranges of the work-items through a global offset. A range does not know
// the size of the whole launch, so that travels as the offset of a second dimension, where common.cl finds it.
// A work-item does the same work whichever thread runs it, so results do not depend on the number of threads.
//
// Such a launch is complete when it returns, which keeps commands in order across the queues. OpenCL leaves writes to one
// buffer from several queues undefined, since each device may have a copy. Here there is one device, in the host's memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <vector>

#include "spin_watch.h"
#include "stacks.h"

#pragma GCC visibility push(default)
namespace custom {

// The binding's thread pool.
struct ThreadPool {
  // How many threads a region that starts on this one may use.
  int64_t (*threads)();
  // Calls `work` on ranges that cover [0, count), each on a thread of its own. The first is on the caller's.
  void (*parallel_for)(int64_t count, void (*work)(int64_t begin, int64_t end, void* context), void* context);
};

extern const ThreadPool* thread_pool;

// A range that ends sooner than this is too short to pay for balancing. Each command costs several microseconds, since
// the kernel before it has pushed the runtime out of the caches.
constexpr std::chrono::microseconds kShortRange(400);

// Calls `command(thread, first, count)` on ranges that cover [0, items), and returns an OpenCL status code.
//
// Each thread owns a contiguous share, so that successive launches find their data in the same core's cache. It takes
// half of what is left at a time, and then steals from the others in the same way, which balances uneven items.
// If the work `is_short`, each takes its whole share at once.
template <typename Command>
int32_t share_among_threads(size_t items, size_t threads, bool is_short, SpinWatch& watch, Command command) {
  struct alignas(64) Share {
    std::atomic<size_t> next;
    size_t end;
  };
  std::vector<Share> shares(threads);
  for (size_t n = 0; n < threads; n++) shares[n].next = items * n / threads, shares[n].end = items * (n + 1) / threads;
  std::atomic<int32_t> failure = 0;

  auto work = [&](size_t thread) {
    if (thread == 1) watch.note_worker();
    if (!has_large_stack()) return;  // the caller's is large, and it steals this share
    bool takes_all = is_short;
    for (size_t turn = 0; turn < threads; turn++) {
      Share& share = shares[(thread + turn) % threads];
      for (size_t first = share.next; first < share.end;) {
        const size_t count = takes_all ? share.end - first : (share.end - first + 1) / 2;
        if (!share.next.compare_exchange_weak(first, first + count)) continue;
        const auto start = std::chrono::steady_clock::now();
        if (const int32_t code = command(thread, first, count)) failure = code;
        takes_all = is_short || (!turn && std::chrono::steady_clock::now() - start < kShortRange / 2);
        first = share.next;
      }
    }
  };
  thread_pool->parallel_for(
      threads, [](int64_t begin, int64_t, void* context) { (*static_cast<decltype(work)*>(context))(begin); }, &work);
  return failure;
}

}  // namespace custom
#pragma GCC visibility pop
