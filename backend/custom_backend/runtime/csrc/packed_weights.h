// Note [Packed weights]
//
// A GEMM on a CPU reads its weights in panels. Making those costs as much as multiplying by tens of rows, so the panels of a
// weight that is read again and again are kept. Plans and graphs know nothing of this: the queue decides at each launch.
//
// A kernel that can read a packed copy has a packer, which is a second kernel. Both start with the same arguments:
//
//   the packed memory,  a struct that describes it and starts with its size in bytes,  one or more sources
//
// The packer and those arguments, less the first, are the copy's key. If the key has a copy, the launch gets that. If not,
// it keeps its own first argument: scratch memory, which the packer then fills, or null, for a kernel that packs as it goes.
// Results are the same in each case. A kernel that is given packed memory gets null for its sources.
//
// A copy cannot be stale, because it does not rely on version counters. Every write to device memory is an upload or a launch,
// and passes through the queue, which drops the copies of each buffer that a kernel's argument does not declare const. A user's
// kernel counts as writing all of its buffers. Memory that other OpenCL code can reach is marked, and never gets a copy.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "opencl.h"

#pragma GCC visibility push(default)
namespace custom {

using PackedCopy = std::shared_ptr<OpaqueBuffer>;

// Any thread may call it. Freeing a copy takes the allocator's mutex, so none is freed under this one's.
class PackedWeights {
 public:
  struct Key {
    std::string text;
    std::vector<cl_mem> sources;
  };
  struct Read {
    PackedCopy copy;
    bool is_due = false;  // it has no copy, and would gain from one
  };
  using Dropped = std::vector<PackedCopy>;

  Read read(const Key&);
  // Right after the packer's launch, under the same hold of the queue's lock.
  void keep(const Key&, PackedCopy, size_t bytes);

  bool is_empty() const { return is_empty_.load(std::memory_order_relaxed); }
  Dropped note_write(cl_mem);
  Dropped note_sharing(cl_mem);
  Dropped note_release(cl_mem);
  Dropped drop_all();

 private:
  struct Entry {
    PackedCopy copy;
    size_t bytes = 0;
    int64_t reads = 0;  // since the last write to any of its sources
  };
  struct Source {
    std::unordered_map<std::string, std::shared_ptr<Entry>> entries;
    bool is_shared = false, changes_often = false;
  };

  static void drop(Source&, Dropped&);
  static bool has_room(cl_mem, const Source&);

  std::mutex mutex_;
  std::unordered_map<cl_mem, Source> sources_;
  std::atomic<bool> is_empty_ = true;
};

}  // namespace custom
#pragma GCC visibility pop
