"""Runs a model on its user's batches, and sums the second moments of its layers' inputs."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from torch_custom.quant.calibration._gptq import refined
from torch_custom.quant.layers import _experts
from torch_custom.quant.layers._slots import Slot
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor

_BYTES_AT_ONCE = 1 << 30  # of moments. A model that needs more is run once for each share


def calibrated(
    model: nn.Module, groups: list[list[Slot]], rounded: list[ScaledTensor], batches: Iterable[Any]
) -> list[ScaledTensor]:
    """Better codes and scales for the `rounded` weight of each group. The model is not changed."""
    batches = _listed(batches)
    for slot, *_ in groups:
        if not slot.plain().isfinite().all():
            raise ValueError(f"{slot.name} holds infinities or NaNs, so it cannot be calibrated.")
    passes, results = list(_passes(groups)), []
    steps = len(passes) * len(batches) + len(groups)
    with torch.no_grad(), tqdm(total=steps, desc="calibrating", unit="step") as progress:
        for members in passes:
            moments = _Moments()
            with ExitStack() as undo:
                _watch(model, {number: groups[number] for number in members}, moments, undo)
                for batch in batches:
                    _run(model, batch, rounded[0].device)
                    progress.update()
            for number in members:
                slot, sums = groups[number][0], moments.sums.pop(number, None)
                if sums is not None and not sums.isfinite().all():
                    raise ValueError(f"The inputs of {slot.name} are not finite on these batches.")
                with torch.autocast(rounded[number].device.type, enabled=False):
                    weight, plain = slot.plain(), rounded[number]
                    results.append(refined(weight, plain, sums) if weight.numel() else plain)
                progress.update()
    return results


def _listed(batches: Iterable[Any]) -> list[Any]:
    listed = [batches] if isinstance(batches, Tensor | Mapping | str) else list(batches)
    if not listed:
        raise ValueError("calibrate holds no batches.")
    for batch in listed:
        if not isinstance(batch, Tensor | Mapping | tuple | list):
            raise TypeError(
                "calibrate must hold the model's inputs, as tensors, tuples or dicts, "
                f"not {type(batch).__name__}."
            )
    return listed


def _passes(groups: list[list[Slot]]) -> Iterator[list[int]]:
    members: list[int] = []
    held = 0
    for number, (slot, *_) in enumerate(groups):
        *experts, _, inputs = slot.plain().shape
        needed = 4 * prod(experts) * inputs**2
        if members and held + needed > _BYTES_AT_ONCE:
            yield members
            members, held = [], 0
        members.append(number)
        held += needed
    if members:
        yield members


class _Moments:
    def __init__(self) -> None:
        self.sums: dict[int, Tensor] = {}
        self._last: tuple[Tensor, Tensor] | None = None

    def add(self, number: int, x: Tensor, ends: Tensor | None = None) -> None:
        """With `ends`, the rows of x are sorted by expert, and each expert has a sum of its own."""
        rows = x.reshape(prod(x.shape[:-1]), x.shape[-1]).to(torch.float32, copy=True)
        with torch.autocast(x.device.type, enabled=False):
            if ends is not None:
                cuts = pairwise([0, *ends.tolist()])
                term = torch.stack([rows[start:end].T @ rows[start:end] for start, end in cuts])
            elif self._last and rows.device == self._last[0].device and rows.equal(self._last[0]):
                term = self._last[1]  # neighbouring layers often share their input
            else:
                self._last = rows, (term := rows.T @ rows)
        self.sums[number] = self.sums[number].add_(term) if number in self.sums else term.clone()


def _watch(
    model: nn.Module, groups: dict[int, list[Slot]], moments: _Moments, undo: ExitStack
) -> None:
    def before_linear(number: int, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        moments.add(number, (*args, *kwargs.values())[0])

    def before_experts(numbers: dict[str, int], layer: nn.Module, args: Any, kwargs: Any) -> None:
        def observe(name: str, rows: Tensor, ends: Tensor) -> None:
            if name in numbers:
                moments.add(numbers[name], rows, ends)

        _experts.forward(layer, *args, **kwargs | {"observe": observe})

    for layer in model.modules():
        undo.callback(setattr, layer, "training", layer.training)
    model.eval()
    watched: dict[nn.Module, dict[str, int]] = {}
    for number, group in groups.items():
        # A lookup would show the errors that had been moved to where the head does not see them.
        if not any(slot.is_embedding for slot in group):
            for slot in group:
                watched.setdefault(slot.layer, {})[slot.attribute] = number
    for layer, numbers in watched.items():
        is_linear = "weight" in numbers
        hook = (
            partial(before_linear, numbers["weight"])
            if is_linear
            else partial(before_experts, numbers)
        )
        undo.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))


def _run(model: nn.Module, batch: Any, device: torch.device) -> None:
    def placed(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(batch, Mapping):
        model(**{name: placed(value) for name, value in batch.items()})
    else:
        model(*map(placed, [batch] if isinstance(batch, Tensor) else batch))
