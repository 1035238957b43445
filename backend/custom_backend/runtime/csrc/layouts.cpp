// Describes the structs and enums that Python shares with this library, so that each is declared only in C++.
#include <cstddef>
#include <string>
#include <type_traits>

#include "queue.h"

namespace custom {
namespace {

// The type's code in Python's `struct` module.
template <typename Type>
constexpr char code_of_type() {
  if constexpr (requires { typename Type::value_type; }) {
    return code_of_type<typename Type::value_type>();  // an atomic
  } else if constexpr (std::is_same_v<Type, bool>) {
    return '?';
  } else {
    static_assert(sizeof(Type) == 4 || sizeof(Type) == 8);
    return sizeof(Type) == 4 ? "Ii"[std::is_signed_v<Type>] : "Qq"[std::is_signed_v<Type>];
  }
}

template <typename Type>
std::string field_line(const char* owner, size_t owner_size, const char* name, size_t offset) {
  using Element = std::remove_extent_t<Type>;
  using std::to_string;
  return std::string("field ") + owner + " " + to_string(owner_size) + " " + name + " " + to_string(offset) + " " +
         code_of_type<Element>() + " " + to_string(sizeof(Type) / sizeof(Element)) + "\n";
}

#define FIELD(Owner, name) text += field_line<decltype(Owner::name)>(#Owner, sizeof(Owner), #name, offsetof(Owner, name))
#define VALUE(Enum, name) text += "value " #Enum " " #name " " + std::to_string(static_cast<int>(Enum::name)) + "\n"

std::string describe_layouts() {
  using State = Queue::State;
  using PatchKind = ArgumentPatch::Kind;
  std::string text;
  FIELD(Shared, launches), FIELD(Shared, builds), FIELD(Shared, uploads), FIELD(Shared, upload_bytes);
  FIELD(Shared, downloads), FIELD(Shared, download_bytes), FIELD(Shared, hits);
  FIELD(Shared, is_deferred), FIELD(Shared, is_tracked);

  FIELD(State, status), FIELD(State, status_bytes), FIELD(State, flag_offset), FIELD(State, queued_launches);
  FIELD(State, schedule), FIELD(State, buffers_made), FIELD(State, deferring), FIELD(State, may_hold_stale_error);
  FIELD(State, has_deferred_checks), FIELD(State, is_forked), FIELD(State, has_one_core), FIELD(State, is_shared);
  FIELD(State, max_host_threads), FIELD(State, host_threads_kept_until), FIELD(State, has_svm_buffers);

  FIELD(Grid, rank), FIELD(Grid, items), FIELD(Grid, group), FIELD(Grid, is_divisible);
  FIELD(ArgumentPatch, at), FIELD(ArgumentPatch, kind), FIELD(ArgumentPatch, source), FIELD(ArgumentPatch, unit);

#define FUNCTION_FIELD(name, ...) FIELD(OpenCL, name);
  FOR_EACH_OPENCL_FUNCTION(FUNCTION_FIELD)

  VALUE(PatchKind, kOffset), VALUE(PatchKind, kFloat), VALUE(PatchKind, kDouble), VALUE(PatchKind, kLong);
  VALUE(PatchKind, kPhiloxState), VALUE(PatchKind, kSize), VALUE(PatchKind, kGridSize), VALUE(PatchKind, kLoopOffset);
  VALUE(PatchKind, kOrigin);
  VALUE(Note, kUncacheable), VALUE(Note, kSpecialize), VALUE(Note, kCheck), VALUE(Note, kErrorRecorded);
  VALUE(Note, kSizeRegister), VALUE(Note, kLoopStart), VALUE(Note, kLoopEnd), VALUE(Note, kWrite);
  VALUE(Flag, kClear), VALUE(Flag, kRaised), VALUE(Flag, kUnread), VALUE(Flag, kCaptured);
  return text;
}

}  // namespace

// Lines of "field STRUCT SIZE NAME OFFSET CODE COUNT" and "value ENUM NAME NUMBER", which layouts.py reads.
extern "C" const char* custom_layouts() {
  static const std::string text = describe_layouts();
  return text.c_str();
}

}  // namespace custom
