import mmap

from custom_backend.runtime import pages


def test_a_buffer_gives_back_its_own_pages_and_no_others():
    size = 10 * mmap.PAGESIZE + 100
    parts = [pages.backing(size) for _ in range(6)]
    for number in range(6):
        parts[number][:] = bytes([101 + number]) * size
    middle = 1 if parts[0].obj is parts[2].obj else 4  # an arena may have filled up
    arena = parts[middle].obj
    del parts[middle]
    assert [set(part) for part in parts] == [{101 + n} for n in range(6) if n != middle]
    assert arena.find(bytes([101 + middle]) * (2 * mmap.PAGESIZE), 0) < 0
