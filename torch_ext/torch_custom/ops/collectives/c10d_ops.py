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
from torch_custom.ops.collectives import agreement, exchanges, lanes
from torch_custom.ops.collectives.link import USER_TAGS, Link, tags_of
from torch_custom.ops.collectives.plans import Plan, real_parts

_Item = TypeVar("_Item")
_Tensors = list[Tensor]
_Planner = Callable[..., None]

_REDUCTIONS = {value.value: name for name, value in ReduceOp.RedOpType.__members__.items()}
_planners: dict[str, tuple[str, _Planner]] = {}


def _collective(op: str, name: str) -> Callable[[_Planner], _Planner]:
    """A planner takes the op's arguments without the group, `async_op` and the time-out."""

    def add(planner: _Planner) -> _Planner:
        _planners[op] = name, planner
        return planner

    return add


def _only(items: Sequence[_Item]) -> _Item:
    if len(items) != 1:
        raise ValueError(f"A collective takes one tensor from each rank, not {len(items)}.")
    return items[0]


@_collective("allreduce_", "all_reduce")
def _all_reduce(plan: Plan, tensors: _Tensors, reduction: str, _sparse_indices: None) -> None:
    plan.reduce(_only(tensors), reduction)


@_collective("allreduce_coalesced_", "all_reduce_coalesced")
def _all_reduce_coalesced(plan: Plan, tensors: _Tensors, reduction: str) -> None:
    for tensor in tensors:
        plan.reduce(tensor, reduction)


@_collective("reduce_", "reduce")
def _reduce(plan: Plan, tensors: _Tensors, reduction: str, root: int, _root_tensor: int) -> None:
    plan.reduce(_only(tensors), reduction, root)


@_collective("broadcast_", "broadcast")
def _broadcast(plan: Plan, tensors: _Tensors, root: int, _root_tensor: int) -> None:
    plan.broadcast(_only(tensors), root)


@_collective("allgather_", "all_gather")
def _all_gather(plan: Plan, outputs: list[_Tensors], inputs: _Tensors) -> None:
    plan.all_gather(plan.each(plan.target, _only(outputs)), _only(inputs))


@_collective("allgather_coalesced_", "all_gather_coalesced")
def _all_gather_coalesced(plan: Plan, by_rank: list[_Tensors], inputs: _Tensors) -> None:
    for outputs, tensor in zip(zip(*by_rank, strict=True), inputs, strict=True):
        plan.all_gather(plan.each(plan.target, outputs), tensor)


@_collective("_allgather_base_", "all_gather_single")
def _all_gather_single(plan: Plan, out: Tensor, tensor: Tensor) -> None:
    plan.all_gather(plan.shares(plan.target(out), tensor), tensor)


@_collective("allgather_into_tensor_coalesced_", "all_gather_single")
def _all_gather_singles(plan: Plan, outputs: _Tensors, inputs: _Tensors) -> None:
    for out, tensor in zip(outputs, inputs, strict=True):
        _all_gather_single(plan, out, tensor)


@_collective("reduce_scatter_", "reduce_scatter")
def _reduce_scatter(plan: Plan, outputs: _Tensors, inputs: list[_Tensors], reduction: str) -> None:
    out, *tensors = (real_parts(one, reduction) for one in (_only(outputs), *_only(inputs)))
    plan.reduce_scatter(out, plan.each(plan.source, tensors), reduction)


@_collective("_reduce_scatter_base_", "reduce_scatter_single")
def _reduce_scatter_single(plan: Plan, out: Tensor, tensor: Tensor, reduction: str) -> None:
    out, tensor = real_parts(out, reduction), real_parts(tensor, reduction)
    plan.reduce_scatter(out, plan.shares(plan.source(tensor), out), reduction)


@_collective("reduce_scatter_tensor_coalesced_", "reduce_scatter_single")
def _reduce_scatter_singles(
    plan: Plan, outputs: _Tensors, inputs: _Tensors, reduction: str
) -> None:
    for out, tensor in zip(outputs, inputs, strict=True):
        _reduce_scatter_single(plan, out, tensor, reduction)


@_collective("gather_", "gather")
def _gather(plan: Plan, outputs: list[_Tensors], inputs: _Tensors, root: int) -> None:
    targets = plan.each(plan.target, _only(outputs)) if plan.rooted(root) else []
    plan.exchange({root: plan.source(_only(inputs))}, dict(enumerate(targets)))


@_collective("gather_into_tensor_", "gather_single")
def _gather_single(plan: Plan, out: Tensor, tensor: Tensor, root: int) -> None:
    targets = plan.shares(plan.target(out), tensor) if plan.rooted(root) else []
    plan.exchange({root: plan.source(tensor)}, dict(enumerate(targets)))


@_collective("scatter_", "scatter")
def _scatter(plan: Plan, outputs: _Tensors, inputs: list[_Tensors], root: int) -> None:
    sources = plan.each(plan.source, _only(inputs)) if plan.rooted(root) else []
    plan.exchange(dict(enumerate(sources)), {root: plan.target(_only(outputs))})


@_collective("alltoall_", "all_to_all")
def _all_to_all(plan: Plan, outputs: _Tensors, inputs: _Tensors) -> None:
    sources, targets = plan.each(plan.source, inputs), plan.each(plan.target, outputs)
    plan.exchange(dict(enumerate(sources)), dict(enumerate(targets)))


@_collective("alltoall_base_", "all_to_all_single")
def _all_to_all_single(
    plan: Plan, out: Tensor, tensor: Tensor, out_rows: list[int], rows: list[int]
) -> None:
    sources = plan.split(plan.source(tensor), tensor.shape, rows)
    targets = plan.split(plan.target(out), out.shape, out_rows)
    plan.exchange(dict(enumerate(sources)), dict(enumerate(targets)))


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
    return [tensor for one in outputs for tensor in _flattened(one)]


def _serve_collective(op: str, schema: Any, *args: Any) -> Any:
    given = {one.name: one.default_value for one in schema.arguments}
    given.update(zip(given.copy(), args, strict=False))
    link = Link(ProcessGroup.unbox(given.pop("process_group")), given.pop("timeout", -1))
    waits = not given.pop("async_op")
    given.pop("config", None)  # tuning for other backends than Gloo
    name, planner = _planners[op]
    plan, refusals = Plan(link, name), []
    try:
        if (reduction := given.get("reduce_op")) is not None:
            given["reduce_op"] = _REDUCTIONS[reduction.op()]
            if given["reduce_op"] == "PREMUL_SUM":
                plan.factor = torch.ops._torch_custom.premul_factor(reduction)
        planner(plan, *given.values())
    except Exception as error:  # the other ranks are told, or they would wait for this one
        refusals.append(error)

    def perform() -> None:
        call = str(refusals[0]) if refusals else plan.call
        with _severed_on_failure(link):
            agreement.agree(link, call, plan.sent, plan.expected, bool(refusals))
            if not refusals:
                return plan.run()
        raise refusals.pop()

    work = lanes.submit(link, lanes.COLLECTIVES, f"c10d::{op}", perform, _flattened(args[0]), waits)
    return (args[0], work) if len(schema.returns) == 2 else work


def _before_any_barrier(
    tensor: Tensor, group: Any, device_ids: list[int], async_op: bool = True, timeout: int = -1
) -> Any:
    """A barrier that names no device comes with a CPU tensor, and must wait for our work too."""
    if not async_op:
        lanes.wait_for_collectives(ProcessGroup.unbox(group))
    for device in devices.opened():
        transfers.synchronize(device)
    # Posted from this thread, since Gloo matches its collectives by their order.
    keys, arguments = private.backend_keys(tensor.device), (device_ids, async_op, timeout)
    posted = op_named("c10d::barrier").redispatch(keys, tensor, group, *arguments)

    def wait() -> None:
        Work.unbox(posted).wait()

    pending = lanes.after_collectives(ProcessGroup.unbox(group), wait) if async_op else None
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
    plan, data_tag = Plan(link, name), tags_of(tag)[2]
    flat, form = (plan.source if name == "send" else plan.target)(_only(tensors))

    @_severed_on_failure(link)
    def perform() -> int | None:
        if name == "send" and peer is not None:
            agreement.offer(link, peer, tag, form)
            exchanges.exchange(link, {peer: flat}, {}, data_tag)
            return None
        sender = agreement.accept(link, peer, tag, form)
        exchanges.exchange(link, {}, {sender: flat}, data_tag)
        plan.run()
        return sender

    return lanes.submit(link, (name, peer, tag), f"c10d::{name}", perform, tensors, waits=False)


def _receive_from_any(tensors: _Tensors, group: Any, tag: int) -> Any:
    return _point_to_point(tensors, group, None, tag, "recv")


def _register() -> None:
    kernels: dict[str, Callable[..., Any]] = {
        "barrier": _barrier,
        "send": partial(_point_to_point, name="send"),
        "recv_": partial(_point_to_point, name="recv"),
        "recv_any_source_": _receive_from_any,
    }
    for op in _planners:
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
atexit.register(lanes.drain)
# A forked child of multiprocessing runs these hooks, and not those of atexit.
threading._register_atexit(lanes.finish_collectives)  # type: ignore[attr-defined]
