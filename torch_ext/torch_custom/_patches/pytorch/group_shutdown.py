"""Makes `destroy_process_group` wait for the group's pending collectives on custom tensors.

Gloo waits for those on CPU tensors, but does not know of ours, which run on a thread of our own.
"""

from functools import wraps
from typing import Any

from torch import distributed

from torch_custom.ops import collectives


def install() -> None:
    if not collectives.IS_AVAILABLE:
        return
    from torch_custom.ops.collectives import queues

    shut_down = distributed.ProcessGroup.shutdown

    @wraps(shut_down)
    def after_pending_work(group: Any) -> None:
        queues.wait_for_collectives(group)
        shut_down(group)

    distributed.ProcessGroup.shutdown = after_pending_work  # type: ignore[method-assign, assignment]
