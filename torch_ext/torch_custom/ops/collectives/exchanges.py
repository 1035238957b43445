"""The patterns of messages. Operands are flat, contiguous, and of sizes that the ranks agree on.

Each works in rounds, so that staging on the host stays bounded.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor

from custom_backend.kernels.collectives.all_reduce import join
from custom_backend.kernels.core import transfers
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.view import View, scratch
from torch_custom._device.memory import host_bytes
from torch_custom.ops.collectives.link import COLLECTIVE_TAG, Link, host_buffer

# The most that a rank sends, and receives, in one round. Smaller rounds measured slower: each
# message wakes Gloo's thread, which competes with the ranks for cores.
ROUND_BYTES = 32 << 20

_spare_staging: list[Tensor] = []


class _Staging:
    """Host memory for one round."""

    def __init__(self, memory: Tensor) -> None:
        self._free = memory

    def buffer_for(self, piece: View) -> Tensor:
        nbytes = piece.numel * piece.dtype.size
        buffer, self._free = self._free.split_with_sizes([nbytes, len(self._free) - nbytes])
        return buffer

    def download(self, piece: View) -> Tensor:
        """Leaves deferred bounds errors alone: by now they belong to later ops of the program."""
        buffer, start = self.buffer_for(piece), piece.offset * piece.dtype.size
        piece.device.download(host_bytes(buffer), piece.buffer, start, "communication")
        return buffer


@contextmanager
def _staging() -> Iterator[_Staging]:
    """Kept for the next round, to save its page faults, unless a failure leaves Gloo holding it."""
    try:
        memory = _spare_staging.pop()
    except IndexError:
        memory = host_buffer(2 * ROUND_BYTES)
    yield _Staging(memory)
    _spare_staging[:] = [memory]


def _piece_length(array: View, pieces: int) -> int:
    return ROUND_BYTES // max(pieces, 1) // array.dtype.size


def part(flat: View, start: int, length: int) -> View:
    """Cut short, or empty, where it passes the end."""
    start = min(start, flat.numel)
    return flat.shaped((min(length, flat.numel - start),), (1,), start)


def _swap(
    link: Link,
    outgoing: Mapping[int, View],
    incoming: Mapping[int, View],
    tag: int = COLLECTIVE_TAG,
) -> None:
    with _staging() as staging:
        buffers = {
            peer: staging.buffer_for(piece) for peer, piece in incoming.items() if piece.numel
        }
        arrivals = {peer: link.receive(buffer, peer, tag) for peer, buffer in buffers.items()}
        staged: dict[tuple[int, int, int], Tensor] = {}  # one download serves all who get a piece
        sent = []
        for peer, piece in outgoing.items():
            if piece.numel:
                key = (id(piece.buffer), piece.offset, piece.numel)
                if key not in staged:
                    staged[key] = staging.download(piece)
                sent.append(link.send(staged[key], peer, tag))
        for peer, arrival in arrivals.items():
            link.wait(arrival)
            transfers.upload(incoming[peer], host_bytes(buffers[peer]))
        link.wait(*sent)


def exchange(
    link: Link,
    outgoing: Mapping[int, View],
    incoming: Mapping[int, View],
    tag: int = COLLECTIVE_TAG,
) -> None:
    """Send one array to each of some peers, and receive one from each of some."""

    def length(array: View) -> int:
        return _piece_length(array, len(link.peers) if tag == COLLECTIVE_TAG else 1)

    def pieces(arrays: Mapping[int, View], number: int) -> dict[int, View]:
        return {
            peer: part(array, number * length(array), length(array))
            for peer, array in arrays.items()
        }

    arrays = (*outgoing.values(), *incoming.values())
    for number in range(max((ceil_div(array.numel, length(array)) for array in arrays), default=0)):
        _swap(link, pieces(outgoing, number), pieces(incoming, number), tag)


def broadcast(link: Link, array: View, root: int) -> None:
    """Along a chain of the ranks, so that each sends the array once at most."""
    if not link.peers:
        return
    after, before = link.peers[0], link.peers[-1]
    length = _piece_length(array, len(link.peers))  # a longer chain fills sooner with short pieces
    for start in range(0, array.numel, length):
        piece = part(array, start, length)
        if link.rank == root:
            _swap(link, {after: piece}, {})
            continue
        with _staging() as staging:
            buffer = staging.buffer_for(piece)
            link.wait(link.receive(buffer, before))
            sent = [] if after == root else [link.send(buffer, after)]
            transfers.upload(piece, host_bytes(buffer))
            link.wait(*sent)


def _reduce_pieces(link: Link, reduction: str, pieces: Sequence[View], out: View) -> None:
    """Reduce-scatter: rank r gets every rank's chunk r, and reduces them."""
    count, own_rank = out.numel, link.rank
    received = scratch(out.device, [count * len(link.peers)], out.dtype)
    slots = {peer: part(received, (peer - (peer > own_rank)) * count, count) for peer in link.peers}
    _swap(link, {peer: pieces[peer] for peer in link.peers}, slots)
    if count:
        join(reduction, out, pieces[own_rank], received, own_rank, link.size)


def reduce_scatter(link: Link, reduction: str, inputs: Sequence[View], out: View) -> None:
    length = _piece_length(out, len(link.peers))
    for start in range(0, max(array.numel for array in inputs), length):
        pieces = [part(array, start, length) for array in inputs]
        _reduce_pieces(link, reduction, pieces, part(out, start, length))


def reduce(link: Link, reduction: str, array: View, root: int | None) -> None:
    """In place on the root, or on every rank if there is none.

    A reduce-scatter, then a gather. So each rank sends under twice the array's size, and all get the
    same bytes whatever their devices.
    """
    is_wanted_here = root in (None, link.rank)
    wanted_by = [peer for peer in link.peers if root in (None, peer)]
    length = _piece_length(array, len(link.peers)) * link.size
    for start in range(0, array.numel, length):
        chunk = part(array, start, length)
        share = ceil_div(chunk.numel, link.size)
        pieces = [part(chunk, rank * share, share) for rank in range(link.size)]
        own = pieces[link.rank]
        joined = own if is_wanted_here else scratch(own.device, own.sizes, own.dtype)
        _reduce_pieces(link, reduction, pieces, joined)
        incoming = {peer: pieces[peer] for peer in link.peers if is_wanted_here}
        _swap(link, dict.fromkeys(wanted_by, joined), incoming)
