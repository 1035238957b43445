"""PyTorch's own quantization ops, most of which OpInfo lacks. Ties and limits are compared exactly."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from custom_gate.suite import Case, Unit

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_RANGES = ((0, 15, 7), (-128, 127, -3), (0, 255, 0))  # each with a zero point


def units() -> Iterator[Unit]:
    table: list[tuple[str, Callable[..., Iterator[Case]], tuple[torch.dtype, ...]]] = [
        ("fake_quantize_per_tensor_affine", _per_tensor, _FLOATS),
        ("fake_quantize_per_channel_affine", _per_channel, _FLOATS),
        ("_fake_quantize_learnable", _learnable, (torch.float32,)),
        ("fused_moving_avg_obs_fake_quant", _observed, (torch.float32,)),
        ("quantized_decomposed", _decomposed, (torch.float32, torch.bfloat16)),
        ("_scaled_mm.options", _scaled_mm, _FLOAT8),
    ]
    if hasattr(torch, "qint8"):
        table.append(("quantize_per_tensor", _qint_per_tensor, (torch.float32,)))
        table.append(("quantize_per_channel", _qint_per_channel, (torch.float32,)))
    for name, cases, dtypes in table:
        for dtype in dtypes:
            yield Unit(name, dtype, "quantization", partial(cases, dtype), in_ci=dtype == dtypes[0])


def _samples(dtype: torch.dtype) -> Tensor:
    """[3, 4, 40], with gaps, on and around the ties of the scales 0.25 and 0.1."""
    ties = torch.randint(-400, 400, (4, 80, 3)) * torch.tensor([0.125, 0.05, 0.0137])
    return ties.to(dtype)[:, ::2].permute(2, 0, 1)


def _scales(count: int) -> Tensor:
    return torch.tensor([0.25, 0.1, 0.37, 0.003]).repeat(count)[:count]


def _with_gradients(function: Callable[..., Tensor], *arguments: Any) -> list[Tensor]:
    result = function(*arguments)
    leaves = [
        argument
        for argument in arguments
        if isinstance(argument, Tensor) and argument.requires_grad
    ]
    return [result, *torch.autograd.grad(result, leaves, arguments[0].detach().clamp(-2, 2))]


def _per_tensor(dtype: torch.dtype) -> Iterator[Case]:
    op = torch.fake_quantize_per_tensor_affine
    for low, high, zero in _RANGES:
        for scale in (0.25, 0.1):
            x = _samples(dtype)
            x[0, 0, :4] = torch.tensor([math.inf, -math.inf, math.nan, -0.0])
            for given in ((scale, zero), (torch.tensor([scale]), torch.tensor([zero]).int())):
                arguments = (op, x.detach().requires_grad_(), *given, low, high)
                yield Case(_with_gradients, arguments, exact=True)
    yield Case(op, (torch.ones(0, dtype=dtype), 0.1, 0, 0, 15))
    for bad in ((0.1, 16, 0, 15), (0.1, 0, 1, 0)):
        yield Case(op, (torch.ones(2, dtype=dtype), *bad), is_error=True)


def _per_channel(dtype: torch.dtype) -> Iterator[Case]:
    op = torch.fake_quantize_per_channel_affine
    for axis, (low, high, _) in enumerate(_RANGES):
        x = _samples(dtype).requires_grad_()
        zeros = torch.randint(low, high + 1, (x.shape[axis],)).int()
        for given in (zeros, zeros + 0.5):
            arguments = (op, x, _scales(len(zeros)), given, axis, low, high)
            yield Case(_with_gradients, arguments, exact=True)
    x, scales, zeros = _samples(dtype), _scales(3), torch.zeros(3).int()
    for bad in (
        (scales, zeros + 16, 0),
        (scales, zeros.long(), 0),
        (scales.double(), zeros, 0),
        (scales, zeros, 1),
        (scales, zeros, -3),
        (scales, zeros, 3),
    ):
        yield Case(op, (x, *bad, 0, 15), is_error=True)


def _learnable(dtype: torch.dtype) -> Iterator[Case]:
    for axis, (low, high, zero) in enumerate(_RANGES):
        x = _samples(dtype).requires_grad_()
        for op, count, where in (
            (torch._fake_quantize_learnable_per_tensor_affine, 1, ()),
            (torch._fake_quantize_learnable_per_channel_affine, x.shape[axis], (axis,)),
        ):
            zeros = zero + 4 * torch.randn(count)
            learned = (_scales(count).requires_grad_(), zeros.requires_grad_())
            yield Case(_with_gradients, (op, x, *learned, *where, low, high, 0.5))


def _observed(dtype: torch.dtype) -> Iterator[Case]:
    def steps(batches: Tensor, switches: Tensor, *options: Any) -> list[Tensor]:
        ends = ([], []) if options[-2] else (math.inf, -math.inf)
        least, most = (batches.new_tensor(end) for end in ends)
        state = (least, most, batches.new_ones(1), batches.new_zeros(1, dtype=torch.int32))
        op: Any = torch.fused_moving_avg_obs_fake_quant
        results = [
            op(x, *on, *state, 0.25, *options) for x, on in zip(batches, switches, strict=True)
        ]
        return [*results, *state]

    switches = torch.tensor([[[1], [0]], [[1], [1]], [[0], [1]], [[1], [1]]])
    batches = torch.randn(4, 40, 3, 5, dtype=dtype)
    batches[:, 0], batches[:, 1], batches[:, 2] = 0, batches[:, 1].abs(), -batches[:, 2].abs()
    batches[:, 3] *= 1e-5
    for low, high, _ in _RANGES:
        for per_row in (False, True):
            for symmetric in (False, True):
                yield Case(steps, (batches, switches, low, high, 0, per_row, symmetric))


def _decomposed(dtype: torch.dtype) -> Iterator[Case]:
    import_module("torch.ao.quantization.fx._decomposed")
    ops, levels = torch.ops.quantized_decomposed, (-128, 127, torch.int8)

    def per_tensor(x: Tensor, choose: Any) -> list[Tensor]:
        chosen = choose.tensor(x, *levels[:2], 1e-6, torch.int8)
        results = [*chosen]
        for form, given in (("default", (0.1, 3)), ("tensor", chosen)):
            results.append(getattr(ops.quantize_per_tensor, form)(x, *given, *levels))
            results.append(getattr(ops.dequantize_per_tensor, form)(results[-1], *given, *levels))
        return results

    def per_token(x: Tensor, choose: Any) -> list[Tensor]:
        chosen = choose(x, torch.int8)
        codes = ops.quantize_per_token(x, *chosen, *levels)
        return [*chosen, codes, ops.dequantize_per_token(codes, *chosen, *levels, dtype)]

    def per_channel(x: Tensor, *given: Any) -> list[Tensor]:
        codes = ops.quantize_per_channel(x, *given, *levels)
        return [codes, ops.dequantize_per_channel(codes, *given, *levels)]

    def per_group(x: Tensor, *given: Tensor) -> list[Tensor]:
        codes = ops.quantize_per_channel_group(x, *given, *levels, 8)
        return [codes, ops.dequantize_per_channel_group(codes, *given, *levels, 8, dtype)]

    x = _samples(dtype)
    for choose in (ops.choose_qparams, ops.choose_qparams_symmetric):
        yield Case(per_tensor, (x, choose), exact=True)
    for choose in (ops.choose_qparams_per_token, ops.choose_qparams_per_token_asymmetric):
        yield Case(per_token, (x.float(), choose), exact=True)
    yield Case(per_channel, (x, _scales(4), torch.arange(4), 1), exact=True)
    yield Case(per_group, (x[0], _scales(20).view(4, 5), torch.arange(20).view(4, 5)), exact=True)


def _scaled_mm(dtype: torch.dtype) -> Iterator[Case]:
    def matrix(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape).to(dtype)

    def second_form(a: Tensor, b: Tensor, first: Tensor, second: Tensor, bias: Tensor) -> Tensor:
        recipe = [int(first.dim() == 2)]
        return torch._scaled_mm_v2(
            a, b, [first], recipe, [0], [second], recipe, [0], bias, bias.dtype
        )

    # The CPU of torch 2.11 has neither the second form nor scales for each row, so it is no oracle.
    has_second_form = torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm_v2", "CPU")
    single = (torch.tensor(0.3), torch.tensor([1.7]))
    for m, k, n in ((2, 48, 35), (37, 70, 19), (2, 0, 3)):
        a, b, bias = matrix(m, k), matrix(n, k, dtype=_FLOAT8[k % 4 // 2]).T, torch.randn(n)
        by_row = torch.rand(m, 1), torch.rand(1, n)
        for scales in (single, by_row) if has_second_form else (single,):
            yield Case(torch._scaled_mm, (a, b, *scales, None, None, torch.float32))
            yield Case(torch._scaled_mm, (a, b, *scales, bias.bfloat16(), None, torch.bfloat16))
            if has_second_form:
                yield Case(second_form, (a, b, *scales, bias))
    a = matrix(3, 3)
    yield Case(torch._scaled_mm, (a, a, torch.tensor(0.5), torch.tensor(2.0)), exact=True)
    for bad in ((a[:, :2], a, *single), (a.float(), a, *single), (a, a, *single, torch.ones(2))):
        yield Case(torch._scaled_mm, bad, is_error=True)


def _qint_parts(quantize: Callable[..., Tensor], x: Tensor, *arguments: Any) -> list[Any]:
    made = quantize(x, *arguments)
    again = made.cpu().to(x.device)
    return [
        made.int_repr(),
        made.dequantize(),
        again.int_repr(),
        again.dequantize(),
        str(again.qscheme()),
    ]


def _qint_per_tensor(dtype: torch.dtype) -> Iterator[Case]:
    op, x = partial(_qint_parts, torch.quantize_per_tensor), _samples(dtype)
    x[0, 0, :3] = torch.tensor([math.inf, -math.inf, 1e30])
    for target in (torch.qint8, torch.quint8, torch.qint32):
        for given in ((0.25, 7), (0.1, 0), (torch.tensor(0.1), torch.tensor(3))):
            yield Case(op, (x, *given, target), exact=True, transfers=True)
    for bad in (
        (x, 0.1, 300, torch.quint8),
        (x.half(), 0.1, 0, torch.qint8),
        (x, 0.1, 0, torch.int8),
    ):
        yield Case(op, bad, is_error=True)


def _qint_per_channel(dtype: torch.dtype) -> Iterator[Case]:
    op, x = partial(_qint_parts, torch.quantize_per_channel), _samples(dtype)
    for axis, target in enumerate((torch.qint8, torch.quint8, torch.qint32)):
        scales, zeros = _scales(x.shape[axis]), torch.randint(100, (x.shape[axis],))
        yield Case(op, (x, scales.double() / 3, zeros, axis, target), exact=True, transfers=True)
        yield Case(op, (x, scales, zeros, axis, target), exact=True, transfers=True)
        yield Case(op, (x, scales, zeros + 0.5, axis, torch.quint8), exact=True, transfers=True)
    scales, zeros = _scales(3), torch.arange(3)
    for bad in (
        (scales, zeros + 300, 0),
        (scales, zeros, 1),
        (scales, zeros, -1),
        (zeros, zeros, 0),
    ):
        yield Case(op, (x, *bad, torch.quint8), is_error=True)
