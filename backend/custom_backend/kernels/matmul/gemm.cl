// One tile of a GEMM, C = A B. tiles.py gives the macros.
//
// Note [GEMM hooks]
//
// This core knows how to multiply a tile on either schedule, and nothing of where its operands are. Dense,
// grouped and quantized matmuls and convolution all include it, and differ only in hooks. Before the
// include, define a struct `Problem` with a member `epilogue` (see Note [Epilogues]), and these:
//
//   Value load_a(const Problem *, long m, long k)     A_ALONG_K: neighbours in memory differ in k
//   Value load_b(const Problem *, long k, long n)     B_ALONG_K: likewise
//   address_of_c(problem, m, n)                       C_STEP(problem): from one column to the next, by default 1
//
// A loader may gather (convolution's does im2col) or dequantize. The hooks are called only within range.
// In the kernel, declare GEMM_WORKSPACE(workspace), and have every work-item of a group call multiply_tile.
// gemm.py launches it. Under PACKS_B, the member `packed` may hold B's panels: see packed_weights.cl.
//
// The cpu schedule packs panels and stores rows by calling the hooks in vectorised loops. These optional
// hooks make that faster:
//
//   CUSTOM_PACK_A, CUSTOM_PACK_B, CUSTOM_STORE_ROWS   the includer supplies that function, after the include
//   PREFETCH_A(problem, m, k), PREFETCH_B(problem, k, n)        may be given an element out of range
//   PREFETCHES_C                                                so may address_of_c, and rows are contiguous
//   ADDRESS_OF_B(problem, k, n)                                 likewise; for an operand with contiguous lines
//   VECTOR_OF_B(problem, k, n)                                  then loads along a line
//
// With dot instructions, PACK elements of k make one word. Values are loaded one by one and then paired,
// unless LOADS_WORDS is defined: then load_a_word and load_b_word, which also take a count of elements, do it.
#include "matmul/micro_kernel.cl"
#include "matmul/tile_grid.cl"

#ifdef LOADS_WORDS
#define STEP PACK  // elements of k in each Value that is loaded
#else
#define STEP 1
#define load_a_word(problem, m, k, count) load_a(problem, m, k)
#define load_b_word(problem, k, n, count) load_b(problem, k, n)
#endif
// A signed byte of A is loaded with 128 added, so an accumulator is too large by 128 times the sum of
// its column of B.
#define HAS_COMPENSATION (PACK == 4 && A_IS_INT)
#define ADD_COMPENSATION(b, compensation) dot_quads(compensation, EACH_BYTE(128), AS_WORDS(b))

#if CPU_SCHEDULE
#ifndef PREFETCH_A
#define PREFETCH_A(problem, m, k)
#define PREFETCH_B(problem, k, n)
#endif
#ifndef C_STEP
#define C_STEP(problem) 1
#endif
#define A_BLOCK (A_ALONG_K ? MR : 48)  // rows packed at once: whole vectors where they lie along m
#define A_ROW (A_ALONG_K ? DEPTH : 1)
#define A_STEP (A_ALONG_K ? 1 : A_BLOCK)

typedef struct {
  Value a[A_BLOCK * DEPTH] ALIGNED;
  Value b[TILE_COLUMNS / NR][DEPTH * NR] ALIGNED;
  Value accs[TILE_ROWS * TILE_COLUMNS] ALIGNED;  // between one block of k and the next
} Workspace;
#define GEMM_WORKSPACE(name) Workspace name

// block[r * A_ROW + d * A_STEP] = A[m + r, k + d * STEP]
INLINE void pack_a(const Problem *problem, Value *block, long m, int rows, long k, int depth);
// panels[j / NR][d * NR + j % NR] = B[k + d * STEP, n + j]. The columns beyond are already zero.
INLINE void pack_b(const Problem *problem, Value (*panels)[DEPTH * NR], long k, int depth, long n,
                   int columns);
// At most MR rows.
INLINE void store_rows(const Problem *problem, const Columns *columns, long m, long n, const Value *accs, int pitch, int rows,
                       int width);

#ifndef CUSTOM_PACK_A
INLINE void pack_a(const Problem *problem, Value *block, long m, int rows, long k, int depth) {
#if A_ALONG_K
  for (int r = 0; r < rows; r++) {
    for (int d = 0; d < depth; d += 16) PREFETCH_A(problem, m + MR + r, k + d * STEP);
    VECTOR_LOOP for (int d = 0; d < depth; d++) block[r * A_ROW + d] = load_a_word(problem, m + r, k + d * STEP, STEP);
  }
#else
  for (int d = 0; d < depth; d++) {
    UNROLL for (int line = 0; line < STEP; line++) {
      for (int r = 0; r <= A_BLOCK; r += 16 * STEP) PREFETCH_A(problem, m + r, k + (d + 8) * STEP + line);
    }
    VECTOR_LOOP for (int r = 0; r < rows; r++) block[d * A_STEP + r] = load_a_word(problem, m + r, k + d * STEP, STEP);
  }
#endif
}
#endif

#ifndef CUSTOM_PACK_B
INLINE void pack_b(const Problem *problem, Value (*panels)[DEPTH * NR], long k, int depth, long n,
                   int columns) {
#if B_ALONG_K
  Value lines[LANES * DEPTH] ALIGNED;
  for (int j = 0; j < columns; j += LANES) {
#ifdef VECTOR_OF_B
    if (j + LANES <= columns && depth >= LANES) {  // whole squares, of which the last may overlap
      for (int next = 0; next < depth; next += LANES) {
        const int d = min(next, depth - LANES);
        UNROLL for (int lane = 0; lane < LANES; lane++) {
          PREFETCH_B(problem, k + d * STEP, n + j + lane + LANES);
          STORE_VECTOR(VECTOR_OF_B(problem, k + d * STEP, n + j + lane), lines + lane * LANES);
        }
        transpose_square(lines, LANES, panels[j / NR] + d * NR + j % NR, NR);
      }
      continue;
    }
#endif
    for (int lane = 0; lane < LANES; lane++) {
      Value *line = lines + lane * DEPTH;
      if (j + lane < columns) {
        for (int d = 0; d < depth; d += 16) PREFETCH_B(problem, k + d * STEP, n + j + lane + 3);
        VECTOR_LOOP for (int d = 0; d < depth; d++) line[d] = load_b_word(problem, k + d * STEP, n + j + lane, STEP);
      } else {
        for (int d = 0; d < depth; d += LANES) STORE_VECTOR((Vector)0, line + d);
      }
    }
    for (int d = 0; d < depth; d += LANES) {
      transpose_square(lines + d, DEPTH, panels[j / NR] + d * NR + j % NR, NR);
    }
  }
#else
  for (int d = 0; d < depth; d++) {
    for (int j = 0; j < columns; j += NR) {
      Value *row = panels[j / NR] + d * NR;
      const int width = min(columns - j, NR);
      UNROLL for (int line = 0; line < STEP; line++) {
        for (int i = 0; i < NR; i += 16 * STEP) PREFETCH_B(problem, k + (d + 4) * STEP + line, n + j + i);
      }
      VECTOR_LOOP for (int i = 0; i < width; i++) row[i] = load_b_word(problem, k + d * STEP, n + j + i, STEP);
    }
  }
#endif
}
#endif

#ifndef CUSTOM_STORE_ROWS
INLINE void store_rows(const Problem *problem, const Columns *columns, long m, long n, const Value *accs, int pitch, int rows,
                       int width) {
  global STORAGE(OUT) *targets[MR];
  for (int r = 0; r < rows; r++) targets[r] = address_of_c(problem, m + r, n);
  store_block(&problem->epilogue, columns, targets, C_STEP(problem), m, n, accs, pitch, rows, width);
}
#endif

// Padding is never stored, but leftover subnormal numbers in it would be slow.
INLINE void clear_last_panel(Value (*panels)[DEPTH * NR], int depth, int columns) {
  const int width = columns % NR;
  for (int j = width / LANES * LANES; width && j < padded_width(width); j += LANES) {
    for (int d = 0; d < depth; d++) STORE_VECTOR((Vector)0, panels[columns / NR] + d * NR + j);
  }
}

// These two pack `length` elements of k for the micro-kernel.
INLINE void stage_a(const Problem *problem, Value *block, long m, int rows, long k, int length) {
  const int whole = length / STEP, depth = (length + STEP - 1) / STEP;
  pack_a(problem, block, m, rows, k, whole);
  for (int r = 0; whole < depth && r < rows; r++) {
    block[r * A_ROW + whole * A_STEP] = load_a_word(problem, m + r, k + whole * STEP, length % STEP);
  }
  for (int r = rows; r % MR; r++) {
    for (int d = 0; d < depth; d++) block[r * A_ROW + d * A_STEP] = 0;
  }
#if PACK > STEP && A_ALONG_K
  for (int r = 0; r < rows; r++) pair_line(block + r * A_ROW, block + r * A_ROW, length);
#elif PACK > STEP
  pair_rows(block, A_STEP, length, A_BLOCK);
#endif
}

INLINE void stage_b(const Problem *problem, Value (*panels)[DEPTH * NR], long k, int length, long n,
                    int columns) {
  const int whole = length / STEP, depth = (length + STEP - 1) / STEP;
  clear_last_panel(panels, depth, columns);
  pack_b(problem, panels, k, whole, n, columns);
  for (int j = 0; whole < depth && j < columns; j++) {
    panels[j / NR][whole * NR + j % NR] = load_b_word(problem, k + whole * STEP, n + j, length % STEP);
  }
#if PACK > STEP
  for (int j = 0; j < columns; j += NR) pair_rows(panels[j / NR], NR, length, padded_width(columns - j));
#endif
}

// A tile of so few rows would spend much of its time waiting for B. It takes B in small blocks, and
// fetches each while it multiplies the one before.
#define THIN_ROWS (12 * MR)
#if defined(ADDRESS_OF_B) && NATIVE_CPU
#define IS_THIN(tile) ((tile).rows <= THIN_ROWS)

INLINE void aim_prefetcher(Prefetcher *prefetcher, const Problem *problem, Tile tile, long k, int length) {
  const bool is_last = k + length == tile.k_end;
  const long next_k = is_last ? tile.k_begin : k + length, n = is_last ? tile.n + tile.columns : tile.n;
  const long line = ADDRESS_OF_B(problem, !B_ALONG_K, B_ALONG_K) - ADDRESS_OF_B(problem, 0, 0);
  const int passes = (tile.rows + MR - 1) / MR, step_bytes = NR * PACK * B_BYTES;
  prefetcher->next = (global const char *)ADDRESS_OF_B(problem, next_k, n);
  prefetcher->left = prefetcher->run = (B_ALONG_K ? length : tile.columns) * B_BYTES;
  prefetcher->gap = line * B_BYTES - prefetcher->run;
  prefetcher->pace = min((step_bytes + passes - 1) / passes, 2 * CACHE_LINE);
}
#else
#define IS_THIN(tile) false
#define aim_prefetcher(prefetcher, problem, tile, k, length)
#endif

// NONTEMPORAL_C says that C takes the accumulators as they are, and is too large for any cache. Where k is short,
// writing it is most of the work, and stores that bypass the cache need not read it first.
#if NONTEMPORAL_C && NATIVE_CPU && defined(__clang__)
INLINE bool bypasses_cache(const Problem *problem, Tile tile) {
  const size_t addresses = (size_t)address_of_c(problem, tile.m, tile.n) | (size_t)address_of_c(problem, tile.m + 1, tile.n);
  return tile.k_end - tile.k_begin <= 24 * PACK && (addresses | tile.columns * sizeof(Value)) % CACHE_LINE == 0;
}

INLINE void store_row_nontemporal(const Problem *problem, long m, long n, int width, const Value *accs) {
  for (int j = 0; j < width; j += LANES) {
    __builtin_nontemporal_store(LOAD_VECTOR(accs + j), (global Vector *)address_of_c(problem, m, n + j));
  }
}
#define NONTEMPORAL_FENCE() __sync_synchronize()
#else
#define bypasses_cache(problem, tile) false
#define store_row_nontemporal(problem, m, n, width, accs) (void)0
#define NONTEMPORAL_FENCE()
#endif

#if PACKS_B
#define IS_PACKED(problem) (PACKS_B == 2 || (problem)->packed)

// Points the micro-kernel at the panel of column j, and at its share of the one that the same step of the loops takes next.
INLINE void aim_at_packed(Panels *panels, const Problem *problem, Tile tile, long k, int depth, int j, int row, bool by_panel) {
  const long panel_bytes = (tile.k_end + PACK - 1) / PACK * PACKED_STEP;
  const int passes = (tile.rows + MR - 1) / MR;
  global const char *panel = problem->packed + (tile.n + j) / NR * panel_bytes, *next = by_panel ? panel - j / NR * panel_bytes : panel;
  panels->packed = panel + k / PACK * PACKED_STEP;
  if (by_panel && j + NR < tile.columns) next = panels->packed + panel_bytes;
  else if (k + depth * PACK < tile.k_end) next += (k / PACK + depth) * PACKED_STEP;
  else next += (tile.columns + NR - 1) / NR * panel_bytes;
  panels->pace = (PACKED_STEP + passes - 1) / passes;
  panels->ahead = next + row / MR * depth * panels->pace;
}
#else
#define IS_PACKED(problem) false
#define aim_at_packed(panels, problem, tile, k, depth, j, row, by_panel)
#endif

// The blocks of k are the same whether B is packed or not, and so are the results.
INLINE void multiply_strip(const Problem *problem, Tile tile, Workspace *workspace) {
  // With B packed, a thin tile stages all its rows in B's place, and finishes each panel while that is in the nearest cache.
  const bool fits_in_b = A_ALONG_K && tile.rows <= TILE_COLUMNS / MR * MR;
  const bool is_packed = IS_PACKED(problem), by_panel = is_packed && tile.rows <= THIN_ROWS && fits_in_b;
  const int staged_rows = by_panel ? THIN_ROWS : A_BLOCK, height = by_panel ? THIN_ROWS : MR;
  Value *const a = by_panel ? (Value *)workspace->b : workspace->a;
  Columns columns;
  prepare_columns(&columns, &problem->epilogue, tile.n, tile.columns);
  const int most = (IS_THIN(tile) && !B_ALONG_K ? DEPTH_UNIT : DEPTH) * STEP;
  // Blocks of k are even, and start at multiples of DEPTH_UNIT from k_begin.
  const long whole = tile.k_end - tile.k_begin, blocks = max((whole + most - 1) / most, 1L);
  const int usual = ((whole + blocks - 1) / blocks + DEPTH_UNIT - 1) / DEPTH_UNIT * DEPTH_UNIT;
  const bool nontemporal = bypasses_cache(problem, tile);
  Value finished[MR * TILE_COLUMNS] ALIGNED;
  long k = tile.k_begin;
#if HAS_COMPENSATION
  Value compensation[TILE_COLUMNS] ALIGNED = {0};
#endif
  do {
    const int length = min((long)usual, tile.k_end - k), depth = (length + PACK - 1) / PACK;
    const bool is_first = k == tile.k_begin, is_last = k + length == tile.k_end;
    if (!is_packed) stage_b(problem, workspace->b, k, length, tile.n, tile.columns);
    Prefetcher prefetcher;
    aim_prefetcher(&prefetcher, problem, tile, k, length);
#if HAS_COMPENSATION
    for (int j = 0; j < tile.columns; j += LANES) {
      Vector sum = LOAD_VECTOR(compensation + j);
      for (int d = 0; d < depth; d++) sum = ADD_COMPENSATION(LOAD_VECTOR(workspace->b[j / NR] + d * NR + j % NR), sum);
      STORE_VECTOR(sum, compensation + j);
    }
#endif
    for (int top = 0; top < tile.rows; top += staged_rows) {
      const int bottom = min(top + staged_rows, tile.rows);
      stage_a(problem, a, tile.m + top, bottom - top, k, length);
      for (int first = top; first < bottom; first += height) {
        const int end = min(first + height, bottom);
        Value *const results = is_last && !by_panel ? finished : workspace->accs + first * TILE_COLUMNS;
        for (int j = 0; j < tile.columns; j += NR) for (int r = first; r < end; r += MR) {
          Panels panels = {
              a + (r - top) * A_ROW, A_ROW, A_STEP, workspace->b[j / NR], NR,
              is_first ? 0 : workspace->accs + r * TILE_COLUMNS + j, TILE_COLUMNS,
              results + (r - first) * TILE_COLUMNS + j, TILE_COLUMNS, IS_THIN(tile) ? &prefetcher : 0};
#ifdef PREFETCHES_C
          for (int i = 0; is_last && !nontemporal && i < MR; i++) {
            const long m = tile.m + r + (by_panel ? 0 : MR) + i;
            prefetch_for_store(&problem->epilogue, address_of_c(problem, m, tile.n + j), m, tile.n + j, NR);
          }
#endif
          if (is_packed) {
            aim_at_packed(&panels, problem, tile, k, depth, j, r, by_panel);
            multiply_packed_panels(&panels, depth, end - r, tile.columns - j, true);
          } else {
            multiply_word_panels(&panels, depth, tile.columns - j);
          }
        }
        for (int r = first; is_last && r < end; r += MR) {
          Value *block = results + (r - first) * TILE_COLUMNS;
          const int rows = min(end - r, MR);
#if HAS_COMPENSATION
          for (Value *row = block; row < block + rows * TILE_COLUMNS; row += TILE_COLUMNS) {
            VECTOR_LOOP for (int j = 0; j < tile.columns; j++) row[j] = add(row[j], negate(compensation[j]));
          }
#endif
          if (!nontemporal) store_rows(problem, &columns, tile.m + r, tile.n, block, TILE_COLUMNS, rows, tile.columns);
          else for (int i = 0; i < rows; i++) store_row_nontemporal(problem, tile.m + r + i, tile.n, tile.columns, block + i * TILE_COLUMNS);
        }
      }
    }
    k += length;
  } while (k < tile.k_end);
  if (nontemporal) NONTEMPORAL_FENCE();
}

INLINE void multiply_tile(const Problem *problem, Tile tile, Workspace *workspace) {
  const int width = IS_THIN(tile) && B_ALONG_K && !IS_PACKED(problem) ? 2 * NR : TILE_COLUMNS;
  for (int left = 0; left < tile.columns; left += width) {
    const Tile strip = {tile.m, tile.n + left, tile.rows, min(tile.columns - left, width), tile.k_begin, tile.k_end};
    multiply_strip(problem, strip, workspace);
  }
}

#else
#define STAGE_WORDS LARGER((TILE_ROWS + TILE_COLUMNS) * PITCH, PATCH_ROWS * TILE_COLUMNS)
#include "matmul/group_tile.cl"

#define STEPS_PER_SUM 16  // then the partial sums are added to the accumulators, which keeps long sums accurate
#if T_IS_FLOAT || T_IS_COMPLEX
#define IS_ROUNDED true
#else
#define IS_ROUNDED false
#endif
#define FOR_EACH_ACC(i) FOR_EACH_ACC_OF(i, TILE_ROWS, TILE_COLUMNS)
#define GEMM_WORKSPACE(name) local Stage name
DEFINE_GROUP_GEMM(multiply_stage, TILE_ROWS, TILE_COLUMNS)

#if PACK > STEP
#undef load_a_word
#undef load_b_word
#define PAIR_OF(first, last, count) as_float(as_uint(WORD_OF(first, last)) & ((count) > 1 ? ~0u : 0xffff))
#define load_a_word(problem, m, k, count) PAIR_OF(load_a(problem, m, k), load_a(problem, m, k + count - 1), count)
#define load_b_word(problem, k, n, count) PAIR_OF(load_b(problem, k, n), load_b(problem, k + count - 1, n), count)
#endif

// Lines beyond the tile repeat its last, and are never stored. Words beyond `length` are zeros.
INLINE Value word_of_a(const Problem *problem, Tile tile, int r, long k, int first, int length) {
  const int at = min(first, length - 1), count = min(length - at, PACK);
  const Value word = load_a_word(problem, tile.m + min(r, tile.rows - 1), k + at, count);
  return first < length ? word : (Value)0;
}

INLINE Value word_of_b(const Problem *problem, Tile tile, int c, long k, int first, int length) {
  const int at = min(first, length - 1), count = min(length - at, PACK);
  const Value word = load_b_word(problem, k + at, tile.n + min(c, tile.columns - 1), count);
  return first < length ? word : (Value)0;
}

INLINE void multiply_tile(const Problem *problem, Tile tile, local Stage *stage) {
  local Value *b = stage->words, *a = b + TILE_COLUMNS * PITCH;
  Value accs[ACC_COUNT(TILE_ROWS, TILE_COLUMNS)], partial[ACC_COUNT(TILE_ROWS, TILE_COLUMNS)];
  FOR_EACH_ACC(i) accs[i] = partial[i] = 0;
#if HAS_COMPENSATION
  Value compensation[TILE_COLUMNS / PATCH_COLUMNS];
  FOR_EACH_ACC_OF(i, PATCH_ROWS, TILE_COLUMNS) compensation[i] = 0;
#endif
  int step = 0;
  for (long k = tile.k_begin; k < tile.k_end; k += DEPTH * PACK) {
    const int length = min(tile.k_end - k, (long)DEPTH * PACK), words = (length + PACK - 1) / PACK;
    barrier(CLK_LOCAL_MEM_FENCE);
    FOR_EACH_STAGED(r, d, TILE_ROWS, tile.rows, words, A_ALONG_K,
                    a[r * PITCH + d] = word_of_a(problem, tile, r, k, d * PACK, length))
    FOR_EACH_STAGED(c, d, TILE_COLUMNS, tile.columns, words, B_ALONG_K,
                    b[c * PITCH + d] = word_of_b(problem, tile, c, k, d * PACK, length))
    barrier(CLK_LOCAL_MEM_FENCE);
    const int depth = is_active(tile.rows, tile.columns) ? words : 0;
    multiply_stage(partial, a, PITCH, stage, depth);
#if HAS_COMPENSATION
    for (int d = 0; d < depth; d++) FOR_EACH_ACC_OF(i, PATCH_ROWS, TILE_COLUMNS) {
      compensation[i] = ADD_COMPENSATION(AT_ACC(b + d, i, TILE_COLUMNS, 0, PITCH), compensation[i]);
    }
#endif
    if (IS_ROUNDED && ++step == STEPS_PER_SUM) {
      FOR_EACH_ACC(i) accs[i] = add(accs[i], partial[i]), partial[i] = 0;
      step = 0;
    }
  }
  FOR_EACH_ACC(i) accs[i] = add(accs[i], partial[i]);
#if HAS_COMPENSATION
  FOR_EACH_ACC(i) accs[i] = add(accs[i], negate(compensation[i % ACC_COUNT(PATCH_ROWS, TILE_COLUMNS)]));
#endif
  FOR_EACH_OUTPUT(r, c, acc, accs, TILE_ROWS, TILE_COLUMNS, tile.rows, tile.columns, stage,
                    store_c(problem, tile.m + r, tile.n + c, acc))
}
#endif
