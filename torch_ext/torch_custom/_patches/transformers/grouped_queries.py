"""Lets transformers' attention share keys among heads on the device, even under a mask.

With a mask it would copy the whole cache for each head, at every step, because CUDA's fused kernels
cannot do both. Ours can.
"""

from types import ModuleType
from typing import Any

import wrapt


def install() -> None:
    wrapt.register_post_import_hook(_share_keys, "transformers.integrations.sdpa_attention")


def _share_keys(home: ModuleType) -> None:
    if theirs := getattr(home, "use_gqa_in_sdpa", None):

        def use_gqa_in_sdpa(attention_mask: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
            return key.device.type == "custom" or theirs(attention_mask, key, *args, **kwargs)

        vars(home)["use_gqa_in_sdpa"] = use_gqa_in_sdpa
