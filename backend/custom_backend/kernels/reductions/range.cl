// When a float32 sum is made again in float64: the rule of reduce.cl and of generated kernels.

// If underflow matters to a term, it adds this where its base is not zero. A sum of zero is then
// exact, and one that is merely tiny may have lost terms.
#define UNDERFLOW_MARKER FLT_MIN
#define IS_OUT_OF_RANGE(total, checks_underflow) \
  (!(fabs(total) <= FLT_MAX) | ((checks_underflow) & ((total) > 0) & ((total) < 0x1p-80f)))
