"""Keeps transformers' experts on the grouped matmul under torch.compile.

It takes that for bfloat16 alone, and would otherwise read the groups' sizes on the host.
"""

from types import ModuleType
from typing import Any

import wrapt
from torch import Tensor


def install() -> None:
    wrapt.register_post_import_hook(_allow_every_dtype, "transformers.integrations.moe")


def _allow_every_dtype(home: ModuleType) -> None:
    if not (theirs := getattr(home, "_can_use_grouped_mm", None)):
        return

    def can_use(input: Tensor, *args: Any, **kwargs: Any) -> bool:
        return input.device.type == "custom" or theirs(input, *args, **kwargs)

    vars(home)["_can_use_grouped_mm"] = can_use
