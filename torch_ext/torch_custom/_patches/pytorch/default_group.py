"""Makes a process group without a named backend serve the CPU too.

PyTorch would serve only the accelerator's tensors, which would break CPU programs.
"""

from functools import wraps
from typing import Any

from torch import distributed

from torch_custom.ops import collectives


def install() -> None:
    if not collectives.IS_AVAILABLE:
        return
    config = distributed.distributed_c10d.BackendConfig
    configure = config.__init__

    @wraps(configure)
    def with_the_cpu(self: Any, backend: Any) -> None:
        configure(self, backend)
        if backend == distributed.Backend.UNDEFINED:
            self.device_backend_map = {"cpu": distributed.Backend("gloo")} | self.device_backend_map

    config.__init__ = with_the_cpu  # type: ignore[method-assign]
