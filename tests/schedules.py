"""Puts the device on the gpu schedule for a while, with any count of units and any sizes."""

from contextlib import contextmanager

from custom_backend.runtime import devices, tuning
from custom_backend.runtime.schedule import Schedule


@contextmanager
def gpu_schedule(units=None, **sizes):
    device = devices.get(0)
    before = device.schedule
    usual = tuning.usual(device.info, "gpu")
    device.schedule = Schedule("gpu", units or before.units, usual._replace(**sizes))
    try:
        yield device
    finally:
        device.schedule = before
