// The tasks of one launch, where partition.py cuts long work into several.
typedef struct {
  long first, end;
} LaunchChunk;

// A work-group's share of them.
#define FOR_EACH_TILE(number, chunk) \
  for (long number = (chunk).first + get_group_id(0); number < (chunk).end; number += get_num_groups(0))
