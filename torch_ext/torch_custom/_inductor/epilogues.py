"""Moves the pointwise ops that follow a matmul or a convolution into its epilogue. See Note [Epilogues]."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor import ir
from torch.fx import GraphModule, Node, map_arg

from torch_custom._compat import private
from torch_custom._inductor import channels_last, lowerings
from torch_custom._inductor.epilogue_source import (
    EpilogueWriter,
    are_equal,
    extent_of,
    is_cast,
    step_of,
)
from torch_custom._inductor.graphs import base_of, numel_hint, value_of
from torch_custom._inductor.lowerings import Lowered
from torch_custom.ops.fusion.epilogues import (
    NO_EPILOGUE,
    Extent,
    fused_addmm,
    fused_convolution,
    fused_forms,
)

aten = torch.ops.aten
EPILOGUES = "torch_custom_epilogues"  # in a module's meta: what its code must define
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MIN_COLUMNS = 16  # fill a chunk of epilogue.cl
_MIN_MULTIPLICATIONS = 1 << 16  # with fewer, a GEMM kernel of its own does not repay its build
_MAX_NODES, _MAX_OPERANDS = 48, 12


class _Gemm(NamedTuple):
    op: Any  # its fused form
    arguments: tuple[Any, ...]
    column_dim: int


def fuse(module: GraphModule, is_inference: bool) -> None:
    """From the last GEMM to the first, so that an op on two of them joins the later one."""
    graph = module.graph
    converted = channels_last.convolutions_in(graph, MIN_COLUMNS, DTYPES, is_inference)
    for node in reversed(list(graph.nodes)):
        if node in converted:
            _replace(module, _convolution(node, is_inference), _chain_from(node, 1))
        elif (gemm := _matmul(node)) and len(chain := _chain_from(node, -1)) > 1:
            _replace(module, gemm, chain)


def _convolution(node: Any, is_inference: bool) -> _Gemm:
    reuses_weights = is_inference and base_of(node.args[1]).op != "call_function"
    return _Gemm(fused_convolution, (*node.args[:6], node.args[8], reuses_weights), 1)


def _matmul(node: Any) -> _Gemm | None:
    if node.target is aten.mm.default:
        gemm = _Gemm(fused_addmm, (*node.args, None), -1)
    elif node.target is aten.addmm.default and not node.kwargs:
        gemm = _Gemm(fused_addmm, (*node.args[1:], node.args[0]), -1)
    elif node.op == "call_function" and node.target in fused_forms:
        omitted = private.schema_of(node.target).arguments[len(node.args) :]
        rest = (node.kwargs.get(argument.name, argument.default_value) for argument in omitted)
        gemm = _Gemm(fused_forms[node.target], (*node.args, *rest), -1)
    else:
        return None
    return gemm if is_worth_a_kernel(node, gemm.arguments[0]) else None


def is_worth_a_kernel(node: Node, input: Node) -> bool:
    result, columns = value_of(node), value_of(node).shape[-1]
    return (
        result.device.type == "custom"
        and result.dtype is value_of(input).dtype in DTYPES
        and isinstance(columns, int)
        and columns >= MIN_COLUMNS
        and numel_hint(value_of(input)) * columns >= _MIN_MULTIPLICATIONS
    )


def _chain_from(gemm: Node, column_dim: int) -> list[Node]:
    """The longest run of nodes that depend on it, of which only the last is used elsewhere."""
    chain, waiting, best = [gemm], set(gemm.users), 1
    while waiting and len(chain) < _MAX_NODES:
        node = min(waiting)  # the first in the graph
        if not _can_join(node, chain, column_dim):
            break
        chain.append(node)
        waiting.remove(node)
        if not waiting and _is_worth_storing(node, chain):
            best = len(chain)
        waiting |= set(node.users)
    while len(EpilogueWriter(chain[:best], column_dim).operands) > _MAX_OPERANDS:
        best = _shorter(chain[:best])
    return chain[:best]


def _shorter(chain: list[Node]) -> int:
    def is_closed(part: list[Node]) -> bool:
        return all(user in part for node in part[:-1] for user in node.users)

    lengths = range(len(chain) - 1, 1, -1)
    return next(
        (n for n in lengths if is_closed(chain[:n]) and _is_worth_storing(chain[n - 1], chain)), 1
    )


def _can_join(node: Any, chain: Sequence[Node], column_dim: int) -> bool:
    if node.target is aten.reshape.default:
        return column_dim == -1 and are_equal(
            value_of(node).shape[-1:], value_of(chain[0]).shape[-1:]
        )
    if not (is_cast(node) or step_of(node)):
        return False
    return all(
        are_equal(value_of(operand).shape, value_of(node).shape)
        if operand in chain
        else extent_of(operand, node, column_dim)
        for operand in node.all_input_nodes
    )


def _is_worth_storing(node: Node, chain: Sequence[Node]) -> bool:
    """Not a mere view, nor wider than the GEMM's own result: the next kernel can widen it for nothing."""
    dtype = value_of(node).dtype
    is_wider = dtype in DTYPES and dtype.itemsize > value_of(chain[0]).dtype.itemsize
    is_only_read = all(user.op != "output" for user in node.users)
    return (
        node.target is not aten.reshape.default
        and dtype in DTYPES
        and not (is_wider and is_only_read)
    )


def _replace(module: GraphModule, gemm: _Gemm, chain: list[Node]) -> None:
    graph, first, last = module.graph, chain[0], chain[-1]
    number, operands = NO_EPILOGUE, []
    extents: Sequence[Extent] = ()
    if len(chain) > 1:
        writer = EpilogueWriter(chain, gemm.column_dim)
        generated = writer.generated()
        number = int.from_bytes(hashlib.sha256(repr(generated).encode()).digest()[:6], "big") + 1
        module.meta.setdefault(EPILOGUES, {})[number] = generated
        operands, extents = [node for node, _ in writer.operands], generated.extents
    result = value_of(last)
    with graph.inserting_before(last):
        target = Lowered(gemm.op, _lower, gemm.op, extents)
        node = graph.call_function(target, (*gemm.arguments, number, operands, result.dtype))
        # Later passes go on seeing eager mode's strides. Inductor follows the real ones.
        with result.fake_mode:
            node.meta = first.meta | {
                "val": result if gemm.column_dim == 1 else gemm.op(*map_arg(node.args, value_of))
            }
        reshapes = [each for each in chain if each.target is aten.reshape.default]
        if not are_equal(value_of(node).shape, result.shape):
            like = next(each for each in reshapes if are_equal(value_of(each).shape, result.shape))
            node = graph.call_function(aten.reshape.default, (node, like.args[1]))
            node.meta["val"] = result
    last.replace_all_uses_with(node)
    for dead in reversed(chain):
        graph.erase_node(dead)


def _lower(op: Any, extents: Sequence[Extent], /, *args: Any) -> Any:
    """Operands that are still free to take a layout get the one that the kernel reads."""
    input, *rest, number, operands, dtype = args
    arranged: Any = ir.ExternKernel.require_contiguous
    if op is fused_convolution:
        arranged = channels_last.required
        input = arranged(input)
    pairs = zip(operands, extents, strict=True)
    operands = [arranged(operand) if extent == "full" else operand for operand, extent in pairs]
    return lowerings.eager(op, input, *rest, number, operands, dtype)
