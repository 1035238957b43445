// A device's sticky error record. See Note [The status record] in bounds.py.
#include "core/common.cl"

// How a position in a check's values becomes one in the user's index tensor.
typedef struct {
  long inner;     // consecutive positions that share an index
  long sizes[6];  // of the index, and then zeros
} IndexShape;

// See Note [Where an error comes from].
typedef struct {
  long node, caller;
} Origin;

typedef struct {
  int raised;  // set atomically by any kernel that meets a bad index
  int recorded;  // set by first_error.cl alone, so a kernel may read it while raising the flag
  long precedence;  // of the bad index below: 0 for none, else the lowest is reported
  long site, position, value, low, size;
  IndexShape shape;
  Origin origin;
  long skipped_steps;  // of optimizers, since the error
  long scalar[2];  // lets one download carry both the record and a scalar
} Status;

INLINE void raise_flag(global Status *status) { atomic_or(&status->raised, 1); }

// Whether low <= index < size, in one comparison.
INLINE bool in_range(long index, long low, long size) {
  return (ulong)index - (ulong)low < (ulong)(size - low);
}

INLINE long wrapped(long index, long size) { return index < 0 ? index + size : index; }
