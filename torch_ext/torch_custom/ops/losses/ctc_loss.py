"""The loss of connectionist temporal classification."""

import math
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from custom_backend.kernels.losses.ctc_loss import align
from torch_custom._compat import private
from torch_custom._device.memory import view_of
from torch_custom._dispatch.registration import composite, kernel
from torch_custom._dispatch.subclasses import is_traced
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import require_dtype
from torch_custom.ops.reductions._reduction import MEAN, read_numbers

_Lengths = Tensor | list[int]


class _Lattice(NamedTuple):
    labels: Tensor  # samples x steps x states: the class of each state
    emissions: Tensor  # and its log-probability
    lengths: Tensor  # samples x 2: of the input and of the target

    def paths(self, backward: bool) -> Tensor:
        labels, paths = self.labels[:, 0], torch.full_like(self.emissions, -math.inf)
        skips = labels.new_zeros(labels.shape, dtype=torch.bool)
        skips[:, 2:] = labels[:, 2:] != labels[:, :-2]
        lattice = view_of(self.emissions), view_of(skips), view_of(self.lengths)
        align(view_of(paths), *lattice, backward)
        return paths


def _listed(lengths: _Lengths) -> list[int]:
    """The lengths decide the size of the lattice, so those on the device are read."""
    if not isinstance(lengths, Tensor):
        return lengths
    if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool:
        raise RuntimeError("input_lengths and target_lengths must be integral")
    return [
        int(length)
        for length in (lengths.reshape(-1).tolist() if lengths.is_cpu else read_numbers(lengths))
    ]


def _check(
    log_probs: Tensor, targets: Tensor, durations: list[int], counts: list[int], blank: int
) -> None:
    require_dtype("ctc_loss", log_probs.dtype, (torch.float32, torch.float64))
    if log_probs.dim() != 3 or targets.dim() not in (1, 2) or not log_probs.numel():
        raise RuntimeError("ctc_loss: log_probs must be 3-D and not empty, and targets 1-D or 2-D")
    if targets.dtype not in checks.INDEX_DTYPES:
        raise RuntimeError(f"ctc_loss: targets must be Long or Int, not {targets.dtype}")
    steps, samples, classes = log_probs.shape
    if not 0 <= blank < classes:
        raise RuntimeError("blank must be in label range")
    if not samples == len(durations) == len(counts):
        raise RuntimeError("input_lengths and target_lengths must be of size batch_size")
    if min(*durations, *counts) < 0 or max(durations) > steps:
        raise RuntimeError(f"ctc_loss: no length may be negative, nor an input's above {steps}")
    if targets.dim() == 1:
        fits = len(targets) == sum(counts)
    else:
        fits = len(targets) == samples and targets.shape[1] >= max(counts)
    if not fits:
        raise RuntimeError(
            f"ctc_loss: targets of shape {list(targets.shape)} do not fit target_lengths"
        )


def _lattice(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: _Lengths,
    target_lengths: _Lengths,
    blank: int,
) -> _Lattice:
    durations, counts, device = _listed(input_lengths), _listed(target_lengths), log_probs.device
    _check(log_probs, targets, durations, counts, blank)
    targets = targets.to(device) if targets.is_cpu else targets
    lengths = torch.tensor(list(zip(durations, counts, strict=True)), device=device)
    positions = torch.arange(max(counts), device=device)
    is_label = positions < lengths[:, 1:]
    if targets.dim() == 1:
        starts = torch.tensor([0, *accumulate(counts[:-1])], device=device)
        targets = targets[(starts.unsqueeze(1) + positions) * is_label]
    labels = lengths.new_full((len(counts), 2 * len(positions) + 1), blank)
    labels[:, 1::2] = targets[:, : len(positions)].where(is_label, blank)
    labels = labels.unsqueeze(1).expand(-1, len(log_probs), -1)
    return _Lattice(labels, log_probs.transpose(0, 1).gather(2, labels).contiguous(), lengths)


@composite("ctc_loss.Tensor")
def ctc_loss_with_tensors(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    settings = blank, reduction, zero_infinity
    if is_traced([log_probs]):  # the lengths have no values yet
        op = torch.ops.aten.ctc_loss.Tensor
        return private.call_cpp_composite(
            op, log_probs, targets, input_lengths, target_lengths, *settings
        )
    lengths = _listed(input_lengths), _listed(target_lengths)
    return torch.ops.aten.ctc_loss.IntList(log_probs, targets, *lengths, *settings)


@kernel("_ctc_loss", "_ctc_loss.Tensor", "_ctc_loss.out", "_ctc_loss.Tensor_out", checked=True)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: _Lengths,
    target_lengths: _Lengths,
    blank: int = 0,
    zero_infinity: bool = False,
) -> tuple[Tensor, Tensor]:
    lattice = _lattice(log_probs, targets, input_lengths, target_lengths, blank)
    alpha, (durations, counts) = lattice.paths(backward=False), lattice.lengths.unbind(1)
    samples = torch.arange(len(counts), device=alpha.device)
    in_blank, in_label = (alpha[samples, durations - 1, 2 * counts - back] for back in (0, 1))
    likelihood = in_blank.logaddexp(in_label.masked_fill(counts == 0, -math.inf))
    return (-likelihood).masked_fill_((durations == 0) & (counts == 0), 0), alpha


@kernel("_ctc_loss_backward", "_ctc_loss_backward.Tensor", "_ctc_loss_backward.out", checked=True)
def ctc_loss_backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: _Lengths,
    target_lengths: _Lengths,
    neg_log_likelihood: Tensor,
    log_alpha: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    lattice = _lattice(log_probs, targets, input_lengths, target_lengths, blank)
    loss, scores = neg_log_likelihood.reshape(-1, 1, 1), log_probs.transpose(0, 1)
    through = log_alpha + lattice.paths(backward=True)
    posteriors = (through + loss - lattice.emissions).exp_().masked_fill_(through == -math.inf, 0)
    expected = torch.zeros_like(scores).scatter_add_(2, lattice.labels, posteriors)
    result = (scores.exp() - expected) * grad.reshape(-1, 1, 1)
    result.masked_fill_(loss == math.inf, 0 if zero_infinity else math.nan)
    steps = torch.arange(len(log_probs), device=grad.device)
    return result.masked_fill_((steps >= lattice.lengths[:, :1]).unsqueeze(2), 0).transpose(0, 1)
