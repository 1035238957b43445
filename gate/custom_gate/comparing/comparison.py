"""How a call's outcome on the device differs from the CPU's, when neither raised."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from custom_gate.comparing.abilities import abilities_of
from custom_gate.comparing.operands import Operands, is_inexact, leaves_of, real_values, widened
from custom_gate.comparing.outcome import CPU, Outcome, bytes_of, identical
from custom_gate.comparing.tolerance import SLACK, Tolerance, last_places
from custom_gate.extent import ROUNDING, Difference
from custom_gate.suite import Case

# Where even the CPU is this far from an equation, as when it leaves out U and V, values are compared.
_NO_FIT = 1e-2


def of_forms(expected: Outcome, actual: Outcome) -> Difference | None:
    if len(actual.leaves) != len(expected.leaves):
        return Difference(
            "form", f"gave {len(actual.leaves)} results, expected {len(expected.leaves)}"
        )
    for position in range(len(expected.leaves)):
        got, wanted = _form(actual, position), _form(expected, position)
        for part in got:
            if got[part] != wanted[part]:
                text = f"the {part} of result {position} is {got[part]}, expected {wanted[part]}"
                return Difference("form", text)
    return None


def _form(outcome: Outcome, position: int) -> dict[str, Any]:
    """All that must be equal, besides values and strides."""
    leaf, device = outcome.leaves[position], outcome.device
    if not isinstance(leaf, Tensor):
        return {
            "type": type(leaf).__name__,
            "value": None if isinstance(leaf, float | complex) else leaf,
        }
    form = {
        "type": "Tensor",
        "dtype": leaf.dtype,
        "shape": list(leaf.shape),
        "layout": leaf.layout,
        "presence on the device": outcome.case.transfers or leaf.device.type == device.type,
    }
    if abilities_of(device).shows_aliasing:
        form["aliasing of input"] = outcome.operands.alias_of(leaf)
    return form


def of_strides(expected: Outcome, actual: Outcome) -> Iterator[Difference]:
    """PyTorch defines a result's strides where its meta function and its CPU agree on them."""
    if expected.case.transfers or not abilities_of(actual.device).shows_strides:
        return
    got, wanted = _strides(actual.leaves), _strides(expected.leaves)
    if got == wanted:
        return
    promised = _strides_on_meta(expected.case)
    for position, (ours, theirs, defined) in enumerate(zip(got, wanted, promised, strict=False)):
        if ours != theirs == defined:
            leaf, right = actual.leaves[position], expected.leaves[position]
            yield Difference(
                "strides",
                f"the strides of result {position}, of shape {list(leaf.shape)}, "
                f"are {leaf.stride()}, expected {right.stride()}",
            )


def _strides(leaves: list[Any]) -> list[list[int]]:
    """Only those that lead to another element."""
    return [
        [stride for size, stride in zip(leaf.shape, leaf.stride(), strict=True) if size > 1]
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.numel()
        else []
        for leaf in leaves
    ]


def _strides_on_meta(case: Case) -> list[list[int]]:
    try:
        arguments = Operands(case.arguments, torch.device("meta")).arguments
        return _strides(leaves_of(case.function(*arguments)))
    except Exception:  # it has no meta function, as when a shape depends on values
        return []


def of_values(expected: Outcome, actual: Outcome) -> list[Difference]:
    case, count = expected.case, len(expected.results)
    unequal = [
        position
        for position, pair in enumerate(zip(actual.values, expected.values, strict=True))
        if not identical(*pair)
    ]
    if not unequal:
        return []
    start = Operands(case.arguments, CPU)
    tolerance = Tolerance(expected, start.memory)
    by_residual = _of_residuals(expected, actual)
    fixed: list[Difference] = []  # in what the op has no business with
    computed: list[Difference] = []
    for position in unequal:
        got, wanted = actual.values[position], expected.values[position]
        name = expected.name_of(position)
        if position >= count:
            before = start.memory[position - count]
            if identical(wanted, before):
                fixed += _exactly(name, got, wanted)
                continue
            gaps = start.gaps(position - count)
            if identical(_chosen(wanted, gaps), _chosen(before, gaps)):
                around = f"{name}, around its views,"
                fixed += _exactly(around, _chosen(got, gaps), _chosen(wanted, gaps))
        if expected.is_random or case.uninitialised or by_residual is not None:
            continue
        if case.exact or not is_inexact(wanted):
            computed += _exactly(name, got, wanted)
        else:
            computed += _within(tolerance, position, name, got, wanted)
    return (by_residual or computed) + fixed


def _chosen(memory: Tensor, mask: Tensor) -> Tensor:
    """By bytes, since not every dtype can be indexed."""
    rows = bytes_of(memory).view(len(memory), memory.element_size())
    return rows[mask].view(-1).view(memory.dtype)


def _exactly(name: str, got: Tensor, wanted: Tensor) -> Iterator[Difference]:
    if identical(got, wanted):
        return
    if is_inexact(wanted):
        ours, theirs = real_values(got), real_values(wanted)
        wrong = (ours != theirs) | (ours.signbit() != theirs.signbit())
        yield from _of_floats("values", name, ours, theirs, wrong, last_places(wanted))
        return
    ours, theirs = got.reshape(-1), wanted.reshape(-1)
    wrong = (bytes_of(got) != bytes_of(wanted)).view(len(ours), -1).any(1)
    yield _difference("values", name, ours, theirs, wrong, (ours.double() - theirs.double()).abs())


def _within(
    tolerance: Tolerance, position: int, name: str, got: Tensor, wanted: Tensor
) -> Iterator[Difference]:
    ours, theirs = real_values(got), real_values(wanted)
    errors = (ours - theirs).abs().where(ours.isfinite() & theirs.isfinite(), 0)
    allowed = tolerance.allowed(position, errors)
    wrong = (ours != theirs) & ~((ours - theirs).abs() <= allowed)
    if not wrong.any():
        return
    if allowed.any():
        # A value that has cancelled may have almost no tolerance, which would make any size.
        unit = allowed.clamp(min=float(allowed.mean()))
        yield from _of_floats(ROUNDING, name, ours, theirs, wrong, unit)
    else:
        yield from _of_floats("values", name, ours, theirs, wrong, last_places(wanted))


def _of_floats(
    aspect: str, name: str, ours: Tensor, theirs: Tensor, wrong: Tensor, unit: Tensor
) -> Iterator[Difference]:
    wrong = wrong & ~(ours.isnan() & theirs.isnan())
    finite = ours.isfinite() & theirs.isfinite()
    if (wrong & finite).any():
        yield _difference(aspect, name, ours, theirs, wrong & finite, (ours - theirs).abs() / unit)
    if (wrong & ~finite).any():
        yield _difference("non-finite", name, ours, theirs, wrong & ~finite, torch.zeros_like(ours))


def _difference(
    aspect: str, name: str, ours: Tensor, theirs: Tensor, wrong: Tensor, sizes: Tensor
) -> Difference:
    count, worst = int(wrong.sum()), int(sizes.where(wrong, -1).argmax())
    text = (
        f"{name} differs in {count} of {len(wrong)} values; "
        f"at {worst} it is {ours[worst].item()!r}, expected {theirs[worst].item()!r}"
    )
    return Difference(aspect, text, count, max(float(sizes[worst]), 1))


def _of_residuals(expected: Outcome, actual: Outcome) -> list[Difference] | None:
    """Any answer passes that fits the op's equations about as well as the CPU's. None if it has none."""
    case = expected.case
    if not (case.residuals and any(tensor.numel() for tensor in expected.results)):
        return None

    def wide(tensor: Tensor) -> Tensor:
        return widened(tensor) if is_inexact(tensor) else tensor

    arguments = Operands(case.arguments, CPU, wide).arguments
    wanted = case.residuals([wide(tensor) for tensor in expected.results], *arguments)
    if not all(distance < _NO_FIT for distance in wanted.values()):
        return None
    got = case.residuals([wide(tensor) for tensor in actual.results], *arguments)
    inexact = [tensor for tensor in expected.results if is_inexact(tensor)]
    longest = max((size for tensor in inexact for size in tensor.shape[-2:]), default=1)
    rounding = longest * max(torch.finfo(tensor.dtype).eps for tensor in inexact)
    limits = {name: SLACK * max(rounding, theirs) for name, theirs in wanted.items()}
    return [
        Difference(
            "residual",
            f"the residual of {name} is {got[name]:.3g}, over {limit:.3g}",
            size=got[name] / limit,
        )
        for name, limit in limits.items()
        if not got[name] <= limit
    ]
