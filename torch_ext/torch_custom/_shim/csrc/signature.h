// A call, split into the key of its plan and the plan's parameters. See Note [Plans and their keys].
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "shim.h"

namespace shim {

// The parts of a key. A miss is put down to the first that differs from the op's previous call.
enum Field { kShape, kDtype, kStrides, kValue, kOverlap, kMode, kFields };

// What an op was registered with. A bit stands for the argument at that position.
struct Traits {
  uint64_t parameters, sizes, transfers, written;
  bool is_composite;
};

// Memory of one block that operands cover without a gap. It may move as a whole.
struct Region {
  uintptr_t start, end;
  custom::cl_mem buffer;
};

struct Operand {
  c10::TensorImpl* tensor;
  uintptr_t start, end;  // 0 for an empty tensor
  bool is_written = false;
  uint32_t version = 0;  // before the call
};

struct Number {
  int position;
  double value;  // integers are parameters only while this holds them exactly
};

class Signature {
 public:
  Signature(const void* op, const Traits&, c10::ArrayRef<c10::IValue> arguments);
  Signature with_arguments(c10::ArrayRef<c10::IValue>) const;
  int region_at(uintptr_t address) const;
  uint64_t hash() const;
  uint64_t hash_without_sizes() const { return key_digest_ ^ key_digest_ >> 32; }

  const char* refusal = nullptr;  // why the call can have no plan
  c10::DeviceIndex device = -1;
  bool is_deferred = false;
  uint64_t settings = 0;
  c10::SmallVector<int64_t, 96> key;    // it says of each size and stride only whether it is 0, 1 or more
  c10::SmallVector<int64_t, 32> sizes;  // those of each of `tensors` and its strides, and then the size arguments
  c10::SmallVector<c10::TensorImpl*, 8> tensors;
  std::array<uint64_t, kFields> digests{};

  c10::SmallVector<Operand, 8> operands;  // on the device, in the order of the arguments
  c10::SmallVector<Operand, 2> host_operands;  // that the op only uploads, or downloads to
  c10::SmallVector<Region, 8> regions;
  c10::SmallVector<Number, 4> numbers;
  c10::GeneratorImpl* generator = nullptr;

  static inline unsigned fields_left_out = 0;  // lets a test prove that it would notice

 private:
  void add(Field, int64_t word);
  void add_size(Field, int64_t size);
  void add_value(const c10::IValue&, int position);
  void add_tensor(const at::Tensor&, int position);
  void add_sparse_tensor(const at::Tensor&, int position);
  void add_host_tensor(const at::Tensor&, int position);
  bool add_number(double value, int position);
  void add_regions();
  void add_modes();

  const Traits& traits_;
  uint64_t key_digest_;
  c10::SmallVector<int64_t, 8> size_arguments_;
};

// settings.cpp. The ambient state that every key holds, in one word.
uint64_t current_settings();
// Those of torch.func, or forward-mode AD.
bool are_transforms_active();
bool is_in_backward_pass();
// op_stack.cpp. A hash of the names of the ops that this thread is inside.
uint64_t op_stack_digest();

// Dense and strided, with none of the wrappers of tracing, functorch or subclasses.
bool is_plain(const c10::TensorImpl&);
// As plain, but in COO or a compressed layout, and on the device.
bool is_plain_sparse(const c10::TensorImpl&);
// Of such a tensor: its indices, one or two, and then its values.
c10::SmallVector<at::Tensor, 3> parts_of(const c10::TensorImpl&);
// Twice its layout, plus 1 if it is coalesced.
int64_t form_of(const c10::TensorImpl&);
// 0 for an inference tensor, which has none.
uint32_t version_of(const c10::TensorImpl&);
inline at::Tensor tensor_of(c10::TensorImpl* tensor) {
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensor));
}
// The addresses that a tensor's elements span.
Operand operand_of(c10::TensorImpl&);

}  // namespace shim
