import gc

import pytest
import torch

import processes

MIB = 1 << 20


def mebibytes(count):
    return torch.empty(int(count * MIB), dtype=torch.uint8, device="custom")


@pytest.fixture(autouse=True)
def empty_cache():
    torch.custom.init()
    gc.collect()
    torch.custom.empty_cache()


@pytest.fixture
def budget_of_64_more_mebibytes():
    total = torch.custom.mem_get_info()[1]
    torch.custom.set_per_process_memory_fraction(
        (torch.custom.memory_reserved() + 64 * MIB) / total
    )
    yield
    torch.custom.set_per_process_memory_fraction(1.0)


def test_statistics_and_caching():
    before = torch.custom.memory_allocated()
    torch.custom.reset_peak_memory_stats()
    x = mebibytes(8)
    address = x.data_ptr()
    assert torch.custom.memory_allocated() == before + 8 * MIB
    del x
    assert torch.custom.memory_allocated() == before
    assert torch.custom.max_memory_allocated() == torch.custom.memory_reserved() == before + 8 * MIB
    assert mebibytes(7.9).data_ptr() == address
    torch.custom.empty_cache()
    assert torch.custom.memory_reserved() == before


def test_out_of_memory_then_work_goes_on(budget_of_64_more_mebibytes):
    kept = mebibytes(40).fill_(3)
    with pytest.raises(torch.OutOfMemoryError, match=r" out of memory\."):
        kept + 1
    with pytest.raises(torch.OutOfMemoryError):
        kept.resize_(80 * MIB)
    assert kept.shape == (40 * MIB,) and (kept[-2:] + 1).tolist() == [4, 4]
    del kept
    assert mebibytes(60).fill_(1)[-1].item() == 1  # only fits once the cached block is released


def test_out_of_memory_inside_a_checked_write(budget_of_64_more_mebibytes):
    x, i = torch.zeros(1000, device="custom"), torch.full((7 * MIB,), 2000, device="custom")
    with pytest.raises(torch.OutOfMemoryError):
        x[i] = 1.0
    assert not x[i[:3] * 0].any()


def test_more_than_the_device_holds():
    with pytest.raises(torch.OutOfMemoryError, match="in one tensor"):
        mebibytes(1 << 30)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.empty(2**62, 8, device="custom"),
        lambda: torch.empty(2**62, device="custom"),
        lambda: torch.empty_strided((3,), (2**62,), device="custom"),
        lambda: torch.empty(1, device="custom").resize_(2**40, 2**40),
    ],
)
def test_size_overflow(make):
    with pytest.raises(RuntimeError, match="overflow"):
        make()


def test_growing_shapes_do_not_pile_up_in_the_cache():
    code = """
        for size in range(1, 400):
            torch.empty(size << 20, dtype=torch.uint8, device="custom")
        print(torch.custom.max_memory_reserved() / torch.custom.max_memory_allocated())
    """
    assert float(processes.output_of(code)) <= 2


def test_a_freed_block_is_reused_while_kernels_are_queued(queued):
    x = torch.zeros(1000, device="custom")
    x + 1
    grown = torch.custom.memory_stats()["num_device_alloc"]
    for _ in range(3000):
        x = x + 1
    assert torch.custom.memory_stats()["num_device_alloc"] == grown
    assert x.tolist() == [3000] * 1000


def test_threads_grow_and_release_at_once_without_deadlock():
    """Both call into Python, which waits for the GIL, while other threads free with it held."""
    code = """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-6)
        def work(number):
            for step in range(1, 150):
                x = torch.full((step * 300,), number, device="custom")
                torch.custom.empty_cache()
            return x.sum().item() // len(x)
        print(list(ThreadPoolExecutor(4).map(work, range(4))))
    """
    assert processes.output_of(code) == "[0, 1, 2, 3]"


def test_a_growing_tensor_leaves_no_trail_of_cached_blocks():
    torch.custom.empty_cache()
    before = torch.custom.memory_reserved()
    for kilobytes in range(100, 2000, 10):
        grown = torch.empty(kilobytes * 1024, dtype=torch.uint8, device="custom")
    assert torch.custom.memory_reserved() - before < 4 * grown.nbytes
