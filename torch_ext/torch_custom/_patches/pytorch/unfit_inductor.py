"""If this Inductor lacks what our backend needs, graphs that touch the device are traced as usual and
then run op by op.
"""

import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
import wrapt

from torch_custom import _inductor
from torch_custom._inductor.graphs import is_call_for_device


def install() -> None:
    wrapt.register_post_import_hook(_register, "torch._inductor.compile_fx")


def _register(home: ModuleType) -> None:
    if lack := _inductor.register():
        wrapt.wrap_function_wrapper(home, "compile_fx", _Unfused(lack))


class _Unfused:
    def __init__(self, reason: str) -> None:
        self._unsaid = reason

    def __call__(
        self, inductor: Callable[..., Any], _: None, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if not is_call_for_device(args):
            return inductor(*args, **kwargs)
        reason, self._unsaid = self._unsaid, ""
        if reason:
            warnings.warn(
                f"torch-custom does not fit the Inductor of torch {torch.__version__} ({reason}), "
                "so torch.compile runs on the custom device without fusion.",
                stacklevel=1,
            )
        return torch._dynamo.lookup_backend("aot_eager")(*args[:2])
