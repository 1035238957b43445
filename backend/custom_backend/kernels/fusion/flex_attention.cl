// Makes the attention kernel that follows take scores that a user's function modifies. The text before this defines
// `modified`, and the macros that hand it the tensors that it captured, of which the first is the table of blocks.
#define MORE_PARAMETERS CAPTURED_PARAMETERS, global int *has_bad_index
#define BEGIN int is_bad = 0
#define MODIFIED(b, h, q, k, score) modified(score, b, h, q, k, &is_bad CAPTURED_ARGUMENTS)
#define END if (is_bad) atomic_or(has_bad_index, 1)

#ifdef QUERY_BLOCK
INLINE bool are_absent(global const int *blocks, long row, long column, long q, long q_end, long k, long k_end) {
  int found = 0;
  for (long i = q / QUERY_BLOCK; i * QUERY_BLOCK < q_end; i++)
    for (long j = k / KEY_BLOCK; j * KEY_BLOCK < k_end; j++) found |= blocks[i * row + j * column];
  return !found;
}

#define SKIPS(b, h, q, q_end, k, k_end)                                                                    \
  are_absent(data0 + data0_offset + (b) * data0_stride0 + (h) * data0_stride1, data0_stride2, data0_stride3, \
             q, q_end, k, k_end)
#endif
