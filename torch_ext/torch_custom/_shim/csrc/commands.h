// Note [Command lists]
//
// Plans and graphs both keep device work to run it again, as one kind of list with one interpreter.
//
//   Python's launches  ->  events (recording.h)  ->  planning.cpp or graph.cpp  ->  CommandList
//
// What may differ between runs is never stored. A command names it by position in the run's `Bindings`, and
// `Interpreter::patch` alone turns those into kernel arguments. A plan's bindings are its operands, their offsets and
// some numbers. A graph runs on the same memory each time, so only the state of its generators differs.
//
// A list owns whatever else it refers to: tables, captured memory, uploaded bytes and generators. Only kernels
// are borrowed, from the device, which never frees one.
#pragma once

#include <c10/util/FunctionRef.h>

#include "recording.h"

namespace shim {

struct Bindings {
  c10::ArrayRef<Region> regions{};
  c10::ArrayRef<Number> numbers{};
  c10::ArrayRef<Operand> host_operands{};
  c10::GeneratorImpl* generator = nullptr;
  c10::ArrayRef<Operand> operands{};
};

// A run's buffers are numbered by slot: first each region's, then each allocation's.
constexpr int kNoSlot = -1;

namespace command {

struct Launch {
  struct Patch {
    custom::ArgumentPatch argument;  // its source is the position of a region, a number or a draw, or a fixed node
    int64_t addend;     // of an offset: its distance from the region's start
  };
  struct LoopOffset {
    uint32_t at;
    int64_t first = 0, step = 0;
  };
  custom::Launch launch;
  std::vector<std::pair<uint32_t, int>> slots{};  // a place among the arguments, and the slot that goes there
  std::vector<Patch> patches{};
  std::vector<LoopOffset> loop_offsets{};
};

struct Upload {
  struct Stored {
    c10::Storage storage;  // read anew in each run
    size_t offset;
  };
  using Source = std::variant<std::vector<char>, Stored, size_t>;  // the last is a position in `Bindings::host_operands`
  int slot;
  custom::cl_mem buffer;  // without a slot
  size_t offset, bytes;   // in a region, the offset counts from its start
  Source source;
};

struct Download {
  int slot;
  size_t offset, bytes;  // as in an upload
  size_t target;         // a position in `Bindings::host_operands`
};

struct Allocate {
  int slot;
  size_t bytes;
};

struct Free {
  int slot;
};

struct Draw {
  c10::intrusive_ptr<c10::GeneratorImpl> generator;  // null for the one in the bindings
};

// Downloads int64s that decide sizes. See Note [Plans for changing sizes].
struct ReadSizes {
  int slot;
  size_t offset, count;
};

// Runs the next `launches` commands `count` times.
struct Loop {
  size_t count = 0, launches = 0;
};

// Follows the kernels of a bounds check. The next `error_commands` commands record its first bad index.
struct Check {
  bool reads_flag;  // then they run only if it is raised, and nothing runs after them
  size_t error_commands = 0;
};

}  // namespace command

using Command = std::variant<command::Launch, command::Upload, command::Download, command::Allocate, command::Free,
                             command::Draw, command::ReadSizes, command::Loop, command::Check>;

class CommandList {
 public:
  // Adds the patches for generator states. Null if the launch uses a draw that is not in this list.
  command::Launch* add_launch(const RecordedLaunch&);
  void add_draw(int64_t serial, c10::GeneratorImpl* generator);
  void add_check(bool reads_flag);
  void end_error_commands();
  bool has_unread_check() const;
  void read_last_check();
  bool uses_every_draw() const;
  // Without the tables, which lists may share.
  size_t bytes() const;

  std::vector<Command> commands;
  std::unordered_map<custom::cl_mem, Table> tables;
  std::unordered_map<custom::cl_mem, BlockHold> blocks;
  int slots = 0, checks = 0;

 private:
  std::vector<std::pair<int64_t, bool>> draws_;  // a serial number, and whether a launch takes it
  size_t last_check_ = 0;
};

// One run of a list. The queue's lock must be held throughout.
class Interpreter final : custom::PackingAllocator {
 public:
  Interpreter(CommandList&, custom::Queue&, const Bindings&);
  // False if it stopped: at a check that failed, or where `on_sizes` refused those that it has read.
  bool run(c10::function_ref<bool()> on_sizes = nullptr);
  // The memory that the run allocated for a slot, and left.
  c10::DataPtr take(int slot) { return std::move(memory_[slot]); }

  static void patch(command::Launch&, const Bindings&, c10::ArrayRef<custom::cl_mem> buffers,
                    c10::ArrayRef<std::pair<PhiloxState, int64_t>> draws, int64_t iteration, int64_t caller = 0);

  Downloaded downloaded;  // its sizes may be given in advance
  int64_t caller = 0;     // see Note [Where an error comes from]

 private:
  custom::PackedCopy allocate(size_t bytes) override;
  bool check(const command::Check&, size_t next);
  void read_sizes(const command::ReadSizes&);
  void execute(Command&, int64_t iteration = 0);
  void upload(const command::Upload&);
  void download(const command::Download&);
  size_t start_of(int slot) const;

  CommandList& list_;
  custom::Queue& queue_;
  const Bindings bindings_;
  c10::SmallVector<custom::cl_mem, 12> buffers_;
  c10::SmallVector<c10::DataPtr, 12> memory_;
  c10::SmallVector<std::pair<PhiloxState, int64_t>, 2> draws_;
  int flags_read_ = 0;
  size_t sizes_read_ = 0;
};

}  // namespace shim
