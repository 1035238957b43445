"""Each kernel family at the sizes where it changes path, in both schedules.

The sizes are primes, one under and one over a tile, very thin, long in one dimension, and millions
of elements. Sums are mostly of small whole numbers, which are exact in any order, so that one lost
or doubled term shows.
"""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from custom_gate.comparing.operands import tensors_in
from custom_gate.suite import Case, Unit
from custom_gate.suites._residuals import residuals_of
from custom_gate.suites._spectra import with_spectrum

_Cases = Callable[[], Iterator[Case]]
_PROGRAMS: list[tuple[str, _Cases]] = []
_IN_CI = ("matmul", "sum", "scatter")  # in the cpu schedule
_MILLIONS = 2_000_003
_LENGTHS = (1, 15, 17, 127, 129, 511, 513, 2047, 2049, 16_383, 16_385, 65_537, _MILLIONS)
_TABLES = ((1, 1), (127, 129), (257, 63), (3, 70_001), (70_001, 3), (2049, 33), (1021, 1031))


def units() -> Iterator[Unit]:
    schedules = ("cpu", "gpu") if "torch_custom" in sys.modules else ("",)
    for family, cases in _PROGRAMS:
        name = cases.__name__.lstrip("_")
        for schedule in schedules:
            if schedule or family != "quantization":  # no other device has those ops
                yield Unit(
                    f"{name}.{schedule}_schedule" if schedule else name,
                    torch.float32,
                    family,
                    cases,
                    in_ci=name in _IN_CI and schedule != "gpu",
                    environment={"TORCH_CUSTOM_SCHEDULE": schedule} if schedule else {},
                )


def _program(family: str) -> Callable[[_Cases], None]:
    return lambda cases: _PROGRAMS.append((family, cases))


def _whole(*shape: int) -> Tensor:
    return torch.randint(-3, 4, shape).float()


def _case(function: Callable[..., Any], *arguments: Any) -> Case:
    return Case(function, arguments)


def _exact(function: Callable[..., Any], *arguments: Any) -> Case:
    return Case(function, arguments, exact=True)


def _both_passes(function: Callable[..., Any], *arguments: Any) -> Case:
    """With the gradient of each float argument."""
    for tensor in tensors_in(arguments):
        tensor.requires_grad_(tensor.is_floating_point())
    return _case(partial(_with_gradients, function), _whole(1009), *arguments)


def _with_gradients(function: Callable[..., Any], noise: Tensor, *arguments: Any) -> Any:
    result = tensors_in(function(*arguments))[0]
    cotangent = noise.repeat(result.numel() // len(noise) + 1)[: result.numel()].view(result.shape)
    inputs = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad]
    return result, torch.autograd.grad(result, inputs, cotangent)


@_program("pointwise")
def _pointwise() -> Iterator[Case]:
    for length in _LENGTHS:
        yield _exact(lambda x, y: (x * y, x > y), torch.randn(length), torch.randn(length))
        yield _case(torch.tanh, torch.randn(length + 1)[1:])
    for rows, columns in _TABLES:
        yield _exact(torch.add, torch.randn(rows, 1), torch.randn(columns, rows).T)


@_program("shapes and the rest")
def _copy() -> Iterator[Case]:
    for shape in (*_TABLES, (15, 1093), (17, 964)):
        x = torch.randn(shape)
        yield _exact(lambda x: (x.T.contiguous(), x.T.bfloat16(), x.flip(1), x.roll(5, 0)), x)
        yield _exact(lambda x: (torch.cat([x, x[:, :1], x], 1), x.tril(1)), x)
    for length in _LENGTHS:
        yield _exact(lambda n, device: torch.arange(n, device=device), length, "cpu")


@_program("reductions")
def _sum() -> Iterator[Case]:
    for length in _LENGTHS:
        yield _case(torch.sum, _whole(length))
    for shape in _TABLES:
        yield _case(lambda x: (x.sum(0), x.sum(1)), _whole(*shape))


@_program("reductions")
def _statistics() -> Iterator[Case]:
    for shape in (*_TABLES[1:], (1, _MILLIONS)):
        yield _exact(lambda x: (x.max(0), x.min(1), x.argmax(), (x > 2).any(1)), _whole(*shape))
        # Terms of one sign, where a plain running sum loses most.
        yield _case(lambda x: (x.mean(), x.var(1), x.norm(dim=0)), torch.rand(shape))


@_program("reductions")
def _cumulative() -> Iterator[Case]:
    for length in _LENGTHS:
        yield _exact(lambda x: (x.long().cumsum(0), x.cummax(0)), _whole(length))
    for shape in (*_TABLES, (2049, 31)):
        yield _case(lambda x: (x.cumsum(0), x.cumsum(1)), _whole(*shape))


@_program("reductions")
def _histogram() -> Iterator[Case]:
    for length, bins in ((1, 1), (16_385, 3), (65_537, 70_001), (_MILLIONS, 257)):
        yield _exact(torch.bincount, torch.randint(bins, (length,)))
        yield _exact(torch.histc, _whole(length), 8, -4, 4)


@_program("matrix products")
def _matmul() -> Iterator[Case]:
    for m, k, n in (
        (1, 1, 1),
        (5, 127, 63),
        (7, 129, 65),
        (4, 4097, 257),
        (1, 8193, 131),
        (131, 8191, 1),
        (11, 70_001, 13),
        (70_001, 3, 5),
        (5, 1, 70_001),
        (1021, 257, 1031),
    ):
        yield _case(torch.mm, _whole(m, k), _whole(k, n))
        yield _case(functional.linear, _whole(k, m).T, _whole(n, k), _whole(n))
    yield _case(torch.bmm, _whole(2053, 7, 5), _whole(2053, 5, 3))
    yield _case(torch.dot, _whole(_MILLIONS), _whole(_MILLIONS))


@_program("matrix products")
def _grouped_mm() -> Iterator[Case]:
    for rows, k, n in (([8, 0, 16], 8, 8), ([8, 1016, 0, 72], 264, 136), ([8] * 257, 24, 40)):
        ends = torch.tensor(rows).cumsum(0).int()
        yield _both_passes(torch._grouped_mm, _whole(sum(rows), k), _whole(len(rows), k, n), ends)
        if grouped := sys.modules.get("torch_custom.grouped"):  # other backends lack it
            simple = partial(grouped.matmul_nt, strategy="simple")
            yield _case(simple, _whole(sum(rows), k + 1), _whole(len(rows), n - 1, k + 1), ends)


@_program("convolution and pooling")
def _convolution() -> Iterator[Case]:
    for image, filters, options in (
        ((1, 3, 127, 131), (17, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((2, 33, 23, 29), (35, 33, 3, 3), {"padding": 1}),
        ((2, 31, 23, 21), (65, 31, 3, 3), {"padding": 2, "dilation": 2}),
        ((3, 257, 7, 5), (129, 257, 1, 1), {}),
        ((2, 17, 31, 257), (17, 1, 3, 3), {"padding": 1, "groups": 17}),
        ((1, 2, 1, 70_001), (3, 2, 1, 5), {}),
        ((1, 1, 1021, 1031), (1, 1, 3, 3), {}),
    ):
        for order in (torch.contiguous_format, torch.channels_last):
            x = _whole(*image).contiguous(memory_format=order)
            yield _both_passes(partial(functional.conv2d, **options), x, _whole(*filters))
    upward = partial(functional.conv_transpose2d, stride=2)
    yield _both_passes(upward, _whole(2, 17, 31, 33), _whole(17, 5, 3, 3))


@_program("convolution and pooling")
def _resampling() -> Iterator[Case]:
    for shape in ((2, 17, 31, 33), (1, 1, 2, 70_001), (1, 2053, 3, 2), (1, 1, 1021, 1031)):
        for function in (
            partial(functional.max_pool2d, kernel_size=3, stride=2, padding=1),
            partial(functional.avg_pool2d, kernel_size=2),
            partial(functional.interpolate, scale_factor=2, mode="bilinear"),
            partial(functional.pad, pad=(1, 1, 1, 1), mode="reflect"),
        ):
            yield _both_passes(function, _whole(*shape))
    for points in (129, 70_001):
        grid = torch.randint(-70, 71, (1, 1, points, 2)) / 64
        sample = partial(functional.grid_sample, align_corners=True)
        yield _both_passes(sample, _whole(1, 3, 17, 33), grid)


@_program("normalisation")
def _softmax() -> Iterator[Case]:
    for shape in _TABLES:
        for dim in (0, 1):
            yield _both_passes(torch.softmax, torch.randn(shape), dim)


@_program("normalisation")
def _normalization() -> Iterator[Case]:
    for rows, columns in _TABLES[1:]:
        x, weight = torch.randn(rows, columns), torch.rand(columns) + 1
        yield _both_passes(functional.layer_norm, x, [columns], weight)
    for shape in ((2, 3, 8193), (257, 129), (3, 17, 31, 33), (2, 1, 500_009)):
        normalize = partial(functional.batch_norm, training=True)
        yield _both_passes(normalize, torch.randn(shape), None, None, torch.rand(shape[1]) + 1)


@_program("other network layers")
def _attention() -> Iterator[Case]:
    for heads, queries, keys, width in (
        (3, 1, 4099, 64),
        (2, 2, 97, 17),
        (2, 95, 97, 33),
        (1, 257, 191, 128),
        (257, 3, 5, 8),
        (1, 1031, 1021, 16),
    ):
        for is_causal in (False, True):
            attend = partial(functional.scaled_dot_product_attention, is_causal=is_causal)
            operands = (torch.randn(1, heads, length, width) for length in (queries, keys, keys))
            yield _both_passes(attend, *operands)


@_program("other network layers")
def _recurrent() -> Iterator[Case]:
    def lstm(x: Tensor, state: Tensor, *weights: Tensor) -> Any:
        return torch.lstm_cell(x, (state, state), *weights)

    for batch, width in ((1, 1), (3, 129), (2053, 17), (127, 257)):
        for cell, gates in ((lstm, 4), (torch.gru_cell, 3)):
            weights = (_whole(gates * width, size) / 32 for size in (5, width))
            yield _both_passes(cell, _whole(batch, 5), _whole(batch, width) / 4, *weights)


@_program("losses")
def _losses() -> Iterator[Case]:
    for rows, classes in _TABLES:
        picked = partial(functional.nll_loss, reduction="sum")
        yield _both_passes(picked, _whole(rows, classes), torch.randint(classes, (rows,)))
    for steps, batch, labels in ((7, 257, 3), (257, 2, 65), (1031, 1, 129)):
        scores = torch.randn(steps, batch, 11).log_softmax(2)
        targets = torch.randint(1, 11, (batch, labels))
        yield _case(functional.ctc_loss, scores, targets, [steps] * batch, [labels] * batch)


_LOOKUPS = (  # rows of the table, their width, and how many are named
    (1, 1, 129),
    (127, 33, 16_385),
    (3, 1, _MILLIONS),
    (70_001, 17, 65_537),
    (_MILLIONS, 1, 1_048_577),
    (5, 70_001, 7),
)


def _lookups() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    for rows, width, count in _LOOKUPS:
        yield _whole(rows, width), torch.randint(rows, (count,)), _whole(count, width)


@_program("indexing")
def _gather() -> Iterator[Case]:
    for table, rows, _ in _lookups():
        yield _exact(lambda x, i: (x[i], x.gather(0, i[:, None])), table, rows)
    for length in _LENGTHS:
        yield _exact(lambda x: (x[x > 0], x.nonzero()), _whole(length))


@_program("indexing")
def _scatter() -> Iterator[Case]:
    for table, rows, values in _lookups():
        for accumulate in (False, True):
            yield _exact(torch.index_put, table, (rows,), values, accumulate)
        yield _exact(torch.index_fill, table, 0, rows, 9)
        last_is_bad = torch.cat([rows[1:], torch.tensor([len(table)])])
        arguments = (table, (last_is_bad,), values)
        yield Case(torch.index_put_, arguments, is_error=True, fails_cleanly=True)


@_program("indexing")
def _embedding() -> Iterator[Case]:
    for table, rows, _ in _lookups():
        yield _both_passes(functional.embedding, rows, table)
        bags = partial(functional.embedding_bag, mode="sum")
        yield _both_passes(bags, rows, table, torch.arange(0, len(rows), 61))


@_program("shapes and the rest")
def _sort() -> Iterator[Case]:
    for shape in ((2053, 63), (3, 65), (5, 511), (5, 513), (2, 16_385), (1, 1_000_003)):
        yield _exact(partial(torch.sort, stable=True), (torch.randn(shape) * 100).round() + 0.5)
        distinct = torch.randperm(math.prod(shape)).view(shape).float()
        yield _exact(lambda x: (x.topk(7), x.topk(min(x.shape[1], 257)), x.median(1)), distinct)
    for length in (1, 257, 65_537):
        yield _exact(partial(torch.unique, return_counts=True), torch.randint(999, (length,)))
        yield _exact(torch.searchsorted, torch.randn(length).sort().values, torch.randn(70_001))


@_program("fft")
def _fft() -> Iterator[Case]:
    for shape in ((2053, 2), (3, 61), (3, 67), (5, 1024), (2, 4099), (1, 3 * 5 * 7 * 2**12)):
        yield _case(torch.fft.fft, torch.randn(shape, dtype=torch.complex64))
    for shape in ((37, 400), (3, 441), (2, 2 * 4099), (1, 2**17)):
        yield _case(torch.fft.rfft, torch.randn(shape))


@_program("linalg")
def _solve_triangular() -> Iterator[Case]:
    for order, columns in ((1, 1), (127, 129), (3, 70_001), (1031, 1)):
        a = torch.randn(order, order) / order + torch.eye(order)
        solve = partial(torch.linalg.solve_triangular, upper=False)
        yield _case(solve, a, torch.rand(order, columns) + 1)


@_program("linalg")
def _factorisations() -> Iterator[Case]:
    """Of graded, clustered and deficient spectra, judged by their residuals."""
    for order, spectrum in ((11, "graded"), (33, "clustered"), (131, "deficient"), (193, "graded")):
        a = with_spectrum(spectrum, order + 9, order, torch.float32)
        hermitian = with_spectrum(spectrum, order, order, torch.float32, is_hermitian=True)
        operands = {"svd": a, "qr": a, "lu": a, "eigh": hermitian, "ldl_factor": hermitian}
        for name, operand in (operands | ({"eig": a[:order]} if order < 100 else {})).items():
            function = partial(_on_first, getattr(torch.linalg, name))
            yield Case(function, (operand, (), {}), residuals=residuals_of(f"linalg.{name}"))


def _on_first(function: Callable[[Tensor], Any], first: Tensor, *_: Any) -> Any:
    return function(first)


@_program("optimizers")
def _fused_optimizer() -> Iterator[Case]:
    def step(parameters: list[Tensor], gradients: list[Tensor], scale: Tensor) -> Any:
        found = torch.zeros_like(scale)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, scale)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        torch.optim.SGD(parameters, lr=0.25, momentum=0.5, fused=True).step()
        return found

    for lengths in (_LENGTHS, (3,) * 257):
        parameters, gradients = ([_whole(length) for length in lengths] for _ in range(2))
        yield _case(step, parameters, gradients, torch.tensor([0.5]))


@_program("shapes and the rest")
def _random() -> Iterator[Case]:
    def shuffled_then_sorted(length: int, device: str) -> Tensor:
        with torch.random.fork_rng([]):  # its result is not random, although it draws
            return torch.randperm(length, device=device).sort().values

    for length in (129, 16_385):
        yield _case(lambda x: (torch.rand_like(x), torch.randn_like(x)), torch.ones(length))
        yield _case(torch.multinomial, torch.rand(length), 257, True)
    for length in (513, 1_000_003):
        yield _exact(shuffled_then_sorted, length, "cpu")


@_program("quantization")
def _block_scaled() -> Iterator[Case]:
    quant = sys.modules["torch_custom"].quant

    def round_trip(format: str, axis: int, x: Tensor) -> Any:
        scaled = quant.quantize(x, format, axis=axis)
        return scaled.elements, scaled.block_scales, scaled.dequantize()

    def product(weights: Any, x: Tensor) -> Tensor:
        return functional.linear(x, weights.dequantize() if x.is_cpu else weights.to(x.device))

    for shape in _TABLES:
        for format, axis in (("mxfp4", 0), ("nvfp4", 1)):
            yield _exact(round_trip, format, axis, torch.randn(shape))
        yield _exact(round_trip, "mxfp4", 1, torch.randn(shape).T)
    for m, k, n in ((1, 4099, 257), (5, 31, 2053), (67, 1031, 129)):
        yield _case(partial(product, quant.quantize(_whole(n, k), "mxfp4")), _whole(m, k))
