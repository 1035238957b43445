"""The matrix exponential: Taylor's series on A / 2^s, which is then squared s times."""

import math

import torch
from torch import Tensor

from custom_backend.kernels.core.transfers import read_element
from custom_backend.kernels.linalg.exponential import exponential, taylor_degree
from custom_backend.kernels.linalg.team import is_tiny
from torch_custom._device.memory import DTYPES, view_of
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core.dtypes import HALVES
from torch_custom.ops.linalg._matrices import batched, check_dtype, check_matrices


def _series(a: Tensor) -> Tensor:
    """Horner's rule in the cube, which takes a third of the matmuls."""
    square, degree = a @ a, taylor_degree(DTYPES[a.dtype])
    cube = square @ a
    total = cube / float(math.factorial(degree))
    for power in range(degree - 3, -1, -3):
        total.add_(square, alpha=1 / math.factorial(power + 2))
        total.add_(a, alpha=1 / math.factorial(power + 1))
        total.diagonal(0, -2, -1).add_(1 / math.factorial(power))
        total = cube @ total if power else total
    return total


def _by_matmuls(a: Tensor) -> Tensor:
    norms = a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    squarings = norms.log2().floor().clamp(min=0).nan_to_num(0, 0)
    total = _series(a * (torch.exp2(-squarings) + norms * 0))  # all NaN, unless it is finite
    most = int.from_bytes(read_element(view_of(squarings.max().int()), "status"), "little")
    for done in range(most):
        total = torch.where(squarings > done, total @ total, total)
    return total


@kernel("linalg_matrix_exp")
def matrix_exp(self: Tensor) -> Tensor:
    check_matrices("linalg.matrix_exp", self, square=True)
    if self.dtype in HALVES:
        return matrix_exp(self.float()).to(self.dtype)
    check_dtype("linalg.matrix_exp", self)
    if self.shape[-1] == 1 or not self.numel():
        return self.exp()
    a = batched(self)
    if not is_tiny(a):
        return _by_matmuls(self).contiguous()
    result = self.new_empty(self.shape)
    exponential(batched(result), a)
    return result
