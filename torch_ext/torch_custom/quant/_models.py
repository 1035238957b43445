"""Finds the weights of a model that can be multiplied from packed form, and swaps them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from torch_custom.quant import _experts, _rules
from torch_custom.quant._layers import PREFIX, PackedWeight, QuantizedLinear
from torch_custom.quant._tensor import ScaledTensor, quantize

_Model = TypeVar("_Model", bound=nn.Module)


class Slot(NamedTuple):
    """Where a layer keeps a weight that can be packed, or is already."""

    layer_name: str
    layer: nn.Module
    attribute: str
    is_transposed: bool  # the parameter has its input dimension before its output dimension

    @property
    def name(self) -> str:
        return f"{self.layer_name}.{self.attribute}".removeprefix(".")

    @property
    def held(self) -> Tensor | PackedWeight:
        return getattr(self.layer, PREFIX + self.attribute, None) or getattr(
            self.layer, self.attribute
        )


def slots_of(model: nn.Module) -> Iterator[Slot]:
    """A layer that is used in several places appears under each of its names."""
    for name, layer in model.named_modules(remove_duplicate=False):
        # Subclasses are left alone: they, or their owners, do more with the weight than multiply.
        kind = type(layer)
        is_conv1d = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
        if isinstance(layer, QuantizedLinear):
            yield Slot(name, layer, "weight", layer.packed_weight.was_transposed)
        elif (kind is nn.Linear or is_conv1d) and "weight" in layer._parameters:
            yield Slot(name, layer, "weight", is_conv1d)
        for attribute in _experts.weights_of(layer):
            yield Slot(name, layer, attribute, bool(layer.is_transposed))


def untied_groups(model: nn.Module, slots: list[Slot]) -> list[list[Slot]]:
    """The slots that share each weight, unless something else in the model uses it as it is."""
    groups = defaultdict(list)
    for slot in slots:
        groups[id(slot.held)].append(slot)
    uses = Counter(id(one) for _, one in model.named_parameters(remove_duplicate=False))
    uses.update(id(one) for _, one in model.named_modules(remove_duplicate=False))
    return [
        group
        for held, group in groups.items()
        if len(group) == uses[held] and len({slot.is_transposed for slot in group}) == 1
    ]


def install(group: list[Slot], weight: ScaledTensor) -> None:
    """In place, so that hooks and references to the layers stay good."""
    packed = PackedWeight(weight, group[0].is_transposed)
    for _, layer, attribute, _ in group:
        layer._parameters.pop(attribute, None)
        layer.add_module(PREFIX + attribute, packed)
        if attribute == "weight":
            layer.__class__ = QuantizedLinear
            layer.out_features, layer.in_features = weight.shape  # type: ignore[assignment]
        else:
            layer.forward = partial(_experts.forward, layer)


def quantize_(
    model: _Model,
    format: str,
    *,
    filter: Callable[[nn.Module, str], bool] | None = None,
    **options: Any,
) -> _Model:
    """Make the Linear, Conv1D and expert layers of `model` multiply from packed weights.

    `filter(layer, name)` picks among them, and `options` go to `quantize`. A weight that is tied to
    something which is not picked, such as an embedding, stays as it is.
    """
    _rules.format_named(format)
    if "axis" in options:
        raise ValueError("quantize_ takes no axis: blocks run along each layer's input dimension.")
    picked = [
        slot
        for slot in slots_of(model)
        if isinstance(slot.held, Tensor) and (filter is None or filter(slot.layer, slot.layer_name))
    ]
    groups = untied_groups(model, picked)
    # All are made before any is installed, so a failure leaves the model as it was.
    weights = [_quantized(group[0], format, options) for group in groups]
    for group, weight in zip(groups, weights, strict=True):
        install(group, weight)
    return model


def _quantized(slot: Slot, format: str, options: dict[str, Any]) -> ScaledTensor:
    weight = getattr(slot.layer, slot.attribute)
    _rules.check_value_dtype(weight.dtype, slot.name)
    return quantize(weight.mT if slot.is_transposed else weight, format, **options)
