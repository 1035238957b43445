// See Note [Command lists].
#include "commands.h"

#include <c10/core/GradMode.h>

namespace shim {

command::Launch* CommandList::add_launch(const RecordedLaunch& recorded) {
  command::Launch added{recorded};
  for (custom::ArgumentPatch patch : recorded.patches) {
    if (patch.kind != custom::ArgumentPatch::kPhiloxState) continue;
    const auto draw = std::find_if(draws_.rbegin(), draws_.rend(), [&](auto& draw) { return draw.first == patch.source; });
    if (draw == draws_.rend()) return nullptr;
    draw->second = true;
    patch.source = draws_.rend() - draw - 1;
    added.patches.push_back({patch, 0});
  }
  for (const Table& table : recorded.tables) tables.try_emplace(table.get(), table);
  return &std::get<command::Launch>(commands.emplace_back(std::move(added)));
}

void CommandList::add_draw(int64_t serial, c10::GeneratorImpl* generator) {
  draws_.emplace_back(serial, false);
  commands.push_back(command::Draw{c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator)});
}

void CommandList::add_check(bool reads_flag) {
  last_check_ = commands.size();
  commands.push_back(command::Check{reads_flag});
  checks++;
}

void CommandList::end_error_commands() {
  std::get<command::Check>(commands.at(last_check_)).error_commands = commands.size() - last_check_ - 1;
}

bool CommandList::has_unread_check() const {
  return checks && !std::get<command::Check>(commands[last_check_]).reads_flag;
}

void CommandList::read_last_check() {
  if (checks) std::get<command::Check>(commands[last_check_]).reads_flag = true;
}

bool CommandList::uses_every_draw() const {
  return std::all_of(draws_.begin(), draws_.end(), [](const auto& draw) { return draw.second; });
}

size_t CommandList::bytes() const {
  size_t total = bytes_of(commands) + bytes_of(draws_);
  for (const Command& command : commands) {
    if (const auto* launch = std::get_if<command::Launch>(&command)) {
      total += bytes_of(launch->launch.sizes) + bytes_of(launch->launch.data) + bytes_of(launch->launch.patches) +
               bytes_of(launch->slots) + bytes_of(launch->patches) + bytes_of(launch->loop_offsets);
    } else if (const auto* upload = std::get_if<command::Upload>(&command)) {
      if (const auto* copy = std::get_if<std::vector<char>>(&upload->source)) total += bytes_of(*copy);
    }
  }
  return total;
}

Interpreter::Interpreter(CommandList& list, custom::Queue& queue, const Bindings& bindings)
    : list_(list), queue_(queue), bindings_(bindings), buffers_(list.slots) {
  memory_.resize(list.slots);
  for (size_t n = 0; n < bindings.regions.size(); n++) buffers_[n] = bindings.regions[n].buffer;
}

bool Interpreter::run(c10::function_ref<bool()> on_sizes) {
  // If the run is broken off, the next checked op clears the record. See Note [The status record].
  if (list_.checks) queue_.state.may_hold_stale_error = true;
  for (size_t n = 0; n < list_.commands.size(); n++) {
    if (const auto* found = std::get_if<command::Check>(&list_.commands[n])) {
      if (!check(*found, n + 1)) return false;
      n += found->error_commands;
    } else if (const auto* read = std::get_if<command::ReadSizes>(&list_.commands[n])) {
      read_sizes(*read);
      if (on_sizes()) continue;
      if (list_.checks) queue_.state.may_hold_stale_error = false;  // sizes are read before any check
      return false;
    } else if (const auto* loop = std::get_if<command::Loop>(&list_.commands[n])) {
      for (size_t iteration = 0; iteration < loop->count; iteration++) {
        for (size_t body = 1; body <= loop->launches; body++) execute(list_.commands[n + body], iteration);
      }
      n += loop->launches;
    } else {
      execute(list_.commands[n]);
    }
  }
  if (list_.checks) queue_.state.may_hold_stale_error = false;
  return true;
}

// Training has a better use for the memory. An outer op's plan could not account for it.
custom::PackedCopy Interpreter::allocate(size_t bytes) {
  const auto requires_grad = [](const Operand& operand) { return operand.tensor->requires_grad(); };
  const bool is_training = is_in_backward_pass() || (c10::GradMode::is_enabled() && std::ranges::any_of(bindings_.operands, requires_grad));
  return is_training || Recording::is_active() ? nullptr : allocate_packed_copy(queue_.index, bytes);
}

bool Interpreter::check(const command::Check& check, size_t next) {
  Recording::add(CheckEnd{});
  flags_read_ += check.reads_flag;
  if (check.reads_flag && !is_flag_raised(queue_)) return true;
  if (check.error_commands || !check.reads_flag) {
    for (size_t n = next; n < next + check.error_commands; n++) execute(list_.commands[n]);
    Recording::add(ErrorRecorded{});
    queue_.state.has_deferred_checks = true;
    if (check.reads_flag) queue_.state.may_hold_stale_error = false;
  }
  if (check.reads_flag) downloaded.flags = flags_read_;
  return !check.reads_flag;
}

void Interpreter::read_sizes(const command::ReadSizes& read) {
  auto& sizes = downloaded.sizes;
  const size_t first = std::exchange(sizes_read_, sizes_read_ + read.count);
  if (sizes.size() < sizes_read_) {
    sizes.resize(sizes_read_);
    shim::download(queue_, &sizes[first], buffers_[read.slot], read.offset, read.count * sizeof(int64_t), "size");
  }
  if (!Recording::is_active()) return;
  Recording::add(SizeRead{buffers_[read.slot], read.offset, {&sizes[first], &sizes[first] + read.count}});
}

void Interpreter::execute(Command& command, int64_t iteration) {
  std::visit(Match{
                 [&](command::Launch& launch) {
                   patch(launch, bindings_, buffers_, draws_, iteration, caller);
                   queue_.launch(launch.launch, this);
                 },
                 [&](command::Upload& found) { upload(found); },
                 [&](command::Download& found) { download(found); },
                 [&](command::Allocate& allocate) {
                   memory_[allocate.slot] = allocate_on(queue_.index, allocate.bytes, &buffers_[allocate.slot]);
                 },
                 [&](command::Free& free) { memory_[free.slot].clear(); },
                 [&](command::Draw& draw) {
                   draws_.push_back(draw_from(draw.generator ? *draw.generator : *bindings_.generator));
                 },
                 [](auto&) { TORCH_INTERNAL_ASSERT(false, "Checks, reads and loops are run's own."); },
             },
             command);
}

void Interpreter::patch(command::Launch& command, const Bindings& bindings, c10::ArrayRef<custom::cl_mem> buffers,
                        c10::ArrayRef<std::pair<PhiloxState, int64_t>> draws, int64_t iteration, int64_t caller) {
  using custom::ArgumentPatch;
  Launch& launch = command.launch;
  for (const auto& [at, slot] : command.slots) fill(launch, at, buffers[slot]);
  for (const auto& [at, first, step] : command.loop_offsets) fill(launch, at, first + step * iteration);
  launch.patches.clear();  // filled again in this run's terms, for an outer op that is being planned
  for (const auto& [argument, addend] : command.patches) {
    if (argument.kind == ArgumentPatch::kOffset) {
      const uintptr_t start = bindings.regions[argument.source].start;
      fill(launch, argument.at, addend + static_cast<int64_t>(offset_in_block(start)) / argument.unit);
      launch.patches.push_back({argument.at, argument.kind, static_cast<int64_t>(start), argument.unit});
    } else if (argument.kind == ArgumentPatch::kPhiloxState) {
      fill(launch, argument.at, draws[argument.source].first);
      launch.patches.push_back({argument.at, argument.kind, draws[argument.source].second, 0});
    } else if (argument.kind == ArgumentPatch::kOrigin) {
      const int64_t node = argument.source ? argument.source : compiled_node;
      fill(launch, argument.at, Origin{node, caller});
      launch.patches.push_back({argument.at, argument.kind, node, 0});
    } else if (const double number = bindings.numbers[argument.source].value; argument.kind == ArgumentPatch::kFloat) {
      fill(launch, argument.at, static_cast<float>(number));
    } else if (argument.kind == ArgumentPatch::kDouble) {
      fill(launch, argument.at, number);
    } else {
      fill(launch, argument.at, static_cast<int64_t>(number));
    }
  }
}

void Interpreter::upload(const command::Upload& upload) {
  const auto host = std::visit(
      Match{
          [](const std::vector<char>& copy) { return copy.data(); },
          [&](const command::Upload::Stored& stored) {
            TORCH_CHECK(stored.offset + upload.bytes <= stored.storage.nbytes(),
                        "A CPU tensor that the graph uploads has shrunk.");
            const char* bytes = static_cast<const char*>(stored.storage.data()) + stored.offset;
            wait_for_copies(bytes, upload.bytes, false);  // no op sees it, and a download may be filling it
            return bytes;
          },
          [&](size_t position) { return reinterpret_cast<const char*>(bindings_.host_operands[position].start); },
      },
      upload.source);
  const custom::cl_mem buffer = upload.slot == kNoSlot ? upload.buffer : buffers_[upload.slot];
  queue_.upload({buffer, start_of(upload.slot) + upload.offset, upload.bytes, host});
}

void Interpreter::download(const command::Download& download) {
  Recording::mark_all_uncacheable("it reads from the device");
  void* const host = reinterpret_cast<void*>(bindings_.host_operands[download.target].start);
  shim::download(queue_, host, buffers_[download.slot], start_of(download.slot) + download.offset, download.bytes, "explicit");
}

size_t Interpreter::start_of(int slot) const {
  const bool is_region = slot != kNoSlot && static_cast<size_t>(slot) < bindings_.regions.size();
  return is_region ? offset_in_block(bindings_.regions[slot].start) : 0;
}

}  // namespace shim
