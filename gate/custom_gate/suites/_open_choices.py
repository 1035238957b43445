"""Makes the choices that a factorisation leaves open, where no residual can judge it.

That is so for its gradient, whose cotangents go by position, and for one that is random.
"""

from typing import Any

import torch
from torch import Tensor


def _in_order(values: Tensor) -> Tensor:
    """Along a slanted line, which parts conjugate pairs."""
    plain = values.detach()
    return (plain.real + plain.imag / 8).argsort(-1)


def _phases(columns: Tensor) -> Tensor:
    """Those that make a weighted sum of each column positive. The plain sum of centred data is 0."""
    weights = torch.arange(1, columns.shape[-2] + 1, device=columns.device).sqrt()[:, None]
    return (columns * weights).sum(-2, keepdim=True).sgn().conj()


def settled(op: str, result: Any, has_gradient: bool) -> Any:
    if op == "linalg.eigvals" and has_gradient:
        return result.gather(-1, _in_order(result))
    if op == "linalg.eig" and has_gradient:
        values, vectors = result
        order = _in_order(values)
        return values.gather(-1, order), vectors.gather(-1, order[..., None, :].expand_as(vectors))
    if op in ("svd_lowrank", "pca_lowrank") and not has_gradient:
        u, s, v = result
        weights = _phases(u) * s[..., None, :]  # the vectors of a zero are arbitrary
        return u * weights, s, v * weights
    return result
