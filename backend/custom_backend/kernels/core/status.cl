// A device's sticky error record. See Note [The status record] in bounds.py.
#include "core/common.cl"

typedef struct {
  int raised;  // set atomically by any kernel that meets a bad index
  int recorded;  // set by first_error.cl alone, so a kernel may read it while raising the flag
  long precedence;  // of the bad index below: 0 for none, else the lowest is reported
  long site, position, value, size;
  long scalar[2];  // lets one download carry both the record and a scalar
} Status;

INLINE void raise_flag(global Status *status) { atomic_or(&status->raised, 1); }

// Whether low <= index < size, in one comparison.
INLINE bool in_range(long index, long low, long size) {
  return (ulong)index - (ulong)low < (ulong)(size - low);
}

INLINE long wrapped(long index, long size) { return index < 0 ? index + size : index; }
