// For TORCH_CUSTOM_REPLAY=verify: compares a cached plan with the one that Python has just made for the same call.
#include "plan.h"

namespace shim {
namespace {

// The commands that reach the device or the results, each with its iteration in a loop. When memory is freed may depend on
// Python's collector.
std::vector<std::pair<const Command*, int64_t>> effective_commands(const Plan& plan) {
  std::vector<std::pair<const Command*, int64_t>> found;
  const auto& commands = plan.list.commands;
  for (size_t n = 0; n < commands.size(); n++) {
    if (const auto* loop = std::get_if<command::Loop>(&commands[n])) {
      for (size_t iteration = 0; iteration < loop->count; iteration++) {
        for (size_t body = 1; body <= loop->launches; body++) found.emplace_back(&commands[n + body], iteration);
      }
      n += loop->launches;
    } else if (!std::holds_alternative<command::Free>(commands[n])) {
      found.emplace_back(&commands[n], 0);
    }
  }
  return found;
}

// The arguments that a launch gets in this call. Slots and draws are given by number, and tables by size,
// since Python may have made a table again.
std::vector<char> arguments_of(command::Launch launch, const CommandList& list, const Signature& call, int64_t iteration) {
  for_each_buffer(launch.launch, [&](custom::cl_mem buffer, uint32_t at, uint32_t) {
    if (list.tables.contains(buffer)) fill(launch.launch, at, ~bytes_of(list.tables.at(buffer)));
  });
  std::vector<custom::cl_mem> buffers;
  for (intptr_t slot = 0; slot < list.slots; slot++) buffers.push_back(reinterpret_cast<custom::cl_mem>(slot));
  std::vector<std::pair<PhiloxState, int64_t>> draws;
  for (const Command& command : list.commands) {
    if (std::holds_alternative<command::Draw>(command)) draws.push_back({{draws.size(), 0}, 0});
  }
  Interpreter::patch(launch, bindings_of(call), buffers, draws, iteration);
  return launch.launch.data;
}

bool is_same_source(const command::Upload::Source& first, const command::Upload::Source& second) {
  return std::visit(Match{
                        [](const std::vector<char>& a, const std::vector<char>& b) { return a == b; },
                        [](size_t a, size_t b) { return a == b; },
                        [](const auto&, const auto&) { return false; },
                    },
                    first, second);
}

bool is_same_result(const Plan::Result& a, const Plan::Result& b) {
  const bool is_same_constant = a.constant.isTensor() ? b.constant.isTensor() : a.constant == b.constant;
  return a.kind == b.kind && a.index == b.index && a.geometry == b.geometry && is_same_constant &&
         std::ranges::equal(a.items, b.items, is_same_result);
}

}  // namespace

std::string difference_between(const Plan& cached, const Plan& fresh, const Signature& call) {
  using namespace command;
  const auto unless = [](bool is_same, const char* what) { return std::string(is_same ? "" : what); };
  int64_t iteration = 0;  // only a cached plan can have a loop
  const Match compare{
      [&](const command::Launch& a, const command::Launch& b) {
        const std::string kernel = name_of(b.launch.kernel);
        if (a.launch.kernel != b.launch.kernel) return "launches another kernel than " + kernel;
        if (a.launch.grid != b.launch.grid) return "gives another grid to " + kernel;
        const bool is_same = arguments_of(a, cached.list, call, iteration) == arguments_of(b, fresh.list, call, 0);
        return is_same ? std::string() : "gives other arguments to " + kernel;
      },
      [&](const Upload& a, const Upload& b) {
        return unless(std::tie(a.slot, a.offset, a.bytes) == std::tie(b.slot, b.offset, b.bytes) &&
                          is_same_source(a.source, b.source),
                      "uploads other bytes");
      },
      [&](const Download& a, const Download& b) {
        return unless(std::tie(a.slot, a.offset, a.bytes, a.target) == std::tie(b.slot, b.offset, b.bytes, b.target),
                      "downloads other bytes");
      },
      [&](const Allocate& a, const Allocate& b) { return unless(a.bytes == b.bytes, "allocates another size"); },
      [&](const command::Draw& a, const command::Draw& b) {
        return unless(a.generator == b.generator, "draws from another generator");
      },
      [&](const ReadSizes& a, const ReadSizes& b) {
        return unless(std::tie(a.slot, a.offset, a.count) == std::tie(b.slot, b.offset, b.count), "reads other sizes");
      },
      [&](const Check& a, const Check& b) { return unless(a.reads_flag == b.reads_flag, "checks in another mode"); },
      [](const auto&, const auto&) { return std::string("is of another kind"); },
  };
  const auto kept = effective_commands(cached), made = effective_commands(fresh);
  for (size_t n = 0; n < std::min(kept.size(), made.size()); n++) {
    iteration = kept[n].second;
    const std::string difference = std::visit(compare, *kept[n].first, *made[n].first);
    if (!difference.empty()) return c10::str("its command ", n, " ", difference);
  }
  if (kept.size() != made.size()) return c10::str("it has ", kept.size(), " commands, not ", made.size());
  const bool has_same_results = cached.fresh == fresh.fresh && cached.grown == fresh.grown &&
                                std::ranges::equal(cached.results, fresh.results, is_same_result);
  if (cached.bumped != fresh.bumped) return "it bumps the versions of other operands";
  return unless(has_same_results, "its results have another layout");
}

}  // namespace shim
