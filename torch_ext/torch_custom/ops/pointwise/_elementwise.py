"""How a row of the pointwise table becomes a kernel: promotion, broadcasting, outputs, overlap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Any, Literal

import torch
from torch import Tensor

from custom_backend import dtypes
from custom_backend.dtypes import DType
from custom_backend.kernels.copy.copy import apart_from
from custom_backend.kernels.copy.transpose import with_one_transposed
from custom_backend.kernels.pointwise.pointwise import Call, Formula, apply
from custom_backend.runtime import devices
from custom_backend.runtime.variables import number
from custom_backend.view import Constant, View
from torch_custom._compat import private
from torch_custom._compat.private import OpOverload
from torch_custom._device.memory import DTYPES, TORCH_DTYPES, view_of
from torch_custom._dispatch import ambient
from torch_custom._dispatch.outputs import elementwise_strides, output
from torch_custom._dispatch.placement import same_device, writable
from torch_custom._dispatch.registration import kernel, op_named
from torch_custom.ops.core import checks
from torch_custom.ops.core.scalars import Number, require_fit

Operand = Tensor | Number
# An operand's dtype, and its say in promotion: a tensor (2), a 0-dim tensor (1) or a number (0).
_Type = tuple[torch.dtype, int]
ALL_KINDS = "bool int uint float complex"
ORDERED_KINDS = "bool int uint float"
NUMBER_KINDS = "int uint float complex"
REAL_KINDS = "int uint float"
INTEGER_KINDS = "int uint"
_PROMOTING, _MUST_FIT = ("promoted", "wide"), ("converted", "setting")
_ROLES = {*_PROMOTING, *_MUST_FIT, "boolean", "ignored"}


@dataclass(frozen=True, eq=False)
class PointwiseSpec:
    """One pointwise op. Its arguments, in schema order, are a, b, c... in the expression."""

    expression: str | dict[str, str]  # or one for each group of kinds, such as "int uint"
    kinds: str = ALL_KINDS  # of the promoted dtype that the op accepts
    # What the result is. "real" is the common dtype or, if that is complex, its parts' dtype.
    promotion: Literal["common", "float", "bool", "real", "real float"] = "common"
    # The arguments. Each has a say in promotion and takes the promoted dtype, unless it is marked:
    # `wide` keeps a number from being rounded to a narrow float, `converted` has no say, `setting`
    # is both, `boolean` is a truth value, and `ignored` is not read. A number without a say
    # must fit its dtype.
    inputs: str = "a b"
    casts_out: bool = True  # whether `out` may have another dtype than the result
    check: Callable[[Sequence[Operand], torch.dtype], None] | None = None
    # For floats, or only for those: worth it where the expression calls OpenCL's functions.
    on_vectors: bool | torch.dtype = False
    in_float64: bool = False  # where that is fast, whatever the operands' dtype
    narrow: str = (
        ""  # with `in_float64`, for narrower results: an expression over special_narrow.cl
    )
    header: str = (
        "pointwise/elementary.cl"  # what real expressions may use; complex ones have complex.cl
    )

    @cached_property
    def roles(self) -> tuple[str, ...]:
        roles = tuple(entry.partition(":")[2] or "promoted" for entry in self.inputs.split())
        assert set(roles) <= _ROLES, self.inputs
        return roles

    def expression_for(self, kind: str) -> str | None:
        expressions = (
            self.expression if isinstance(self.expression, dict) else {self.kinds: self.expression}
        )
        return next(
            (expression for kinds, expression in expressions.items() if kind in kinds.split()), None
        )


POINTWISE_SPECS: dict[
    str, PointwiseSpec
] = {}  # by the op's name without its overload, for the compiler


def register(names: str, spec: PointwiseSpec) -> None:
    """Serve each overload in `names`. A structured op needs only its out= overload, though its
    functional form is a little quicker when it is named too.
    """
    for name in names.split():
        op = op_named(name)
        POINTWISE_SPECS[op.overloadpacket.__name__] = spec
        serve = _kernel_for(op, spec)
        numbers = [
            argument.name for argument in private.schema_of(op).arguments if not argument.is_write
        ]
        kernel(name, parameters=numbers)(serve)


def _kernel_for(op: OpOverload, spec: PointwiseSpec) -> Callable[..., Tensor]:
    name, arguments = op.overloadpacket.__name__, private.schema_of(op).arguments
    inputs = [
        (argument.name, argument.default_value) for argument in arguments if not argument.is_out
    ]
    out_name = next((argument.name for argument in arguments if argument.is_out), "")
    in_place = arguments[0].is_write

    def run(*args: Any, **kwargs: Any) -> Tensor:
        rest: list[Any] = [
            kwargs.get(argument, default) for argument, default in inputs[len(args) :]
        ]
        return compute(name, spec, [*args, *rest], args[0] if in_place else kwargs.get(out_name))

    return run


def compute(
    name: str, spec: PointwiseSpec, operands: Sequence[Operand], out: Tensor | None
) -> Tensor:
    out, call = prepare(name, spec, operands, out)
    apply(call.formula, call.out, with_one_transposed(call.out, call.inputs))
    return out


def prepare(
    name: str, spec: PointwiseSpec, operands: Sequence[Operand], out: Tensor | None
) -> tuple[Tensor, Call]:
    """Checks the call and makes its result, but writes nothing there."""
    if "ignored" in spec.roles:
        operands = [
            0 if role == "ignored" else operand
            for role, operand in zip(spec.roles, operands, strict=True)
        ]
    types = tuple([type_of(operand) for operand in operands])
    out_dtype = None if out is None else out.dtype
    tensors = [
        operand
        for operand in operands
        if isinstance(operand, Tensor) and (operand.dim() or not operand.is_cpu)
    ]
    device = same_device(*tensors, out)
    if out is not None:
        writable(out, *tensors, in_step=True)
    is_wide = spec.in_float64 and devices.get(device.index).has_fast_float64
    formula, common, result = formula_for(
        name, spec, types, out_dtype, ambient.read("default_dtype"), is_wide
    )
    shape = checks.broadcast_shapes(*[tuple(tensor.shape) for tensor in tensors])
    if spec.check:
        spec.check(operands, common)
    for role, operand, wanted in zip(spec.roles, operands, formula.inputs, strict=False):
        if role in _MUST_FIT and not isinstance(operand, Tensor) and operand != 1:
            require_fit(operand, TORCH_DTYPES[wanted])
    if out is None or out.shape != shape:
        if any(out is tensor for tensor in tensors):
            raise RuntimeError(f"output doesn't match the broadcast shape {list(shape)}")
        pairs = zip(spec.roles, operands, strict=False)
        has_number = any(
            role in _PROMOTING and getattr(operand, "is_cpu", True) for role, operand in pairs
        )
        out = output(out, shape, result, device, elementwise_strides(shape, tensors, has_number))

    target = view_of(out)
    inputs: list[View | Constant] = []
    for operand, wanted in zip(operands, formula.inputs, strict=True):
        if not isinstance(operand, Tensor):
            inputs.append(_constant(operand, wanted))
        elif operand.is_cpu:
            inputs.append(_constant(operand.item(), wanted))
        else:
            inputs.append(apart_from(target, view_of(operand), in_step=True))
    return out, Call(formula, target, inputs)


_NUMBER_TYPES = {
    bool: (torch.bool, 0),
    int: (torch.int64, 0),
    float: (torch.float64, 0),
    complex: (torch.complex128, 0),
}


def type_of(operand: Operand) -> _Type:
    if isinstance(operand, Tensor):
        return operand.dtype, 2 if operand.dim() else 1
    return _NUMBER_TYPES[operand.__class__]


def _promoted(types: list[_Type]) -> torch.dtype:
    """PyTorch's own rule, applied to stand-ins."""

    def stand_in(dtype: torch.dtype, priority: int) -> Any:
        if priority == 0:
            return next(kind() for kind, (own, _) in _NUMBER_TYPES.items() if own == dtype)
        return torch.empty((1,) * (priority - 1), dtype=dtype, device="cpu")

    def promote(first: _Type, second: _Type) -> _Type:
        return torch.result_type(stand_in(*first), stand_in(*second)), max(first[1], second[1], 1)

    ordered = sorted(types, key=lambda operand_type: -operand_type[1])
    return reduce(promote, ordered, ordered[0])[0]


@lru_cache(maxsize=4096)
def formula_for(
    name: str,
    spec: PointwiseSpec,
    types: tuple[_Type, ...],
    out: torch.dtype | None,
    default: torch.dtype,
    is_wide: bool,
) -> tuple[Formula, torch.dtype, torch.dtype]:
    roles = list(zip(spec.roles, types, strict=False))
    common = _promoted([operand_type for role, operand_type in roles if role in _PROMOTING])
    if "float" in spec.promotion and not (common.is_floating_point or common.is_complex):
        common = default
    compute = DTYPES[common]
    expression = spec.expression_for(compute.kind)
    if expression is None:
        raise checks.unsupported(name, common)
    result = torch.bool if spec.promotion == "bool" else common
    if "real" in spec.promotion and common.is_complex:
        result = common.to_real()
    if out not in (None, result) and not (spec.casts_out and torch.can_cast(result, out)):
        raise RuntimeError(
            f"result type {checks.type_name(result)} can't be cast to the desired output type "
            f"{checks.type_name(out)}"
        )
    inputs = tuple(
        dtypes.BOOL
        if role == "boolean"
        else compute.widened
        if role in ("wide", "setting") and priority < 2
        else compute
        for role, (_, priority) in roles
    )
    if is_wide:
        compute, inputs = dtypes.FLOAT64, (dtypes.FLOAT64,) * len(inputs)
    header = "pointwise/complex.cl" if common.is_complex else spec.header
    on_vectors = common.is_floating_point and spec.on_vectors in (True, common)
    if is_wide and spec.narrow and common != torch.float64:
        expression, header, on_vectors = spec.narrow, "pointwise/special_narrow.cl", True
    return Formula(expression, inputs, compute, DTYPES[result], header, on_vectors), common, result


def _constant(value: Number, wanted: DType) -> Constant:
    """The number in a form from which the kernel's own cast gives what the CPU's would."""
    if wanted is dtypes.BOOL:
        return Constant(bytes([bool(value)]), wanted)
    real = value.real if isinstance(value, complex) else value
    if wanted.is_integer:
        return Constant(number(real if isinstance(real, int) else int(real), "q"), dtypes.INT64)
    code = "d" if wanted.needs_float64 else "f"
    if wanted.kind == "complex":
        parts = (number(part, code) for part in (value.real, value.imag))
        return Constant(b"".join(parts), wanted.widened)  # type: ignore[arg-type]
    return Constant(number(real, code), wanted.widened)
