"""Random matrices whose singular values, or eigenvalues, are hard on a factorisation."""

from collections.abc import Callable

import torch
from torch import Tensor

# From positions between 0 and 1, and the dtype's epsilon.
SPECTRA: dict[str, Callable[[Tensor, float], Tensor]] = {
    "even": lambda places, eps: 1 + places,
    "graded": lambda places, eps: eps**places,
    "clustered": lambda places, eps: 1 + (2 * places).round() + 8 * eps * places,
    "deficient": lambda places, eps: (places < 0.3) * (1 + places),
}


def with_spectrum(
    name: str, rows: int, columns: int, dtype: torch.dtype, is_hermitian: bool = False
) -> Tensor:
    """A Hermitian one has eigenvalues of both signs."""
    rank, wide = min(rows, columns), torch.promote_types(dtype, torch.float64)
    values = SPECTRA[name](torch.linspace(0, 1, rank, dtype=torch.float64), torch.finfo(dtype).eps)
    left, right = (torch.linalg.qr(torch.randn(n, rank, dtype=wide)).Q for n in (rows, columns))
    if is_hermitian:
        right, values = left, values * (-1) ** torch.arange(rank)
    return (left * values @ right.mH).to(dtype)
