"""Checks a rank's tensors, and says what it will send and expect. Planning writes to none of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from custom_backend.kernels.collectives.all_reduce import REDUCTIONS
from custom_backend.kernels.copy.copy import contiguous_copy, copy
from custom_backend.kernels.core import bounds
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.view import View, scratch
from torch_custom._device.memory import TORCH_DTYPES, view_of
from torch_custom._dispatch.placement import same_device, writable
from torch_custom.ops.collectives import exchanges
from torch_custom.ops.collectives.exchanges import part
from torch_custom.ops.collectives.link import Link

_Piece = tuple[View, str]  # flat, with the form that the two ranks must agree on


def signature_of(tensor: Tensor) -> str:
    """As with Gloo and NCCL, the ranks' shapes may differ if their counts of elements do not."""
    return f"{str(tensor.dtype).removeprefix('torch.')}[{tensor.numel()}]"


class Collective:
    """One call. The coalesced forms add several exchanges to it."""

    def __init__(self, link: Link, name: str) -> None:
        self.link = link
        self.call = name  # the same on all ranks
        self.sent: dict[int, str] = {}
        self.expected: dict[int, str] = {}
        self.factor: Tensor | None = None  # of PREMUL_SUM
        self._steps: list[Callable[[], None]] = []
        self._copies_back: list[tuple[View, View]] = []
        self._first: Tensor | None = None

    def run(self) -> None:
        for step in self._steps:
            step()
        for target, staged in self._copies_back:
            copy(target, staged)

    def source(self, tensor: Tensor) -> _Piece:
        view = self._view(tensor)
        view = view if tensor.is_contiguous() else contiguous_copy(view)
        return view.shaped((view.numel,), (1,)), signature_of(tensor)

    def target(self, tensor: Tensor, is_read: bool = False) -> _Piece:
        writable(tensor)
        view = self._view(tensor)
        if not tensor.is_contiguous():
            staged = (
                contiguous_copy(view) if is_read else scratch(view.device, view.sizes, view.dtype)
            )
            self._copies_back.append((view, staged))
            view = staged
        return view.shaped((view.numel,), (1,)), signature_of(tensor)

    def _view(self, tensor: Tensor) -> View:
        if self._first is None:
            self._first = tensor
        if same_device(self._first, tensor).type != "custom":
            raise RuntimeError(
                f"{self.call} got tensors on the custom device and on {tensor.device}."
            )
        view = view_of(tensor)
        bounds.raise_pending(view.device)  # what a failed op left must not spread to other ranks
        return view

    def each(self, kind: Callable[[Tensor], _Piece], tensors: Sequence[Tensor]) -> list[_Piece]:
        if len(tensors) != self.link.size:
            raise ValueError(
                f"{self.call} needs a list of {self.link.size} tensors, one for each rank, "
                f"not {len(tensors)}."
            )
        return [kind(tensor) for tensor in tensors]

    def shares(self, whole: _Piece, like: Tensor) -> list[_Piece]:
        """Equal parts of `whole`, each of which stands for a tensor such as `like`."""
        (flat, signature), count = whole, like.numel()
        if flat.numel != count * self.link.size or flat.dtype is not view_of(like).dtype:
            raise ValueError(
                f"{self.call} needs a tensor that holds {self.link.size} times {signature_of(like)}, "
                f"not {signature}."
            )
        return [
            (part(flat, rank * count, count), signature_of(like)) for rank in range(self.link.size)
        ]

    def split(self, whole: _Piece, shape: Sequence[int], rows: Sequence[int]) -> list[_Piece]:
        """Parts of `whole` with that many rows each, or else equal ones."""
        flat, ranks = whole[0], self.link.size
        if not shape:
            raise ValueError(f"{self.call} cannot split a tensor without dimensions.")
        rows = rows or [shape[0] // ranks] * ranks
        if len(rows) != ranks or min(rows) < 0 or sum(rows) != shape[0]:
            raise ValueError(
                f"{self.call} cannot split {list(shape)} into {list(rows)} for {ranks} ranks."
            )
        counts = [count * prod(shape[1:]) for count in rows]
        return [
            (part(flat, end - count, count), f"{count} elements of {flat.dtype}")
            for count, end in zip(counts, accumulate(counts), strict=True)
        ]

    def rooted(self, root: int) -> bool:
        """Whether this rank is the root."""
        if not 0 <= root < self.link.size:
            raise ValueError(f"{self.call} got the root {root} in a group of {self.link.size}.")
        self.call += f" (root {root})"
        return self.link.rank == root

    def _declare(self, outgoing: Mapping[int, _Piece], incoming: Mapping[int, _Piece]) -> None:
        own_rank = self.link.rank
        if own_rank in outgoing and outgoing[own_rank][1] != incoming[own_rank][1]:
            raise ValueError(
                f"{self.call} cannot put this rank's own {outgoing[own_rank][1]} into {incoming[own_rank][1]}."
            )
        for signatures, pieces in ((self.sent, outgoing), (self.expected, incoming)):
            for peer, (_, signature) in pieces.items():
                signatures[peer] = (
                    f"{signatures[peer]} and {signature}" if peer in signatures else signature
                )

    def exchange(self, outgoing: Mapping[int, _Piece], incoming: Mapping[int, _Piece]) -> None:
        """Keys are ranks, and this one is in both mappings or in neither."""
        self._declare(outgoing, incoming)
        link, own_rank = self.link, self.link.rank
        sources = {rank: view for rank, (view, _) in outgoing.items()}
        targets = {rank: view for rank, (view, _) in incoming.items()}
        if own_rank in sources and _coincide(sources[own_rank], targets[own_rank]):
            del sources[own_rank], targets[own_rank]
        sources = {rank: _apart(view, targets.values()) for rank, view in sources.items()}

        def run() -> None:
            if own_rank in sources:
                copy(targets.pop(own_rank), sources.pop(own_rank))
            in_turn = {peer: sources[peer] for peer in link.peers if peer in sources}
            exchanges.exchange(link, in_turn, targets)

        self._steps.append(run)

    def all_gather(self, targets: Sequence[_Piece], tensor: Tensor) -> None:
        self.exchange(
            dict.fromkeys(range(self.link.size), self.source(tensor)), dict(enumerate(targets))
        )

    def broadcast(self, tensor: Tensor, root: int) -> None:
        flat, signature = self.source(tensor) if self.rooted(root) else self.target(tensor)
        self.call += f" of {signature}"
        self._steps.append(lambda: exchanges.broadcast(self.link, flat, root))

    def reduce(self, tensor: Tensor, reduction: str, root: int | None = None) -> None:
        real = real_parts(tensor, reduction)
        is_written = root is None or self.rooted(root)
        flat, _ = self.target(real, is_read=True) if is_written else self.source(real)
        self._name_reduction(reduction, flat)
        self.call += f" of {signature_of(tensor)}"
        own = self._premultiplied(flat, in_place=is_written)
        self._steps.append(lambda: exchanges.reduce(self.link, reduction, own, root))

    def reduce_scatter(self, out: Tensor, pieces: Sequence[_Piece], reduction: str) -> None:
        target = self.target(out)
        flat, own_rank = target[0], self.link.rank
        self._name_reduction(reduction, flat)
        self._declare(dict(enumerate(pieces)), dict.fromkeys(range(self.link.size), target))
        if any(view.dtype is not flat.dtype for view, _ in pieces):
            raise ValueError(f"{self.call} needs tensors of one dtype.")
        inputs = [
            view if rank == own_rank and _coincide(view, flat) else _apart(view, [flat])
            for rank, (view, _) in enumerate(pieces)
        ]
        inputs = [self._premultiplied(view, in_place=False) for view in inputs]
        self._steps.append(lambda: exchanges.reduce_scatter(self.link, reduction, inputs, flat))

    def _premultiplied(self, flat: View, in_place: bool) -> View:
        if self.factor is None:
            return flat
        wide = flat.dtype.widened
        product = flat if in_place else scratch(flat.device, flat.sizes, flat.dtype)
        factor = view_of(
            self.factor.reshape(()).to(f"custom:{flat.device.index}", TORCH_DTYPES[wide], copy=True)
        )
        self._steps.append(
            lambda: apply(Formula("a * b", (wide, wide), wide, wide), product, [flat, factor])
        )
        return product

    def _name_reduction(self, reduction: str, array: View) -> None:
        if reduction not in REDUCTIONS:
            raise NotImplementedError(f"The custom device has no ReduceOp.{reduction}.")
        if array.dtype.kind not in REDUCTIONS[reduction][1]:
            raise TypeError(f"ReduceOp.{reduction} does not apply to {array.dtype}.")
        self.call += f" {reduction}"


def real_parts(tensor: Tensor, reduction: str) -> Tensor:
    """Complex numbers are summed part by part."""
    is_linear = reduction in ("SUM", "AVG", "PREMUL_SUM")
    return torch.view_as_real(tensor) if tensor.is_complex() and is_linear else tensor


def _coincide(first: View, second: View) -> bool:
    return first.has_span_of(second)


def _apart(source: View, targets: Iterable[View]) -> View:
    return contiguous_copy(source) if any(map(source.may_overlap, targets)) else source
