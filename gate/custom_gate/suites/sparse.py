"""OpInfo's samples with a sparse first operand, for the ops that take one, and its gradient."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from custom_gate.comparing.operands import map_tensors, tensors_in
from custom_gate.suite import Case, Unit
from custom_gate.suites._database import OpInfo, call, case_of, make_units, samples

_Conversion = Callable[[Tensor], Tensor]
_PRODUCTS = ("mm", "mv", "matmul", "bmm")  # they take a sparse operand without saying so


def units() -> Iterator[Unit]:
    return make_units(_cases, _dtypes, usual=(torch.float32, torch.int64))


def _conversions(op: OpInfo) -> list[_Conversion]:
    claims: dict[_Conversion, bool] = {
        Tensor.to_sparse: op.supports_sparse,
        _uncoalesced: op.supports_sparse,
        Tensor.to_sparse_csr: op.supports_sparse_csr,
    }
    return [convert for convert, claimed in claims.items() if claimed or op.name in _PRODUCTS]


def _dtypes(op: OpInfo) -> set[torch.dtype]:
    is_factory = op.name.endswith("_like")
    return op.supported_dtypes("cpu") if _conversions(op) and not is_factory else set()


def _uncoalesced(dense: Tensor) -> Tensor:
    """The elements in reverse order, and then a zero again for each."""
    sparse = dense.to_sparse()
    indices, values = sparse.indices(), sparse.values()
    indices = torch.cat([indices.flip(1), indices], 1)
    return torch.sparse_coo_tensor(indices, torch.cat([values.flip(0), values * 0]), dense.shape)


def _cases(op: OpInfo, dtype: torch.dtype) -> Iterator[Case]:
    for sample in samples(op, dtype):
        for convert in _conversions(op):
            if isinstance(sample.input, Tensor) and sample.input.layout == torch.strided:
                # Not every sample suits every layout, and the CPU then raises.
                case = case_of(op, sample, partial(_results, op, convert), is_error=True)
                yield case
                if dtype.is_floating_point and op.supports_autograd:
                    yield replace(case, function=partial(_gradient, op, convert))


def _results(op: OpInfo, convert: _Conversion, first: Tensor, *rest: Any) -> Any:
    return call(op)(convert(first), *rest)


def _gradient(op: OpInfo, convert: _Conversion, first: Tensor, *rest: Any) -> Any:
    sparse = convert(first).requires_grad_()
    results = tensors_in(map_tensors(Tensor.to_dense, call(op)(sparse, *rest)))
    return torch.autograd.grad(results, sparse, [torch.ones_like(result) for result in results])
