// Runs a plan on a new call's operands.
#include "plan.h"

namespace shim {
namespace {

class Repetition {
 public:
  Repetition(Plan& plan, const Signature& call, custom::Queue& queue)
      : plan_(plan), call_(call), queue_(queue), buffers_(plan.slots), storages_(plan.slots) {
    memory_.resize(plan.slots);
    for (size_t n = 0; n < call.regions.size(); n++) buffers_[n] = call.regions[n].buffer;
  }

  // False if a check has failed.
  bool take(Plan::Step& step) {
    bool goes_on = true;
    std::visit(Match{
                   [&](Launch& launch) { enqueue(launch, step); },
                   [&](Transfer& transfer) { upload(transfer, step); },
                   [&](Allocation& allocation) {
                     memory_[step.slot] = allocate_on(call_.device, allocation.bytes, &buffers_[step.slot]);
                   },
                   [&](Release&) { memory_[step.slot].clear(); },
                   [&](Draw& draw) { draws_.push_back(draw_from(step.source < 0 ? *draw.generator : *call_.generator)); },
                   [&](CheckEnd& end) {
                     Recording::add(end);
                     goes_on = call_.is_deferred || (flags_read++, !is_flag_raised(queue_));
                   },
                   [&](SealEnd& end) {
                     Recording::add(end);
                     queue_.state.is_unsettled = true;
                   },
                   [](Pin&) {},
               },
               step.event);
    return goes_on;
  }

  void grow(c10::TensorImpl& tensor, const Plan::Fresh& fresh) {
    tensor.storage().set_data_ptr_noswap(std::move(memory_[fresh.slot]));
    tensor.storage().set_nbytes(fresh.storage_bytes);
    storages_[fresh.slot] = tensor.storage();
    tensor.set_sizes_and_strides(fresh.form.sizes, fresh.form.strides, fresh.form.offset);
  }

  c10::IValue value_of(const Plan::Result& result) {
    switch (result.kind) {
      case Plan::Result::kOperand:
        return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(
            call_.operands[result.index].tensor));
      case Plan::Result::kView: {
        const c10::TensorImpl& base = *call_.operands[result.index].tensor;
        return tensor_on(base.storage(), base.dtype(), *result.view, base.storage_offset());
      }
      case Plan::Result::kFresh:
        return tensor_of(plan_.fresh[result.index]);
      case Plan::Result::kList: {
        c10::List<at::Tensor> list;
        for (const auto& item : result.items) list.push_back(value_of(item).toTensor());
        return list;
      }
      default:
        return result.constant;
    }
  }

  int flags_read = 0;

 private:
  int64_t shift_of(int region) const {
    return offset_in_block(call_.regions[region].start) - plan_.regions[region].offset;
  }

  void enqueue(Launch& launch, const Plan::Step& step) {
    using custom::Hole;
    for (const auto& [at, slot] : step.buffers) fill(launch, at, buffers_[slot]);
    launch.holes.clear();  // filled again in this call's terms, for an outer op that is being planned
    for (const auto& [hole, value] : step.patches) {
      if (hole.kind == Hole::kOffset) {
        fill(launch, hole.at, value + shift_of(hole.source) / hole.unit);
        launch.holes.push_back({hole.at, hole.kind, static_cast<int64_t>(call_.regions[hole.source].start), hole.unit});
      } else if (hole.kind == Hole::kStream) {
        fill(launch, hole.at, draws_[hole.source].first);
        launch.holes.push_back({hole.at, hole.kind, draws_[hole.source].second, 0});
      } else if (const double number = call_.numbers[hole.source].value; hole.kind == Hole::kFloat) {
        fill(launch, hole.at, static_cast<float>(number));
      } else if (hole.kind == Hole::kDouble) {
        fill(launch, hole.at, number);
      } else {
        fill(launch, hole.at, static_cast<int64_t>(number));
      }
    }
    queue_.launch(launch);
  }

  void upload(const Transfer& transfer, const Plan::Step& step) {
    const bool moves = step.slot < static_cast<int>(call_.regions.size());
    const void* host = step.source < 0 ? transfer.copy.data() : reinterpret_cast<char*>(call_.uploads[step.source].start);
    queue_.upload({buffers_[step.slot], transfer.offset + (moves ? shift_of(step.slot) : 0), transfer.bytes, host});
  }

  at::Tensor tensor_of(const Plan::Fresh& fresh) {
    c10::Storage none;
    c10::Storage& storage = fresh.slot < 0 ? none : storages_[fresh.slot];
    if (!storage) {
      storage = c10::Storage(c10::Storage::use_byte_size_t(), fresh.storage_bytes,
                             fresh.slot < 0 ? allocate_on(call_.device, 0) : std::move(memory_[fresh.slot]),
                             device_allocator(), true);
    }
    return tensor_on(storage, fresh.dtype, fresh.form, 0);
  }

  static at::Tensor tensor_on(c10::Storage storage, caffe2::TypeMeta dtype, const Form& form, int64_t shift) {
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), dtype);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(form.sizes, form.strides, form.offset + shift);
    return tensor;
  }

  Plan& plan_;
  const Signature& call_;
  custom::Queue& queue_;
  c10::SmallVector<custom::cl_mem, 12> buffers_;
  c10::SmallVector<c10::DataPtr, 12> memory_;
  c10::SmallVector<c10::Storage, 12> storages_;
  c10::SmallVector<std::pair<Stream, int64_t>, 2> draws_;
};

}  // namespace

bool Plan::admits(const Signature& call) const {
  for (size_t n = 0; n < regions.size(); n++) {
    const int64_t shift = offset_in_block(call.regions[n].start) - regions[n].offset;
    if (shift && (regions[n].is_pinned || shift % regions[n].unit)) return false;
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
  return true;
}

int Plan::run(const Signature& call, custom::Queue& queue, c10::SmallVectorImpl<c10::IValue>& out) {
  Repetition repetition(*this, call, queue);
  for (size_t n = 0; Recording::is_active() && n < regions.size(); n++) {
    if (regions[n].is_pinned) Recording::add(Pin{call.regions[n].start});
  }
  if (checks) queue.state.is_dirty = true;  // as in bounds.py: whoever comes next mends a broken-off check
  for (Step& step : steps) {
    if (!repetition.take(step)) return repetition.flags_read;
  }
  if (checks) queue.state.is_dirty = false;
  for (const auto& [operand, fresh] : grown) repetition.grow(*call.operands[operand].tensor, fresh);
  for (const Result& result : results) out.push_back(repetition.value_of(result));
  return 0;
}

}  // namespace shim
