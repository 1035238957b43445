"""Data-parallel training, which must end where one process on the whole batch does."""

from typing import Any

import torch
from torch import Tensor, nn

from custom_gate.suites._world import Rank

_STEPS = 3
_WIDTHS = (6, 11, 5)  # no number of ranks divides them all


def problem() -> tuple[Tensor, Tensor, list[Tensor]]:
    """Inputs, targets and starting weights. 2, 3 and 4 ranks all divide the batch."""
    first, hidden, last = _WIDTHS
    shapes = [(12, first), (12, last), (hidden, first), (hidden,), (last, hidden), (last,)]
    generator = torch.Generator().manual_seed(0)
    x, y, *weights = (torch.randn(shape, generator=generator) / 2 for shape in shapes)
    return x, y, weights


def _model(weights: list[Tensor], device: torch.device | str) -> nn.Sequential:
    first, hidden, last = _WIDTHS
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(first, hidden), nn.Tanh(), nn.Linear(hidden, last))
    copies = (weight.to(device, copy=True) for weight in weights)
    model.load_state_dict(dict(zip(model.state_dict(), copies, strict=True)), assign=True)
    return model


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def _train(model: nn.Module, optimizer: Any, x: Tensor, y: Tensor, steps: int = _STEPS) -> None:
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()


def _share(me: Rank, batch: Tensor) -> Tensor:
    return batch.chunk(me.size)[me.number].to(me.device)


def _sharded(me: Rank, weights: list[Tensor]) -> Any:
    from torch.distributed.fsdp import fully_shard

    model = _model(weights, me.device)
    fully_shard(model[0])
    return fully_shard(model)


def alone(rank: int, size: int, x: Tensor, y: Tensor, weights: list[Tensor]) -> Any:
    model = _model(weights, "cpu")
    _train(model, _optimizer(model), x, y)
    return [weight.detach() for weight in model.parameters()]


def ddp(me: Rank, x: Tensor, y: Tensor, weights: list[Tensor]) -> Any:
    start = [weight + me.number for weight in weights]  # DDP must hand out rank 0's
    model = nn.parallel.DistributedDataParallel(_model(start, me.device), bucket_cap_mb=1e-4)
    _train(model, _optimizer(model), _share(me, x), _share(me, y))
    return [weight.detach() for weight in model.parameters()]


def fsdp(me: Rank, x: Tensor, y: Tensor, weights: list[Tensor]) -> Any:
    model = _sharded(me, weights)
    _train(model, _optimizer(model), _share(me, x), _share(me, y))
    return [weight.detach().full_tensor() for weight in model.parameters()]


def fsdp_from_checkpoint(me: Rank, x: Tensor, y: Tensor, weights: list[Tensor]) -> Any:
    """One step, then the rest in another model and optimizer that are loaded from its files."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state(model: nn.Module, optimizer: Any) -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    x, y, folder = _share(me, x), _share(me, y), me.folder / "checkpoint"
    model = _sharded(me, weights)
    _train(model, optimizer := _optimizer(model), x, y, 1)
    checkpoint.save(state(model, optimizer), checkpoint_id=folder)

    model = _sharded(me, [torch.zeros_like(weight) for weight in weights])
    loaded = state(model, optimizer := _optimizer(model))
    checkpoint.load(loaded, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    _train(model, optimizer, x, y, _STEPS - 1)
    return [weight.detach().full_tensor() for weight in model.parameters()]
