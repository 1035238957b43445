"""Makes the test's device say of itself what a GPU would."""

import dataclasses
from contextlib import contextmanager
from itertools import count

from custom_backend.runtime import devices, tuning

_serials = count(1)


@contextmanager
def as_gpu(**claims):
    """On the gpu schedule. Its sizes are unlike any before, so no kernel or plan is found again."""
    device = devices.get(0)
    info, schedule = device.info, device.schedule
    sizes = tuning.usual(info, "gpu")
    sizes = sizes._replace(groups_per_unit=sizes.groups_per_unit + next(_serials))
    try:
        devices.available()[0] = device.info = dataclasses.replace(info, **claims)
        device.schedule = schedule._replace(name="gpu", sizes=sizes)
        yield device
    finally:
        devices.available()[0], device.info, device.schedule = info, info, schedule
