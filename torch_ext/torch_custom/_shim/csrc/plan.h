// Note [Plans and their keys]
//
// Python checks an op's arguments, allocates its results and launches its kernels, which takes many times as long as a
// small kernel does. A plan is a recording of that work, which C++ runs for later calls with the same key.
//
//   call -> Signature -> PlanCache -- hit --> Plan::run
//                            '------- miss -> Python, under a Recording -> make_plan -> PlanCache
//
// The key (signature.cpp) holds everything that Python may branch on: dtypes, sizes, strides, argument values, how the
// operands overlap, and the settings of Note [Ambient state]. It leaves out what the plan takes as parameters:
//
//   - Buffers. Operands that overlap form a region, and each region or allocation has a slot in the command list.
//   - Each region's offset in its buffer.
//   - The numbers that the op was registered with as `parameters`, such as a learning rate.
//   - The state of the random generator.
//
// Python gets offsets and numbers as the objects of variables.py. Packing one into a kernel argument records an
// ArgumentPatch, which each run fills in. Comparing a number adds a guard on its range, and any other use specializes
// the plan on the value. So op code that knows nothing of this costs a cache miss at worst, never a wrong result.
// One key can have several plans, and `Plan::admits` checks the guards of each. Sizes can be parameters too: see
// Note [Plans for changing sizes].
//
// planning.cpp makes a plan only if it can account for every buffer, draw and result of the recording. An op that
// downloads anything but the status record, a size or its own result gets none, since it may have branched on the data.
// If a bounds check fails during a run, the op runs again in Python, which raises the exception.
#pragma once

#include "commands.h"
#include "size_program.h"

namespace shim {

// Where a tensor's elements lie in its storage.
struct Geometry {
  c10::DimVector sizes, strides;
  int64_t offset;

  explicit Geometry(const c10::TensorImpl& tensor)
      : sizes(tensor.sizes()), strides(sizes.size(), 0), offset(tensor.storage_offset()) {
    if (!tensor.is_sparse_compressed()) strides = c10::DimVector(tensor.strides());
  }
  bool describes(const c10::TensorImpl& tensor) const {
    return tensor.sizes().equals(sizes) && tensor.strides().equals(strides) && tensor.storage_offset() == offset;
  }
  bool operator==(const Geometry&) const = default;
};

// A command list, with the guards on its bindings and the results to build from its slots.
struct Plan {
  struct OffsetConstraint {
    uintptr_t offset;  // of the region, in the recorded call
    int64_t unit = 1;  // a later call's may differ by multiples of this
    bool is_specialized = false;
  };
  struct Fresh {
    Geometry geometry;
    caffe2::TypeMeta dtype;
    int slot;  // kNoSlot for an empty storage
    size_t storage_bytes;
    bool operator==(const Fresh&) const = default;
  };
  struct Result {
    enum { kConstant, kOperand, kHostOperand, kView, kFresh, kList, kSparse } kind = kConstant;
    c10::IValue constant{};  // also an empty list of a list's type, or a sparse tensor's `form_of`
    int index = 0;
    std::vector<Result> items{};         // of a list, or a sparse tensor's indices and values
    std::optional<Geometry> geometry{};  // of a sparse tensor, or of a view, whose offset counts from the operand's
  };

  // A place in this plan that takes a register.
  struct SizePatch {
    void* place;
    int64_t source;
    char code;  // of its type, as in Python's `struct`
  };

  CommandList list;
  SizeProgram sizes;  // empty unless the plan is dynamic
  std::vector<SizePatch> size_patches;
  std::vector<OffsetConstraint> regions;
  std::vector<Range> numbers;
  std::vector<Fresh> fresh;
  std::vector<std::pair<int, Fresh>> grown;  // operands without memory that the op resized
  std::vector<int> bumped;                   // operands whose version counters the op's Python moved
  std::vector<Result> results;
  std::vector<int64_t> sizes_read;  // in the recorded call
  bool uses_status = false, downloads = false, is_running = false;

  // With the queue's lock held. A dynamic plan that admits a call has taken on its sizes.
  bool admits(const Signature&, c10::ArrayRef<int64_t> sizes_read);
  // Right after `admits`. False if a check failed, or a guard on a size that it read.
  bool run(const Signature&, custom::Queue&, Downloaded&, c10::SmallVectorImpl<c10::IValue>& out);
  size_t allocated_bytes() const;
  // Without its tables.
  size_t bytes() const;

 private:
  bool take_sizes(const Signature&, c10::ArrayRef<int64_t> sizes_read);
};

// For each result of a trace that has them, the registers of its sizes and then of its strides.
using GeometryRegisters = std::unordered_map<const c10::TensorImpl*, std::vector<int64_t>>;

inline Bindings bindings_of(const Signature& call) {
  return {call.regions, call.numbers, call.host_operands, call.generator, call.operands};
}

// Fills in `plan`, or returns why there can be none. `before` describes the operands as they were before the call.
const char* make_plan(Plan& plan, const Recording&, c10::ArrayRef<Geometry> before, c10::ArrayRef<c10::IValue> results,
                      const GeometryRegisters* = nullptr);

// How the two plans would serve this call differently, or an empty string. With the queue's lock held.
std::string difference_between(const Plan& cached, const Plan& fresh, const Signature&);

}  // namespace shim
