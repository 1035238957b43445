"""Finds weights that another library has quantized in a way that we cannot decode."""

import re
from collections.abc import Iterator

import torch
from torch import nn

from torch_custom.quant.checkpoints import _config, _fp8
from torch_custom.quant.checkpoints._files import CheckpointError
from torch_custom.quant.checkpoints._matching import Matching

# A weight's name, a separator, and a word for something that gives its codes their meaning.
_AFTER_A_NAME = re.compile(
    r"[._]\w*(scale|zero|absmax|quant|g_idx|packed|blocks|elements|codes|codebook|data)", re.I
)
# The same, or the codes themselves, under the name of the weight's layer.
_IN_A_LAYER = re.compile(
    r"(qweight|qzeros|g_idx|scales?|scale_weight|zeros?|SCB|W_q|codes|codebooks"
    r"|(input_quantizer\._)?pre_quant_scale)$"
)


def refuse_unknown_codes(matching: Matching) -> None:
    """Raise if loading would take codes for values, or drop what a weight of the model needs."""
    checkpoint = matching.checkpoint

    def refuse(name: str, evidence: str) -> CheckpointError:
        return CheckpointError(
            f"{name!r} in {matching.path} is quantized in a way that cannot be decoded: "
            f"{evidence}. Decode it with the library that wrote it."
        )

    for key in sorted(matching.extra):
        if owner := next(filter(matching.has_place, _owners(key, checkpoint.is_foreign)), None):
            raise refuse(owner, f"the model has no place for its {key!r}")

    # Without a sign of quantization, FP8 is a cast like any other.
    needs_scale = _fp8.DTYPES if checkpoint.is_foreign or checkpoint.config else ()
    for target, names in matching.sources.items():
        held = matching.state[target]
        for name in names:
            if matching.is_quantized(name):
                if _config.rotates_activations(checkpoint.config):
                    raise refuse(name, "config.json asks for activations to be transformed")
            elif isinstance(held, nn.Parameter) and held.is_floating_point():
                dtype = checkpoint.outline(name).dtype
                is_codes = not dtype.is_floating_point or dtype == torch.float4_e2m1fn_x2
                is_codes |= dtype in needs_scale and dtype != held.dtype
                if is_codes and not matching.has_place(f"{name}_scale"):
                    raise refuse(name, f"it holds {dtype}, where the model has {held.dtype}")


def _owners(key: str, is_foreign: bool) -> Iterator[str]:
    """The weights that `key` may be a part of.

    In a file that another library has quantized, that is any weight whose name or layer it extends.
    In other files its name must say so too.
    """
    for separator in re.finditer("[._]", key):
        if is_foreign or _AFTER_A_NAME.match(key, separator.start()):
            yield key[: separator.start()]
    for layer in re.finditer(r"^|(?<=\.)", key):
        if is_foreign or _IN_A_LAYER.match(key, layer.start()):
            yield key[: layer.start()] + "weight"
