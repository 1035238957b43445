"""Devices, buffers, queues and programs. The runtime knows no ops."""

import os

# PyOpenCL's own cache fails on an unusable folder and stalls on a leftover lock; see programs.py.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
