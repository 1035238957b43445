// Turns a recording into a plan, or finds why the call cannot be repeated.
#include <c10/util/flat_hash_map.h>

#include "plan.h"

namespace shim {
namespace {

class Planner {
 public:
  Planner(Plan& plan, const Recording& recording, const GeometryRegisters* geometries)
      : plan_(plan), list_(plan.list), call_(recording.signature), geometries_(geometries) {
    for (const Region& region : call_.regions) {
      plan.regions.push_back({offset_in_block(region.start)});
      slots_.emplace(region.buffer, list_.slots++);
    }
    for (const auto& [position, value] : call_.numbers) {
      plan.numbers.push_back({-1, value, value});
      for (const Range& range : recording.ranges) {
        if (range.position == position) plan.numbers.back() = range;
      }
    }
    for (const Operand& operand : call_.operands) {
      if (operand.is_written && operand.end) written_.insert(buffer_at(operand.start));
    }
    is_transferred_.resize(call_.host_operands.size());
  }

  const char* refusal = nullptr;

  void operator()(const RecordedLaunch& recorded) {
    command::Launch* const launch = list_.add_launch(recorded);
    if (!launch) {
      refusal = "it uses another op's draw";
      return;
    }
    for_each_buffer(recorded, [&](custom::cl_mem buffer, uint32_t at, uint32_t) {
      note_use(buffer);
      if (const int slot = slot_of(buffer); slot != kNoSlot) return launch->slots.push_back({at, slot});
      if (!list_.tables.contains(buffer)) refusal = "it uses a tensor that is no operand";
    });
    if (loop_) loop_->launches++, launch->loop_offsets.reserve(recorded.patches.size());
    for (const custom::ArgumentPatch& patch : recorded.patches) {
      if (patch.kind == custom::ArgumentPatch::kOffset) {
        patch_offset(*launch, patch);
      } else if (patch.kind == custom::ArgumentPatch::kSize) {
        plan_.size_patches.push_back({&launch->launch.data[patch.at], patch.source, static_cast<char>(patch.unit)});
      } else if (patch.kind == custom::ArgumentPatch::kGridSize) {
        plan_.size_patches.push_back({&launch->launch.grid.items[0], patch.source, 'Q'});
      } else if (patch.kind == custom::ArgumentPatch::kLoopOffset) {
        patch_loop_offset(*launch, patch);
      } else if (patch.kind == custom::ArgumentPatch::kOrigin) {
        // A node belongs to the plan only if the op set it itself, as a compiled graph does.
        launch->patches.push_back({{patch.at, patch.kind, patch.source == compiled_node ? 0 : patch.source, 0}, 0});
      } else if (patch.kind != custom::ArgumentPatch::kPhiloxState) {
        patch_number(*launch, patch);
      }
    }
  }

  void operator()(const Transfer& transfer) {
    note_use(transfer.buffer);
    const auto [slot, offset] = place_of(transfer.buffer, transfer.offset);
    command::Upload upload{slot, nullptr, offset, transfer.bytes, transfer.copy};
    const auto host = reinterpret_cast<uintptr_t>(transfer.host);
    bool is_operand = false;
    for (size_t n = 0; n < call_.host_operands.size(); n++) {
      const Operand& operand = call_.host_operands[n];
      // With overlapping operands, it would be ambiguous which one is uploaded.
      if (host < operand.start || host >= operand.end) continue;
      if (is_operand || host != operand.start) refusal = "it uploads a part of an operand";
      upload.source = n;
      is_operand = is_transferred_[n] = true;
    }
    // Without operands on the host, what is uploaded follows from the key.
    if (upload.slot == kNoSlot || (!is_operand && (transfer.copy.empty() || !call_.host_operands.empty()))) {
      refusal = "it uploads what it has computed";
    }
    auto& added = std::get<command::Upload>(list_.commands.emplace_back(std::move(upload)));
    last_size_ = is_operand ? &added.bytes : nullptr;  // a copy cannot grow
  }

  void operator()(const custom::Download& download) {
    const auto [slot, offset] = place_of(download.buffer, download.offset);
    const auto& operands = call_.host_operands;
    const auto target = std::ranges::find(operands, reinterpret_cast<uintptr_t>(download.host), &Operand::start);
    if (slot == kNoSlot || target == operands.end() || !target->is_written) {
      refusal = "it reads from the device";
      return;
    }
    const command::Download command{slot, offset, download.bytes, static_cast<size_t>(target - operands.begin())};
    last_size_ = &std::get<command::Download>(list_.commands.emplace_back(command)).bytes;
    plan_.downloads = may_have_written_ = is_transferred_[command.target] = true;
  }

  void operator()(const Allocation& allocation) {
    last_size_ = &std::get<command::Allocate>(list_.commands.emplace_back(command::Allocate{list_.slots, allocation.bytes})).bytes;
    slots_[allocation.buffer] = list_.slots++;
    held_++;
  }

  void operator()(const SizeRead& read) {
    const command::ReadSizes command{slot_of(read.buffer), read.offset, read.values.size()};
    // A run that reads other sizes starts again, so what comes before the read must be harmless.
    if (!is_allocation(command.slot) || has_drawn_ || list_.checks || may_have_written_) {
      refusal = "it reads from the device";
    }
    last_size_ = &std::get<command::ReadSizes>(list_.commands.emplace_back(command)).offset;
    plan_.downloads = true;
    plan_.sizes_read.insert(plan_.sizes_read.end(), read.values.begin(), read.values.end());
  }

  void operator()(const SizeRegister& size) {
    if (!last_size_) refusal = "it uploads what it has computed";
    plan_.size_patches.push_back({last_size_, size.number, 'Q'});
  }

  void operator()(const LoopStart& start) {
    if (loop_) refusal = "its loops are nested";
    loop_ = &std::get<command::Loop>(list_.commands.emplace_back(command::Loop{}));
    loop_start_ = list_.commands.size();
    plan_.size_patches.push_back({&loop_->count, start.count_register, 'Q'});
  }

  void operator()(const LoopEnd&) {
    if (list_.commands.size() - loop_start_ != std::exchange(loop_, nullptr)->launches) refusal = "a loop does more than launch";
  }

  void operator()(const Release& release) {
    const int slot = slot_of(release.buffer);
    if (slot == kNoSlot) return;  // some garbage was collected meanwhile
    if (!is_allocation(slot)) refusal = "it changes an operand's layout";
    list_.commands.push_back(command::Free{slot});
    slots_.erase(release.buffer);
    held_--;
  }

  void operator()(const Draw& draw) {
    const bool is_own = draw.generator == call_.generator;
    if (!is_own && draw.generator != default_generator(call_.device).unsafeGetGeneratorImpl()) {
      refusal = "it draws from another generator";
      return;
    }
    list_.add_draw(draw.serial, is_own ? nullptr : draw.generator);
    has_drawn_ = true;
  }

  void operator()(const SpecializedOffset& specialized) {
    if (const int region = region_at(specialized.address); region >= 0) plan_.regions[region].is_specialized = true;
  }

  void operator()(const CheckEnd&) {
    // After a bad index the op is run again in Python, which would draw again.
    if (has_drawn_ && !call_.is_deferred) refusal = "it draws before it checks";
    list_.add_check(!call_.is_deferred);
  }

  void operator()(const ErrorRecorded&) {
    list_.end_error_commands();
    errors_recorded_++;
  }

  void add_operands(c10::ArrayRef<Geometry> before) {
    for (size_t n = 0; n < before.size(); n++) {
      const Operand& operand = call_.operands[n];
      if (operand.is_written && version_of(*operand.tensor) != operand.version) plan_.bumped.push_back(n);
      const bool has_geometry = before[n].describes(*operand.tensor);
      if (has_geometry && operand_of(*operand.tensor).start == operand.start) continue;
      const auto is_twin = [&](const auto& grown) { return call_.operands[grown.first].tensor == operand.tensor; };
      if (operand.end || before[n].offset) refusal = "it changes an operand's layout";
      if (refusal || std::any_of(plan_.grown.begin(), plan_.grown.end(), is_twin)) continue;
      plan_.grown.emplace_back(n, fresh(*operand.tensor));
    }
    if (kept_.size() != plan_.grown.size()) refusal = "it changes an operand's layout";
  }

  Plan::Result result_of(const c10::IValue& value) {
    if (value.isTensorList() || value.isOptionalTensorList()) {
      Plan::Result list{Plan::Result::kList, c10::impl::GenericList(value.toList().elementType())};
      for (const auto& item : value.toListRef()) list.items.push_back(result_of(item));
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) {
      const bool is_constant = value.isTensor() || value.isNone() || value.isInt() || value.isBool() || value.isIntList();
      if (!is_constant) refusal = "it returns no tensor";
      return {Plan::Result::kConstant, value};
    }
    c10::TensorImpl* tensor = value.toTensor().unsafeGetTensorImpl();
    for (size_t n = 0; n < call_.operands.size(); n++) {
      if (call_.operands[n].tensor == tensor) return {Plan::Result::kOperand, {}, static_cast<int>(n)};
    }
    for (size_t n = 0; n < call_.host_operands.size(); n++) {
      if (call_.host_operands[n].tensor == tensor) return {Plan::Result::kHostOperand, {}, static_cast<int>(n)};
    }
    if (const auto known = fresh_numbers_.find(tensor); known != fresh_numbers_.end()) {
      return {Plan::Result::kFresh, {}, known->second};
    }
    if (is_plain_sparse(*tensor) && !tensor->requires_grad() && !std::ranges::count(call_.tensors, tensor)) {
      described_tensors_.push_back(tensor);
      Plan::Result sparse{Plan::Result::kSparse, form_of(*tensor), 0, {}, Geometry(*tensor)};
      for (const at::Tensor& part : parts_of(*tensor)) sparse.items.push_back(result_of(part));
      return sparse;
    }
    if (!is_plain(*tensor) || tensor->device() != c10::Device(kCustom, call_.device) || tensor->is_conj() ||
        tensor->is_neg() || tensor->requires_grad()) {
      refusal = "a result is no plain tensor";
      return {};
    }
    const Operand own = operand_of(*tensor);
    for (size_t n = 0; own.end && n < call_.operands.size(); n++) {
      const Operand& base = call_.operands[n];
      if (own.start < base.start || own.end > base.end || base.tensor->dtype() != tensor->dtype()) continue;
      described_tensors_.push_back(tensor);
      Geometry view(*tensor);
      view.offset -= base.tensor->storage_offset();
      return {Plan::Result::kView, {}, static_cast<int>(n), {}, view};
    }
    plan_.fresh.push_back(fresh(*tensor));
    return {Plan::Result::kFresh, {}, fresh_numbers_[tensor] = plan_.fresh.size() - 1};
  }

  void conclude() {
    if (loop_) refusal = "it leaves a loop early";
    if (held_ != static_cast<int>(kept_.size())) refusal = "it keeps memory that is no result";
    if (std::ranges::count(is_transferred_, false)) refusal = "an operand is on the host";
    if (errors_recorded_ != (call_.is_deferred ? list_.checks : 0)) refusal = "the bounds check mode changed";
    if (!list_.uses_every_draw()) refusal = "it draws on the host";
    plan_.uses_status = list_.tables.contains(queue_of(call_.device).state.status);
    if (!geometries_) return;
    for (const auto& [tensor, number] : fresh_numbers_) patch_fresh(plan_.fresh[number], tensor);
    for (auto& [operand, fresh] : plan_.grown) {
      const c10::TensorImpl* tensor = call_.operands[operand].tensor;
      if (!geometries_->contains(tensor)) refusal = "it changes an operand's layout";
      patch_fresh(fresh, tensor);
    }
    const auto* next_tensor = described_tensors_.begin();
    patch_described(plan_.results, next_tensor);
  }

 private:
  void patch_geometry(Geometry& geometry, const c10::TensorImpl* tensor) {
    const auto found = geometries_->find(tensor);
    const size_t rank = found == geometries_->end() ? 0 : geometry.sizes.size();
    for (size_t dim = 0; dim < rank; dim++) {
      plan_.size_patches.push_back({&geometry.sizes[dim], found->second.at(dim), 'q'});
      plan_.size_patches.push_back({&geometry.strides[dim], found->second.at(rank + dim), 'q'});
    }
  }

  // In the order in which `result_of` met them.
  void patch_described(std::vector<Plan::Result>& results, const c10::TensorImpl* const*& next_tensor) {
    for (Plan::Result& result : results) {
      if (result.geometry) patch_geometry(*result.geometry, *next_tensor++);
      patch_described(result.items, next_tensor);
    }
  }

  void patch_fresh(Plan::Fresh& fresh, const c10::TensorImpl* tensor) {
    patch_geometry(fresh.geometry, tensor);
    // Its storage has the bytes of its allocation.
    for (const Command& command : list_.commands) {
      const auto* allocate = std::get_if<command::Allocate>(&command);
      if (!allocate || allocate->slot != fresh.slot) continue;
      const auto patch = std::ranges::find(plan_.size_patches, &allocate->bytes, &Plan::SizePatch::place);
      if (patch != plan_.size_patches.end()) plan_.size_patches.push_back({&fresh.storage_bytes, patch->source, 'Q'});
    }
  }

  int slot_of(custom::cl_mem buffer) const {
    const auto found = slots_.find(buffer);
    return found == slots_.end() ? kNoSlot : found->second;
  }

  void note_use(custom::cl_mem buffer) { may_have_written_ |= written_.count(buffer); }

  bool is_allocation(int slot) const { return slot >= static_cast<int>(call_.regions.size()); }

  // The slot, and the offset from its start.
  std::pair<int, size_t> place_of(custom::cl_mem buffer, size_t offset) const {
    const int slot = slot_of(buffer);
    if (slot == kNoSlot || is_allocation(slot)) return {slot, offset};
    const uintptr_t start = call_.regions[slot].start;
    const int region = call_.region_at(start - offset_in_block(start) + offset);
    return {region, region == kNoSlot ? 0 : offset - plan_.regions[region].offset};
  }

  // None for an address in the op's own memory, which never moves.
  int region_at(uintptr_t address) {
    const int region = call_.region_at(address);
    for (const Region& other : call_.regions) {
      if (region < 0 && other.start - offset_in_block(other.start) == address - offset_in_block(address)) {
        refusal = "it reaches outside its operands";
      }
    }
    return region;
  }

  void patch_offset(command::Launch& launch, custom::ArgumentPatch patch) {
    patch.source = region_at(patch.source);
    if (patch.source < 0) return;
    Plan::OffsetConstraint& region = plan_.regions[patch.source];
    region.unit = std::max(region.unit, patch.unit);
    const int64_t start = static_cast<int64_t>(region.offset) / patch.unit;
    launch.patches.push_back({patch, read_at<int64_t>(launch.launch, patch.at) - start});
  }

  void patch_loop_offset(command::Launch& launch, const custom::ArgumentPatch& patch) {
    if (!loop_) {
      refusal = "it uses an offset after its loop";
      return;
    }
    auto& added = launch.loop_offsets.emplace_back(command::Launch::LoopOffset{patch.at});
    plan_.size_patches.push_back({&added.first, patch.source, 'q'});
    plan_.size_patches.push_back({&added.step, patch.unit, 'q'});
  }

  // A number that is not among the call's parameters is in the key, and needs no patch.
  void patch_number(command::Launch& launch, const custom::ArgumentPatch& patch) {
    for (size_t n = 0; n < call_.numbers.size(); n++) {
      if (call_.numbers[n].position != patch.source) continue;
      launch.patches.push_back({{patch.at, patch.kind, static_cast<int64_t>(n), patch.unit}, 0});
    }
  }

  Plan::Fresh fresh(c10::TensorImpl& tensor) {
    const auto address = reinterpret_cast<uintptr_t>(tensor.storage().data());
    const int slot = address ? slot_of(buffer_at(address)) : kNoSlot;
    if (address && (!is_allocation(slot) || offset_in_block(address))) refusal = "a result is a view of an operand";
    if (address && std::find(kept_.begin(), kept_.end(), slot) == kept_.end()) kept_.push_back(slot);
    return {Geometry(tensor), tensor.dtype(), slot, tensor.storage().nbytes()};
  }

  Plan& plan_;
  CommandList& list_;
  const Signature& call_;
  const GeometryRegisters* const geometries_;
  ska::flat_hash_map<const c10::TensorImpl*, int> fresh_numbers_;
  c10::SmallVector<const c10::TensorImpl*, 4> described_tensors_;  // of the results that hold their own geometry
  size_t* last_size_ = nullptr;
  command::Loop* loop_ = nullptr;
  size_t loop_start_ = 0;
  ska::flat_hash_map<custom::cl_mem, int> slots_;
  ska::flat_hash_set<custom::cl_mem> written_;
  c10::SmallVector<bool, 2> is_transferred_;
  c10::SmallVector<int, 4> kept_;
  int held_ = 0, errors_recorded_ = 0;
  bool has_drawn_ = false, may_have_written_ = false;
};

}  // namespace

const char* make_plan(Plan& plan, const Recording& recording, c10::ArrayRef<Geometry> before,
                      c10::ArrayRef<c10::IValue> results, const GeometryRegisters* geometries) {
  Planner planner(plan, recording, geometries);
  plan.list.commands.reserve(recording.events().size());  // so that no command moves, since patches point into them
  for (const Event& event : recording.events()) {
    std::visit(planner, event);
    if (planner.refusal) return planner.refusal;
  }
  planner.add_operands(before);
  for (const auto& value : results) plan.results.push_back(planner.result_of(value));
  if (!planner.refusal) planner.conclude();
  return planner.refusal;
}

}  // namespace shim
