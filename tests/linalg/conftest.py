import pytest

from custom_backend.kernels.linalg import team


@pytest.fixture
def small_blocks(monkeypatch):
    """A matrix of order 7 then takes every path that a large one does."""
    blocks = team.Blocking(unblocked=4, panel=2, cached_bytes=100, steps=24)
    monkeypatch.setattr(team, "BLOCKING", {"cpu": blocks, "gpu": blocks})
    monkeypatch.setattr(team, "_TINY", 0)
