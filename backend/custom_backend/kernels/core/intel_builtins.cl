// Intel's CPU runtime links OpenCL's functions after it has vectorised loops, so a call to even
// fma or min leaves a loop scalar. These stand in for the simple ones, with the same results.

#define OVERLOADED INLINE __attribute__((overloadable))

#define EACH_UNARY(DO, Type, suffix) \
  DO(fabs, Type, suffix) DO(sqrt, Type, suffix) DO(floor, Type, suffix) DO(ceil, Type, suffix) \
  DO(trunc, Type, suffix) DO(rint, Type, suffix)

#define KEEP_UNARY(name, Type, suffix) OVERLOADED Type inline_##name(Type a) { return name(a); }
#define KEEP_VECTOR_FORMS(Type)                                                  \
  OVERLOADED Type inline_fma(Type a, Type b, Type c) { return fma(a, b, c); }    \
  OVERLOADED Type inline_copysign(Type a, Type b) { return copysign(a, b); }     \
  EACH_UNARY(KEEP_UNARY, Type, )

#define REPLACE_UNARY(name, Type, suffix) OVERLOADED Type inline_##name(Type a) { return __builtin_##name##suffix(a); }
#define REPLACE_SCALAR_FORMS(Type, suffix)                                                   \
  OVERLOADED Type inline_fma(Type a, Type b, Type c) { return __builtin_fma##suffix(a, b, c); } \
  OVERLOADED Type inline_copysign(Type a, Type b) { return __builtin_copysign##suffix(a, b); } \
  EACH_UNARY(REPLACE_UNARY, Type, suffix)                                                    \
  KEEP_VECTOR_FORMS(Type##2) KEEP_VECTOR_FORMS(Type##4) KEEP_VECTOR_FORMS(Type##8) KEEP_VECTOR_FORMS(Type##16)

REPLACE_SCALAR_FORMS(float, f)
#if USES_FLOAT64
REPLACE_SCALAR_FORMS(double, )
#endif

#define fma inline_fma
#define fabs inline_fabs
#define sqrt inline_sqrt
#define floor inline_floor
#define ceil inline_ceil
#define trunc inline_trunc
#define rint inline_rint
#define copysign inline_copysign
#define isinf(a) (fabs(a) == INFINITY)
#define min(a, b) ({ const __auto_type first_ = (a); const __auto_type second_ = (b); second_ < first_ ? second_ : first_; })
#define max(a, b) ({ const __auto_type first_ = (a); const __auto_type second_ = (b); first_ < second_ ? second_ : first_; })

#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define CASTS_HALF 1
#endif
