// How a scatter joins the old element `a` and the new value `b`. COMBINE is an expression.
#include "arithmetic.cl"

typedef STORAGE(T) Element;

INLINE Value combine(Value a, Value b, Value scale) { return COMBINE; }

INLINE void combine_into(global Element *target, Element source, Value scale) {
  *target = ENCODE(T, combine(DECODE(T, *target), DECODE(T, source), scale));
}
