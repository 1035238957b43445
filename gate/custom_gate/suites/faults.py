"""Small programs modelled on bugs that were reported against other PyTorch backends."""

import io
import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, distributed
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from custom_gate.suite import Case, Unit

_Program = Callable[[str], Any]
_FAULTS: list[Unit] = []


def units() -> list[Unit]:
    return _FAULTS


def _fault(report: str, *, raises: bool = False, exact: bool = True) -> Callable[[_Program], None]:
    """`report` is the GitHub issue or pull request. A program takes the device's name."""

    def add(program: _Program) -> None:
        def run(device: str) -> Any:
            result = program(device)
            return list(result) if isinstance(result, Iterator) else result

        case = Case(run, ("cpu",), exact=exact, is_error=raises, transfers=True)
        _FAULTS.append(Unit(program.__name__, None, "reported faults", lambda: [case]))

    return add


def _ramp(device: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return (torch.arange(math.prod(shape)) + 1).view(shape).to(dtype).to(device)


def _ints(device: str, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.tensor(values, dtype=dtype).to(device)


@_fault("torch-spyre/torch-spyre#4411")
def index_put_accumulate_duplicate_rows(device: str) -> Any:
    rows = (_ints(device, [3, 0, 3, 6, 3, 0]),)
    return [
        _ramp(device, 7, 2, 3, dtype=dtype).index_put_(
            rows, _ramp(device, 6, 2, 3, dtype=dtype), True
        )
        for dtype in (torch.bfloat16, torch.float32, torch.int64)
    ]


@_fault("Ascend/pytorch#153")
def bool_mask_row_write(device: str) -> Iterator[Tensor]:
    for where in (device, "cpu"):
        table = -_ramp(device, 37, 24, dtype=torch.float16)
        table[(torch.arange(37) % 5 == 2).to(where)] = _ramp(device, 7, 24, dtype=torch.float16)
        yield table


@_fault("pytorch/xla#606")
def index_mixed_with_slices(device: str) -> Any:
    x, i, j = _ramp(device, 4, 6, 2, 5), _ints(device, [3, 0, -2]), _ints(device, [-1, 2, 0])
    separated = x[i, :, :, j], x[:, i, None, :, j], x[1, :, :, j]
    return separated, x[:, i], x[2:3, [5, 1]], x[None, ..., j], x[i[:, None], j]


@_fault("intel/torch-xpu-ops#827")
def int32_indices(device: str) -> Any:
    x = _ramp(device, 5, 3)
    i, j = _ints(device, [[4, -5, 4, 1], [2, 0, -1, 1]], torch.int32)
    return x[i, j], x[i, j.long()], x.index_put((i, j), _ramp(device, 4), True)


@_fault("pytorch/pytorch#161267")
def zero_dim_index_copy(device: str) -> Iterator[Tensor]:
    for target, index, source in itertools.product([(), (1,)], repeat=3):
        yield _ramp(device, *target).index_copy(
            0, _ints(device, 0).view(index), -_ramp(device, *source)
        )


@_fault("pytorch/pytorch#146211")
def take_along_dim_negative(device: str) -> Any:
    x, index = _ramp(device, 3, 4), _ints(device, [[-1, 0], [-4, 3], [2, -2]])
    return x.take(index), x.take_along_dim(index, dim=1)


@_fault("flagos-ai/Torch-FL#349")
def scatter_add_expanded_index(device: str) -> Iterator[Tensor]:
    rows = _ints(device, [[3 * n % 7] for n in range(50)])
    for width in (5, 32):
        yield _ramp(device, 7, width).scatter_add_(
            0, rows.expand(-1, width), _ramp(device, 50, width)
        )


@_fault("pytorch/pytorch#196203")
def scatter_reduce_nan(device: str) -> Iterator[Tensor]:
    old = torch.tensor([1, 1, 7, math.nan]).to(device)
    new = torch.tensor([math.nan, 3, -2, math.nan, 4, -8]).to(device)
    ops = (torch.scatter_reduce, torch.index_reduce)
    for op, name, include_self in itertools.product(ops, ("amax", "amin", "prod"), (False, True)):
        yield op(old, 0, _ints(device, [1, 1, 0, 0, 3, 3]), new, name, include_self=include_self)


@_fault("pytorch/pytorch#88542")
def index_add_non_float32(device: str) -> Iterator[Tensor]:
    # The two large starts are lost on a way through float32 or float64.
    for start, dtype in (
        (5, torch.float16),
        (5, torch.int16),
        (2**24 + 1, torch.int32),
        (2**53 + 1, torch.int64),
    ):
        target = _ints(device, [start] * 3, dtype)
        yield target.index_add(
            0, _ints(device, [2, 0, 2, 2]), _ramp(device, 4, dtype=dtype), alpha=3
        )


@_fault("pytorch/pytorch#28716")
def embedding_padding_row_gradient(device: str) -> Iterator[Any]:
    for length in (12, 5000):
        table, ids = _ramp(device, 6, 3).requires_grad_(), (torch.arange(length) % 5).to(device)
        yield torch.autograd.grad(functional.embedding(ids, table, padding_idx=2).sum(), table)


@_fault("pytorch/pytorch#144824", raises=True)
def embedding_id_too_large(device: str) -> Any:
    return functional.embedding(_ints(device, [[0, 5], [6, 1]]), _ramp(device, 6, 4))


@_fault("pytorch/pytorch#189968", raises=True)
def index_copy_negative(device: str) -> Any:
    return _ramp(device, 10, 2)[3:7].index_copy_(0, _ints(device, [1, -2]), _ramp(device, 2, 2))


@_fault("pytorch/xla#4552", raises=True)
def cross_entropy_negative_target(device: str) -> Any:
    return functional.cross_entropy(_ramp(device, 4, 3), _ints(device, [2, -100, -1, 0]))


@_fault("pytorch/pytorch#118115", exact=False)
def adam_transposed_parameter(device: str) -> Any:
    parameter = torch.nn.Parameter(_ramp(device, 3, 5).t() / 4 + 1)
    optimizer = torch.optim.Adam([parameter], lr=0.25)
    for _ in range(3):
        parameter.grad = 2 * parameter.detach()
        optimizer.step()
    x = _ramp(device, 3, 5)
    x.t().addcdiv_(_ramp(device, 5, 3), x.new_full((5, 3), 4), value=2)
    return parameter, optimizer.state[parameter]["exp_avg_sq"], x


@_fault("pytorch/pytorch#195074")
def accumulate_into_unaligned_view(device: str) -> Iterator[Tensor]:
    index = _ints(device, [4, 0, 4])
    for dtype, start in itertools.product((torch.bool, torch.uint8, torch.float16), (1, 2, 3)):
        memory, ones = torch.zeros(3, 12, dtype=dtype).to(device), _ints(device, [1] * 3, dtype)
        views = memory[:, start : start + 5]
        views[0].scatter_add_(0, index, ones)
        views[1].index_add_(0, index, ones)
        views[2].index_put_((index,), ones, True)
        yield memory


@_fault("pytorch/pytorch#194344")
def cast_to_cpu_from_offset_view(device: str) -> Iterator[Tensor]:
    casts = [
        (torch.half, torch.float),
        (torch.float, torch.half),
        (torch.short, torch.long),
        (torch.float, torch.double),
    ]
    for (source, target), offset in itertools.product(casts, (1, 37, 513)):
        yield _ramp(device, 700, dtype=source).narrow(0, offset, 9).to("cpu", target)


@_fault("pytorch/pytorch#189690")
def non_blocking_source_released(device: str) -> Iterator[Tensor]:
    for value in range(24):
        uploaded = torch.full((257,), float(value)).to(device, non_blocking=True)
        torch.full((257,), -1.0)  # lands in the memory that the source has just given up
        yield uploaded


@_fault("pytorch/pytorch#17746", raises=True)
def overlapping_copy(device: str) -> Any:
    x = _ramp(device, 40, 8)
    return x[:37].copy_(x[3:])


@_fault("pytorch/pytorch#85613")
def upload_channels_last(device: str) -> Any:
    image = _ramp("cpu", 2, 5, 4, 3).movedim(3, 1).to(device)
    return image.stride(), image, image.contiguous().view(-1)


@_fault("pytorch/pytorch#152582")
def cpu_scalar_operand(device: str) -> Any:
    x, on_cpu = _ramp(device, 5), torch.tensor(-4.0, dtype=torch.float64)
    return (
        on_cpu - x,
        x.half() * on_cpu,
        x.copysign(on_cpu),
        x.copysign(-1.0),
        x.int() * 0.5,
        x.int() + torch.tensor(7),
    )


@_fault("pytorch/pytorch#194478")
def checkpoint_replays_dropout(device: str) -> Iterator[bool]:
    with torch.random.fork_rng():  # its results are not random, although it draws
        for use_reentrant in (False, True):
            ones = torch.ones(512).to(device).requires_grad_()
            dropped = checkpoint(functional.dropout, ones, use_reentrant=use_reentrant)
            dropped.sum().backward()
            yield ones.grad is not None and ones.grad.cpu().equal(dropped.cpu())
            yield set(dropped.tolist()) == {0, 2}


@_fault("pytorch/pytorch#85230")
def load_with_map_location(device: str) -> Any:
    long, file = _ramp("cpu", 3000), io.BytesIO()
    others = _ramp("cpu", 5, dtype=torch.int64), _ramp("cpu", 2, 3, dtype=torch.bfloat16).t()
    torch.save([long[1500:1512].view(3, 4), long[7], *others], file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=device)
    return loaded, {tensor.device.type for tensor in loaded} == {torch.device(device).type}


@_fault("pytorch/pytorch#172439")
def grouped_mm_empty_group_gradient(device: str) -> Any:
    def small_integers(modulus: int, *shape: int) -> Tensor:
        return (_ramp("cpu", *shape) % modulus - modulus // 2).bfloat16().to(device)

    x, weights = (
        small_integers(3, 48, 16).requires_grad_(),
        small_integers(5, 5, 16, 8).requires_grad_(),
    )
    y = torch._grouped_mm(x, weights, offs=_ints(device, [0, 16, 16, 48, 48], torch.int32))
    cotangent = small_integers(3, 48, 8)
    torch.full_like(weights, math.nan)  # the gradient may be given this memory
    return y, torch.autograd.grad(y, (x, weights), cotangent)


@_fault("pytorch/pytorch#49779")
def fake_quantize_ties_odd_zero_point(device: str) -> Any:
    x = ((_ramp(device, 41) - 21) / 8).requires_grad_()
    y = torch.fake_quantize_per_tensor_affine(
        x, scale=0.25, zero_point=7, quant_min=0, quant_max=15
    )
    return y, torch.autograd.grad(y.sum(), x)


@_fault("pytorch/pytorch#111131")
def collectives_half_types(device: str) -> Iterator[Any]:
    """One rank on the loopback interface, so this tests only that the types are accepted."""
    backend = distributed.Backend.default_device_backend_map.get(torch.device(device).type)
    if backend is None:
        raise NotImplementedError(f"torch.distributed has no backend for {device}")
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    try:
        for dtype in (torch.bfloat16, torch.float16):
            x = _ramp(device, 7, dtype=dtype) / 4
            gathered = [torch.zeros_like(x)]
            distributed.all_reduce(x)
            distributed.broadcast(x, src=0)
            distributed.all_gather(gathered, x)
            yield x, gathered
    finally:
        distributed.destroy_process_group()
