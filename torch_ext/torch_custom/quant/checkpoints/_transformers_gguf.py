"""`from_pretrained(gguf_file=...)`, with the file's weights left packed.

transformers knows how each architecture's tensors become its own, but only as steps on decoded values.
Running those on stand-ins for a weight's rows tells where the packed rows go.
"""

import warnings
from collections import defaultdict
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor
from transformers import modeling_gguf_pytorch_utils as processors
from transformers.quantizers import quantizer_gguf as theirs

from torch_custom.quant.checkpoints._files import StateDict
from torch_custom.quant.checkpoints._foreign import Stored
from torch_custom.quant.checkpoints._gguf import GgufFile, described
from torch_custom.quant.checkpoints._layouts import Checkpoint
from torch_custom.quant.checkpoints._matching import listed
from torch_custom.quant.checkpoints._save_load import parts_of
from torch_custom.quant.checkpoints._transformers import PackedConfig, PackedQuantizer
from torch_custom.quant.layers._modules import transposed
from torch_custom.quant.layers._slots import slots_of
from torch_custom.quant.tensors._joining import rearranged
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor


class PackedGgufQuantizer(PackedQuantizer):
    """`decoder` is transformers' own quantizer for the file."""

    def __init__(self, decoder: Any, device_map: Any) -> None:
        super().__init__(PackedConfig())
        self.validate_environment(device_map=device_map)
        decoder.quantization_config.dequantize = True
        self._decoder = decoder
        self._conversions: list[Any] = []

    def read_header(self, file: str) -> None:
        self._decoder.read_header(file)

    def update_dtype(self, dtype: Any) -> Any:
        return self._decoder.update_dtype(dtype)

    def get_state_dict(self, file: str, model: Any) -> dict[str, Tensor]:
        source, decoder = GgufFile(Path(file)), self._decoder
        checkpoint = Checkpoint(source.path, [source])
        if decoded := source.decoded_types():
            warnings.warn(
                f"The tensors of type {listed(decoded, 20)} in {file} are decoded to floats, "
                "since there is no packed format for them.",
                stacklevel=2,
            )
        if decoder.supported:  # by conversions, as for safetensors
            rules = theirs.get_gguf_conversion_mapping(decoder.header.architecture, model.config)
            values = {name: checkpoint.read(name) for name in checkpoint.entries}
            casting = theirs.add_gguf_load_ops(deepcopy(rules), {}, decoder.header, decoder.dtype)
            self._conversions = casting
        else:
            rules, values = [], _processed(checkpoint, source.architecture, model, decoder.dtype)
        parts = StateDict(source.path, parts_of(values), described(values))
        self._take(model, source.path, [parts], rules, is_whole=model.can_generate())
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def update_weight_conversions(
        self, weight_conversions: list[Any], *_: Any, **__: Any
    ) -> list[Any]:
        return self._conversions or weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        self._decoder, self._conversions, model._weight_conversions = None, [], []
        return super()._process_model_after_weight_loading(model, **options)


def _processed(
    checkpoint: Checkpoint, architecture: str, model: Any, dtype: torch.dtype
) -> dict[str, Stored]:
    """By the model's names, for the architectures that have a TensorProcessor."""
    kind = processors.TENSOR_PROCESSORS.get(architecture, processors.TensorProcessor)
    processor = kind(config=model.config.get_text_config().to_dict())
    targets = processors.get_gguf_hf_weights_map(model, processor)
    by_columns = {slot.name for slot in slots_of(model) if slot.is_transposed}

    def process(names: list[str], tensors: list[Tensor]) -> dict[str, Tensor]:
        made: dict[str, Any] = {}
        for name, tensor in zip(names, tensors, strict=True):
            result = processor.process(
                weights=(tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(),
                name=name,
                tensor_key_mapping=targets,
                parsed_parameters={"tensors": made},
            )
            if result.name in targets:
                made[targets[result.name]] = torch.from_numpy(
                    numpy.ascontiguousarray(result.weights)
                )
        return made

    def packed(names: list[str], parts: list[Any]) -> dict[str, ScaledTensor] | None:
        def moved(rows: list[Tensor]) -> dict[str, Tensor]:
            made = process(names, rows).items()
            return {name: value.mT if name in by_columns else value for name, value in made}

        with suppress(ValueError, IndexError, RuntimeError):  # from steps that need whole rows
            if (joined := rearranged(parts, moved)) is not None:
                return {
                    name: transposed(w) if name in by_columns else w for name, w in joined.items()
                }
        return None

    together = defaultdict(list)  # such as the gate and up projections of experts
    for name in checkpoint.entries:
        together[targets.get(name) or targets.get(name.removesuffix(".weight"), name)].append(name)
    values: dict[str, Stored] = {}
    for target, names in together.items():
        parts = [checkpoint.read(name) for name in names]
        are_packed = [isinstance(part, ScaledTensor) for part in parts]
        if all(are_packed) and (joined := packed(names, parts)) is not None:
            values |= joined
            continue
        if any(are_packed):
            warnings.warn(
                f"{target} is decoded, since it cannot be made from packed rows.", stacklevel=2
            )
        plain = [part.dequantize() if isinstance(part, ScaledTensor) else part for part in parts]
        values |= {name: value.to(dtype) for name, value in process(names, plain).items()}
    return values
