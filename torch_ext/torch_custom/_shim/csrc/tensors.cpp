// Ops that make tensors or change their metadata.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "shim.h"

namespace shim {
namespace {

using std::optional;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

void check_dtype(c10::DeviceIndex index, c10::ScalarType dtype) {
  TORCH_CHECK_NOT_IMPLEMENTED((dtype != c10::kDouble && dtype != c10::kComplexDouble) || has_float64(index),
                              "custom:", int{index}, " has no float64 or complex128; use float32.");
}

c10::Device checked_options(optional<c10::ScalarType> dtype, optional<c10::Device> device, optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const auto index = checked_device(device ? device->index() : -1);
  check_dtype(index, c10::dtype_or_default(dtype));
  return {kCustom, index};
}

// In deterministic mode, memory beyond `old_bytes` holds NaN or the largest integer.
const at::Tensor& filled_if_asked(const at::Tensor& tensor, int64_t old_bytes = 0) {
  thread_local bool is_filling = false;  // a fill allocates too
  const auto& context = at::globalContext();
  if (context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory() && !is_filling) {
    is_filling = true;
    const auto done = c10::make_scope_exit([] { is_filling = false; });
    at::native::fill_resize_deterministic_(tensor, old_bytes);
  }
  return tensor;
}

at::Tensor empty(c10::IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                 optional<c10::Device> device, optional<bool> pinned, optional<c10::MemoryFormat> format) {
  const c10::DeviceGuard guard(checked_options(dtype, device, pinned));
  return filled_if_asked(
      at::detail::empty_generic(size, device_allocator(), kKeys, c10::dtype_or_default(dtype), format));
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, optional<c10::ScalarType> dtype,
                         optional<c10::Layout>, optional<c10::Device> device, optional<bool> pinned) {
  const c10::DeviceGuard guard(checked_options(dtype, device, pinned));
  return filled_if_asked(
      at::detail::empty_strided_generic(size, stride, device_allocator(), kKeys, c10::dtype_or_default(dtype)));
}

// Zeros without memory, which autograd uses for absent gradients.
at::Tensor zero_tensor(c10::IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                       optional<c10::Device> device, optional<bool> pinned) {
  struct NoMemory final : c10::Allocator {
    c10::DataPtr allocate(size_t) override { return {nullptr, c10::Device(kCustom, current_device())}; }
    void copy_data(void*, const void*, size_t) const override {}
  };
  static auto& no_memory = *new NoMemory();
  const c10::DeviceGuard guard(checked_options(dtype, device, pinned));
  const auto keys = kKeys | c10::DispatchKeySet(c10::DispatchKey::ZeroTensor);
  return at::detail::empty_generic(size, &no_memory, keys, c10::dtype_or_default(dtype), std::nullopt);
}

// Grows the storage first, so that a tensor stays as it was when memory runs out.
void lay_out(const at::Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
             c10::IntArrayRef stride) {
  at::detail::check_size_nonnegative(size);
  const size_t bytes = stride.empty() ? at::detail::computeStorageNbytesContiguous(size, self.itemsize(), offset)
                                      : at::detail::computeStorageNbytes(size, stride, self.itemsize(), offset);
  const bool is_empty = std::find(size.begin(), size.end(), 0) != size.end();
  if (!is_empty && bytes > storage.nbytes()) resize_storage(storage, bytes);
  auto* tensor = self.unsafeGetTensorImpl();
  if (!storage.is_alias_of(self.storage())) tensor->set_storage_keep_dtype(std::move(storage));
  tensor->set_storage_offset(offset);
  stride.empty() ? tensor->set_sizes_contiguous(size) : tensor->set_sizes_and_strides(size, stride);
}

const at::Tensor& resize_(const at::Tensor& self, c10::IntArrayRef size, optional<c10::MemoryFormat> format) {
  TORCH_CHECK(format != c10::MemoryFormat::Preserve, "Unsupported memory format", *format);
  const auto old_bytes = static_cast<int64_t>(self.storage().nbytes());
  if (self.sizes() != size) lay_out(self, self.storage(), self.storage_offset(), size, {});
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return filled_if_asked(self, old_bytes);
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
                        c10::IntArrayRef stride) {
  TORCH_CHECK(self.device() == storage.device(), "Attempted to set the storage of a tensor on device \"",
              self.device(), "\" to a storage on different device \"", storage.device(), "\".");
  TORCH_CHECK(offset >= 0, "Tensor: invalid storage offset ", offset);
  TORCH_CHECK(stride.empty() || stride.size() == size.size(), "unequal size length (", size.size(),
              ") and stride length (", stride.size(), ")");
  for (const int64_t step : stride) TORCH_CHECK(step >= 0, "Negative strides are not supported, got ", stride);
  lay_out(self, std::move(storage), offset, size, stride);
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  const c10::DeviceGuard guard(self.device());
  return set_storage(self, c10::Storage(c10::Storage::use_byte_size_t(), 0, device_allocator(), true), 0, {0}, {});
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_efficientzerotensor", zero_tensor);
  library.impl("resize_", resize_);
  library.impl("set_", set_empty);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, c10::Storage)>(at::native::set_));
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("record_stream", [](at::Tensor&, c10::Stream) {});
}

TORCH_LIBRARY_FRAGMENT(_torch_custom, library) {
  // A Python kernel is handed a wrapped number as a plain one, and Python cannot wrap it again.
  library.def("mark_wrapped_number(Tensor number) -> ()",
              [](const at::Tensor& number) { number.unsafeGetTensorImpl()->set_wrapped_number(true); });
}

}  // namespace

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  auto replacement = allocate_on(storage.device().index(), bytes);
  device_allocator()->copy_data(replacement.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(replacement));
  storage.set_nbytes(bytes);
}

}  // namespace shim
