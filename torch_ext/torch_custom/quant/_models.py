"""Packs and unpacks the weights of a model in place."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from torch_custom.quant.calibration._calibrate import calibrated
from torch_custom.quant.checkpoints import _config
from torch_custom.quant.layers._modules import PackedWeight
from torch_custom.quant.layers._slots import Slot, install, slots_of, uninstall, untied_groups
from torch_custom.quant.tensors import _rules
from torch_custom.quant.tensors._activations import check_activations
from torch_custom.quant.tensors._scaled_tensor import quantize

_Model = TypeVar("_Model", bound=nn.Module)


def quantize_(
    model: _Model,
    format: str,
    *,
    filter: Callable[[nn.Module, str], bool] | None = None,
    tied: str | None = None,
    activations: str | None = None,
    calibrate: Iterable[Any] | None = None,
    **options: Any,
) -> _Model:
    """Make the Linear, Conv1D and expert layers of `model` multiply from packed weights.

    `filter(layer, name)` picks among them, and `options` go to `quantize`. A weight that is tied to
    something which is not picked stays as it is, but an embedding and its head are packed in the
    format `tied`. `activations` is a format for the layers' inputs. `calibrate` holds inputs of the
    model, from which codes and scales are then chosen.
    """
    _rules.encoded_format(format)
    check_activations(activations)
    if "axis" in options:
        raise ValueError("quantize_ takes no axis: blocks run along each layer's input dimension.")
    slots = [slot for slot in slots_of(model) if isinstance(slot.held, Tensor)]
    layers = (slot for slot in slots if not slot.is_embedding)
    picked = [slot for slot in layers if filter is None or filter(slot.layer, slot.layer_name)]
    recipes = [(group, format, options) for group in untied_groups(model, picked)]
    if tied is not None:
        _rules.encoded_format(tied)
        recipes += [(group, tied, {}) for group in _embeddings_with_heads(model, slots)]

    # All are made before any is installed, so a failure leaves the model as it was.
    weights = []
    for (slot, *_), name, chosen in recipes:
        _rules.check_value_dtype(slot.plain().dtype, slot.name)
        weights.append(quantize(slot.plain(), name, **chosen))
    groups = [group for group, _, _ in recipes]
    if calibrate is not None:
        weights = calibrated(model, groups, weights, calibrate)
    for group, weight in zip(groups, weights, strict=True):
        install(group, weight, activations)
    return model


def quantize_activations_(model: _Model, activations: str | None) -> _Model:
    """Choose the format of the inputs of all packed layers. None leaves them floats."""
    check_activations(activations)
    for layer in model.modules():
        if isinstance(layer, PackedWeight):
            layer.activations = activations
    return model


def dequantize_(model: _Model) -> _Model:
    """Turn packed layers back into the ones they were, with their decoded weights as parameters."""
    groups: dict[PackedWeight, list[Slot]] = defaultdict(list)
    for slot in slots_of(model):
        if isinstance(slot.held, PackedWeight):
            groups[slot.held].append(slot)
    # All are decoded before any is installed, so a failure leaves the model as it was.
    weights = [packed.decoded() for packed in groups]
    for group, weight in zip(groups.values(), weights, strict=True):
        uninstall(group, weight)
    for layer in model.modules():
        _config.unmark(layer)
    return model


def _embeddings_with_heads(model: nn.Module, slots: list[Slot]) -> list[list[Slot]]:
    shared = untied_groups(model, slots)
    groups = [group for group in shared if len({slot.is_embedding for slot in group}) == 2]
    packable = {id(group[0].held) for group in groups}
    multiplied = {id(slot.held) for slot in slots if not slot.is_embedding}
    for name, layer in model.named_modules():
        weight = id(layer._parameters.get("weight"))
        if isinstance(layer, nn.Embedding) and weight in multiplied - packable:
            warnings.warn(
                f"{name} and its head stay as they are: tied= packs only plain Embedding and Linear "
                "layers, without max_norm, whose weight nothing else uses.",
                stacklevel=3,
            )
    return groups
