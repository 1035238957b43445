"""Tries a kernel in a child process, since a compiler aborts on an instruction that it lacks."""

import json
import os
import resource
import signal
import subprocess
import sys

import pyopencl as cl

from custom_backend.runtime import programs
from custom_backend.runtime.discovery import DeviceInfo, discover

_PATIENCE_SECONDS = 120
_DOES_NOT_BUILD = 3
# Any other failure, such as a kill or a busy device, says nothing about the kernel.
_VERDICTS = (0, _DOES_NOT_BUILD, -signal.SIGABRT, -signal.SIGILL, -signal.SIGSEGV, -signal.SIGTRAP)


def result_of(info: DeviceInfo, source: str, memory: bytes, group: int = 1) -> bytes:
    """`memory` after one work-group of `probe(global *)` has run on it. Empty if that fails."""
    path = programs.binary_path(info, "probe", source, memory, group)
    known = programs.load(path)
    if known is not None:
        return known
    device = [info.platform, info.name]
    request = {"device": device, "source": source, "memory": memory.hex(), "group": group}
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=json.dumps(request).encode(),
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
    except (OSError, subprocess.TimeoutExpired):
        return b""
    result = child.stdout[-len(memory) :] if child.returncode == 0 else b""
    if child.returncode in _VERDICTS or b"LLVM ERROR" in child.stderr:
        programs.store(path, result)
    return result


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    request = json.load(sys.stdin)
    info = next(
        found_info
        for found_info in discover()
        if [found_info.platform, found_info.name] == request["device"]
    )
    context = cl.Context([info.handle])
    try:
        program = programs.built(context, info, request["source"])
    except cl.Error:
        sys.exit(_DOES_NOT_BUILD)
    memory, queue = bytearray.fromhex(request["memory"]), cl.CommandQueue(context)
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=memory)
    cl.Kernel(program, "probe")(queue, (request["group"],), (request["group"],), buffer)
    cl.enqueue_copy(queue, memory, buffer)
    sys.stdout.buffer.write(memory)


if __name__ == "__main__":
    _serve()
