// Copies consecutive elements. The two runs are the same or do not overlap.
#include "core/common.cl"

#if NATIVE_CPU
// The last piece overlaps the one before it, so no run ends in a loop over single elements.
#define COPY_PIECE(space, size, at) \
  { typedef uchar Piece __attribute__((vector_size(size), aligned(1), may_alias)); *(space Piece *)(target + (at)) = *(global const Piece *)(source + (at)); }
#define COPY_ENDS(space, size) if (bytes >= size) { COPY_PIECE(space, size, 0) COPY_PIECE(space, size, bytes - size) }
#define DEFINE_COPY_BYTES(space)                                                                          \
  INLINE void copy_bytes_to_##space(space uchar *target, global const uchar *source, long bytes) {        \
    if (bytes > 64) {                                                                                     \
      OUTER_LOOP for (long at = 0; at < bytes - 64; at += 64) COPY_PIECE(space, 64, at)                   \
      COPY_PIECE(space, 64, bytes - 64)                                                                   \
    } else COPY_ENDS(space, 32) else COPY_ENDS(space, 16) else COPY_ENDS(space, 8) else COPY_ENDS(space, 4) \
    else COPY_ENDS(space, 2) else if (bytes > 0) *target = *source;                                       \
  }
DEFINE_COPY_BYTES(global)
DEFINE_COPY_BYTES(private)
#define COPY_RUN(space, to, from, count) \
  copy_bytes_to_##space((space uchar *)(to), (global const uchar *)(from), (count) * (long)sizeof *(to))
#else
#define COPY_RUN(space, to, from, count) for (long copied = 0; copied < (count); copied++) (to)[copied] = (from)[copied]
#endif
