// What a formula computes on. CPU runtimes have fast vector forms of OpenCL's functions, but use
// them only on explicit vectors, so an ON_VECTORS formula gets those in place of single values.
#include "core/functions.cl"

#define USES_VECTORS (ON_VECTORS && NATIVE_CPU && T_IS_FLOAT)
#if !USES_VECTORS
typedef Value Lanes;
#elif T_BYTES == 8
typedef double16 Lanes;
#else
typedef float16 Lanes;
#endif

#if USES_VECTORS
#define IN_ANY_LANE(condition) any(condition)
#else
#define IN_ANY_LANE(condition) (condition)
#endif

#if T_IS_FLOAT
#define PI ((Value)3.14159265358979323846)
#define LN_2 ((Value)0.69314718055994530942)
#endif
