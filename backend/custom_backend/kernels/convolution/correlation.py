"""Describes a correlation to a kernel: the host's half of correlation.cl."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from custom_backend.errors import UnsupportedError
from custom_backend.kernels.core.library import Macros
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.matmul.epilogue import PLAIN, Epilogue
from custom_backend.kernels.matmul.packed_weights import Packer, attach
from custom_backend.kernels.matmul.tiles import Tiling, dot_tiling
from custom_backend.runtime.buffer import NO_BUFFER, Argument
from custom_backend.runtime.variables import Packed
from custom_backend.view import Ints, View, span

_PARAMS = block("convolution/correlation.cl", "ConvParams")
_STRIDES = block("convolution/correlation.cl", "Strides")
_MAX_COUNT = 2**31 - 1
_MAX_COORDINATE = 2**29
_FEW_CHANNEL_PAIRS = 4  # up to this many in a group, a direct kernel beats a GEMM


class ConvAxis(NamedTuple):
    """Along one axis, a tap reads the input at `place * step + tap * dilation + start`."""

    step: int
    dilation: int
    start: int


class Correlation(NamedTuple):
    """The operands that correlation.cl describes."""

    source: View
    dense: View
    extents: Ints
    conv_axes: Sequence[ConvAxis]
    groups: int
    channels_last: bool
    epilogue: Epilogue = PLAIN
    reuses_weights: bool = False  # later calls are expected to find them packed

    @property
    def inputs(self) -> int:
        return self.source.sizes[1] // self.groups

    @property
    def outputs(self) -> int:
        return self.dense.sizes[1] // self.groups

    @property
    def patch(self) -> int:
        return self.inputs * prod(self.extents)

    @property
    def pixels(self) -> int:
        return self.dense.numel // self.dense.sizes[1]

    @property
    def is_depthwise(self) -> bool:
        return self.inputs * self.outputs <= _FEW_CHANNEL_PAIRS


class Config(NamedTuple):
    """The strides of the weights, and how a kernel divides its work."""

    weight_group: int = 0
    weight_row: int = 0
    weight_step: int = 0
    tile_rows: int = 0
    tile_columns: int = 0
    split_length: int = 0
    splits: int = 0


def tiles_of(problem: Correlation) -> Tiling:
    """float64 is chosen for its accuracy, so each accumulator takes few terms."""
    tiles = dot_tiling(problem.source.device, problem.source.dtype)
    return (
        tiles._replace(depth=min(tiles.depth, 64)) if problem.source.dtype.needs_float64 else tiles
    )


def shared_macros(problem: Correlation) -> Macros:
    source, step = problem.source, problem.conv_axes[-1].step
    planar_cpu = source.device.schedule.is_cpu and not problem.channels_last
    return {
        "T": source.dtype,
        "AXES": max(len(problem.conv_axes), 2),
        "CHANNELS_LAST": problem.channels_last,
        "BIAS_STEP": int(problem.channels_last),
        "LANE_STEP": step if planar_cpu and step <= 2 else 0,
        **tiles_of(problem).untiled.macros,
    }


def launch(
    file: str, name: str, problem: Correlation, weight: View | None, config: Config, items: int,
    macros: Macros, *more: Argument, packer: Packer | None = None,
) -> None:  # fmt: skip
    """For the kernels that are no GEMM."""
    dense, epilogue = problem.dense, problem.epilogue
    macros = shared_macros(problem) | macros | (packer.macros if packer else {})
    program = epilogue.kernel(dense, file, name, macros)
    first, last = attach(program, packer, dense), epilogue.arguments(problem.source.dtype)
    dense.device.launch(program, items, *first, *arguments(problem, weight, config), *more, *last)


def arguments(problem: Correlation, weight: View | None, config: Config) -> tuple[Argument, ...]:
    """The ConvParams, and the three arrays. A kernel with packed weights has no others."""
    source, dense, extents, conv_axes, groups, *_ = problem
    _check_limits(problem)
    spare = 3 - len(conv_axes)
    steps, dilations, starts = zip(*[ConvAxis(1, 1, 0)] * spare, *conv_axes, strict=True)
    length, size, extent = (
        (1,) * spare + tuple(sizes) for sizes in (dense.sizes[2:], source.sizes[2:], extents)
    )
    params = _PARAMS.pack(
        groups=groups, inputs=problem.inputs, outputs=problem.outputs,
        taps=prod(extents), pixels=problem.pixels, length=length, size=size, extent=extent,
        step=steps, dilation=dilations, start=starts,
        input=_strides(source), input_end=source.offset + span(source.sizes, source.strides),
        dense=_strides(dense), weight_at=weight.offset if weight else 0,
        **config._asdict(),
    )  # fmt: skip
    return params, source.buffer, dense.buffer, weight.buffer if weight else NO_BUFFER


def _strides(view: View) -> Packed:
    image, channel, *axes = view.strides
    return _STRIDES.pack(at=view.offset, image=image, channel=channel, axis=[0, 0, *axes][-3:])


def _check_limits(problem: Correlation) -> None:
    axes = zip(problem.conv_axes, problem.dense.sizes[2:], problem.extents, strict=True)
    reach = max(size * s.step + extent * abs(s.dilation) + abs(s.start) for s, size, extent in axes)
    if max(reach, *problem.source.sizes[2:]) > _MAX_COORDINATE:
        raise UnsupportedError("A convolution's padded axes must be shorter than 2^29.")
    if max(problem.pixels, problem.patch) > _MAX_COUNT:
        raise UnsupportedError(
            "A convolution must have fewer than 2^31 positions in its batch and weights in a filter."
        )
