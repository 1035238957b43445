"""Gives one message for what needs CUDA itself, in place of a missing driver's or compiler's."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch
import wrapt


def install() -> None:
    torch.cuda._lazy_init = refusal("This call")  # PyTorch calls it before any use of CUDA
    wrapt.register_post_import_hook(_refuse_extensions, "torch.utils.cpp_extension")
    wrapt.register_post_import_hook(_refuse_triton, "triton.runtime.jit")


def refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f'{what} needs CUDA itself, but under as_cuda "cuda" is the OpenCL device "custom". '
            "Choose the program's plain PyTorch path, if it has one."
        )

    return refuse


def _refuse_extensions(cpp_extension: ModuleType) -> None:
    vars(cpp_extension)["_join_cuda_home"] = refusal("A CUDA extension")


def _refuse_triton(jit: ModuleType) -> None:
    if kernel := getattr(jit, "JITFunction", None):
        kernel.run = refusal("A Triton kernel")
