"""Finds weights that another library has quantized in a way that we cannot decode."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from torch_custom.quant._files import CheckpointError
from torch_custom.quant._layouts import Checkpoint

# A weight's name, a separator, and a word for something that gives its codes their meaning.
_AFTER_A_NAME = re.compile(
    r"[._]\w*(scale|zero|absmax|quant|g_idx|packed|blocks|elements|codes|codebook|data)", re.I
)
# The same, or the codes themselves, under the name of the weight's layer.
_IN_A_LAYER = re.compile(
    r"(^|(?<=\.))(qweight|qzeros|g_idx|scales?|scale_weight|zeros?|SCB|W_q|codes|codebooks"
    r"|(input_quantizer\._)?pre_quant_scale)$"
)


def refuse_unknown_codes(checkpoint: Checkpoint, state: Mapping[str, object], path: object) -> None:
    """Raise if loading would take codes for values, or drop what a weight of the model needs."""

    def refuse(name: str, evidence: str) -> CheckpointError:
        return CheckpointError(
            f"{name!r} in {path} is quantized in a way that cannot be decoded: {evidence}. "
            "Decode it with the library that wrote it."
        )

    for key in sorted(checkpoint.entries.keys() - state.keys()):
        owners = [key[: found.start()] for found in re.finditer("[._]", key)]
        owners = [one for one in owners if _AFTER_A_NAME.match(key, len(one))]
        if found := _IN_A_LAYER.search(key):
            owners.append(key[: found.start()] + "weight")
        owner = next((one for one in owners if one in state), None)
        if owner and not _is_all_zero_points(checkpoint, key):
            raise refuse(owner, f"the model has no place for its {key!r}")

    for name, stored in checkpoint.names.items():
        target = state.get(name)
        if isinstance(target, nn.Parameter) and target.is_floating_point():
            outline = checkpoint.outline(stored)
            is_codes = isinstance(outline, Tensor) and (
                not outline.is_floating_point() or outline.dtype == torch.float4_e2m1fn_x2
            )
            if is_codes and f"{name}_scale" not in state:
                raise refuse(name, f"it holds {outline.dtype}, where the model has {target.dtype}")


def _is_all_zero_points(checkpoint: Checkpoint, key: str) -> bool:
    value = checkpoint.read(key) if key.endswith("zero_point") else None
    return isinstance(value, Tensor) and not value.double().any()
