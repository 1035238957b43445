"""Sends a DataLoader worker's device tensors as copies, and refuses any other sharing between processes.

OpenCL cannot share memory between processes. Elsewhere a copy would be wrong without a sign, since PyTorch
promises that the sender sees the receiver's writes.
"""

import threading
from functools import wraps
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch
from torch import UntypedStorage
from torch.multiprocessing import reductions
from torch.utils.data import get_worker_info


def install() -> None:
    ForkingPickler.register(UntypedStorage, _reduce)
    share, is_shared = UntypedStorage.share_memory_, UntypedStorage.is_shared

    @wraps(share)
    def share_memory_(storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        return _refuse() if _is_ours(storage) else share(storage, *args, **kwargs)

    UntypedStorage.share_memory_ = share_memory_  # type: ignore[method-assign]
    UntypedStorage.is_shared = lambda self: not _is_ours(self) and is_shared(self)  # type: ignore[method-assign]


def _is_ours(storage: Any) -> bool:
    return storage.device.type == "custom"


def _reduce(storage: UntypedStorage) -> Any:
    if not _is_ours(storage):
        return reductions.reduce_storage(storage)
    try:
        if get_worker_info() is None:
            _refuse()
        return _uploaded, (storage.cpu(), storage.device)
    except Exception as error:
        # A queue pickles on a thread of its own, which would print the error and leave the receiver waiting.
        if threading.current_thread().name != "QueueFeederThread":
            raise
        return _raise, (error,)


def _raise(error: Exception) -> NoReturn:
    raise error


def _uploaded(storage: UntypedStorage, device: torch.device) -> Any:
    return storage.to(device=device)


def _refuse() -> NoReturn:
    raise NotImplementedError(
        "Processes cannot share memory of the custom device. Send tensor.cpu(), and move it there."
    )
