// Dot instructions. Each lane adds to its accumulator the products of the two bfloat16s, or four bytes,
// that its words hold. dots.py picks PAIR_ISA and QUAD_ISA among those that pass their probe.
#include "core/common.cl"

#define PORTABLE 1
#define KHR 2
#define AVX2 3
#define AVX512BW 4
#define AVX_VNNI 5
#define AVX512_VNNI 6
#define AVX512_BF16 7

#if LANES == 1
#define LANES_OF(name) name
#else
#define LANES_OF(name) PASTE(name, LANES)
#endif
typedef LANES_OF(uint) Words;
typedef LANES_OF(int) IntAcc;
typedef LANES_OF(float) FloatAcc;
#define AS_WORDS LANES_OF(as_uint)
#define AS_INT_ACC LANES_OF(as_int)
#define AS_FLOAT_ACC LANES_OF(as_float)
#define TO_FLOAT_ACC LANES_OF(convert_float)
#define EACH_BYTE(byte) ((Words)(0x01010101u * (byte)))

// From any address.
INLINE Words load_words(global const void *from) {
#if NATIVE_CPU
  typedef Words __attribute__((aligned(1))) LooseWords;
  return *(global const LooseWords *)from;
#else
  union { Words all; uint each[LANES]; } words;
  UNROLL for (int i = 0; i < LANES; i++) words.each[i] = as_uint(vload4(i, (global const uchar *)from));
  return words.all;
#endif
}

// Clang reaches LLVM's intrinsics through assembler labels. Their operand types vary with its version.
#define REGISTER_OF(Element, Name) \
  typedef Element Name __attribute__((ext_vector_type(4 * LANES / sizeof(Element))))

#if PAIR_ISA == AVX512_BF16
#if __clang_major__ >= 16
REGISTER_OF(__bf16, Pairs);
#else
typedef IntAcc Pairs;
#endif
FloatAcc dpbf16ps(FloatAcc, Pairs, Pairs) __asm("llvm.x86.avx512bf16.dpbf16ps.512");

// It takes subnormal numbers for zeros.
INLINE FloatAcc dot_pairs(FloatAcc acc, Words a, Words b) {
  return dpbf16ps(acc, __builtin_astype(a, Pairs), __builtin_astype(b, Pairs));
}
#elif PAIR_ISA
INLINE FloatAcc dot_pairs(FloatAcc acc, Words a, Words b) {
  acc = fma(AS_FLOAT_ACC(a & 0xffff0000), AS_FLOAT_ACC(b & 0xffff0000), acc);
  return fma(AS_FLOAT_ACC(a << 16), AS_FLOAT_ACC(b << 16), acc);
}
#endif

// dot_quads(acc, unsigned bytes, signed bytes) wraps around. dot_small_quads is for unsigned bytes
// below 128. look_up_bytes(table, indices) takes indices below 16.
#if QUAD_ISA >= AVX2
REGISTER_OF(char, Bytes);
REGISTER_OF(short, Shorts);
REGISTER_OF(ushort, UnsignedShorts);
#define AS_BYTES(words) __builtin_astype(words, Bytes)
#if LANES == 16
#define X86(name) __asm("llvm.x86.avx512." name ".512")
#define PMADDWD X86("pmaddw.d")
#define PMADDUBSW X86("pmaddubs.w")
#define IN_EACH_QUARTER(table) (Words)(table, table, table, table)
#else
#define X86(name) __asm("llvm.x86.avx2." name)
#define PMADDWD X86("pmadd.wd")
#define PMADDUBSW X86("pmadd.ub.sw")
#define IN_EACH_QUARTER(table) (Words)(table, table)
#endif
Bytes pshufb(Bytes, Bytes) X86("pshuf.b");
Words pmaddwd(Shorts, Shorts) PMADDWD;

// The even or the odd signed bytes of each word, as two shorts.
INLINE Words widened_bytes(Words bytes, int odd) {
  const Shorts pairs = __builtin_astype(bytes, Shorts);
  return __builtin_astype(odd ? pairs >> 8 : pairs << 8 >> 8, Words);
}

INLINE IntAcc dot_shorts(IntAcc acc, Words a, Words b) {
  return AS_INT_ACC(AS_WORDS(acc) + pmaddwd(__builtin_astype(a, Shorts), __builtin_astype(b, Shorts)));
}

INLINE Words look_up_bytes(uint4 table, Words indices) {
  return __builtin_astype(pshufb(AS_BYTES(IN_EACH_QUARTER(table)), AS_BYTES(indices)), Words);
}
#elif QUAD_ISA
#define LOW_SHORTS(words) (AS_INT_ACC((words) << 16) >> 16)

INLINE Words widened_bytes(Words bytes, int odd) {
  const Words low = bytes >> 8 * odd & 0x00ff00ff;
  return low | (low & 0x00800080) * 0x1fe;
}

INLINE IntAcc dot_shorts(IntAcc acc, Words a, Words b) {
  return AS_INT_ACC(AS_WORDS(acc) + AS_WORDS(LOW_SHORTS(a) * LOW_SHORTS(b)) + AS_WORDS((AS_INT_ACC(a) >> 16) * (AS_INT_ACC(b) >> 16)));
}

INLINE Words look_up_bytes(uint4 table, Words indices) {
  Words found = 0;
  UNROLL for (uint shift = 0; shift < 32; shift += 8) {
    const Words index = indices >> shift, is_odd = -(index >> 2 & 1), is_high = -(index >> 3 & 1);
    const Words low = (table.x & ~is_odd) | (table.y & is_odd), high = (table.z & ~is_odd) | (table.w & is_odd);
    found |= (((low & ~is_high) | (high & is_high)) >> (index & 3) * 8 & 255) << shift;
  }
  return found;
}
#endif

#if QUAD_ISA == AVX512_VNNI || QUAD_ISA == AVX_VNNI
#if __clang_major__ >= 22
typedef Bytes Quads;
#else
typedef IntAcc Quads;
#endif
#if LANES == 16
IntAcc vpdpbusd(IntAcc, Quads, Quads) __asm("llvm.x86.avx512.vpdpbusd.512");
#else
IntAcc vpdpbusd(IntAcc, Quads, Quads) __asm("llvm.x86.avx512.vpdpbusd.256");
#endif

INLINE IntAcc dot_quads(IntAcc acc, Words a, Words b) {
  return vpdpbusd(acc, __builtin_astype(a, Quads), __builtin_astype(b, Quads));
}
#define dot_small_quads dot_quads

#elif QUAD_ISA == AVX2 || QUAD_ISA == AVX512BW
Shorts pmaddubsw(Bytes, Bytes) PMADDUBSW;

// As dot_small_quads, but each half of a word has an accumulator of 16 bits, which wraps around.
INLINE IntAcc dot_byte_pairs(IntAcc acc, Words a, Words b) {
  return __builtin_astype(__builtin_astype(acc, UnsignedShorts) + __builtin_astype(pmaddubsw(AS_BYTES(a), AS_BYTES(b)), UnsignedShorts), IntAcc);
}

// pmaddubsw saturates, so whole bytes are widened first.
INLINE IntAcc dot_quads(IntAcc acc, Words a, Words b) {
  acc = dot_shorts(acc, a & 0x00ff00ff, widened_bytes(b, 0));
  return dot_shorts(acc, __builtin_astype(__builtin_astype(a, UnsignedShorts) >> 8, Words), widened_bytes(b, 1));
}

INLINE IntAcc dot_small_quads(IntAcc acc, Words a, Words b) {
  return AS_INT_ACC(AS_WORDS(acc) + pmaddwd(pmaddubsw(AS_BYTES(a), AS_BYTES(b)), (Shorts)1));
}

#elif QUAD_ISA == KHR
#ifndef __opencl_c_integer_dot_product_input_4x8bit  // compilers declare it only for later dialects
int __attribute__((overloadable, const)) dot(uchar4, char4);
#endif
INLINE int dot_quads(int acc, uint a, uint b) { return (uint)acc + (uint)dot(as_uchar4(a), as_char4(b)); }
#define dot_small_quads dot_quads

#elif QUAD_ISA
INLINE IntAcc dot_quads(IntAcc acc, Words a, Words b) {
  Words sum = AS_WORDS(acc);
  UNROLL for (uint shift = 0; shift < 32; shift += 8) {
    sum += (a >> shift & 255) * AS_WORDS(AS_INT_ACC(b << (24 - shift)) >> 24);
  }
  return AS_INT_ACC(sum);
}
#define dot_small_quads dot_quads
#endif

#ifdef IS_DOT_PROBE
// Rows of `memory`: two operands, and then a result for each function. It is run as a whole program.
kernel void probe(global Words *memory) {
  const Words a = memory[0], b = memory[1];
#if PAIR_ISA
  memory[2] = AS_WORDS(dot_pairs(AS_FLOAT_ACC(memory[2]), a, b));
#else
  memory[2] = AS_WORDS(dot_quads(AS_INT_ACC(memory[2]), a, b));
  memory[3] = AS_WORDS(dot_small_quads(AS_INT_ACC(memory[3]), a & EACH_BYTE(127), b));
  memory[4] = look_up_bytes((uint4)(0x33221100, 0x77665544, 0xbbaa9988, 0xffeeddcc), a & EACH_BYTE(15));
#endif
}
#endif
