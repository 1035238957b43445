"""Real processes, joined in a process group on the loopback interface."""

import io
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import distributed

from custom_gate.comparing import placement

GROUP_TIMEOUT = timedelta(seconds=120)
# Ranks are forked from a server that has imported these, and has opened no device.
_SLOW_IMPORTS = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint.state_dict",
]
_PROCESSES = multiprocessing.get_context("forkserver")


class Rank(NamedTuple):
    number: int
    size: int
    device: torch.device
    folder: Path  # shared by the ranks


class World:
    def __init__(self, size: int, device: str) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="custom-gate-world-")
        self._pipes: list[Connection] = []
        self._processes = []
        _PROCESSES.set_forkserver_preload([__name__, *_SLOW_IMPORTS])
        for number in range(size):
            ours, theirs = _PROCESSES.Pipe()
            arguments = (theirs, number, size, device, self._folder.name)
            self._processes.append(_PROCESSES.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def outcomes(self, program: Callable[..., Any], *arguments: Any) -> list[Any]:
        """What `program(rank, *arguments)` returned or raised on each rank."""
        for pipe in self._pipes:
            pipe.send_bytes(_packed((program, arguments)))
        deadline = time.monotonic() + GROUP_TIMEOUT.total_seconds() + 30
        return [_answer(pipe, deadline) for pipe in self._pipes]

    def run(self, program: Callable[..., Any], *arguments: Any) -> list[Any]:
        results = self.outcomes(program, *arguments)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def close(self) -> None:
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._folder.cleanup()


def _packed(value: Any) -> bytes:
    """A pipe's own pickling would share tensors' memory, and plain pickling loses some dtypes."""
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def _unpacked(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=False)


def _answer(pipe: Connection, deadline: float) -> Any:
    try:
        if pipe.poll(max(deadline - time.monotonic(), 0)):
            return _unpacked(pipe.recv_bytes())
    except (EOFError, OSError):
        return ChildProcessError("a rank died")
    return TimeoutError("a rank did not answer")


def _join(number: int, size: int, name: str, folder: Path) -> Rank:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(number), LOCAL_WORLD_SIZE=str(size))
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    placement.load_backend(name)
    device = torch.device(name)
    if device.type not in distributed.Backend.default_device_backend_map:
        raise NotImplementedError(f"torch.distributed has no backend for {name}")
    if device.index is None:
        device = torch.device(device.type, number % torch.accelerator.device_count())
    torch.accelerator.set_device_index(device)
    store = distributed.FileStore(str(folder / "store"), size)
    distributed.init_process_group(store=store, rank=number, world_size=size, timeout=GROUP_TIMEOUT)
    return Rank(number, size, device, folder)


def _serve(pipe: Connection, number: int, size: int, device: str, folder: str) -> None:
    rank = None
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            rank = rank or _join(number, size, device, Path(folder))
            program, arguments = _unpacked(request)
            host_ops: set[str] = set()
            with placement.watch(rank.device, host_ops, may_download=True):
                outcome = program(rank, *arguments)
            if host_ops:  # the gate's own counters cannot see into this process
                raise NotImplementedError(f"{', '.join(sorted(host_ops))} ran on the host")
        except Exception as error:
            outcome = error
        pipe.send_bytes(_packed(outcome))
