"""Messages between the ranks of a group, through Gloo's point-to-point calls.

Those match by tag, and not by turn as Gloo's collectives do. So they may be made from any thread
without disturbing the order of the program's collectives on CPU tensors.
"""

from contextlib import suppress
from datetime import timedelta
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from torch_custom._compat import private

_FIRST_TAG = 2**30  # the program's own messages between CPU tensors keep the tags below
_LAST_TAG = 2**31 - 1  # nothing is ever sent under this one, or those just below it
COLLECTIVE_TAG = _FIRST_TAG + 1
USER_TAGS = 2**28
_FOREVER = timedelta(days=3650)  # Gloo has no value for that


def tags_of(user_tag: int) -> tuple[int, int, int]:
    """For the offer, the answer and the data of a send."""
    first = COLLECTIVE_TAG + 1 + 3 * user_tag
    return first, first + 1, first + 2


class Link:
    def __init__(self, group: ProcessGroup, timeout_ms: int = -1) -> None:
        self.group = group
        self.backend: Any = private.backend_of(group, torch.device("custom"))
        self.rank, self.size = group.rank(), group.size()
        # Each rank starts with its neighbour, so that they do not all turn to rank 0 at once.
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        # Left to themselves, these calls would miss a later `set_timeout`.
        own = timedelta(milliseconds=timeout_ms)
        self.timeout: timedelta = own if timeout_ms > 0 else self.backend.options._timeout

    def send(self, message: Tensor, peer: int, tag: int = COLLECTIVE_TAG) -> Work:
        return self.backend.send([message], peer, tag)

    def receive(self, message: Tensor, peer: int | None, tag: int = COLLECTIVE_TAG) -> Work:
        """Gloo ends the process if more arrives than `message` holds: agree on sizes first."""
        if peer is None:
            return self.backend.recv_anysource([message], tag)
        return self.backend.recv([message], peer, tag)

    def wait(self, *transfers: Work) -> None:
        for transfer in transfers:
            transfer.wait(self.timeout)

    def wait_for_peer(self, *transfers: Work) -> None:
        """Without a time-out: the peer may post its side of a send at any time."""
        for transfer in transfers:
            transfer.wait(_FOREVER)

    def sever(self) -> None:
        """Fail all that waits on the group, here and at the peers.

        On a time-out Gloo closes the connections of one network interface, which the tag picks.
        """
        tags = range(_LAST_TAG, _LAST_TAG - len(self.backend.options._devices), -1)
        for tag, peer in product(tags, self.peers):
            with suppress(RuntimeError):
                self.receive(host_buffer(1), peer, tag).wait(timedelta(milliseconds=1))


def host_buffer(nbytes: int) -> Tensor:
    """Gloo gets only bytes, since it lacks some dtypes."""
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def message_of(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
