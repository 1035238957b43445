"""What each rank does in the collectives suite, and beside it, what that must give."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

from custom_gate.suites._world import Rank

_JOINS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def _renamed(module: Any, name: str, before: str) -> Callable[..., Any]:
    return getattr(module, name, None) or getattr(module, before)


all_gather_single = _renamed(distributed, "all_gather_single", "all_gather_into_tensor")
reduce_scatter_single = _renamed(distributed, "reduce_scatter_single", "reduce_scatter_tensor")
_gathered = _renamed(functional, "all_gather_single", "all_gather_tensor")
_scattered = _renamed(functional, "reduce_scatter_single", "reduce_scatter_tensor")


class Operands(NamedTuple):
    """Names every rank's tensors, so that any process can make any of them."""

    dtype: torch.dtype = torch.float32
    shape: tuple[int, ...] = (7, 43)
    has_gaps: bool = False
    reduction: str = "SUM"

    @property
    def op(self) -> Any:
        return getattr(ReduceOp, self.reduction)

    def of(self, rank: int, part: int = 0, rows: int | None = None) -> Tensor:
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        generator = torch.Generator().manual_seed(100 * rank + part)
        if not self.dtype.is_floating_point:  # the whole range, so that sums and products wrap
            bits = torch.empty(shape, dtype=torch.int64).random_(
                -(2**63), None, generator=generator
            )
            return bits.to(self.dtype)
        values = 3 * torch.randn(shape, dtype=torch.float64, generator=generator)
        specials = [math.inf, -math.inf, -0.0, math.nan if rank == 1 else 1, 60000]
        if values.numel() > 2 * len(specials):
            values.view(-1)[: len(specials)] = torch.tensor(specials)
        return values.to(self.dtype)

    def placed(self, me: Rank, values: Tensor) -> Tensor:
        if not self.has_gaps:
            return values.to(me.device)
        spread = torch.stack([values.permute(*reversed(range(values.dim())))] * 2, -1)
        return spread.to(me.device)[..., 1].permute(*reversed(range(values.dim())))

    def mine(self, me: Rank, part: int = 0, rows: int | None = None) -> Tensor:
        return self.placed(me, self.of(me.number, part, rows))

    def blank(self, me: Rank, rows: int | None = None) -> Tensor:
        return self.placed(me, self.of(99, rows=rows))

    def joined(self, ranks: range, part: int = 0) -> Tensor:
        """In rank order, with narrow floats accumulated in float32 and integers wrapping."""
        pieces, join = [self.of(rank, part) for rank in ranks], _JOINS[self.reduction]
        if self.dtype.is_floating_point:
            wide = torch.promote_types(self.dtype, torch.float32)
            total = reduce(join, [piece.to(wide) for piece in pieces])
            return (total / len(pieces) if self.reduction == "AVG" else total).to(self.dtype)
        if self.reduction in ("MIN", "MAX"):  # the CPU cannot compare wide unsigned integers
            choose = min if self.reduction == "MIN" else max
            columns = zip(*(piece.flatten().tolist() for piece in pieces), strict=True)
            return torch.tensor(list(map(choose, columns)), dtype=self.dtype).view(self.shape)
        total = reduce(join, [piece.long() for piece in pieces]).to(self.dtype)
        if self.reduction != "AVG":
            return total
        means = [
            abs(element) // len(pieces) * (-1 if element < 0 else 1)
            for element in total.flatten().tolist()
        ]
        return torch.tensor(means, dtype=self.dtype).view(self.shape)


def all_reduce(me: Rank, x: Operands) -> Any:
    tensor = x.mine(me)
    distributed.all_reduce(tensor, x.op)
    return tensor


def _all_reduce(rank: int, size: int, x: Operands) -> Any:
    return x.joined(range(size))


def reduce_to_one(me: Rank, x: Operands) -> Any:
    tensor = x.mine(me)
    distributed.reduce(tensor, 1, x.op)
    return tensor


def _reduce_to_one(rank: int, size: int, x: Operands) -> Any:
    return x.joined(range(size)) if rank == 1 else x.of(rank)


def broadcast(me: Rank, x: Operands) -> Any:
    tensor = x.mine(me)
    distributed.broadcast(tensor, 1)
    return tensor


def _broadcast(rank: int, size: int, x: Operands) -> Any:
    return x.of(1)


def all_gather(me: Rank, x: Operands) -> Any:
    parts, whole = [x.blank(me) for _ in range(me.size)], x.blank(me, me.size * x.shape[0])
    distributed.all_gather(parts, x.mine(me))
    all_gather_single(whole, x.mine(me))
    return parts, whole


def _all_gather(rank: int, size: int, x: Operands) -> Any:
    parts = [x.of(other) for other in range(size)]
    return parts, torch.cat(parts)


def reduce_scatter(me: Rank, x: Operands) -> Any:
    from_list, from_whole = x.blank(me), x.blank(me)
    distributed.reduce_scatter(from_list, [x.mine(me, part) for part in range(me.size)], x.op)
    whole = x.placed(me, torch.cat([x.of(me.number, part) for part in range(me.size)]))
    reduce_scatter_single(from_whole, whole, x.op)
    return from_list, from_whole


def _reduce_scatter(rank: int, size: int, x: Operands) -> Any:
    return [x.joined(range(size), rank)] * 2


def gather(me: Rank, x: Operands) -> Any:
    parts = [x.blank(me) for _ in range(me.size) if me.number == 1]
    distributed.gather(x.mine(me), parts or None, 1)
    if not hasattr(distributed, "gather_single"):
        return parts
    whole = x.blank(me, me.size * x.shape[0]) if parts else None
    distributed.gather_single(x.mine(me), whole, 1)
    return parts, [] if whole is None else [whole]


def _gather(rank: int, size: int, x: Operands) -> Any:
    parts = [x.of(other) for other in range(size) if rank == 1]
    if not hasattr(distributed, "gather_single"):
        return parts
    return parts, [torch.cat(parts)] if parts else []


def scatter(me: Rank, x: Operands) -> Any:
    tensor, parts = x.blank(me), [x.mine(me, part) for part in range(me.size) if me.number == 1]
    distributed.scatter(tensor, parts or None, 1)
    return tensor


def _scatter(rank: int, size: int, x: Operands) -> Any:
    return x.of(1, rank)


def _uneven_rows(sender: int, receiver: int, x: Operands) -> int:
    return (2 * sender + receiver) % 3 * x.shape[0]


def all_to_all(me: Rank, x: Operands) -> Any:
    ranks = range(me.size)
    parts, even = [x.blank(me) for _ in ranks], x.blank(me, me.size * x.shape[0])
    distributed.all_to_all(parts, [x.mine(me, other) for other in ranks])
    distributed.all_to_all_single(
        even, x.placed(me, torch.cat([x.of(me.number, n) for n in ranks]))
    )
    sent = [_uneven_rows(me.number, other, x) for other in ranks]
    received = [_uneven_rows(other, me.number, x) for other in ranks]
    whole = x.placed(me, torch.cat([x.of(me.number, other, sent[other]) for other in ranks]))
    uneven = x.blank(me, sum(received))
    distributed.all_to_all_single(uneven, whole, received, sent)
    return parts, even, uneven


def _all_to_all(rank: int, size: int, x: Operands) -> Any:
    parts = [x.of(other, rank) for other in range(size)]
    uneven = [x.of(other, rank, _uneven_rows(other, rank, x)) for other in range(size)]
    return parts, torch.cat(parts), torch.cat(uneven)


def send_and_recv(me: Rank, x: Operands) -> Any:
    """Round a ring, with two tags received in the opposite order to their sending."""
    after, before = (me.number + 1) % me.size, (me.number - 1) % me.size
    sends = [distributed.isend(x.mine(me, tag), after, tag=tag) for tag in (0, 1)]
    first, second = x.blank(me), x.blank(me)
    sender = distributed.recv(second, tag=1)
    distributed.recv(first, before)
    for work in filter(None, sends):
        work.wait()
    distributed.barrier()
    return first, second, sender


def _send_and_recv(rank: int, size: int, x: Operands) -> Any:
    before = (rank - 1) % size
    return x.of(before, 0), x.of(before, 1), before


def asynchronous(me: Rank, x: Operands) -> Any:
    """Calls in flight together, among calls on CPU tensors in the same group."""
    tensors, on_cpu = [x.mine(me, part) for part in range(3)], torch.ones(3)
    works = []
    for tensor in tensors:
        works.append(distributed.all_reduce(tensor, async_op=True))
        distributed.all_reduce(on_cpu)
    doubled = works[2].get_future().then(lambda future: future.value()[0] * 2).wait()
    for work in works:
        work.wait()
    return tensors, doubled, on_cpu, all(work.is_completed() for work in works)


def _asynchronous(rank: int, size: int, x: Operands) -> Any:
    sums = [x.joined(range(size), part) for part in range(3)]
    return sums, sums[2] * 2, torch.full((3,), size**3.0), True


def subgroup(me: Rank, x: Operands) -> Any:
    group = distributed.new_group(list(range(1, me.size)))
    summed, sent = x.mine(me), x.mine(me)
    if me.number:
        distributed.all_reduce(summed, group=group)
        distributed.broadcast(sent, me.size - 1, group=group)
        distributed.destroy_process_group(group)
    return summed, sent


def _subgroup(rank: int, size: int, x: Operands) -> Any:
    return (x.joined(range(1, size)), x.of(size - 1)) if rank else (x.of(0), x.of(0))


def functional_forms(me: Rank, x: Operands) -> Any:
    group: Any = distributed.group.WORLD
    whole = x.placed(me, torch.cat([x.of(me.number, part) for part in range(me.size)]))
    results = [
        functional.all_reduce(x.mine(me), "sum", group),
        *functional.all_reduce_coalesced([x.mine(me, 1), x.mine(me, 2)], "sum", group),
        _gathered(x.mine(me).contiguous(), 0, group),  # torch 2.11 insists, here and below
        _scattered(whole.contiguous(), "sum", 0, group),
        functional.all_to_all_single(whole.contiguous(), None, None, group),
        functional.broadcast(x.mine(me), 1, group),
    ]
    return [result.clone() for result in results]  # using one waits for it


def _functional_forms(rank: int, size: int, x: Operands) -> Any:
    ranks = range(size)
    return [
        *(x.joined(ranks, part) for part in range(3)),
        torch.cat([x.of(other) for other in ranks]),
        x.joined(ranks, rank),
        torch.cat([x.of(other, rank) for other in ranks]),
        x.of(1),
    ]


ORACLES = {
    all_reduce: _all_reduce,
    reduce_to_one: _reduce_to_one,
    reduce_scatter: _reduce_scatter,
    broadcast: _broadcast,
    all_gather: _all_gather,
    gather: _gather,
    scatter: _scatter,
    all_to_all: _all_to_all,
    send_and_recv: _send_and_recv,
    asynchronous: _asynchronous,
    subgroup: _subgroup,
    functional_forms: _functional_forms,
}
