"""Turns custom:0, for the rest of the process, into a large GPU on paper.

Launches are listed, and nothing is built or run. Nothing in the list depends on the real device.
"""

import dataclasses
import mmap
import os
import re
import sys
import tempfile
import warnings
from contextlib import nullcontext
from math import prod
from types import SimpleNamespace
from typing import NamedTuple

import pyopencl as cl
import torch

from custom_backend.kernels.core import library
from custom_backend.runtime import devices, native, probe, tuning
from custom_backend.runtime.buffer import Buffer
from custom_backend.runtime.schedule import Schedule
from custom_backend.view import View
from torch_custom import readback

UNITS = 128
COUNT = 60_000  # what the download of a count reads. Any other reads zeros.
_LIMITS = {"max_work_group_size": 256, "local_mem_size": 48 << 10, "native_vector_width_float": 1}


class Program(NamedTuple):
    kernel: str  # its file and its name, such as "copy/transpose.cl transpose"
    source: str


class Launch(NamedTuple):
    program: Program
    groups: int
    items: int
    operands: list[int]  # the elements of each array that it is given
    arguments: tuple


class PaperGpu:
    def __init__(self):
        self.launches = []
        self.device = device = devices.get(0)
        device.build, device.launch_grid = self._build, self._launch
        device.upload, device.download = lambda *_: None, self._download
        device.max_argument_bytes = 4096
        View.buffer = property(self._buffer_of)
        device.allocate = self._allocate
        # Inductor folds constants on the device, so what it makes here must not be kept.
        self._inductor_cache = tempfile.TemporaryDirectory()
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = self._inductor_cache.name
        probe.result_of = self._probe
        self.become()

    def become(self, extensions="", answers=(), **facts):
        """`answers` are to a vendor's own queries, and `facts` are fields of DeviceInfo."""
        handle = SimpleNamespace(extensions=extensions, **dict(answers), **_LIMITS)
        usual = {"kind": "gpu", "name": "a GPU on paper", "runtime": "paper", "has_float64": True}
        usual |= {"vendor": 0, "compute_units": UNITS, "handle": handle}
        usual |= {"rounds_division": True, "has_fma": True, "keeps_subnormals": True}
        info = dataclasses.replace(self.device.info, **usual | facts)
        self.device.info = devices.available()[0] = info
        self.device.schedule = Schedule("gpu", UNITS, tuning.usual(info, "gpu"))
        torch.compiler.reset()
        for name, module in list(sys.modules.items()):
            for member in (
                vars(module).values() if name.startswith("custom_backend.kernels.") else ()
            ):
                if (
                    hasattr(member, "cache_info") and member.cache_info().maxsize
                ):  # plans for a device
                    member.cache_clear()

    def launches_of(self, make, watcher=None):
        """Those of the call that `make` returns. The tensors that it makes are on the device."""
        with warnings.catch_warnings(action="ignore"):
            with torch.device("custom"):
                call = make()
            self.launches = []
            with readback.strict(), watcher or nullcontext():
                call()
        return self.launches

    def _allocate(self, nbytes, in_own_pages=True):
        """Fresh pages, because `item()` reads the real buffer."""
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        memory = cl.Buffer(self.device.context, cl.mem_flags.USE_HOST_PTR, nbytes, pages)
        return self.device.wrap_buffer(memory)

    def _buffer_of(self, view):
        """A launcher asks each view for its buffer just before the launch."""
        pairs = zip(view.sizes, view.strides, strict=True)
        view[0].elements = prod(size for size, stride in pairs if stride)
        return view[0]

    def _build(self, source, name):
        caller = sys._getframe(1)
        is_written = caller.f_code is library.kernel.__code__
        file = caller.f_locals["file"].split()[-1] if is_written else None
        if "#define FUSES 1" in source:
            file = caller.f_back.f_locals["file"]
            is_written = name == "finish_splits"  # it has no form without generated text
        file = file or ("fusion/flex_attention.cl" if name == "forward" else "fusion/loops.cl")
        return Program(f"{file} {name if is_written else 'generated'}", _without_comments(source))

    def _launch(self, program, items, group, arguments, is_divisible=False):
        native.mark_uncacheable("nothing was launched")
        buffers = dict.fromkeys(argument for argument in arguments if type(argument) is Buffer)
        operands = [getattr(buffer, "elements", 0) for buffer in buffers]
        self.launches.append(
            Launch(program, prod(items) // prod(group), prod(items), operands, arguments)
        )

    def _probe(self, info, source, memory, group):
        """Matrix units pass their self-test, whose program is listed like any other."""
        program = Program("matmul/unit_probe.cl probe", _without_comments(source))
        self.launches.append(Launch(program, 1, group, [], ()))
        return b"the same in every form"

    def _download(self, host, buffer, offset, purpose, keeps_plan=False):
        native.mark_uncacheable("nothing was read")
        host = host.cast("B")
        host[:] = bytes(len(host))
        if purpose == "size" and len(host) == 8:
            host[:] = COUNT.to_bytes(8, sys.byteorder)


def _without_comments(source):
    return re.sub(r"[ \t]*//.*", "", source)
