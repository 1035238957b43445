"""PyTorch's OpInfo database, as the suites that draw on it need it."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeAlias
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo import core

from custom_gate.suite import Case, Unit
from custom_gate.suites import _open_choices, _ties
from custom_gate.suites._residuals import residuals_of

OpInfo: TypeAlias = core.OpInfo
Sample: TypeAlias = core.SampleInput

# It reseeds around every random op, which would make all draws the same.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

_CASTS = ("to", "bfloat16", "half", "float", "double", "chalf", "cfloat", "cdouble")
# A disturbed input would move these by a whole step, and the tolerance would then allow that.
_STEPS = ("floor", "ceil", "trunc", "round", "sign", "heaviside", "nextafter")
_INDEXING = (
    "index",
    "gather",
    "scatter",
    "take",
    "put",
    "nonzero",
    "argwhere",
    "masked_",
    "embedding",
    "__getitem__",
)
_NETWORK_FAMILIES = {
    "convolution and pooling": ("conv", "pool", "interpolate", "upsample", "grid_sample"),
    "normalisation": ("_norm", "softmax", "softmin", "normalize"),
    "losses": ("loss", "entropy", "kl_div"),
}
_PRODUCTS = (
    "mm",
    "bmm",
    "mv",
    "dot",
    "vdot",
    "matmul",
    "einsum",
    "tensordot",
    "inner",
    "outer",
    "addmm",
    "addmv",
    "addbmm",
    "baddbmm",
    "addr",
)


def ops() -> list[OpInfo]:
    """Those that the CPU can run. The jiterator entries claim CPU dtypes, but compile CUDA code."""
    return [
        op
        for op in database.op_db
        if op.supported_dtypes("cpu") and not op.name.startswith("jiterator")
    ]


def family(op: OpInfo) -> str:
    prefix, _, last = op.name.rpartition(".")
    if prefix in ("linalg", "fft", "special", "masked", "signal.windows"):
        return prefix
    if last.removeprefix("_unsafe_").startswith(_INDEXING):
        return "indexing"
    for name, parts in _NETWORK_FAMILIES.items():
        if any(part in last for part in parts):
            return name
    if isinstance(op, core.UnaryUfuncInfo | core.BinaryUfuncInfo):
        return "pointwise"
    if isinstance(op, core.ReductionOpInfo):
        return "reductions"
    if last in _PRODUCTS:
        return "matrix products"
    return "other network layers" if prefix == "nn.functional" else "shapes and the rest"


def make_units(
    cases: Callable[[OpInfo, torch.dtype], Iterable[Case]],
    dtypes: Callable[[OpInfo], Iterable[torch.dtype]] = lambda op: op.supported_dtypes("cpu"),
    usual: tuple[torch.dtype, ...] | None = None,
) -> Iterator[Unit]:
    """A unit for each op and dtype. By default the `usual` dtypes run (None: all), and in CI one."""
    for op in ops():
        supported = sorted(
            dtypes(op), key=lambda dtype: (dtype != torch.float32, dtype != torch.int64, str(dtype))
        )
        for dtype in supported:
            is_first = dtype == supported[0]
            by_default = is_first or usual is None or dtype in usual
            yield Unit(
                op.full_name, dtype, family(op), partial(cases, op, dtype), by_default, is_first
            )


def samples(op: OpInfo, dtype: torch.dtype, requires_grad: bool = False) -> list[Sample]:
    # Not op.sample_inputs, which reseeds and searches the call stack for a unit test.
    # Where CUDA is present some would name it, and the cases would differ between machines.
    with mock.patch("torch.cuda.is_available", return_value=False):
        return list(op.sample_inputs_func(op, "cpu", dtype, requires_grad))


def call(op: OpInfo, function: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """The op, or one of its variants, as a function of a case's arguments."""

    def run(first: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = (function or op)(first, *args, **kwargs)
        result = _open_choices.settled(op.name, result, getattr(first, "requires_grad", False))
        dim = _ties.open_dim(op.name, args, kwargs)
        if dim is None or first.requires_grad or op.name == "msort":
            return result
        return _ties.named_elements(first, dim, result, "out" in kwargs)

    return run


def case_of(
    op: OpInfo, sample: Sample, function: Callable[..., Any] | None = None, **options: Any
) -> Case:
    args = sample.args
    if op.name == "tensor_split" and args and isinstance(args[0], torch.Tensor):
        return _with_cpu_sections(sample, function or call(op), **options)
    return Case(
        function or call(op),
        (
            sample.input,
            args,
            {"device": "cpu"} | sample.kwargs if op.is_factory_function else sample.kwargs,
        ),
        exact=op.name in _CASTS or op.full_name in _STEPS,
        uninitialised=op.name.removeprefix("new_").startswith(("empty", "resize_")),
        residuals=residuals_of(op.name),
        **options,
    )


def _with_cpu_sections(sample: Sample, function: Callable[..., Any], **options: Any) -> Case:
    """tensor_split takes its sections on the CPU, on every backend."""
    sections, *rest = sample.args
    return Case(
        lambda first, args, kwargs: function(first, (sections, *args), kwargs),
        (sample.input, rest, sample.kwargs),
        **options,
    )
