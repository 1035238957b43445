"""Makes the profilers' CUDA activity ours."""

from functools import wraps
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from torch_custom._patches._cuda_alias import translated


def install() -> None:
    start, start_legacy = torch.profiler.profile.__init__, torch.autograd.profiler.profile.__init__

    @wraps(start)
    def start_profile(self: Any, *, activities: Any = None, **kwargs: Any) -> None:
        if activities is not None:
            ours = list(map(_translated_activity, activities))
            activities = [item for n, item in enumerate(ours) if item not in ours[:n]]
        start(self, activities=activities, **kwargs)

    @wraps(start_legacy)
    def start_legacy_profile(self: Any, *args: Any, **kwargs: Any) -> None:
        device = "cuda" if kwargs.pop("use_cuda", False) else kwargs.get("use_device")
        if device == "cuda":  # only Kineto times our kernels
            kwargs |= {"use_device": translated(device), "use_kineto": True}
        start_legacy(self, *args, **kwargs)

    torch.profiler.profile.__init__ = start_profile  # type: ignore[method-assign]
    torch.autograd.profiler.profile.__init__ = start_legacy_profile  # type: ignore[method-assign]


def _translated_activity(item: Any) -> Any:
    """An activity, or a dictionary from activities to the kinds of events to keep."""
    if isinstance(item, dict):
        return {_translated_activity(activity): kinds for activity, kinds in item.items()}
    return ProfilerActivity.PrivateUse1 if item == ProfilerActivity.CUDA else item
