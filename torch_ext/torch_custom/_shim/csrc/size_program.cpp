#include "size_program.h"

namespace shim {

bool SizeProgram::evaluate(c10::ArrayRef<int64_t> sizes, c10::ArrayRef<int64_t> read, Registers& registers) const {
  registers.assign(sizes.begin(), sizes.end());
  for (const auto [op, first, second] : instructions) {
    if (op == 'r' && static_cast<size_t>(first) >= read.size()) break;
    if (op == 'c' || op == 'r') {
      registers.push_back(op == 'c' ? first : read[first]);
      continue;
    }
    const int64_t a = registers[first], b = registers[second];
    int64_t value = 0;
    bool holds = true;
    switch (op) {
      case '+': holds = !__builtin_add_overflow(a, b, &value); break;
      case '-': holds = !__builtin_sub_overflow(a, b, &value); break;
      case '*': holds = !__builtin_mul_overflow(a, b, &value); break;
      case '/':  // rounding down, as Python does
        holds = b > 0;
        if (holds) value = a / b - (a % b < 0);
        break;
      case 'm': value = std::min(a, b); break;
      case 'M': value = std::max(a, b); break;
      case '=': holds = a == b; break;
      case '!': holds = a != b; break;
      case '<': holds = a < b; break;
      case 'G': holds = a >= b; break;
      default: TORCH_INTERNAL_ASSERT(false, "No size instruction is named ", op);
    }
    if (!holds) return false;
    registers.push_back(value);
  }
  return true;
}

}  // namespace shim
