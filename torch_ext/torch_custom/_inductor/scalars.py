"""Python floats that change between calls.

AOTAutograd turns arithmetic on one into arithmetic on a 0-dim tensor, so that the graph serves every value.
Where that would change a result, the float becomes a constant instead, and a new value compiles again.
"""

import operator

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_or_true
from torch.utils._sympy.symbol import SymT, symbol_is_type

from torch_custom._inductor.formulas import names_in
from torch_custom._inductor.graphs import name_of, tensors_of, value_of

_ARITHMETIC = names_in("add div mul sub")
_COMPARISONS = names_in("eq ge gt le lt ne")
_BETWEEN_NUMBERS = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)


def specialize_where_needed(module: GraphModule) -> None:
    """Makes Dynamo trace again if it has found such a float."""
    for division in module.graph.find_nodes(op="call_function", target=operator.truediv):
        if isinstance(
            divisor := division.args[1], Node
        ):  # Python raises where a tensor gives infinity
            guard_or_true(value_of(divisor) != 0)
    symbols = {
        symbol
        for node in module.graph.nodes
        if isinstance(number := value_of(node), torch.SymFloat)
        and not all(map(_takes_a_tensor_alike, node.users))
        for symbol in number.node._expr.free_symbols
        if symbol_is_type(symbol, SymT.FLOAT) and not TensorifyState.should_specialize(symbol.name)
    }
    for symbol in symbols:
        TensorifyState.specialize(symbol.name)
    if symbols:
        raise TensorifyScalarRestartAnalysis


def _takes_a_tensor_alike(user: Node) -> bool:
    if isinstance(value_of(user), torch.SymFloat):
        return user.target in (*_BETWEEN_NUMBERS, operator.pow) or not user.users
    name, tensors = name_of(user), tensors_of(user.args)
    if name not in _ARITHMETIC | _COMPARISONS or user.kwargs or len(tensors) != 1:
        return user.op != "output" and not user.users and not user.is_impure()
    # Beside integers, or another 0-dim tensor, a tensor has a say in promotion that a number lacks.
    tensor = tensors[0]
    is_wide = tensor.dtype == torch.float64 or (
        tensor.dtype == torch.float32 and name in _ARITHMETIC
    )
    return tensor.is_floating_point() and (tensor.dim() > 0 or is_wide)
