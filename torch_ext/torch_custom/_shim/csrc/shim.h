// The parts of a backend that PyTorch accepts only from C++. The device is reached through the
// backend's queue, and Python through the dispatcher ops that _device/callbacks.py defines.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/ivalue.h>
#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include <vector>

#include "queue.h"

#define SHIM_EXPORT extern "C" __attribute__((visibility("default")))

// Declared here because their header includes every op, which would double the build time.
namespace at::autocast {
// PyTorch's own cast, which keeps the casts of weights until the region ends.
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& tensor, c10::DeviceType device_type);
TORCH_API ScalarType get_autocast_dtype(c10::DeviceType device_type);
}  // namespace at::autocast

namespace shim {

constexpr auto kCustom = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 64;

// Where registration.py puts the Python function for one of our keys. No device has these, so only the shim reaches them.
constexpr c10::DispatchKey python_key_for(c10::DispatchKey key) {
  using c10::DispatchKey;
  return key == DispatchKey::SparsePrivateUse1      ? DispatchKey::PrivateUse2
         : key == DispatchKey::SparseCsrPrivateUse1 ? DispatchKey::AutogradPrivateUse2
                                                    : DispatchKey::PrivateUse3;
}

// Never call this with a mutex held: it waits for the GIL.
std::vector<c10::IValue> call_python(const char* name, std::vector<c10::IValue> arguments = {});

c10::DeviceIndex device_count() noexcept;
c10::DeviceIndex current_device();
// The current device for -1. Raises unless the device exists.
c10::DeviceIndex checked_device(c10::DeviceIndex index);

// Rounds up to one of `classes` sizes between two powers of two.
size_t size_class(size_t bytes, size_t classes = 16);
c10::Allocator* device_allocator();
c10::DataPtr allocate_on(c10::DeviceIndex index, size_t bytes, custom::cl_mem* buffer = nullptr);
// Null if the memory cannot be spared. See Note [Packed weights].
custom::PackedCopy allocate_packed_copy(c10::DeviceIndex index, size_t bytes);
custom::Queue& queue_of(c10::DeviceIndex index);
bool is_open(c10::DeviceIndex index);
c10::Device device_of(const void* address);
bool has_float64(c10::DeviceIndex index);

// An address is a tag, a block number and a byte offset.
constexpr int kOffsetBits = 38;
inline uintptr_t offset_in_block(uintptr_t address) { return address & ((uintptr_t{1} << kOffsetBits) - 1); }
custom::cl_mem buffer_at(uintptr_t address);  // null if it is no block's
bool is_block(custom::cl_mem buffer);

// While a graph holds a block, a tensor that frees it makes room only for captures into the pool that it came from.
class BlockHold {
 public:
  explicit BlockHold(custom::cl_mem buffer);
  BlockHold(const BlockHold&) = delete;
  ~BlockHold();

 private:
  const custom::cl_mem buffer_;
  c10::IValue owners_;  // tensors that keep other code's buffer, and any host memory behind it, alive
};

// What the allocator tells and asks of recordings and graphs.
void note_allocation(custom::cl_mem buffer, size_t bytes);
void note_release(custom::cl_mem buffer);
bool is_capturing(c10::DeviceIndex index);
c10::MempoolId_t pool_of_capture(c10::DeviceIndex index);

void resize_storage(const c10::Storage& storage, size_t bytes);

std::string name_of(custom::cl_kernel kernel);

// Runs `action`, and has Python raise for any failure of OpenCL.
template <typename Action>
auto translating(custom::Queue& queue, Action action) {
  try {
    return action();
  } catch (const custom::Failure& failure) {
    call_python("raise_failure", {queue.index, failure.code});
    throw;
  }
}

c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);
void release_pinned();
bool is_being_copied(const void* address, size_t bytes);
// For those that a read of this memory, or a write, would race with.
void wait_for_copies(const void* address, size_t bytes, bool writes);
void lock_copies();  // around a fork
void unlock_copies(bool is_child);

const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);

}  // namespace shim
