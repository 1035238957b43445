// Note [Plans for changing sizes]
//
// A plan's key holds its operands' sizes, so a loader that rarely repeats one would always miss. Once an op has missed at
// several sizes, it gets a dynamic plan, whose key says of each size and stride only whether it is 0, 1 or more.
//
// After the call has run as usual, its Python runs once more as a trace, in which nothing reaches the device. The sizes
// that have changed so far arrive as `Size` objects (sizes.py), by way of _dispatch/tracing.py. They record their
// arithmetic in a SizeProgram, each comparison as a guard, and any other use as a guard on the value itself. So op code
// that knows nothing of this gets a narrower plan or none. A trace that raises is dropped, and so is one whose plan
// differs from what the real call did.
//
// A later call evaluates the program. If every guard holds, the registers are written into the plan: into kernel
// arguments, grids, allocations, uploads and the results' geometry. Otherwise another variant is tried, or traced.
//
// A loop over a size, as over a recurrent layer's steps, is traced once if it is written with loops.py. The plan then has
// a Loop command, in whose launches some offsets move by a fixed step.
//
// A size that an op reads from the device, as `nonzero` does, is a register too. The run pauses the program until it
// has that number. If a guard then fails, the call starts again with what it has read, so it downloads nothing twice.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <vector>

namespace shim {

using Registers = c10::SmallVector<int64_t, 256>;

// The first registers are the call's sizes and strides, and each instruction adds one.
struct SizeProgram {
  struct Instruction {
    int64_t op;    // a character, as `evaluate` lists them
    int64_t a, b;  // registers, except in a constant or a read
  };
  std::vector<Instruction> instructions;

  // False if a guard fails. It stops early at a size that is not among those `read` so far.
  bool evaluate(c10::ArrayRef<int64_t> sizes, c10::ArrayRef<int64_t> read, Registers&) const;
};

}  // namespace shim
