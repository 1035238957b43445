// How a scatter combines the old element `a` and the new value `b`. COMBINE is an expression.
#include "core/arithmetic.cl"
#include "core/walk.cl"

typedef STORAGE(T) Element;
typedef STORAGE(VALUES) Given;

INLINE Value combine(Value a, Value b, Value scale) { return COMBINE; }

INLINE void combine_into(global Element *target, Given source, Value scale) {
  *target = ENCODE(T, combine(DECODE(T, *target), DECODE(VALUES, source), scale));
}

// A run of the walk's first two operands, the table and the values, that has one slot.
INLINE void combine_row(const Walk *walk, global Element *target, global const Given *source,
                        long length, Value scale) {
  VECTOR_LOOP for (long i = 0; i < length; i++) {
    combine_into(target + i * STEP(*walk, 0), source[i * STEP(*walk, 1)], scale);
  }
}
