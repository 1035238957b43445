"""Launches radix_pairs.cl."""

import pyopencl as cl

from custom_backend.dtypes import INT64
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.scan import counts_to_starts
from custom_backend.kernels.core.walk import ceil_div, chunk_size
from custom_backend.runtime.buffer import Argument
from custom_backend.view import View, scratch

CPU_DIGIT_BITS, _GPU_DIGIT_BITS = 8, 4
_Pair = tuple[View, View]  # keys and payloads: scratch arrays of one dtype


def sort_pairs(keys: View, payloads: View, key_bits: int) -> _Pair:
    """Stably sort by the keys' low bits. Both arrays are used up."""
    device, count = keys.device, keys.numel
    pair = (keys, payloads)
    spare = (scratch(device, [count], keys.dtype), scratch(device, [count], keys.dtype))
    for shift in range(0, key_bits, _digit_bits(keys)):
        radix_pass(pair, spare, shift)
        pair, spare = spare, pair
    return pair


def _digit_bits(keys: View) -> int:
    return CPU_DIGIT_BITS if keys.device.schedule.is_cpu else _GPU_DIGIT_BITS


def radix_pass(pair: _Pair, into: _Pair, shift: int) -> View:
    """Stably order by one digit. On the cpu schedule, returns where each digit's share of each chunk starts."""
    keys, digit_bits = pair[0], _digit_bits(pair[0])
    device, count = keys.device, keys.numel
    chunk = min(chunk_size(device.schedule, count), 2**31)
    chunks = ceil_div(count, chunk)
    items = chunks * device.schedule.group

    def program(name: str) -> cl.Kernel:
        return kernel(device, "sorting/radix_pairs.cl", name, KEY=keys.dtype, DIGIT_BITS=digit_bits)

    digits, is_cpu = 1 << digit_bits, device.schedule.is_cpu
    starts = scratch(device, [chunks * digits + (1 if is_cpu else digits)], INT64)
    arguments: list[Argument] = [*longs(count, chunk, shift), starts.buffer]
    device.launch(program("histogram"), items, keys.buffer, *arguments)
    if is_cpu:
        counts_to_starts(starts)
    else:
        device.launch(
            program("scan_digits"), digits * device.schedule.group, starts.buffer, *longs(chunks)
        )
    device.launch(program("distribute"), items, *(view.buffer for view in pair + into), *arguments)
    return starts
