// What a thread asks of the device while Python plans an op.
#pragma once

#include <variant>

#include "signature.h"

namespace shim {

using custom::fill, custom::Launch, custom::read_at;

// A buffer that is not the allocator's, such as a table of constants or the status record.
using Table = std::shared_ptr<custom::OpaqueBuffer>;
size_t bytes_of(const Table&);

struct RecordedLaunch : Launch {
  explicit RecordedLaunch(const Launch&);
  std::vector<Table> tables;  // kept from the launch on, since Python may drop them before the op ends
};
struct Transfer : custom::Upload {
  std::vector<char> copy{};  // of a small one's bytes
};
struct Allocation {
  custom::cl_mem buffer;
  size_t bytes;
};
struct Release {
  custom::cl_mem buffer;
};
struct Draw {
  int64_t serial;
  c10::GeneratorImpl* generator;
};
struct SpecializedOffset {
  uintptr_t address;
};
struct CheckEnd {};  // the kernels of a bounds check have been launched
struct ErrorRecorded {};   // and those that record its first bad index
struct SizeRead {
  custom::cl_mem buffer;
  size_t offset;
  std::vector<int64_t> values;
};
// In a trace, it holds the bytes of the last allocation or transfer, or the offset of the last size read.
struct SizeRegister {
  int64_t number;
};
// In a trace, the launches between these are repeated.
struct LoopStart {
  int64_t count_register;
};
struct LoopEnd {};
using Event = std::variant<RecordedLaunch, Transfer, custom::Download, Allocation, Release, Draw, SpecializedOffset, CheckEnd,
                           ErrorRecorded, SizeRead, SizeRegister, LoopStart, LoopEnd>;

// What an earlier attempt at a call has downloaded, so that the next need not.
struct Downloaded {
  int flags = 0;  // all were clear but the last
  c10::SmallVector<int64_t, 2> sizes{};
};

template <typename... Cases>
struct Match : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Match(Cases...) -> Match<Cases...>;

// The values that a number may take in a plan. A number that Python gives no range for is specialized.
struct Range {
  int position;
  double low, high;
};

// One for each op that this thread is running in Python. The outer ones see the inner ones' events too.
class Recording {
 public:
  // A `refusal` means that nothing is kept for this op itself.
  Recording(const Signature&, const char* refusal, Downloaded = {});
  Recording(const Recording&) = delete;
  ~Recording();

  // While one exists, nothing reaches the device, and the recordings around it see nothing.
  class DryRun {
   public:
    DryRun();
    DryRun(const DryRun&) = delete;
    ~DryRun();

   private:
    Recording *const innermost_, *const retried_;
    const int live_;
  };

  static bool is_dry_run() { return is_dry_run_; }
  static Recording* innermost() { return innermost_; }
  static bool is_active() { return live_; }
  static void add(Event);
  static void mark_all_uncacheable(const char* reason);
  // The operand on the host that holds this memory, of any op that this thread is inside.
  static c10::TensorImpl* uploaded_from(const void* host);

  c10::ArrayRef<Event> events() const { return c10::ArrayRef<Event>(*events_).slice(first_); }

  const Signature& signature;
  const char* refusal;
  c10::SmallVector<Range, 4> ranges;
  Downloaded downloaded;
  // The recording of a call that starts again, until it has used all that is `downloaded`.
  static inline thread_local Recording* retried = nullptr;

 private:
  static inline thread_local Recording* innermost_ = nullptr;
  static inline thread_local int live_ = 0;
  static inline thread_local bool is_dry_run_ = false;
  Recording* const outer_;
  std::vector<Event> own_events_, *const events_;
  const size_t first_;
};

// See Note [Where an error comes from].
inline thread_local int64_t compiled_node = 0;
struct Origin {
  int64_t node, caller;
};

struct PhiloxState {
  uint64_t seed, offset;
};
// Moves the generator past one op's draw. Returns the state before it, and a serial number for argument patches.
std::pair<PhiloxState, int64_t> draw_from(c10::GeneratorImpl&);

// What a vector takes from the heap, with the allocator's overhead.
template <typename Item>
size_t bytes_of(const std::vector<Item>& items) {
  return items.capacity() ? items.capacity() * sizeof(Item) + 16 : 0;
}

// Downloads that C++ makes are counted like Python's.
void download(custom::Queue&, void* host, custom::cl_mem, size_t offset, size_t bytes, const char* purpose);
bool is_flag_raised(custom::Queue&);

// graph.cpp. While this thread `is_capturing`, this takes its work in place of the device.
void capture(custom::Queue&, Event);
// See Note [Checks in a graph].
bool needs_guard(custom::Queue&, custom::cl_mem written);

}  // namespace shim
