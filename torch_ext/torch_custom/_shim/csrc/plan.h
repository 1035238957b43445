// What Python did for one call of an op, in a form that serves every call with the same key.
#pragma once

#include "commands.h"

namespace shim {

// Where a tensor's elements lie in its storage.
struct Geometry {
  c10::DimVector sizes, strides;
  int64_t offset;

  explicit Geometry(const c10::TensorImpl& tensor)
      : sizes(tensor.sizes()), strides(tensor.strides()), offset(tensor.storage_offset()) {}
  bool describes(const c10::TensorImpl& tensor) const {
    return tensor.sizes().equals(sizes) && tensor.strides().equals(strides) && tensor.storage_offset() == offset;
  }
  bool operator==(const Geometry&) const = default;
};

// A command list, with the guards on its bindings and the results to build from its slots.
struct Plan {
  struct OffsetConstraint {
    uintptr_t offset;  // in the recorded call
    int64_t unit = 1;  // it may move by multiples of this
    bool is_specialized = false;
  };
  struct Fresh {
    Geometry geometry;
    caffe2::TypeMeta dtype;
    int slot;  // none without memory
    size_t storage_bytes;
    bool operator==(const Fresh&) const = default;
  };
  struct Result {
    enum { kConstant, kOperand, kView, kFresh, kList } kind = kConstant;
    c10::IValue constant{};
    int index = 0;
    std::vector<Result> items{};
    std::optional<Geometry> view{};  // its offset counts from the operand's
  };

  CommandList list;
  std::vector<OffsetConstraint> regions;
  std::vector<Range> numbers;
  std::vector<Fresh> fresh;
  std::vector<std::pair<int, Fresh>> grown;  // operands without memory that the op resized
  std::vector<Result> results;
  bool uses_status = false;

  bool admits(const Signature&) const;
  // With the queue's lock held. If a check fails, stops there and returns how many flags it has read.
  int run(const Signature&, custom::Queue&, c10::SmallVectorImpl<c10::IValue>& out);
  // Without its tables.
  size_t bytes() const;
};

inline Bindings bindings_of(const Signature& call) { return {call.regions, call.numbers, call.uploads, call.generator}; }

// Returns why there can be none, or else fills in `plan`. `before` is of the operands as they came.
const char* make_plan(Plan& plan, const Recording&, c10::ArrayRef<Geometry> before, c10::ArrayRef<c10::IValue> results);

// How the two would serve this call differently, or nothing. With the queue's lock held.
std::string difference_between(const Plan& cached, const Plan& fresh, const Signature&);

}  // namespace shim
