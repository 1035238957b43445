"""Steps for `torch-custom check` that fail as a bad driver makes them. Its child imports them."""

import time

import torch

from custom_backend.runtime import devices


def does_not_build():
    devices.get(0).build("kernel void unbuildable(void) { no_such_function(); }", "unbuildable")


def crashes():
    source = "kernel void wild(global long *x) { *(volatile global int *)x[0] = 1; }"
    torch.custom.compile_shader(source).wild(torch.tensor([8], device="custom"))


def hangs():
    time.sleep(600)
