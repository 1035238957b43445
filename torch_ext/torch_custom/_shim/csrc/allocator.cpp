// A caching allocator. Each block is one device buffer, and is known to PyTorch by a made-up address.
#include <c10/core/CachingDeviceAllocator.h>
#include <pthread.h>

#include <bit>
#include <map>
#include <set>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "recording.h"
#include "shim.h"

namespace shim {
namespace {

// No processor accepts an address with this tag, so host code that follows one crashes instead of corrupting memory.
constexpr uintptr_t kAddressTag = uintptr_t{1} << 62;
constexpr size_t kMaxBlocks = size_t{1} << (62 - kOffsetBits);
constexpr size_t kSmallestBlock = 512;
constexpr size_t kLeastOutgrownBytes = size_t{64} << 10, kMaxFluctuatingBytes = size_t{16} << 20;
constexpr size_t kCoarseClasses = 4;  // between two powers of two
constexpr size_t kAlwaysCachedBytes = size_t{256} << 20;

using c10::CachingAllocator::Stat;
using c10::CachingDeviceAllocator::DeviceStats;
constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);

struct Block {
  c10::DeviceIndex device = 0;
  size_t bytes = 0, requested = 0;
  custom::cl_mem buffer = nullptr;
  int holds = 0;              // by graphs, and by tensors that were made over its buffer
  bool is_foreign = false;    // other code made its buffer, so it lasts only while it is held
  c10::MempoolId_t owner{};  // the pool of the capture that it was last handed to
};

struct Pool {
  std::atomic<bool> open = false;
  bool has_float64 = false;
  size_t capacity = 0, largest_block = 0, most_allocated = 0;
  double fraction = 1;
  std::multimap<size_t, size_t> cached;  // block numbers by size
  std::vector<size_t> leaving;           // never handed out again: Python may have dropped their buffers
  DeviceStats stats;
  std::set<size_t> outgrown;  // size classes that have been released for a larger block
  custom::Queue* queue = nullptr;
  // Freed, but still held by graphs: block numbers by their owner and size.
  std::multimap<std::pair<c10::MempoolId_t, size_t>, size_t> parked;
  size_t parked_bytes = 0;

  size_t budget() const { return static_cast<size_t>(capacity * fraction); }
  size_t reserved() const { return stats.reserved_bytes[kAll].current; }
  size_t allocated() const { return stats.allocated_bytes[kAll].current; }

  std::array<Stat*, 7> every_stat() {
    return {&stats.allocation[kAll],      &stats.active[kAll],       &stats.segment[kAll],
            &stats.allocated_bytes[kAll], &stats.active_bytes[kAll], &stats.requested_bytes[kAll],
            &stats.reserved_bytes[kAll]};
  }
};

void* address_of(size_t number) { return reinterpret_cast<void*>(kAddressTag | number << kOffsetBits); }
size_t number_of(const void* address) { return (reinterpret_cast<uintptr_t>(address) ^ kAddressTag) >> kOffsetBits; }
int64_t as_int(const void* address) { return reinterpret_cast<int64_t>(address); }

void free_block(void* address);

struct DriverIsFull {};  // thrown for an optional block

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return allocate_on(current_device(), bytes); }

  c10::DataPtr allocate_on(c10::DeviceIndex index, size_t bytes, custom::cl_mem* buffer = nullptr, bool is_optional = false) {
    Pool& pool = opened(index);
    if (!bytes) return {nullptr, nullptr, &free_block, c10::Device(kCustom, index)};
    const auto owner = pool_of_capture(index);
    std::unique_lock lock(mutex);
    const size_t number = find_block(lock, index, pool, bytes, owner, is_optional);
    Block& block = blocks_[number];
    block.owner = owner;
    block.requested = bytes;
    account(pool, block, &Stat::increase);
    pool.most_allocated = std::max(pool.most_allocated, pool.allocated());
    note_allocation(block.buffer, bytes);
    if (buffer) *buffer = block.buffer;
    const Allocation allocation{block.buffer, bytes};
    report(lock, number, 1);
    if (owner != c10::MempoolId_t{}) {
      if (lock) lock.unlock();  // the device's lock comes first
      capture(*pool.queue, allocation);
    }
    return {address_of(number), address_of(number), &free_block, c10::Device(kCustom, index)};
  }

  // One in-order queue is what makes it safe to hand the block out again at once.
  void free(void* address) {
    custom::PackedWeights::Dropped copies;  // freed after the mutex is
    std::unique_lock lock(mutex);
    const size_t number = number_of(address);
    const Block& block = blocks_[number];
    Pool& pool = pools_[block.device];
    if (auto& packed = pool.queue->packed_weights; !packed.is_empty()) copies = packed.note_release(block.buffer);
    account(pool, block, &Stat::decrease);
    note_release(block.buffer);
    if (block.holds) {
      pool.parked.emplace(std::pair(block.owner, block.bytes), number);
      pool.parked_bytes += block.bytes;
    } else {
      // In front of its equals, since the block that was used last is the likeliest to be in the caches.
      pool.cached.emplace_hint(pool.cached.lower_bound(block.bytes), block.bytes, number);
    }
    report(lock, number, -1);
  }

  custom::cl_mem buffer_at(uintptr_t address) {
    const size_t number = number_of(reinterpret_cast<void*>(address));
    std::lock_guard lock(mutex);
    return number < blocks_.size() ? blocks_[number].buffer : nullptr;
  }

  bool is_block(custom::cl_mem buffer) {
    std::lock_guard lock(mutex);
    return numbers_.contains(buffer);
  }

  // Null for a block of our own.
  const void* foreign_address(custom::cl_mem buffer) {
    std::lock_guard lock(mutex);
    const size_t number = numbers_.at(buffer);
    return blocks_[number].is_foreign ? address_of(number) : nullptr;
  }

  void change_holds(custom::cl_mem buffer, int change) {
    std::lock_guard lock(mutex);
    const size_t number = numbers_.at(buffer);
    Block& block = blocks_[number];
    if (block.holds += change) return;
    if (block.is_foreign) {
      pools_[block.device].queue->packed_weights.note_release(block.buffer);  // being shared, it has no copies to free
      numbers_.erase(buffer);
      custom::cl.ReleaseMemObject(std::exchange(block.buffer, nullptr));
      return unused_numbers_.push_back(number);
    }
    Pool& pool = pools_[block.device];
    const auto [first, last] = pool.parked.equal_range({block.owner, block.bytes});
    const auto parked = std::find_if(first, last, [&](const auto& entry) { return entry.second == number; });
    if (parked == last) return;
    pool.parked.erase(parked);
    pool.parked_bytes -= block.bytes;
    pool.cached.emplace(block.bytes, number);
  }

  // Holds the buffer's block, which is new unless it is one of ours or has been adopted before.
  void* adopt(c10::DeviceIndex index, custom::cl_mem buffer) {
    std::lock_guard lock(mutex);
    if (!numbers_.contains(buffer)) {
      const size_t number = numbers_[buffer] = free_number();
      blocks_[number] = {.device = index, .buffer = buffer, .is_foreign = true};
      custom::cl.RetainMemObject(buffer);
    }
    blocks_[numbers_[buffer]].holds++;
    return address_of(numbers_[buffer]);
  }

  Pool& opened(c10::DeviceIndex index) {
    if (index >= 0 && index < kMaxDevices && pools_[index].open) return pools_[index];
    index = checked_device(index);
    const auto limits = call_python("open_device", {index});
    std::lock_guard lock(mutex);
    Pool& pool = pools_[index];
    pool.capacity = limits[0].toInt();
    pool.largest_block = std::min<size_t>(limits[1].toInt(), (size_t{1} << kOffsetBits) - 1);
    pool.has_float64 = limits[2].toBool();
    pool.queue = reinterpret_cast<custom::Queue*>(limits[3].toInt());
    pool.open = true;
    return pool;
  }

  // Packed copies leave half of the budget free, since on a CPU the rest of the machine needs memory too.
  bool can_spare(c10::DeviceIndex index, size_t bytes) {
    std::lock_guard lock(mutex);
    const Pool& pool = pools_[index];
    return bytes <= pool.largest_block && pool.allocated() + pool.parked_bytes + bytes <= pool.budget() / 2;
  }

  bool is_open(c10::DeviceIndex index) const { return index >= 0 && index < kMaxDevices && pools_[index].open; }

  c10::Device device_of(const void* address) {
    if (!address) return {kCustom, current_device()};
    std::lock_guard lock(mutex);
    TORCH_CHECK(number_of(address) < blocks_.size(), "The pointer is not to memory of a custom device.");
    return {kCustom, blocks_[number_of(address)].device};
  }

  void set_fraction(c10::DeviceIndex index, double fraction) {
    std::lock_guard lock(mutex);
    pools_[index].fraction = fraction;
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_block; }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    if (bytes) call_python("copy_bytes", {as_int(target), as_int(source), static_cast<int64_t>(bytes)});
  }

  bool initialized() override {
    return std::any_of(std::begin(pools_), std::end(pools_), [](Pool& pool) { return pool.open.load(); });
  }

  void emptyCache(c10::MempoolId_t) override {
    for (Pool& pool : pools_) {
      release_spare(pool);
      std::lock_guard lock(mutex);
      pool.outgrown.clear();
    }
    release_pinned();
  }

  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    Pool& pool = opened(index);
    std::lock_guard lock(mutex);
    return pool.stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex index) override {
    Pool& pool = opened(index);
    std::lock_guard lock(mutex);
    for (Stat* stat : pool.every_stat()) stat->reset_accumulated();
    pool.stats.num_ooms = pool.stats.num_device_alloc = pool.stats.num_device_free = 0;
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    Pool& pool = opened(index);
    std::lock_guard lock(mutex);
    for (Stat* stat : pool.every_stat()) stat->reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    Pool& pool = opened(index);
    std::lock_guard lock(mutex);
    return {pool.budget() - std::min(pool.reserved(), pool.budget()), pool.capacity};
  }

  std::mutex mutex;

 private:
  size_t find_block(std::unique_lock<std::mutex>& lock, c10::DeviceIndex index, Pool& pool, size_t requested,
                    c10::MempoolId_t owner, bool is_optional) {
    if (requested > pool.largest_block) refuse(index, pool, requested);
    size_t bytes = std::min(size_class(requested), pool.largest_block);
    if (owner != c10::MempoolId_t{}) {
      const auto own = pool.parked.lower_bound({owner, requested});
      if (own != pool.parked.end() && own->first <= std::pair(owner, 2 * bytes)) {
        pool.parked_bytes -= own->first.second;
        return pool.parked.extract(own).mapped();
      }
    }
    const auto fit = pool.cached.lower_bound(requested);
    if (fit != pool.cached.end() && fit->first <= bytes + bytes / 4 &&
        pool.allocated() + fit->first <= pool.budget()) {
      return pool.cached.extract(fit).mapped();
    }

    // Cached blocks that keep not fitting are given up before they outweigh the useful ones.
    const size_t idle = pool.reserved() - pool.allocated() - pool.parked_bytes;
    const bool is_crowded =
        pool.reserved() + bytes > pool.budget() || idle > std::max(pool.most_allocated, kAlwaysCachedBytes);
    // A size that was outgrown and comes again shows that sizes go up and down, so smaller blocks will be needed too.
    const bool has_come_back = pool.outgrown.contains(bytes);
    if (has_come_back) bytes = std::min(size_class(requested, kCoarseClasses), pool.largest_block);
    const bool outgrows = !has_come_back && requested >= kLeastOutgrownBytes;
    for (auto block = pool.cached.lower_bound(bytes - bytes / 5); outgrows && block != pool.cached.end(); ++block) {
      if (block->first >= requested || block->first > kMaxFluctuatingBytes) break;
      pool.outgrown.insert(block->first);
    }
    lock.unlock();
    if (is_crowded) {
      release_cached(pool);
    } else if (outgrows) {
      // A tensor that keeps growing, such as a KV cache, leaves these. The new block can serve for them.
      release_cached(pool, bytes - bytes / 5, requested);
    }
    lock.lock();
    if (pool.reserved() + bytes > pool.budget()) {
      lock.unlock();
      release_spare(pool);
      lock.lock();
    }
    if (pool.reserved() + bytes > pool.budget()) bytes = requested;
    if (pool.reserved() + bytes > pool.budget()) refuse(index, pool, requested);

    const size_t number = reserve(pool, {index, bytes});
    lock.unlock();
    const auto create = [&](bool may_retry) {
      const auto made =
          call_python("create_block", {index, as_int(address_of(number)), static_cast<int64_t>(bytes), may_retry});
      return reinterpret_cast<custom::cl_mem>(made[0].toInt());
    };
    custom::cl_mem buffer;
    try {
      buffer = create(true);
      if (!buffer && is_optional) throw DriverIsFull{};
      if (!buffer) {  // the driver ran out before the budget did
        release_spare(pool);
        buffer = create(false);
      }
    } catch (...) {
      lock.lock();
      pool.leaving.push_back(number);
      lock.unlock();
      release_cached(pool);
      throw;
    }
    lock.lock();
    blocks_[number].buffer = buffer;
    numbers_[buffer] = number;
    return number;
  }

  // For the profiler's profile_memory.
  void report(std::unique_lock<std::mutex>& lock, size_t number, int64_t sign) {
    if (!c10::memoryProfilingEnabled()) return;
    const Block block = blocks_[number];
    const size_t allocated = pools_[block.device].allocated(), reserved = pools_[block.device].reserved();
    lock.unlock();
    c10::reportMemoryUsageToProfiler(address_of(number), sign * static_cast<int64_t>(block.bytes), allocated, reserved,
                                     c10::Device(kCustom, block.device));
  }

  static void account(Pool& pool, const Block& block, void (Stat::*change)(size_t)) {
    (pool.stats.allocation[kAll].*change)(1);
    (pool.stats.active[kAll].*change)(1);
    (pool.stats.allocated_bytes[kAll].*change)(block.bytes);
    (pool.stats.active_bytes[kAll].*change)(block.bytes);
    (pool.stats.requested_bytes[kAll].*change)(block.requested);
  }

  size_t free_number() {
    if (unused_numbers_.empty()) {
      TORCH_CHECK_WITH(OutOfMemoryError, blocks_.size() < kMaxBlocks, "custom out of memory. At most ",
                       kMaxBlocks, " blocks can exist at once.");
      unused_numbers_.push_back(blocks_.size());
      blocks_.emplace_back();
    }
    const size_t number = unused_numbers_.back();
    unused_numbers_.pop_back();
    return number;
  }

  size_t reserve(Pool& pool, Block block) {
    const size_t number = free_number();
    blocks_[number] = block;
    pool.stats.segment[kAll].increase(1);
    pool.stats.reserved_bytes[kAll].increase(block.bytes);
    pool.stats.num_device_alloc++;
    return number;
  }

  void unreserve(Pool& pool, size_t number) {
    pool.stats.segment[kAll].decrease(1);
    pool.stats.reserved_bytes[kAll].decrease(blocks_[number].bytes);
    pool.stats.num_device_free++;
    unused_numbers_.push_back(number);
  }

  // All that no tensor needs.
  void release_spare(Pool& pool) {
    if (pool.open) pool.queue->packed_weights.drop_all();
    release_cached(pool);
  }

  void release_cached(Pool& pool, size_t from_bytes = 0, size_t below_bytes = SIZE_MAX) {
    std::unique_lock lock(mutex);
    const auto first = pool.cached.lower_bound(std::min(from_bytes, below_bytes));
    const auto last = pool.cached.lower_bound(below_bytes);
    auto released = std::exchange(pool.leaving, {});
    for (auto entry = first; entry != last; ++entry) released.push_back(entry->second);
    pool.cached.erase(first, last);
    for (const size_t number : released) numbers_.erase(std::exchange(blocks_[number].buffer, nullptr));
    if (released.empty()) return;
    lock.unlock();
    std::vector<int64_t> addresses;
    for (const size_t number : released) addresses.push_back(as_int(address_of(number)));
    try {
      call_python("release_blocks", {&pool - pools_, addresses});
    } catch (...) {  // interrupted, at any point: the next release asks again
      lock.lock();
      pool.leaving.insert(pool.leaving.end(), released.begin(), released.end());
      throw;
    }
    lock.lock();
    for (const size_t number : released) unreserve(pool, number);
  }

  [[noreturn]] static void refuse(c10::DeviceIndex index, Pool& pool, size_t requested) {
    using c10::CachingAllocator::format_size;
    pool.stats.num_ooms++;
    // Libraries that retry with smaller batches look for " out of memory.".
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("custom out of memory. Tried to allocate ", format_size(requested), " on custom:",
                             int{index}, ", which has a budget of ", format_size(pool.budget()), " with ",
                             format_size(pool.allocated()), " in use, and holds at most ",
                             format_size(pool.largest_block), " in one tensor."));
  }

  Pool pools_[kMaxDevices];
  std::vector<Block> blocks_;
  std::vector<size_t> unused_numbers_;
  std::unordered_map<custom::cl_mem, size_t> numbers_;
};

// Never destroyed: tensors may outlive this library's statics.
Allocator& the_allocator = *new Allocator();

void free_block(void* address) {
  if (address) the_allocator.free(address);
}

const bool allocator_registered = [] {
  c10::SetAllocator(kCustom, &the_allocator);
  const auto unlock = [] { the_allocator.mutex.unlock(); };
  return pthread_atfork([] { the_allocator.mutex.lock(); }, unlock, unlock) == 0;
}();

}  // namespace

// Sixteen sizes to each doubling: changing shapes reuse blocks, and at most 1/16 is wasted.
size_t size_class(size_t bytes, size_t classes) {
  const size_t step = std::max(kSmallestBlock, std::bit_floor(bytes) / classes);
  return (bytes + step - 1) / step * step;
}

c10::Allocator* device_allocator() { return &the_allocator; }
custom::Queue& queue_of(c10::DeviceIndex index) { return *the_allocator.opened(index).queue; }
custom::cl_mem buffer_at(uintptr_t address) { return the_allocator.buffer_at(address); }
bool is_block(custom::cl_mem buffer) { return the_allocator.is_block(buffer); }
bool is_open(c10::DeviceIndex index) { return the_allocator.is_open(index); }
c10::Device device_of(const void* address) { return the_allocator.device_of(address); }
bool has_float64(c10::DeviceIndex index) { return the_allocator.opened(index).has_float64; }

BlockHold::BlockHold(custom::cl_mem buffer) : buffer_(buffer) {
  if (const void* address = the_allocator.foreign_address(buffer)) owners_ = call_python("tensors_over", {as_int(address)})[0];
  the_allocator.change_holds(buffer, 1);
}

BlockHold::~BlockHold() { the_allocator.change_holds(buffer_, -1); }

c10::DataPtr allocate_on(c10::DeviceIndex index, size_t bytes, custom::cl_mem* buffer) {
  return the_allocator.allocate_on(index, bytes, buffer);
}

custom::PackedCopy allocate_packed_copy(c10::DeviceIndex index, size_t bytes) {
  if (!the_allocator.can_spare(index, bytes)) return nullptr;
  custom::cl_mem buffer;
  try {
    const auto memory = std::make_shared<c10::DataPtr>(the_allocator.allocate_on(index, bytes, &buffer, true));
    return {memory, buffer};
  } catch (const DriverIsFull&) {
    return nullptr;
  }
}

SHIM_EXPORT void* custom_adopt(int index, custom::cl_mem buffer) {
  return the_allocator.adopt(static_cast<c10::DeviceIndex>(index), buffer);
}

SHIM_EXPORT void custom_disown(uintptr_t address) { the_allocator.change_holds(buffer_at(address), -1); }

SHIM_EXPORT void custom_set_memory_fraction(int index, double fraction) {
  the_allocator.set_fraction(static_cast<c10::DeviceIndex>(index), fraction);
}

SHIM_EXPORT int custom_offset_bits() { return kOffsetBits; }

}  // namespace shim
