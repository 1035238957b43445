"""Every change that we make to PyTorch or to another library, where it offers no hook.

Each has a file whose docstring gives its reason, and a row in docs/architecture.md.
"""

import os

from torch_custom._patches import (
    _cuda_alias,
    cuda_arguments,
    cuda_distributed,
    cuda_module,
    cuda_refusals,
    cuda_tensor_types,
    custom_op,
    data_parallel,
    default_group,
    dlpack,
    experts,
    flex_attention,
    generate,
    grad_scaler,
    group_shutdown,
    grouped_queries,
    hub_kernels,
    lightning,
    optimizer_default,
    packed_folders,
    pipeline,
    printing,
    safetensors_device,
    sentence_transformers,
    tied_weights,
    trainer,
    unfit_inductor,
)

_ON_IMPORT = (
    custom_op,
    data_parallel,
    default_group,
    dlpack,
    experts,
    flex_attention,
    generate,
    grad_scaler,
    group_shutdown,
    grouped_queries,
    hub_kernels,
    lightning,
    optimizer_default,
    packed_folders,
    pipeline,
    printing,
    safetensors_device,
    sentence_transformers,
    tied_weights,
    trainer,
    unfit_inductor,
)
_AS_CUDA = (cuda_arguments, cuda_distributed, cuda_module, cuda_refusals, cuda_tensor_types)
PATCHES = _ON_IMPORT + _AS_CUDA


def install() -> None:
    for patch in _ON_IMPORT:
        patch.install()


def as_cuda() -> None:
    """From now on "cuda" names the custom device, in this process and in those that it starts."""
    os.environ["TORCH_CUSTOM_AUTOLOAD"] = "cuda"
    if not _cuda_alias.is_on:
        _cuda_alias.is_on = True
        for patch in _AS_CUDA:
            patch.install()
