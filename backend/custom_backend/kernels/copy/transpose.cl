// A copy whose operands are contiguous along different dimensions. It goes tile by tile, so that
// both sides use whole cache lines. The walk covers the other dimensions: out, then in.
#include "core/types.cl"
#include "core/walk.cl"

#define SIDE (NATIVE_CPU ? 64 : 16)

#if NATIVE_CPU && T_BYTES <= 8
#define IN_REGISTERS 1
#if T_BYTES == 8
#define WIDTH 8
#else
#define WIDTH 16
#endif

// Parting the even lanes from the odd ones, once for each bit of a lane's number, transposes a square.
INLINE void transpose_square(global STORAGE(T) *to, global const STORAGE(T) *from, long out_step, long in_step) {
  typedef STORAGE(T) Row __attribute__((ext_vector_type(WIDTH)));
  Row rows[WIDTH], parted[WIDTH];
  UNROLL for (int r = 0; r < WIDTH; r++) rows[r] = PASTE(vload, WIDTH)(0, from + r * in_step);
  UNROLL for (int bit = 1; bit < WIDTH; bit *= 2) {
    UNROLL for (int r = 0; r < WIDTH / 2; r++) {
      parted[r] = (Row)(rows[2 * r].even, rows[2 * r + 1].even);
      parted[r + WIDTH / 2] = (Row)(rows[2 * r].odd, rows[2 * r + 1].odd);
    }
    UNROLL for (int r = 0; r < WIDTH; r++) rows[r] = parted[r];
  }
  UNROLL for (int r = 0; r < WIDTH; r++) PASTE(vstore, WIDTH)(rows[r], 0, to + r * out_step);
}
#endif

// out[i + j * out_step] = in[i * in_step + j]
KERNEL transpose(Walk walk, global STORAGE(T) *out, global const STORAGE(T) *in, long is, long js, long out_step,
                 long in_step) {
#if CPU_SCHEDULE
  STORAGE(T) tile[SIDE][SIDE + 1];
#else
  local STORAGE(T) tile[SIDE][SIDE + 1];
#endif
  const long down = (is + SIDE - 1) / SIDE, across = (js + SIDE - 1) / SIDE, tasks = walk.count * down * across;
  const long tasks_per_group = (tasks + get_num_groups(0) - 1) / get_num_groups(0);
  for (long task = get_group_id(0) * tasks_per_group; task < min((long)(get_group_id(0) + 1) * tasks_per_group, tasks); task++) {
    const Run matrix = element_at(&walk, task / (down * across));
    const long i = task / across % down * SIDE, j = task % across * SIDE;
    const int rows = min(is - i, (long)SIDE), columns = min(js - j, (long)SIDE);
    global const STORAGE(T) *from = in + matrix.at[1] + i * in_step + j;
    global STORAGE(T) *to = out + matrix.at[0] + j * out_step + i;
#if IN_REGISTERS
    // Both sides are at least a square long, so the last one can overlap the one before.
    for (int c = 0; c < columns; c += WIDTH) for (int r = 0; r < rows; r += WIDTH) {
      const int row = min(r, rows - WIDTH), column = min(c, columns - WIDTH);
      transpose_square(to + column * out_step + row, from + row * in_step + column, out_step, in_step);
    }
#elif CPU_SCHEDULE
    for (int r = 0; r < rows; r++) {
      prefetch_row(from + r * in_step + SIDE, SIDE * sizeof *from);
      VECTOR_LOOP for (int c = 0; c < columns; c++) tile[r][c] = from[r * in_step + c];
    }
    for (int c = 0; c < columns; c++) {
      prefetch_row(to + (c + 4) * out_step, SIDE * sizeof *to);
      VECTOR_LOOP for (int r = 0; r < rows; r++) to[c * out_step + r] = tile[r][c];
    }
#else
    for (int n = get_local_id(0); n < SIDE * SIDE; n += GROUP) {
      if (n / SIDE < rows && n % SIDE < columns) tile[n / SIDE][n % SIDE] = from[n / SIDE * in_step + n % SIDE];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int n = get_local_id(0); n < SIDE * SIDE; n += GROUP) {
      if (n / SIDE < columns && n % SIDE < rows) to[n / SIDE * out_step + n % SIDE] = tile[n % SIDE][n / SIDE];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
  }
}
