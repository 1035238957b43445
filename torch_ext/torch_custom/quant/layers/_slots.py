"""Finds the weights of a model that can be multiplied from packed form, and swaps them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import NamedTuple

from torch import Tensor, nn

from torch_custom.quant.layers import _experts
from torch_custom.quant.layers._modules import (
    PREFIX,
    PackedWeight,
    QuantizedEmbedding,
    QuantizedLinear,
)
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor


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

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.layer, nn.Embedding)

    def plain(self) -> Tensor:
        """A weight that is not packed, with its input dimension last."""
        weight: Tensor = getattr(self.layer, self.attribute).detach()
        return weight.mT if self.is_transposed else weight


def slots_of(model: nn.Module) -> Iterator[Slot]:
    """A layer that is used in several places appears under each of its names."""
    for name, layer in model.named_modules(remove_duplicate=False):
        # Subclasses are left alone: they, or their owners, do more with the weight than multiply.
        kind = type(layer)
        is_conv1d = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
        is_table = kind is nn.Embedding and layer.max_norm is None
        if isinstance(layer, QuantizedLinear | QuantizedEmbedding):
            yield Slot(name, layer, "weight", layer.packed_weight.was_transposed)
        elif (kind is nn.Linear or is_conv1d or is_table) and "weight" in layer._parameters:
            yield Slot(name, layer, "weight", is_conv1d)
        for attribute in _experts.weights_of(layer):
            yield Slot(name, layer, attribute, bool(layer.is_transposed))


def untied_groups(model: nn.Module, slots: list[Slot]) -> list[list[Slot]]:
    """The slots that share each weight, unless something else in the model uses it as it is."""
    groups = defaultdict(list)
    for slot in slots:
        groups[id(slot.held)].append(slot)
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    uses.update(id(module) for _, module in model.named_modules(remove_duplicate=False))
    return [
        group
        for held, group in groups.items()
        if len(group) == uses[held] and len({slot.is_transposed for slot in group}) == 1
    ]


def install(group: list[Slot], weight: ScaledTensor, activations: str | None) -> None:
    """In place, so that hooks and references to the layers stay good."""
    packed = PackedWeight(weight, group[0].is_transposed, activations)
    held = group[0].held
    packed.was_trained = held.requires_grad if isinstance(held, Tensor) else held.was_trained
    for _, layer, attribute, _ in group:
        layer._parameters.pop(attribute, None)
        layer.add_module(PREFIX + attribute, packed)
        if isinstance(layer, nn.Embedding):
            layer.__class__ = QuantizedEmbedding
        elif attribute == "weight":
            layer.__class__ = QuantizedLinear
            layer.out_features, layer.in_features = weight.shape  # type: ignore[assignment]
        else:
            layer.forward = partial(_experts.forward, layer)


def uninstall(group: list[Slot], weight: nn.Parameter) -> None:
    for _, layer, attribute, is_transposed in group:
        layer._modules.pop(PREFIX + attribute, None)
        if isinstance(layer, nn.Embedding):
            layer.__class__ = nn.Embedding
        elif attribute != "weight":
            vars(layer).pop("forward", None)
        else:
            conv1d = is_transposed and import_module("transformers.pytorch_utils").Conv1D
            layer.__class__ = conv1d or nn.Linear
        # Before its bias, since optimizers' checkpoints count on the order of parameters.
        parameters = layer._parameters
        parameters[attribute] = weight
        for name in parameters.keys() & {"bias", f"{attribute}_bias"}:
            parameters[name] = parameters.pop(name)
