// Upkeep of the status record, by one work-item.
#include "core/status.cl"

KERNEL clear(global Status *status, long keeps_recorded) {
  if (get_global_id(0) == 0 && !(keeps_recorded && status->recorded))
    status->raised = status->recorded = status->precedence = status->skipped_steps = 0;
}

KERNEL count_skipped_step(global Status *status) {
  if (get_global_id(0) == 0 && status->raised) status->skipped_steps++;
}

KERNEL copy_scalar(global Status *status, global const uchar *source, long offset, long size) {
  if (get_global_id(0) == 0)
    for (long i = 0; i < size; i++) ((global uchar *)status->scalar)[i] = source[offset + i];
}
