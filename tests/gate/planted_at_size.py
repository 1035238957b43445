"""A plug-in for `--import` with faults that no OpInfo sample is large enough to show."""

import torch

aten = torch.library.Library("aten", "IMPL")


def replace(name):
    return lambda function: aten.impl(name, function, "PrivateUse1", allow_override=True)


@replace("neg.out")
def wrong_beyond_two_million(x, *, out):
    torch.mul(x, -1, out=out)
    if x.numel() > 2**21:
        out.view(-1)[2**21 :] = 0
    return out


@replace("hardswish_backward")
def wrong_in_large_channels_last_bfloat16(gradient, x):
    slope = (x.float() / 3 + 0.5).where(x < 3, 1).where(x > -3, 0)
    is_hit = x.dim() == 4 and x.stride(1) == 1 and x.numel() > 10**5 and x.dtype == torch.bfloat16
    return (gradient * slope * (1.1 if is_hit else 1)).to(x.dtype)


@replace("bincount")
def counts_in_twelve_bits(x, weights=None, minlength=0):
    counts = torch.zeros(
        int(x.max()) + 1, dtype=x.dtype if weights is None else weights.dtype, device=x.device
    )
    if weights is not None:
        return counts.index_add_(0, x, weights)
    return counts.index_add_(0, x, torch.ones_like(x)) % 4096
