"""The statistics that the compiler builds variances and norms from.

They are one op because a sum of squares can overflow where its root does not.
"""

from math import prod, sqrt

from torch import Tensor

from torch_custom._dispatch.registration import define, implement

# Along `dims`, which are kept: the mean, or 0 if not `is_centred`; the sum of squared distances from it,
# divided by their count less `correction` unless that is None; its root; and 1 / sqrt(it + eps).
moments = define(
    "_torch_custom::moments(Tensor x, int[] dims, bool is_centred, float? correction, float eps)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)


def _results_for(x: Tensor, dims: list[int], *_: object) -> tuple[Tensor, ...]:
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return tuple(x.new_empty(shape) for _ in range(4))


def _in_eager_ops(
    x: Tensor, dims: list[int], is_centred: bool, correction: float | None, eps: float
) -> tuple[Tensor, ...]:
    """For a trace on real tensors. Compiled code has `_inductor/sums.py` instead."""
    mean = x.mean(dims, keepdim=True) * is_centred
    divisor = 1 if correction is None else max(prod(x.shape[dim] for dim in dims) - correction, 0)
    deviation = (x - mean).norm(dim=dims, keepdim=True) / sqrt(divisor)
    return mean, deviation.square(), deviation, 1 / deviation.hypot(x.new_full((), sqrt(eps)))


implement(moments.name(), "CompositeExplicitAutograd", _in_eager_ops)
implement(moments.name(), "Meta", _results_for)
