"""A random permutation: the positions, sorted by random keys. Both schedules give the same one."""

from custom_backend.dtypes import INT64, UINT32
from custom_backend.kernels.copy.copy import fill_positions
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import GRAIN
from custom_backend.kernels.pointwise.pointwise import Position
from custom_backend.kernels.random.draw import SamplerSpec, draw
from custom_backend.kernels.random.philox import PhiloxState
from custom_backend.kernels.sorting.radix_pairs import CPU_DIGIT_BITS, radix_pass, sort_pairs
from custom_backend.runtime.device import Device
from custom_backend.view import View, scratch

_KEY = SamplerSpec("long", "x")
_SPARE_KEY_BITS = 24  # an element ties with another once in 2^24 at most


def permutation(device: Device, rng_state: PhiloxState, count: int) -> View:
    keys, positions = (scratch(device, [count], INT64) for _ in range(2))
    draw(_KEY, rng_state, keys)
    bits = min((count.bit_length() + _SPARE_KEY_BITS + 7) // 8 * 8, 64)  # whole bytes
    known = CPU_DIGIT_BITS if count > GRAIN else 0
    if known or not device.schedule.is_cpu:
        fill_positions(positions, Position(0, (1,)))
    if not device.schedule.is_cpu:
        return sort_pairs(keys, positions, bits)[1]

    pair, spare = (
        (keys, positions),
        (scratch(device, [count], INT64), scratch(device, [count], INT64)),
    )
    starts = keys
    if known:
        starts = radix_pass(pair, spare, bits - known)
        pair, spare = spare, pair
    cells = scratch(device, [count], UINT32)
    device.launch(
        kernel(device, "random/randperm.cl", "sort_buckets"),
        device.schedule.chunks if known else 1,
        *(view.buffer for view in (*pair, starts, *spare, cells)),
        *longs(count, bits, known, starts.numel >> known),
    )
    return spare[1]
