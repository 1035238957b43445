"""Which inputs make each output along one axis, for ops that treat their axes apart.

These tables depend on sizes alone. They round coordinates where PyTorch's CPU kernels do.
"""

from collections.abc import Callable
from math import ceil
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]


class Taps(NamedTuple):
    """out[o] = sum(weights[t] * input[sources[t]] for t in range(begin[o], end[o])) / divisors[o]"""

    begin: Array
    end: Array
    sources: Array
    weights: Array
    divisors: Array
    weights_divide: bool = False  # in place of multiplying
    are_windows: bool = False  # each output averages a range of inputs


class Scaling(NamedTuple):
    size: int
    length: int  # of the output
    factor: float | None  # the user's own ratio of the two
    align_corners: bool
    real: type  # the precision of coordinates

    @property
    def step(self) -> Any:
        """Inputs for each output."""
        if self.align_corners:
            return self.real(self.size - 1) / self.real(max(self.length - 1, 1)) * (self.length > 1)
        if self.factor is not None and self.factor > 0:
            return self.real(min(1 / self.factor, 2.0**40))
        return self.real(self.size) / self.real(self.length)

    def centres(self) -> Array:
        outputs: Array = np.arange(self.length).astype(self.real)
        return outputs * self.step if self.align_corners else _fused(outputs + 0.5, self.step, -0.5)


def _fused(a: Array, b: Any, c: Any) -> Array:
    """a b + c, rounded once to a's precision, as nearly as the host's widest float allows."""
    return (a.astype(np.longdouble) * b + c).astype(a.dtype)


def _listed(targets: Array, sources: Array, weights: Array, length: int) -> Taps:
    order = np.argsort(targets, kind="stable")
    edges = np.searchsorted(targets[order], np.arange(length + 1))
    return Taps(edges[:-1], edges[1:], sources[order], weights[order], np.ones(length))


def _rows(sources: Array, weights: Array) -> Taps:
    length, count = sources.shape
    begin = np.arange(length) * count
    return Taps(begin, begin + count, sources.ravel(), weights.ravel(), np.ones(length))


def _copies(sources: Array) -> Taps:
    return _rows(sources[:, None], np.ones((len(sources), 1)))


def _targets(taps: Taps) -> Array:
    return np.repeat(np.arange(len(taps.begin)), taps.end - taps.begin)


def transposed(taps: Taps, size: int) -> Taps:
    """The taps of the gradient, for an input of `size`."""
    if taps.are_windows:  # they move one way, so those that hold an input are consecutive
        begin, end = (
            np.searchsorted(edge, taps.sources, "right") for edge in (taps.end, taps.begin)
        )
        return Taps(begin, end, np.arange(len(taps.begin)), taps.divisors, np.ones(size), True)
    return _listed(taps.sources, _targets(taps), taps.weights, size)


def windows(
    size: int, length: int, extent: int, stride: int, padding: int, divisor: int | str
) -> Taps:
    """`divisor` is a number, or what to count: the "padded" window or the part "inside"."""
    start = np.arange(length) * stride - padding
    stop = np.minimum(start + extent, size + padding)
    begin, end = start.clip(0, size), stop.clip(0, size)
    counts: dict[int | str, Array] = {"padded": stop - start, "inside": end - begin}
    divisors = counts[divisor].clip(1) if divisor in counts else np.full(length, divisor)
    return Taps(begin, end, np.arange(size), np.ones(size), divisors, are_windows=True)


def adaptive_windows(size: int, length: int) -> Taps:
    edges = np.arange(length + 1) * size
    begin, end = edges[:-1] // length, -(-edges[1:] // length)
    return Taps(begin, end, np.arange(size), np.ones(size), end - begin, are_windows=True)


def unfolded(length: int, extent: int, stride: int, padding: int, dilation: int, size: int) -> Taps:
    """Adds up `length` windows, given place by place, where they were cut from an axis of `size`."""
    targets = (np.arange(extent)[:, None] * dilation + np.arange(length) * stride - padding).ravel()
    return _listed(targets, np.arange(len(targets)), np.ones(len(targets)), size)


def nearest(scaling: Scaling, exact: bool, trusts_sizes: bool) -> Taps:
    """Some of the CPU's kernels ignore the factor where the sizes are equal or doubled."""
    size, length = scaling.size, scaling.length
    outputs = np.arange(length)
    if trusts_sizes:
        if not exact and length in (size, 2 * size):
            return _copies(outputs // (length // size))
        places = (outputs + 0.5 * exact) * float(scaling._replace(real=np.float32).step)
    else:
        places = scaling.centres().clip(0) + 0.5 if exact else outputs * float(scaling.step)
    return _copies(places.astype(np.float32).clip(max=size).astype(np.int64).clip(max=size - 1))


def _split(centres: Array, size: int) -> tuple[Array, Array]:
    whole = np.floor(centres.astype(np.float32)).clip(max=size - 1)
    return whole.astype(np.int64)[:, None], (centres - whole).clip(0, 1)[:, None]


def linear(scaling: Scaling) -> Taps:
    if scaling.size == scaling.length:
        return _copies(np.arange(scaling.size))
    whole, part = _split(scaling.centres().clip(0), scaling.size)
    return _rows((whole + np.arange(2)).clip(max=scaling.size - 1), np.hstack([1 - part, part]))


def cubic(scaling: Scaling) -> Taps:
    whole, part = _split(scaling.centres(), scaling.size)
    weights = _keys(np.hstack([part + 1, part, 1 - part, (1 - part) + 1]), -0.75)
    return _rows((whole + np.arange(-1, 3)).clip(0, scaling.size - 1), weights)


def _keys(distance: Array, a: float = -0.5) -> Array:
    x = abs(distance)
    near = _fused(x, a + 2, -a - 3) * x * x + 1
    far = _fused(_fused(x, a, -5 * a), x, 8 * a) * x - 4 * a
    return np.where(x < 1, near, np.where(x < 2, far, 0))


_FILTERS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "bilinear": (1, lambda x: (1 - abs(x)).clip(0)),
    "bicubic": (2, _keys),
    "lanczos": (3, lambda x: np.where(abs(x) < 3, np.sinc(x) * np.sinc(x / 3), 0)),
}


def antialiased(scaling: Scaling, name: str) -> Taps:
    (radius, shape), real, size = _FILTERS[name], scaling.real, scaling.size
    widening = max(scaling.step, real(1))
    support = real(radius * widening)
    centres: Array = (float(scaling.step) * (np.arange(scaling.length) + 0.5)).astype(real)[:, None]
    first, stop = (
        (edge.astype(np.float64) + 0.5).clip(0, size).astype(np.int64)
        for edge in (centres - support, centres + support)
    )
    sources = first + np.arange(min(2 * ceil(support) + 1, size))
    used = sources < stop
    distances = ((sources.astype(real) - centres).astype(np.float64) + 0.5) * real(1 / widening)
    weights = shape(distances.astype(real)) * used
    totals = weights.cumsum(1)[:, -1:]
    weights /= np.where(totals == 0, 1, totals)
    return _listed(used.nonzero()[0], sources[used], weights[used], scaling.length)


def areas(scaling: Scaling, all_shrink: bool) -> Taps:
    """Each input counts by how much of an output it covers. If any axis grows, only two count.

    The CPU's weights are float32 for every dtype.
    """
    step, size = float(scaling._replace(real=np.float64).step), scaling.size
    starts: Array = (np.arange(scaling.length) * step)[:, None]
    first = np.floor(starts).clip(max=size - 1)
    if not all_shrink:
        part = ((starts + step - (first + 1)) / step).astype(np.float32).clip(0) % 1
        sources = (first.astype(np.int64) + np.arange(2)).clip(max=size - 1)
        return _rows(sources, np.hstack([1 - part, part]))
    edges = first + np.arange(min(ceil(step) + 1, size))
    covered = (
        np.minimum(edges + 1, starts + step).clip(max=size) - np.maximum(edges, starts)
    ).clip(0)
    used = covered > 1e-3  # the CPU leaves slivers out
    weights = (covered / covered.sum(1, keepdims=True)).astype(np.float32)
    return _listed(used.nonzero()[0], edges[used].astype(np.int64), weights[used], scaling.length)


def fixed_point(rule: Callable[..., Taps], scaling: Scaling, *arguments: object) -> Taps:
    """The 16-bit weights that the CPU resizes bytes with. Its divisors are shifts."""
    taps = rule(scaling, *arguments)
    pairs, places = np.unique(_targets(taps) * scaling.size + taps.sources, return_inverse=True)
    weights = np.bincount(places, taps.weights)
    largest = weights.max(initial=0)
    shift = next((bits for bits in range(22) if 0.5 + largest * (2 << bits) >= 1 << 15), 22)
    weights = np.trunc(weights * (1 << shift) + np.copysign(0.5, weights))
    taps = _listed(pairs // scaling.size, pairs % scaling.size, weights, scaling.length)
    return taps._replace(divisors=np.full(scaling.length, shift))
