// A caching allocator of pinned host memory. A freed block is used again only once its copies have ended.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <map>
#include <mutex>

#include "shim.h"

namespace shim::pinned {
namespace {

constexpr size_t kAlwaysCachedBytes = size_t{64} << 20;

struct Block {
  size_t bytes;
  bool is_the_drivers;  // or else it is ordinary memory, which the driver would not pin
};

void free_block(void* address);

class Allocator final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t requested) override {
    char* address = nullptr;
    if (requested) {
      const size_t bytes = size_class(requested);
      address = reused(bytes);
      if (!address) address = created(bytes);
    }
    return {address, address, &free_block, c10::DeviceType::CPU};
  }

  void free(char* address) {
    std::lock_guard lock(mutex);
    const size_t bytes = blocks_.at(address).bytes;
    cached_.emplace(bytes, address);
    cached_bytes_ += bytes;
    used_bytes_ -= bytes;
  }

  bool holds(const char* address) {
    std::lock_guard lock(mutex);
    auto after = blocks_.upper_bound(address);
    return after != blocks_.begin() && (--after, address < after->first + after->second.bytes);
  }

  void empty_cache() override {
    std::vector<int64_t> the_drivers;
    {
      std::lock_guard lock(mutex);
      std::erase_if(cached_, [&](const auto& entry) {
        const auto [bytes, address] = entry;
        if (is_being_copied(address, bytes)) return false;
        if (blocks_.extract(address).mapped().is_the_drivers) the_drivers.push_back(reinterpret_cast<int64_t>(address));
        else c10::free_cpu(address);
        cached_bytes_ -= bytes;
        return true;
      });
    }
    if (!the_drivers.empty()) call_python("unpin", {the_drivers});
  }

  // A driver may keep its pinned pages from a forked child.
  void forget_cache() {
    for (const auto& [_, address] : cached_) blocks_.erase(address);
    cached_.clear();
    cached_bytes_ = 0;
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    wait_for_copies(source, bytes, false);
    default_copy_data(target, source, bytes);
  }

  bool record_event(void* address, void*, c10::Stream) override { return is_pinned(address); }
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

  std::mutex mutex;

 private:
  char* reused(size_t bytes) {
    std::unique_lock lock(mutex);
    for (auto [entry, end] = cached_.equal_range(bytes); entry != end; ++entry) {
      if (is_being_copied(entry->second, bytes)) continue;
      cached_bytes_ -= bytes;
      used_bytes_ += bytes;
      return cached_.extract(entry).mapped();
    }
    const bool is_crowded = cached_bytes_ > std::max(used_bytes_ + bytes, kAlwaysCachedBytes);
    lock.unlock();
    if (is_crowded) empty_cache();
    return nullptr;
  }

  char* created(size_t bytes) {
    const int64_t mapped = call_python("pin", {current_device(), static_cast<int64_t>(bytes)})[0].toInt();
    char* const address = mapped ? reinterpret_cast<char*>(mapped) : static_cast<char*>(c10::alloc_cpu(bytes));
    std::lock_guard lock(mutex);
    blocks_[address] = {bytes, mapped != 0};
    used_bytes_ += bytes;
    return address;
  }

  std::map<const char*, Block> blocks_;
  std::multimap<size_t, char*> cached_;
  size_t used_bytes_ = 0, cached_bytes_ = 0;
};

Allocator& the_allocator = *new Allocator();

void free_block(void* address) {
  if (address) the_allocator.free(static_cast<char*>(address));
}

const bool is_registered = [] {
  at::setHostAllocator(kCustom, &the_allocator);
  const auto before = [] { the_allocator.mutex.lock(), lock_copies(); };
  const auto in_parent = [] { unlock_copies(false), the_allocator.mutex.unlock(); };
  const auto in_child = [] { unlock_copies(true), the_allocator.forget_cache(), the_allocator.mutex.unlock(); };
  return pthread_atfork(before, in_parent, in_child) == 0;
}();

}  // namespace
}  // namespace shim::pinned

namespace shim {

c10::Allocator* pinned_allocator() { return &pinned::the_allocator; }
void release_pinned() { pinned::the_allocator.empty_cache(); }
bool is_pinned(const void* address) { return pinned::the_allocator.holds(static_cast<const char*>(address)); }

SHIM_EXPORT bool custom_is_pinned(const void* address) { return is_pinned(address); }

}  // namespace shim
