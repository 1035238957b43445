// The tasks of one launch, where portions.py cuts long work into several.
typedef struct {
  long first, end;
} Portion;

// A work-group's share of them.
#define FOR_EACH_TILE(number, portion) \
  for (long number = (portion).first + get_group_id(0); number < (portion).end; number += get_num_groups(0))
