"""Makes products take a form of the dot instructions other than the device's best."""

from contextlib import contextmanager
from functools import cache

import pytest

from custom_backend.kernels.matmul import dots, tiles
from custom_backend.runtime import devices, processor
from custom_backend.runtime.discovery import DeviceInfo

OTHER_ISAS = {"portable": None, "avx512bw": 16, "avx_vnni": 8, "avx2": 8}  # and their lanes


def request_isas(patch, names):
    """As if the process had started with this TORCH_CUSTOM_DOTS, until `patch` is undone."""
    patch.setenv("TORCH_CUSTOM_DOTS", names)
    patch.setattr(dots, "_requested_isas", cache(dots._requested_isas.__wrapped__))


@contextmanager
def only_isa(name):
    device = devices.get(0)
    lanes = OTHER_ISAS[name] or device.info.native_floats
    if OTHER_ISAS[name] and not (device.schedule.is_cpu and name in processor.features().split()):
        pytest.skip(f"needs {name}, on the cpu schedule")
    with pytest.MonkeyPatch.context() as patch:
        request_isas(patch, name)
        patch.setattr(DeviceInfo, "native_floats", lanes)
        patch.setattr(tiles, "_tiling", tiles._tiling.__wrapped__)
        chosen = dots.quad_isa(device.info, lanes)
        if name == "avx_vnni" != chosen:
            pytest.skip("the runtime compiles for an older processor than this")
        assert chosen == name
        yield
