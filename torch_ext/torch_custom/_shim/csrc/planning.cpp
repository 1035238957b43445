// Turns a recording into a plan, or finds why the call cannot be repeated.
#include <c10/util/flat_hash_map.h>

#include "plan.h"

namespace shim {
namespace {

class Planner {
 public:
  Planner(Plan& plan, const Recording& recording)
      : plan_(plan), call_(recording.signature), status_(queue_of(call_.device).state.status) {
    for (const Region& region : call_.regions) {
      plan.regions.push_back({offset_in_block(region.start)});
      slots_.emplace(region.buffer, plan.slots++);
    }
    for (const auto& [position, value] : call_.numbers) {
      plan.numbers.push_back({-1, value, value});
      for (const Range& range : recording.ranges) {
        if (range.position == position) plan.numbers.back() = range;
      }
    }
    is_uploaded_.resize(call_.uploads.size());
  }

  const char* refusal = nullptr;

  void operator()(const Launch& launch) {
    Plan::Step step{launch};
    for_each_buffer(launch, [&](custom::cl_mem buffer, uint32_t at) {
      if (const int slot = slot_of(buffer); slot >= 0) return step.buffers.push_back({at, slot});
      plan_.uses_status |= buffer == status_;
      if (is_block(buffer)) refusal = "it uses a tensor that is no operand";
      plan_.tables.push_back(retained(buffer));
    });
    for (custom::Hole hole : launch.holes) {
      const int64_t value = hole.kind == custom::Hole::kOffset ? read_at<int64_t>(launch, hole.at) : 0;
      hole.source = source_of(hole);
      if (hole.source >= 0) step.patches.push_back({hole, value});
    }
    plan_.steps.push_back(std::move(step));
  }

  void operator()(const Transfer& transfer) {
    Plan::Step step{transfer};
    step.slot = slot_of(transfer.buffer);
    if (step.slot >= 0 && !is_allocation(step.slot)) step.slot = region_holding(transfer.buffer, transfer.offset);
    const auto host = reinterpret_cast<uintptr_t>(transfer.host);
    for (size_t n = 0; n < call_.uploads.size(); n++) {
      // Overlapping operands would leave it open which one was meant.
      if (host < call_.uploads[n].start || host >= call_.uploads[n].end) continue;
      if (step.source >= 0 || host != call_.uploads[n].start) refusal = "it uploads a part of an operand";
      step.source = n;
      is_uploaded_[n] = true;
    }
    // Without operands on the host, what is uploaded follows from the key.
    if (step.slot < 0 || (step.source < 0 && (transfer.copy.empty() || !call_.uploads.empty()))) {
      refusal = "it uploads what it has computed";
    }
    plan_.steps.push_back(std::move(step));
  }

  void operator()(const Allocation& allocation) {
    plan_.steps.push_back({.event = allocation, .slot = plan_.slots});
    slots_[allocation.buffer] = plan_.slots++;
    held_++;
  }

  void operator()(const Release& release) {
    const int slot = slot_of(release.buffer);
    if (slot < 0) return;  // some garbage was collected meanwhile
    if (!is_allocation(slot)) refusal = "it changes an operand's layout";
    plan_.steps.push_back({.event = release, .slot = slot});
    slots_.erase(release.buffer);
    held_--;
  }

  void operator()(const Draw& draw) {
    const bool is_own = draw.generator == call_.generator;
    if (!is_own && draw.generator != default_generator(call_.device).unsafeGetGeneratorImpl()) {
      refusal = "it draws from another generator";
    }
    plan_.steps.push_back({.event = draw, .source = is_own ? 0 : -1});
    draws_.emplace_back(draw.serial, false);
  }

  void operator()(const Pin& pin) {
    if (const int region = region_at(pin.address); region >= 0) plan_.regions[region].is_pinned = true;
  }

  void operator()(const CheckEnd& end) {
    // After a bad index the op is run again in Python, which would draw again.
    if (!draws_.empty() && !call_.is_deferred) refusal = "it draws before it checks";
    plan_.steps.push_back({end});
    plan_.checks++;
  }

  void operator()(const SealEnd& end) {
    plan_.steps.push_back({end});
    seals_++;
  }

  void add_operands(c10::ArrayRef<Form> before) {
    for (size_t n = 0; n < before.size(); n++) {
      const Operand& operand = call_.operands[n];
      const bool has_form = before[n].describes(*operand.tensor);
      if (has_form && operand_of(*operand.tensor).start == operand.start) continue;
      const auto is_twin = [&](const auto& one) { return call_.operands[one.first].tensor == operand.tensor; };
      if (operand.end || before[n].offset) refusal = "it changes an operand's layout";
      if (refusal || std::any_of(plan_.grown.begin(), plan_.grown.end(), is_twin)) continue;
      plan_.grown.emplace_back(n, fresh(*operand.tensor));
    }
    if (kept_.size() != plan_.grown.size()) refusal = "it changes an operand's layout";
  }

  Plan::Result result_of(const c10::IValue& value) {
    if (value.isTensorList()) {
      Plan::Result list{Plan::Result::kList};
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
    if (!is_plain(*tensor) || tensor->device() != c10::Device(kCustom, call_.device) || tensor->is_conj() ||
        tensor->is_neg() || tensor->requires_grad()) {
      refusal = "a result is no plain tensor";
      return {};
    }
    const Operand own = operand_of(*tensor);
    for (size_t n = 0; own.end && n < call_.operands.size(); n++) {
      const Operand& base = call_.operands[n];
      if (own.start < base.start || own.end > base.end || base.tensor->dtype() != tensor->dtype()) continue;
      Form view(*tensor);
      view.offset -= base.tensor->storage_offset();
      return {Plan::Result::kView, {}, static_cast<int>(n), {}, view};
    }
    plan_.fresh.push_back(fresh(*tensor));
    return {Plan::Result::kFresh, {}, static_cast<int>(plan_.fresh.size() - 1)};
  }

  void conclude() {
    if (held_ != static_cast<int>(kept_.size())) refusal = "it keeps memory that is no result";
    if (std::count(is_uploaded_.begin(), is_uploaded_.end(), false)) refusal = "an operand is on the host";
    if (seals_ != (call_.is_deferred ? plan_.checks : 0)) refusal = "the bounds check mode changed";
    for (const auto& [serial, is_used] : draws_) {
      if (!is_used) refusal = "it draws on the host";
    }
  }

 private:
  int slot_of(custom::cl_mem buffer) const {
    const auto found = slots_.find(buffer);
    return found == slots_.end() ? -1 : found->second;
  }

  bool is_allocation(int slot) const { return slot >= static_cast<int>(call_.regions.size()); }

  int region_holding(custom::cl_mem buffer, size_t offset) const {
    const uintptr_t start = call_.regions[slot_of(buffer)].start;
    return call_.region_at(start - offset_in_block(start) + offset);
  }

  // None for an address in the op's own memory, which never moves.
  int region_at(uintptr_t address) {
    const int region = call_.region_at(address);
    for (const Region& one : call_.regions) {
      if (region < 0 && one.start - offset_in_block(one.start) == address - offset_in_block(address)) {
        refusal = "it reaches outside its operands";
      }
    }
    return region;
  }

  int64_t source_of(const custom::Hole& hole) {
    if (hole.kind == custom::Hole::kOffset) {
      const int region = region_at(hole.source);
      if (region >= 0) plan_.regions[region].unit = std::max(plan_.regions[region].unit, hole.unit);
      return region;
    }
    if (hole.kind == custom::Hole::kStream) {
      for (size_t n = draws_.size(); n--;) {
        if (draws_[n].first == hole.source) return draws_[n].second = true, n;
      }
      refusal = "it uses another op's draw";
      return -1;
    }
    for (size_t n = 0; n < call_.numbers.size(); n++) {
      if (call_.numbers[n].position == hole.source) return n;
    }
    return -1;  // the key holds it
  }

  Plan::Fresh fresh(c10::TensorImpl& tensor) {
    const auto address = reinterpret_cast<uintptr_t>(tensor.storage().data());
    const int slot = address ? slot_of(buffer_at(address)) : -1;
    if (address && (!is_allocation(slot) || offset_in_block(address))) refusal = "a result is a view of an operand";
    if (address && std::find(kept_.begin(), kept_.end(), slot) == kept_.end()) kept_.push_back(slot);
    return {Form(tensor), tensor.dtype(), slot, tensor.storage().nbytes()};
  }

  Plan& plan_;
  const Signature& call_;
  const custom::cl_mem status_;
  ska::flat_hash_map<custom::cl_mem, int> slots_;
  c10::SmallVector<std::pair<int64_t, bool>, 2> draws_;  // a serial number, and whether a launch takes it
  c10::SmallVector<bool, 2> is_uploaded_;
  c10::SmallVector<int, 4> kept_;
  int held_ = 0, seals_ = 0;
};

}  // namespace

const char* make_plan(Plan& plan, const Recording& recording, c10::ArrayRef<Form> before,
                      c10::ArrayRef<c10::IValue> results) {
  Planner planner(plan, recording);
  plan.steps.reserve(recording.events().size());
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
