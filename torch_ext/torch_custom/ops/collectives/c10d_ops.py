"""The `c10d::` ops, through which every process group method reaches a device's tensors."""

import atexit
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup, ReduceOp, Work

from custom_backend.kernels.core import transfers
from custom_backend.runtime import devices
from torch_custom._compat import private
from torch_custom._dispatch.registration import implement, kernel, op_named
from torch_custom.ops.collectives import agreement, exchanges, queues
from torch_custom.ops.collectives.collective import Collective, real_parts
from torch_custom.ops.collectives.link import USER_TAGS, Link, tags_of

_Item = TypeVar("_Item")
_Tensors = list[Tensor]
_Builder = Callable[..., None]

_REDUCTIONS = {value.value: name for name, value in ReduceOp.RedOpType.__members__.items()}
_builders: dict[str, tuple[str, _Builder]] = {}


def _collective(op: str, name: str) -> Callable[[_Builder], _Builder]:
    """A planner takes the op's arguments without the group, `async_op` and the time-out."""

    def add(builder: _Builder) -> _Builder:
        _builders[op] = name, builder
        return builder

    return add


def _only(items: Sequence[_Item]) -> _Item:
    if len(items) != 1:
        raise ValueError(f"A collective takes one tensor from each rank, not {len(items)}.")
    return items[0]


@_collective("allreduce_", "all_reduce")
def _all_reduce(
    collective: Collective, tensors: _Tensors, reduction: str, _sparse_indices: None
) -> None:
    collective.reduce(_only(tensors), reduction)


@_collective("allreduce_coalesced_", "all_reduce_coalesced")
def _all_reduce_coalesced(collective: Collective, tensors: _Tensors, reduction: str) -> None:
    for tensor in tensors:
        collective.reduce(tensor, reduction)


@_collective("reduce_", "reduce")
def _reduce(
    collective: Collective, tensors: _Tensors, reduction: str, root: int, _root_tensor: int
) -> None:
    collective.reduce(_only(tensors), reduction, root)


@_collective("broadcast_", "broadcast")
def _broadcast(collective: Collective, tensors: _Tensors, root: int, _root_tensor: int) -> None:
    collective.broadcast(_only(tensors), root)


@_collective("allgather_", "all_gather")
def _all_gather(collective: Collective, outputs: list[_Tensors], inputs: _Tensors) -> None:
    collective.all_gather(collective.each(collective.target, _only(outputs)), _only(inputs))


@_collective("allgather_coalesced_", "all_gather_coalesced")
def _all_gather_coalesced(
    collective: Collective, by_rank: list[_Tensors], inputs: _Tensors
) -> None:
    for outputs, tensor in zip(zip(*by_rank, strict=True), inputs, strict=True):
        collective.all_gather(collective.each(collective.target, outputs), tensor)


@_collective("_allgather_base_", "all_gather_single")
def _all_gather_single(collective: Collective, out: Tensor, tensor: Tensor) -> None:
    collective.all_gather(collective.shares(collective.target(out), tensor), tensor)


@_collective("allgather_into_tensor_coalesced_", "all_gather_single")
def _all_gather_singles(collective: Collective, outputs: _Tensors, inputs: _Tensors) -> None:
    for out, tensor in zip(outputs, inputs, strict=True):
        _all_gather_single(collective, out, tensor)


@_collective("reduce_scatter_", "reduce_scatter")
def _reduce_scatter(
    collective: Collective, outputs: _Tensors, inputs: list[_Tensors], reduction: str
) -> None:
    out, *tensors = (real_parts(tensor, reduction) for tensor in (_only(outputs), *_only(inputs)))
    collective.reduce_scatter(out, collective.each(collective.source, tensors), reduction)


@_collective("_reduce_scatter_base_", "reduce_scatter_single")
def _reduce_scatter_single(
    collective: Collective, out: Tensor, tensor: Tensor, reduction: str
) -> None:
    out, tensor = real_parts(out, reduction), real_parts(tensor, reduction)
    collective.reduce_scatter(out, collective.shares(collective.source(tensor), out), reduction)


@_collective("reduce_scatter_tensor_coalesced_", "reduce_scatter_single")
def _reduce_scatter_singles(
    collective: Collective, outputs: _Tensors, inputs: _Tensors, reduction: str
) -> None:
    for out, tensor in zip(outputs, inputs, strict=True):
        _reduce_scatter_single(collective, out, tensor, reduction)


@_collective("gather_", "gather")
def _gather(collective: Collective, outputs: list[_Tensors], inputs: _Tensors, root: int) -> None:
    targets = collective.each(collective.target, _only(outputs)) if collective.rooted(root) else []
    collective.exchange({root: collective.source(_only(inputs))}, dict(enumerate(targets)))


@_collective("gather_into_tensor_", "gather_single")
def _gather_single(collective: Collective, out: Tensor, tensor: Tensor, root: int) -> None:
    targets = collective.shares(collective.target(out), tensor) if collective.rooted(root) else []
    collective.exchange({root: collective.source(tensor)}, dict(enumerate(targets)))


@_collective("scatter_", "scatter")
def _scatter(collective: Collective, outputs: _Tensors, inputs: list[_Tensors], root: int) -> None:
    sources = collective.each(collective.source, _only(inputs)) if collective.rooted(root) else []
    collective.exchange(dict(enumerate(sources)), {root: collective.target(_only(outputs))})


@_collective("alltoall_", "all_to_all")
def _all_to_all(collective: Collective, outputs: _Tensors, inputs: _Tensors) -> None:
    sources, targets = (
        collective.each(collective.source, inputs),
        collective.each(collective.target, outputs),
    )
    collective.exchange(dict(enumerate(sources)), dict(enumerate(targets)))


@_collective("alltoall_base_", "all_to_all_single")
def _all_to_all_single(
    collective: Collective, out: Tensor, tensor: Tensor, out_rows: list[int], rows: list[int]
) -> None:
    sources = collective.split(collective.source(tensor), tensor.shape, rows)
    targets = collective.split(collective.target(out), out.shape, out_rows)
    collective.exchange(dict(enumerate(sources)), dict(enumerate(targets)))


@contextmanager
def _severed_on_failure(link: Link) -> Iterator[None]:
    """A rank that drops out halfway must not leave messages for later calls to mistake for theirs."""
    try:
        yield
    except agreement.Mismatch:
        raise
    except BaseException:
        link.sever()
        raise


def _flattened(outputs: Any) -> _Tensors:
    if isinstance(outputs, Tensor):
        return [outputs]
    return [tensor for output in outputs for tensor in _flattened(output)]


def _serve_collective(op: str, schema: Any, *args: Any) -> Any:
    given = {argument.name: argument.default_value for argument in schema.arguments}
    given.update(zip(given.copy(), args, strict=False))
    link = Link(ProcessGroup.unbox(given.pop("process_group")), given.pop("timeout", -1))
    waits = not given.pop("async_op")
    given.pop("config", None)  # tuning for other backends than Gloo
    name, builder = _builders[op]
    collective, refusals = Collective(link, name), []
    try:
        if (reduction := given.get("reduce_op")) is not None:
            given["reduce_op"] = _REDUCTIONS[reduction.op()]
            if given["reduce_op"] == "PREMUL_SUM":
                collective.factor = torch.ops._torch_custom.premul_factor(reduction)
        builder(collective, *given.values())
    except Exception as error:  # the other ranks are told, or they would wait for this one
        refusals.append(error)

    def perform() -> None:
        call = str(refusals[0]) if refusals else collective.call
        with _severed_on_failure(link):
            agreement.agree(link, call, collective.sent, collective.expected, bool(refusals))
            if not refusals:
                return collective.run()
        raise refusals.pop()

    work = queues.submit(
        link, queues.COLLECTIVES, f"c10d::{op}", perform, _flattened(args[0]), waits
    )
    return (args[0], work) if len(schema.returns) == 2 else work


def _before_any_barrier(
    tensor: Tensor, group: Any, device_ids: list[int], async_op: bool = True, timeout: int = -1
) -> Any:
    """A barrier that names no device comes with a CPU tensor, and must wait for our work too."""
    if not async_op:
        queues.wait_for_collectives(ProcessGroup.unbox(group))
    for device in devices.opened():
        transfers.synchronize(device)
    # Posted from this thread, since Gloo matches its collectives by their order.
    keys, arguments = private.backend_keys(tensor.device), (device_ids, async_op, timeout)
    posted = op_named("c10d::barrier").redispatch(keys, tensor, group, *arguments)

    def wait() -> None:
        Work.unbox(posted).wait()

    pending = queues.after_collectives(ProcessGroup.unbox(group), wait) if async_op else None
    return posted if pending is None else pending


def _barrier(
    tensor: Tensor, group: Any, device_ids: list[int], async_op: bool = True, timeout: int = -1
) -> Any:
    """Gloo's own, so that it meets the barriers of ranks that name no device."""
    link = Link(ProcessGroup.unbox(group), timeout)
    options = torch.distributed.distributed_c10d.BarrierOptions()
    options.timeout = link.timeout
    return link.backend.barrier(options).boxed()


def _point_to_point(tensors: _Tensors, group: Any, peer: int | None, tag: int, name: str) -> Any:
    link = Link(ProcessGroup.unbox(group))
    if peer is not None and peer not in link.peers:
        raise ValueError(f"{name} needs another rank of the group of {link.size}, not {peer}.")
    if not 0 <= tag < USER_TAGS:
        raise ValueError(
            f"{name} of a custom tensor needs a tag from 0 to {USER_TAGS - 1}, not {tag}."
        )
    collective, data_tag = Collective(link, name), tags_of(tag)[2]
    flat, signature = (collective.source if name == "send" else collective.target)(_only(tensors))

    @_severed_on_failure(link)
    def perform() -> int | None:
        if name == "send" and peer is not None:
            agreement.offer(link, peer, tag, signature)
            exchanges.exchange(link, {peer: flat}, {}, data_tag)
            return None
        sender = agreement.accept(link, peer, tag, signature)
        exchanges.exchange(link, {}, {sender: flat}, data_tag)
        collective.run()
        return sender

    return queues.submit(link, (name, peer, tag), f"c10d::{name}", perform, tensors, waits=False)


def _receive_from_any(tensors: _Tensors, group: Any, tag: int) -> Any:
    return _point_to_point(tensors, group, None, tag, "recv")


def _register() -> None:
    kernels: dict[str, Callable[..., Any]] = {
        "barrier": _barrier,
        "send": partial(_point_to_point, name="send"),
        "recv_": partial(_point_to_point, name="recv"),
        "recv_any_source_": _receive_from_any,
    }
    for op in _builders:
        if hasattr(torch.ops.c10d, op):  # some are newer than the oldest torch that we serve
            kernels[op] = partial(_serve_collective, op, private.schema_named(f"c10d::{op}"))
    # PyTorch's own kernels hand the tensors to Gloo, which cannot read them.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op, serve in kernels.items():
            kernel(f"c10d::{op}", planned=False)(serve)
    implement("c10d::barrier", "BackendSelect", _before_any_barrier)


_register()
distributed.Backend.backend_capability["gloo"].append("custom")
distributed.Backend.default_device_backend_map["custom"] = "gloo"
atexit.register(queues.drain)
# A forked child of multiprocessing runs these hooks, and not those of atexit.
threading._register_atexit(queues.finish_collectives)  # type: ignore[attr-defined]
