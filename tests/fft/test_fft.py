import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import fft

from agreement import WHOLE_FLOATS, agree, noise, tensors
from custom_backend.kernels.core import constants
from custom_backend.kernels.fft import fft as launchers
from custom_backend.kernels.fft.lines import Capacity
from torch_custom import readback


def errors(shape, dtype=torch.float32):
    """Of each kind of transform, in last places of the whole result, against float64."""
    x, z = noise(shape, dtype), noise(shape, dtype.to_complex())
    cases = [(fft.fft, z), (fft.ifft, z), (fft.rfft, x), (lambda z: fft.irfft(z, shape[-1]), z)]
    for op, signal in cases:
        true = op(signal.to(torch.promote_types(signal.dtype, torch.float64)))
        with readback.strict():
            found = op(signal.custom()).cpu()
        yield (found - true).norm() / true.norm() / torch.finfo(dtype).eps


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(2, 1), (17, 16), (2, 60), (1, 77)])
def test_each_radix(shape):
    assert max(errors(shape)) < 2


@pytest.mark.kernels
@pytest.mark.parametrize("length", [96, 67])  # the second is prime, and above the largest radix
def test_lines_that_do_not_fit_in_one_launch(length, monkeypatch):
    monkeypatch.setattr(launchers, "capacity_for", lambda view: Capacity(1, 16))
    monkeypatch.setattr(launchers, "_WHOLE_TWIDDLES", 50)
    assert max(errors((1, length))) < 3


@pytest.mark.parametrize("dtype", WHOLE_FLOATS)
def test_real_sizes(dtype):
    long = [(40, 4096), (9, 2 * 10_007), (1, 3**10), (3, 1 << 17), (1, 61 * 59 * 53), (700, 441)]
    for shape in [*((3, length) for length in range(2, 70)), *long]:
        assert max(errors(shape, dtype)) < 6, shape


@given(st.data(), st.sampled_from(["forward", "backward", "ortho"]))
def test_any_layout_and_dimensions(data, norm):
    shape = data.draw(st.sampled_from([(4, 5, 6), (32, 3, 16), (2, 67, 2)]))
    dims = data.draw(st.permutations(range(3)))[: data.draw(st.integers(1, 3))]
    op = data.draw(st.sampled_from([fft.fftn, fft.ifftn, fft.rfftn, fft.irfftn]))
    is_real = op is fft.rfftn or data.draw(st.booleans())
    x = data.draw(tensors(shape, torch.float32 if is_real else torch.complex64, True))
    agree(lambda x: op(x, dim=dims, norm=norm), x, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("dtype", WHOLE_FLOATS)
def test_a_small_result_beside_a_large_one_is_kept(dtype):
    x = torch.tensor([1, 1e-30, 1, -1e-30], dtype=dtype)
    assert agree(fft.rfft, x, rtol=1e-6, atol=0)[1].imag.item() == -2 * x[1].item()


@pytest.mark.parametrize("length", [30, 67, 134, 8192])
def test_a_line_does_not_disturb_its_neighbours(length):
    x = noise((3, length), torch.float32)
    x[1, 2] = math.nan
    found = fft.rfft(x.custom()).cpu()
    assert found[1].isnan().all() and not found[::2, 0].imag.any()
    torch.testing.assert_close(found[::2], fft.rfft(x[::2]), rtol=1e-4, atol=1e-3)


def test_a_repeated_transform_is_one_launch_and_makes_no_table():
    x = noise((8, 400), torch.float32).custom()
    fft.rfft(x)
    with readback.track() as seen:
        fft.rfft(x), fft.rfft(x[:5])
    assert (seen.launches, seen.uploads) == (2, 0)


def test_a_dropped_table_outlives_the_plans_and_launches_that_use_it(monkeypatch):
    monkeypatch.setattr(constants, "_MAX_BYTES", 1)
    signals = [noise((length,), torch.float32) for length in (1 << 21, 400, 398)]
    for x in signals * 3:
        torch.testing.assert_close(fft.rfft(x.custom()).cpu(), fft.rfft(x), rtol=1e-4, atol=0.02)
    assert len(constants._entries) == 1


@pytest.mark.parametrize("shape", [(1, 100_003), (64, 10_007), (1, 3**11), (2, 1 << 18), (9, 441)])
def test_working_memory_is_within_three_times_the_operands(shape):
    x = noise(shape, torch.float32).custom()
    torch.custom.reset_peak_memory_stats()
    before = torch.custom.memory_allocated()
    result = fft.rfft(x).nbytes
    assert torch.custom.max_memory_allocated() - before - result <= 3 * (x.nbytes + result)
