"""Launches batch_norm.cl. Activations have their channels along dimension 1, and are not empty."""

from typing import NamedTuple

from custom_backend.kernels.copy.copy import apart_from, contiguous_copy
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.numbers import real_argument, wider_dtype
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div, in_memory_order, work_items
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.variables import Packed
from custom_backend.view import View, scratch

# Positions that one task sums. Each accumulator then sees at most 128.
_SPLIT_ALONG_POSITIONS = 8192
_SPLIT_ACROSS_CHANNELS = 128
_FEW_SPLITS = 16  # for one work-item of a GPU to combine
_TINY = 2.0**-80
_VECTOR = block("normalization/batch_norm.cl", "VectorLayout")


class Vectors(NamedTuple):
    """One value for each channel, all of one dtype."""

    weight: View | None = None
    bias: View | None = None
    running_mean: View | None = None
    running_var: View | None = None
    saved_mean: View | None = None
    saved_invstd: View | None = None
    saved_var: View | None = None


def batch_norm(
    out: View | None,
    source: View,
    vectors: Vectors,
    training: bool,
    momentum: float,
    epsilon: float,
) -> None:
    """Training updates the running statistics that are given; evaluation needs both."""
    channels, wide = source.sizes[1], source.dtype.widened
    coefficients = sums = scratch(source.device, (3, channels), wide)
    splits = split_length = 0
    if training:
        sums, split_length = _partial_sums(source, None, source, epsilon)
        splits = sums.sizes[0]
    counts = longs(channels, splits, split_length, source.numel // channels)
    numbers = [real_argument(momentum, wide), real_argument(epsilon, wide)]
    _per_channel("forward_coefficients", coefficients, sums, counts + numbers, vectors)
    if out is not None:
        formula = Formula("(a / 2 - b) * c + d", (wide,) * 4, wide, wide)
        apply(formula, out, [apart_from(out, source, in_step=True), *_rows(coefficients, out)])


def batch_norm_backward(
    outs: tuple[View | None, View | None, View | None],
    gradient: View,
    source: View,
    vectors: Vectors,
    training: bool,
    epsilon: float,
) -> None:
    """`outs` take the gradients of the source, the weight and the bias."""
    channels, wide, out = source.sizes[1], source.dtype.widened, outs[0]
    mean = vectors.saved_mean if training else vectors.running_mean
    invstd_or_var = vectors.saved_invstd if training else vectors.running_var
    assert mean is not None
    coefficients = sums = scratch(source.device, (4, channels), wide)
    splits = 0
    if training or outs[1] or outs[2]:
        sums, _ = _partial_sums(
            source, gradient, mean if mean.strides == (1,) else contiguous_copy(mean), epsilon
        )
        splits = sums.sizes[0]
    numbers = [
        *longs(channels, splits, source.numel // channels, not training),
        real_argument(epsilon, wide),
    ]
    operands = (vectors.weight, mean, invstd_or_var, *outs[1:])
    _per_channel("backward_coefficients", coefficients, sums, numbers, operands)
    if out is None:
        return
    rows = _rows(coefficients, out)
    if training:
        formula = Formula("(a - e - (b / 2 - c) * f) * d", (wide,) * 6, wide, wide)
        apply(formula, out, [gradient, source, *rows])
    else:
        apply(Formula("a * b", (wide, wide), wide, wide), out, [gradient, rows[1]])


def _rows(coefficients: View, like: View) -> list[View]:
    count, channels = coefficients.sizes
    sizes = (channels,) + (1,) * (len(like.sizes) - 2)
    return [coefficients.shaped(sizes, (1,) * len(sizes), row * channels) for row in range(count)]


def _per_channel(
    name: str, out: View, sums: View, numbers: list[Packed], vectors: tuple[View | None, ...]
) -> None:
    device, parameter = out.device, out.dtype
    arguments: list[Argument] = [out.buffer, sums.buffer, *numbers]
    for vector in vectors:
        if vector is None:
            arguments += [device.placeholder, _VECTOR.pack(offset=-1, stride=0)]
        else:
            arguments += [
                vector.buffer,
                _VECTOR.pack(offset=vector.offset, stride=vector.strides[0]),
            ]
            parameter = vector.dtype
    schedule = device.schedule
    by_groups = not schedule.is_cpu and sums.sizes[0] > _FEW_SPLITS
    program = kernel(
        device,
        "normalization/batch_norm.cl",
        name,
        T=out.dtype,
        WIDE=wider_dtype(device, out.dtype),
        PARAMETER=parameter,
        BY_GROUPS=by_groups,
    )
    items = work_items(schedule, out.sizes[1] * (schedule.group if by_groups else 1))
    device.launch(program, items, *arguments)


def _partial_sums(
    source: View, gradient: View | None, means: View, epsilon: float
) -> tuple[View, int]:
    device, schedule, channels = source.device, source.device.schedule, source.sizes[1]
    operands = (source, gradient or source)
    sizes = (source.sizes[0], *source.sizes[2:])
    walk = in_memory_order(*(v.shaped(sizes, (v.strides[0], *v.strides[2:])) for v in operands))
    across = channels >= 8 and all(view.strides[1] == 1 for view in operands)
    split_length = _SPLIT_ACROSS_CHANNELS if across else _SPLIT_ALONG_POSITIONS
    sums = scratch(
        device, (ceil_div(walk.count, split_length), channels, 3), wider_dtype(device, source.dtype)
    )
    program = kernel(
        device,
        "normalization/batch_norm.cl",
        "partial_sums",
        T=source.dtype.widened,
        WIDE=sums.dtype,
        INPUT=source.dtype,
        PARAMETER=means.dtype,
        BACKWARD=gradient is not None,
        ACROSS_CHANNELS=across,
        **walk.macros,
    )
    tasks = sums.numel // 3 * (1 if across else schedule.group)
    device.launch(
        program,
        work_items(schedule, source.numel if schedule.is_cpu else tasks),
        walk.at(*(view.offset for view in operands)),
        sums.buffer,
        *(view.buffer for view in (*operands, means)),
        *longs(means.offset, channels, *(view.strides[1] for view in operands), split_length),
        real_argument(_TINY if epsilon < _TINY else 0, source.dtype),
    )
    return sums, split_length
