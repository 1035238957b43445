// Runs a plan on a new call's operands.
#include "plan.h"

#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

namespace shim {
namespace {

// Makes the call's results from what a run has left in its slots.
class Results {
 public:
  Results(const Plan& plan, const Signature& call, Interpreter& run)
      : plan_(plan), call_(call), run_(run), storages_(plan.list.slots), fresh_(plan.fresh.size()) {}

  void grow(c10::TensorImpl& tensor, const Plan::Fresh& fresh) {
    tensor.storage().set_data_ptr_noswap(run_.take(fresh.slot));
    tensor.storage().set_nbytes(fresh.storage_bytes);
    storages_[fresh.slot] = tensor.storage();
    tensor.set_sizes_and_strides(fresh.geometry.sizes, fresh.geometry.strides, fresh.geometry.offset);
  }

  c10::IValue value_of(const Plan::Result& result) {
    switch (result.kind) {
      case Plan::Result::kOperand:
        return tensor_of(call_.operands[result.index].tensor);
      case Plan::Result::kHostOperand:
        return tensor_of(call_.host_operands[result.index].tensor);
      case Plan::Result::kView: {
        const c10::TensorImpl& base = *call_.operands[result.index].tensor;
        return tensor_on(base.storage(), base.dtype(), *result.geometry, base.storage_offset());
      }
      case Plan::Result::kFresh:
        if (!fresh_[result.index].defined()) fresh_[result.index] = new_tensor(plan_.fresh[result.index]);
        return fresh_[result.index];
      case Plan::Result::kList: {
        auto list = result.constant.toList().copy();
        list.reserve(result.items.size());
        for (const auto& item : result.items) list.push_back(value_of(item));
        return list;
      }
      case Plan::Result::kSparse:
        return sparse_tensor(result);
      default:
        return result.constant;
    }
  }

 private:
  at::Tensor sparse_tensor(const Plan::Result& result) {
    const at::Tensor indices = value_of(result.items[0]).toTensor(), values = value_of(result.items.back()).toTensor();
    const c10::DeviceGuard guard(values.device());
    const int64_t form = result.constant.toInt();
    const auto options = values.options().layout(static_cast<at::Layout>(form / 2));
    const auto& sizes = result.geometry->sizes;
    if (options.layout() == at::kSparse) {
      return at::_sparse_coo_tensor_with_dims_and_tensors(indices.size(0), values.dim() - 1, sizes, indices, values, options, form % 2);
    }
    return at::_sparse_compressed_tensor_unsafe(indices, value_of(result.items[1]).toTensor(), values, sizes, options);
  }

  at::Tensor new_tensor(const Plan::Fresh& fresh) {
    c10::Storage none;
    c10::Storage& storage = fresh.slot == kNoSlot ? none : storages_[fresh.slot];
    if (!storage) {
      storage = c10::Storage(c10::Storage::use_byte_size_t(), fresh.storage_bytes,
                             fresh.slot == kNoSlot ? allocate_on(call_.device, 0) : run_.take(fresh.slot),
                             device_allocator(), true);
    }
    return tensor_on(storage, fresh.dtype, fresh.geometry, 0);
  }

  static at::Tensor tensor_on(c10::Storage storage, caffe2::TypeMeta dtype, const Geometry& geometry, int64_t shift) {
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), dtype);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(geometry.sizes, geometry.strides, geometry.offset + shift);
    return tensor;
  }

  const Plan& plan_;
  const Signature& call_;
  Interpreter& run_;
  c10::SmallVector<c10::Storage, 12> storages_;
  c10::SmallVector<at::Tensor, 4> fresh_;
};

}  // namespace

bool Plan::admits(const Signature& call, c10::ArrayRef<int64_t> sizes_read) {
  for (size_t n = 0; n < regions.size(); n++) {
    const int64_t shift = offset_in_block(call.regions[n].start) - regions[n].offset;
    if (shift && (regions[n].is_specialized || shift % regions[n].unit)) return false;
  }
  for (size_t n = 0; n < numbers.size(); n++) {
    const auto [position, low, high] = numbers[n];
    const double value = call.numbers[n].value;
    if (value < low || value > high || (position < 0 && std::signbit(value) != std::signbit(low))) return false;
  }
  // An op may have grown an operand that had no memory. Two such must not be one storage.
  for (const auto& [operand, fresh] : grown) {
    if (call.operands[operand].tensor->storage().use_count() > 1 && grown.size() > 1) return false;
  }
  // A run may call Python, and a finalizer there this same op.
  return sizes.instructions.empty() || (!is_running && take_sizes(call, sizes_read));
}

bool Plan::take_sizes(const Signature& call, c10::ArrayRef<int64_t> sizes_read) {
  Registers registers;
  if (!sizes.evaluate(call.sizes, sizes_read, registers)) return false;
  for (const SizePatch& patch : size_patches) {
    if (static_cast<size_t>(patch.source) >= registers.size()) continue;  // it follows a read that is yet to come
    const int64_t value = registers[patch.source];
    const auto store = [&](auto typed) { std::memcpy(patch.place, &typed, sizeof typed); };
    switch (patch.code) {
      case 'f': store(static_cast<float>(value)); break;
      case 'd': store(static_cast<double>(value)); break;
      case 'i':
      case 'I': store(static_cast<int32_t>(value)); break;
      default: store(value);
    }
  }
  return true;
}

bool Plan::run(const Signature& call, custom::Queue& queue, Downloaded& downloaded, c10::SmallVectorImpl<c10::IValue>& out) {
  for (size_t n = 0; Recording::is_active() && n < regions.size(); n++) {
    if (regions[n].is_specialized) Recording::add(SpecializedOffset{call.regions[n].start});
  }
  Interpreter interpreter(list, queue, bindings_of(call));
  interpreter.downloaded = downloaded;
  const auto restore = c10::make_scope_exit([&, was_running = std::exchange(is_running, true)] { is_running = was_running; });
  if (list.checks && custom::shared.is_deferred) interpreter.caller = call_python("number_of_caller", {})[0].toInt();
  if (!interpreter.run([&] { return take_sizes(call, interpreter.downloaded.sizes); })) {
    downloaded = interpreter.downloaded;
    if (!downloaded.flags) Recording::mark_all_uncacheable("an op in it started again");
    return false;
  }
  Results made(*this, call, interpreter);
  for (const auto& [operand, fresh] : grown) made.grow(*call.operands[operand].tensor, fresh);
  for (const int operand : bumped) call.operands[operand].tensor->bump_version();
  for (const Result& result : results) out.push_back(made.value_of(result));
  return true;
}

size_t Plan::allocated_bytes() const {
  size_t total = 0;
  for (const Command& command : list.commands) {
    if (const auto* allocate = std::get_if<command::Allocate>(&command)) total += allocate->bytes;
  }
  return total;
}

size_t Plan::bytes() const {
  size_t total = sizeof *this + list.bytes() + bytes_of(regions) + bytes_of(numbers) + bytes_of(fresh) + bytes_of(grown);
  total += bytes_of(bumped) + bytes_of(sizes.instructions) + bytes_of(size_patches);
  for (const Result& result : results) total += sizeof result + bytes_of(result.items);
  return total;
}

}  // namespace shim
