// What Python did for one call of an op, in a form that serves every call with the same key.
#pragma once

#include "recording.h"

namespace shim {

// Where a tensor's elements lie in its storage.
struct Form {
  c10::DimVector sizes, strides;
  int64_t offset;

  explicit Form(const c10::TensorImpl& tensor)
      : sizes(tensor.sizes()), strides(tensor.strides()), offset(tensor.storage_offset()) {}
  bool describes(const c10::TensorImpl& tensor) const {
    return tensor.sizes().equals(sizes) && tensor.strides().equals(strides) && tensor.storage_offset() == offset;
  }
};

// A call's buffers are numbered by slot: first each region's, then each allocation's.
struct Plan {
  // Writes a hole, or a buffer, of a launch.
  struct Patch {
    custom::Hole hole;  // its source is a region, a number or a draw, by position
    int64_t value;      // of an offset, in the recorded call
  };
  struct Step {
    Event event;
    std::vector<std::pair<uint32_t, int>> buffers;  // of a launch: a place, and the slot that goes there
    std::vector<Patch> patches;
    int slot = -1;
    int source = -1;  // an upload's operand, or 0 for a draw from the op's own generator
  };
  struct Freedom {
    uintptr_t offset;  // in the recorded call
    int64_t unit = 1;  // it may move by multiples of this
    bool is_pinned = false;
  };
  struct Fresh {
    Form form;
    caffe2::TypeMeta dtype;
    int slot;  // -1 without memory
    size_t storage_bytes;
  };
  struct Result {
    enum { kConstant, kOperand, kView, kFresh, kList } kind;
    c10::IValue constant;
    int index = 0;
    std::vector<Result> items;
    std::optional<Form> view;  // its offset counts from the operand's
  };

  std::vector<Step> steps;
  std::vector<Freedom> regions;
  std::vector<Range> numbers;
  std::vector<Fresh> fresh;
  std::vector<std::pair<int, Fresh>> grown;  // operands without memory that the op resized
  std::vector<Result> results;
  std::vector<Retained> tables;
  int slots = 0, checks = 0;
  bool uses_status = false;

  bool admits(const Signature&) const;
  // With the queue's lock held. If a check fails, stops there and returns how many flags it has read.
  int run(const Signature&, custom::Queue&, c10::SmallVectorImpl<c10::IValue>& out);
};

// Returns why there can be none, or else fills in `plan`. `before` is of the operands as they came.
const char* make_plan(Plan& plan, const Recording&, c10::ArrayRef<Form> before, c10::ArrayRef<c10::IValue> results);

}  // namespace shim
