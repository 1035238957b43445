"""A rule makes the large samples of a kind of op. This finds an entry's rule, and draws its tensors."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.testing import make_tensor

from custom_gate.suites._database import OpInfo, Sample

# Last dimensions are odd, so that vector loops have a tail. LARGE has over 2^21 elements.
LARGE = (2203, 1021)
SQUARE = (1003, 997)
SHORT_ROWS = (100_003, 7)
LONG_ROWS = (3, 300_007)
CUBE = (61, 127, 131)
IMAGES = (8, 48, 45, 47)


@dataclass
class Make:
    """Draws the tensors of one entry in one dtype."""

    op: OpInfo
    dtype: torch.dtype
    requires_grad: bool

    def __call__(self, *shape: int, low: float | None = None, high: float | None = None) -> Tensor:
        return self.leaf(self.constant(*shape, low=low, high=high))

    @property
    def is_integer(self) -> bool:
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    def constant(self, *shape: int, low: float | None = None, high: float | None = None) -> Tensor:
        """A tensor that gets no gradient."""
        if low is None:
            low, high = (-1000, 1000) if self.is_integer else (-1, 1)
        return make_tensor(shape, dtype=self.dtype, device="cpu", low=low, high=high)

    def leaf(self, values: Tensor) -> Tensor:
        return values.detach().to(self.dtype).requires_grad_(self.requires_grad)

    def near_one(self, *shape: int) -> Tensor:
        """Factors whose long products neither overflow nor vanish."""
        if self.is_integer:
            return self.leaf(torch.randint(2, shape) * 2 - 1)
        return self.leaf(1 + torch.randn(shape) / 500)


Rule = Callable[[Make], Iterable[Sample]]

_by_name: dict[str, Rule] = {}
_by_class: dict[type, Rule] = {}


def rule(names: str = "", classes: tuple[type, ...] = ()) -> Callable[[Rule], Rule]:
    """`F.` stands for `nn.functional.`. A name covers its variants, and comes before a class."""

    def register(function: Rule) -> Rule:
        _by_name.update(dict.fromkeys(names.replace("F.", "nn.functional.").split(), function))
        _by_class.update(dict.fromkeys(classes, function))
        return function

    return register


def rule_for(op: OpInfo) -> Rule | None:
    of_class = (found for kind, found in _by_class.items() if isinstance(op, kind))
    return _by_name.get(op.full_name) or _by_name.get(op.name) or next(of_class, None)


def calls(table: dict[str, Rule]) -> None:
    """Registers rules that are short enough for a table."""
    for names, samples in table.items():
        rule(names)(samples)


def sample(first: Any, *args: Any, **kwargs: Any) -> Sample:
    return Sample(first, args=args, kwargs=kwargs)


def indices(limit: int, *shape: int) -> Tensor:
    return torch.randint(limit, shape)


def mask(*shape: int, share: float = 0.5) -> Tensor:
    return torch.rand(shape) < share


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def transposed(tensor: Tensor) -> Tensor:
    """The same values, column by column in memory."""
    return tensor.mT.contiguous().mT


def strided(tensor: Tensor) -> Tensor:
    """The same values, with a gap after each row."""
    return torch.cat([tensor, tensor[..., :1]], -1)[..., :-1]
