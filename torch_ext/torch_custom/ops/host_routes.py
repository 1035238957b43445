"""Ops that the general fallback never sees, because PyTorch's generic route for them is unusable."""

import torch

from torch_custom._fallback import reroute

aten = torch.ops.aten

_REROUTED = [
    # These end in "overrideable" ops that only raise, or refuse a device that they do not know.
    aten.convolution.default,
    aten._convolution.default,
    aten.convolution_backward.default,
]
for _op in _REROUTED:
    reroute(_op)
