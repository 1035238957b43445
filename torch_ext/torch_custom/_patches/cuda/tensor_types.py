"""Makes `torch.cuda.FloatTensor` and its kin, which older programs use, name the device's tensors."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor

_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


class TensorType(type):
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        return getattr(torch, cls.__name__)(*args).cuda(device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.is_cuda and instance.dtype == cls.dtype


def cuda_type_name(name: str) -> str:
    return name.replace("torch.custom.", "torch.cuda.")


def install() -> None:
    by_name = {}
    for name in (f"{kind}Tensor" for kind in _KINDS):
        body = {"dtype": getattr(torch, name).dtype, "is_cuda": True, "__module__": "torch.cuda"}
        by_name[f"torch.cuda.{name}"] = vars(torch.cuda)[name] = TensorType(name, (), body)
    convert = Tensor.type

    @wraps(convert)
    def to_type(self: Tensor, dtype: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        if dtype is None:
            return cuda_type_name(convert(self))
        wanted = by_name.get(dtype, dtype)
        if isinstance(wanted, TensorType):
            device = self.device if self.is_cuda else "custom"
            return self.to(device, wanted.dtype, non_blocking, **kwargs)
        return convert(self, dtype, non_blocking, **kwargs)

    Tensor.type = to_type  # type: ignore[method-assign,assignment]
    set_default = torch.set_default_tensor_type

    @wraps(set_default)
    def set_default_tensor_type(t: Any, /) -> None:
        wanted: Any = by_name.get(t, t)
        is_ours = isinstance(wanted, TensorType)
        set_default(getattr(torch, wanted.__name__) if is_ours else wanted)
        torch.set_default_device("custom" if is_ours else None)

    torch.set_default_tensor_type = set_default_tensor_type
