#include "signature.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/GradMode.h>

#include <bit>
#include <cstring>

namespace shim {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr DispatchKeySet kPlainKeys({DispatchKey::CPU, DispatchKey::PrivateUse1, DispatchKey::AutogradCPU,
                                     DispatchKey::AutocastCPU, DispatchKey::AutocastPrivateUse1,
                                     DispatchKey::ADInplaceOrView, DispatchKey::Conjugate, DispatchKey::Negative});
constexpr double kLargestExact = 0x1p53;

constexpr int kItemStep = 64;  // item n of a list has the list's position plus (n + 1) steps

uint64_t mixed(uint64_t digest, int64_t word) { return (std::rotl(digest, 23) ^ word) * 0x9E3779B97F4A7C15 + 1; }

bool has_bit(uint64_t bits, int position) { return bits >> position % kItemStep & 1; }

}  // namespace

bool is_plain(const c10::TensorImpl& tensor) { return !(tensor.key_set().raw_repr() & ~kPlainKeys.raw_repr()); }

bool is_plain_sparse(const c10::TensorImpl& tensor) {
  const auto other_keys = tensor.key_set().raw_repr() & ~kPlainKeys.raw_repr();
  const auto layout_key = tensor.is_sparse() ? DispatchKey::Sparse : DispatchKey::SparseCsr;
  return other_keys == DispatchKeySet(layout_key).raw_repr() && tensor.device().type() == kCustom;
}

c10::SmallVector<at::Tensor, 3> parts_of(const c10::TensorImpl& tensor) {
  if (tensor.is_sparse()) {
    const auto& coo = static_cast<const at::SparseTensorImpl&>(tensor);
    return {coo.indices(), coo.values()};
  }
  const auto& compressed = static_cast<const at::SparseCsrTensorImpl&>(tensor);
  return {compressed.compressed_indices(), compressed.plain_indices(), compressed.values()};
}

int64_t form_of(const c10::TensorImpl& tensor) {
  const bool is_coalesced = tensor.is_sparse() && static_cast<const at::SparseTensorImpl&>(tensor).coalesced();
  return 2 * static_cast<int64_t>(tensor.layout()) + is_coalesced;
}

uint32_t version_of(const c10::TensorImpl& tensor) {
  return tensor.version_counter().enabled() ? tensor.version_counter().current_version() : 0;
}

Operand operand_of(c10::TensorImpl& tensor) {
  if (tensor.is_empty()) return {&tensor, 0, 0};
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t last = 0;
  for (size_t dim = 0; dim < sizes.size(); dim++) last += (sizes[dim] - 1) * strides[dim];
  const size_t unit = tensor.itemsize();
  // Asking to write ends copy-on-write, as it does for a kernel in Python.
  const uintptr_t start = reinterpret_cast<uintptr_t>(tensor.storage().mutable_data()) + tensor.storage_offset() * unit;
  return {&tensor, start, start + (last + 1) * unit};
}

Signature::Signature(const void* op, const Traits& traits, c10::ArrayRef<c10::IValue> arguments)
    : traits_(traits), key_digest_(reinterpret_cast<uint64_t>(op)) {
  key.push_back(reinterpret_cast<int64_t>(op));
  for (size_t position = 0; position < arguments.size(); position++) add_value(arguments[position], position);
  for (const int64_t size : size_arguments_) add_size(kShape, size);
  if (!refusal && device < 0) refusal = "it has no operand on the device";
  if (refusal) return;
  add_regions();
  add_modes();
}

Signature Signature::with_arguments(c10::ArrayRef<c10::IValue> arguments) const {
  return Signature(reinterpret_cast<const void*>(key[0]), traits_, arguments);
}

inline void Signature::add(Field field, int64_t word) {
  if (fields_left_out >> field & 1) return;
  key.push_back(word);
  digests[field] = mixed(digests[field], word);
  key_digest_ = mixed(key_digest_, word);
}

inline void Signature::add_size(Field field, int64_t size) {
  if (fields_left_out >> field & 1) return;
  add(field, std::min<int64_t>(size, 2));
  sizes.push_back(size);
  digests[field] = mixed(digests[field], size);
}

uint64_t Signature::hash() const {
  uint64_t all = key[0];
  for (const uint64_t digest : digests) all = (std::rotl(all, 29) ^ digest) * 0x9E3779B97F4A7C15;
  return all ^ all >> 32;
}

bool Signature::add_number(double value, int position) {
  if (!has_bit(traits_.parameters, position) || !(std::abs(value) < kLargestExact)) return false;
  add(kValue, 'p');
  numbers.push_back({position, value});
  return true;
}

void Signature::add_value(const c10::IValue& value, int position) {
  const auto add_word = [&](char kind, int64_t word, bool may_be_parameter = false, double number = 0) {
    add(kValue, kind);
    if (may_be_parameter && add_number(number, position)) return;
    add(kValue, 'k');
    add(kValue, word);
  };
  if (value.isTensor() && value.toTensor().defined()) {
    add_tensor(value.toTensor(), position);
  } else if (value.isNone() || value.isTensor()) {
    add(kValue, 'n');
  } else if (value.isInt() && has_bit(traits_.sizes, position)) {
    add(kValue, 'z');
    size_arguments_.push_back(value.toInt());
  } else if (value.isInt()) {
    add_word('i', value.toInt(), true, static_cast<double>(value.toInt()));
  } else if (value.isDouble()) {
    add_word('d', std::bit_cast<int64_t>(value.toDouble()), true, value.toDouble());
  } else if (value.isBool()) {
    add_word('b', value.toBool());
  } else if (value.isList()) {
    const auto items = value.toListRef();
    add_word('l', items.size());
    for (size_t n = 0; n < items.size(); n++) add_value(items[n], position + (n + 1) * kItemStep);
  } else if (value.isComplexDouble()) {
    add_word('c', std::bit_cast<int64_t>(value.toComplexDouble().real()));
    add(kValue, std::bit_cast<int64_t>(value.toComplexDouble().imag()));
  } else if (value.isString()) {
    add_word('s', value.toStringRef().size());
    for (const char letter : value.toStringRef()) add(kValue, letter);
  } else if (value.isDevice()) {
    add_word('v', std::hash<c10::Device>()(value.toDevice()));
  } else if (value.isGenerator() && !generator) {
    generator = value.toGenerator().unsafeGetGeneratorImpl();
    add_word('g', static_cast<int64_t>(generator->device().type()));
  } else {
    refusal = "an argument's type has no signature";
  }
}

void Signature::add_tensor(const at::Tensor& given, int position) {
  c10::TensorImpl& tensor = *given.unsafeGetTensorImpl();
  if (!is_plain(tensor) || !tensor.has_storage()) {
    if (is_plain_sparse(tensor)) return add_sparse_tensor(given, position);
    refusal = "an operand is no plain tensor";
    return;
  }
  if (traits_.is_composite && tensor.autograd_meta() &&
      ((tensor.requires_grad() && c10::GradMode::is_enabled()) || given._fw_grad(0).defined())) {
    refusal = "it records its gradient in Python";
  }
  add(kValue, 't');
  add(kDtype, static_cast<int64_t>(given.scalar_type()));
  add(kMode, tensor.key_set().raw_repr());
  add(kShape, tensor.dim());
  for (const int64_t size : tensor.sizes()) add_size(kShape, size);
  for (const int64_t stride : tensor.strides()) add_size(kStrides, stride);
  if (tensor.dim()) tensors.push_back(&tensor);

  const Operand operand = operand_of(tensor);
  const auto memory = reinterpret_cast<uintptr_t>(tensor.storage().data());
  if (operand.end && (!memory || operand.end > memory + tensor.storage().nbytes())) {
    refusal = "an operand reaches beyond its storage";
  } else if (tensor.is_cpu()) {
    add_host_tensor(given, position);
  } else if (device >= 0 && device != tensor.get_device()) {
    refusal = "its operands are on several devices";
  } else {
    device = tensor.get_device();
    if (!operand.end) add(kShape, !memory && !tensor.storage_offset() && tensor.storage().resizable());
    const bool is_written = has_bit(traits_.written, position);
    operands.push_back({operand.tensor, operand.start, operand.end, is_written, is_written ? version_of(tensor) : 0});
  }
}

// Its indices and values are the operands. It counts as having strides of 0.
void Signature::add_sparse_tensor(const at::Tensor& given, int position) {
  c10::TensorImpl& tensor = *given.unsafeGetTensorImpl();
  if (has_bit(traits_.written, position)) refusal = "it writes to a sparse tensor";
  if (traits_.is_composite) refusal = "an operand is no plain tensor";
  add(kValue, 'S');
  add(kValue, form_of(tensor));
  add(kMode, tensor.key_set().raw_repr());
  add(kShape, tensor.dim());
  if (tensor.is_sparse()) add(kShape, static_cast<at::SparseTensorImpl&>(tensor).sparse_dim());
  for (const int64_t size : tensor.sizes()) add_size(kShape, size);
  for (int64_t dim = 0; dim < tensor.dim(); dim++) add_size(kStrides, 0);
  tensors.push_back(&tensor);
  for (const at::Tensor& part : parts_of(tensor)) {
    if (!part.dim()) refusal = "an operand is no plain tensor";
    add_tensor(part, position);
  }
}

// Python may read its values, so they are in the key, unless the op says that it only transfers them.
void Signature::add_host_tensor(const at::Tensor& tensor, int position) {
  const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
  add(kDtype, is_number);
  const bool is_written = has_bit(traits_.written, position);
  if (has_bit(traits_.transfers, position) && !is_number && tensor.numel()) {
    host_operands.push_back(operand_of(*tensor.unsafeGetTensorImpl()));
    host_operands.back().is_written = is_written;
    // The ops around a download decide whether it is a fallback.
    if (is_written) add(kMode, op_stack_digest());
    if (is_written && fields_left_out) refusal = "a wrong plan would overrun the host's memory";
  } else if (is_written) {
    refusal = "it writes to the host";
  } else if (tensor.numel() > 1) {
    refusal = "an operand is on the host";
  } else if (tensor.numel()) {
    int64_t words[2] = {};
    std::memcpy(words, tensor.const_data_ptr(), tensor.itemsize());
    const auto dtype = tensor.scalar_type();
    const double value = dtype == c10::kDouble ? std::bit_cast<double>(words[0]) : static_cast<double>(words[0]);
    if (is_number && (dtype == c10::kDouble || dtype == c10::kLong) && add_number(value, position)) return;
    add(kValue, 'k');
    for (const int64_t word : words) add(kValue, word);
  }
}

// How the operands alias: which share a block, a storage or a tensor, and where they overlap.
void Signature::add_regions() {
  c10::SmallVector<int, 8> order;
  for (size_t n = 0; n < operands.size(); n++) order.push_back(n);
  std::sort(order.begin(), order.end(), [&](int a, int b) {
    return std::tie(operands[a].start, a) < std::tie(operands[b].start, b);
  });
  c10::SmallVector<Region, 8> found;
  c10::SmallVector<int, 8> region_of(operands.size(), -1), twin_of(operands.size(), -1);
  for (size_t rank = 0; rank < order.size(); rank++) {
    const Operand& operand = operands[order[rank]];
    for (size_t before = rank; before-- && operands[order[before]].start == operand.start;) {
      if (operands[order[before]].tensor == operand.tensor) twin_of[order[rank]] = order[before];
    }
    if (!operand.end) continue;
    if (found.empty() || operand.start >= found.back().end) found.push_back({operand.start, operand.end, buffer_at(operand.start)});
    found.back().end = std::max(found.back().end, operand.end);
    region_of[order[rank]] = found.size() - 1;
  }

  // Regions and blocks are named by their first operand, since the order of addresses is chance.
  c10::SmallVector<int, 8> number_of(found.size(), -1), first_in_block(found.size(), -1), block_of(found.size());
  for (size_t n = 0; n < found.size(); n++) block_of[n] = n && found[n].buffer == found[n - 1].buffer ? block_of[n - 1] : n;
  for (size_t n = 0; n < operands.size(); n++) {
    add(kOverlap, twin_of[n]);
    if (region_of[n] < 0) continue;
    const Region& region = found[region_of[n]];
    if (!region.buffer) refusal = "an operand's memory is not the allocator's";
    int &number = number_of[region_of[n]], &first = first_in_block[block_of[region_of[n]]];
    if (number < 0) number = regions.size(), regions.push_back(region);
    if (first < 0) first = n;
    const bool shares_storage = operands[n].tensor->storage().is_alias_of(operands[first].tensor->storage());
    // Python takes an offset of 0 as a plain number, so that the usual call pays nothing for patches.
    add(kOverlap, int64_t{number} << 32 | first << 2 | shares_storage << 1 | !offset_in_block(region.start));
    add(kOverlap, operands[n].start - region.start);
  }
}

// Whatever else planning code, or an op that it calls, may consult.
void Signature::add_modes() {
  const auto local = c10::impl::tls_local_dispatch_key_set();
  // Above autograd, tracers and modes have yet to see the ops that a composite is made of.
  if (traits_.is_composite && (local.included_.raw_repr() & ~c10::default_included_set.raw_repr())) {
    refusal = "it is being traced";
  }
  const custom::Queue& queue = queue_of(device);
  is_deferred = queue.defers_checks();
  settings = current_settings();
  add(kMode, settings);
  add(kMode, is_deferred << 1 | (queue.is_mine() && queue.state.deferring));
  add(kMode, local.included_.raw_repr());
  add(kMode, local.excluded_.raw_repr());
  add(kMode, queue.state.schedule);
}

int Signature::region_at(uintptr_t address) const {
  for (size_t n = 0; n < regions.size(); n++) {
    if (regions[n].start <= address && address < regions[n].end) return n;
  }
  return -1;
}

SHIM_EXPORT int custom_item_step() { return kItemStep; }

}  // namespace shim
