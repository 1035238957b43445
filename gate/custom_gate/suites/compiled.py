"""OpInfo through torch.compile, against the CPU's eager results.

A compilation takes a good part of a second, so each op gives a few samples from across its list.
An op in `GENERATED` also fails if its forward pass runs as an eager kernel.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch

from custom_gate.comparing.operands import leaves_of
from custom_gate.files import current_commit
from custom_gate.suite import Case, Unit
from custom_gate.suites import gradients
from custom_gate.suites._database import OpInfo, call, case_of, make_units, samples
from custom_gate.suites._generated import GENERATED, requiring_generated_code

_CI_SHARE = 32  # one op in this many, by turns


def units() -> Iterator[Unit]:
    turn = zlib.crc32(current_commit().encode())
    for unit in make_units(_cases, usual=(torch.float32,)):
        is_its_turn = (zlib.crc32(unit.op.encode()) + turn) % _CI_SHARE == 0
        yield replace(unit, in_ci=unit.in_ci and is_its_turn)


def _cases(op: OpInfo, dtype: torch.dtype) -> Iterator[Case]:
    """Two with fixed shapes, one with dynamic shapes, and a gradient."""
    found = samples(op, dtype)
    chosen = dict.fromkeys(len(found) * sixths // 6 for sixths in (5, 1, 3) if found)
    for count, number in enumerate(chosen):
        function = partial(_run, op, (dtype, number), count == 2)
        yield case_of(op, found[number], call(op, function))
    if dtype in gradients.dtypes_of(op):
        found = samples(op, dtype, requires_grad=True)
        for sample in found[len(found) * 2 // 3 :][:1]:
            yield gradients.gradient_case(op, sample, partial(_run, op, (dtype, "gradient"), False))


def _run(op: OpInfo, case: object, dynamic: bool, /, *args: Any, **kwargs: Any) -> Any:
    places = [getattr(leaf, "device", None) for leaf in leaves_of((args, kwargs))]
    if all(torch.device(place).type == "cpu" for place in (*places, kwargs.get("device")) if place):
        return op(*args, **kwargs)
    tensors = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    is_trivial = (
        not tensors or tensors[0].numel() < 2 or not all(tensor.numel() for tensor in tensors)
    )
    is_generated = op.full_name in GENERATED and not is_trivial
    return _compiled(op.op, case, dynamic, is_generated)(*args, **kwargs)


@lru_cache(maxsize=1)
def _compiled(
    function: Callable[..., Any], _: object, dynamic: bool, is_generated: bool
) -> Callable[..., Any]:
    """Kept for the case's second call, which need compile nothing."""
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *args, **kwargs: function(*args, **kwargs), dynamic=dynamic, fullgraph=is_generated
    )
    checks = [requiring_generated_code] * is_generated

    def run(*args: Any, **kwargs: Any) -> Any:
        check = checks.pop() if checks else nullcontext
        with (
            check(),
            torch._dynamo.config.patch(specialize_int=True),
        ):  # many take no symbolic settings
            return compiled(*args, **kwargs)

    return run
