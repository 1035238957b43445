"""Trains a small network on several processes, with DDP or FSDP2.

torchrun --nproc-per-node 2 examples/distributed.py [--fsdp] [--checkpoint FOLDER]
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import torch_custom

STEPS, BATCH, FEATURES = 40, 64, 16


def wrapped(model, shard):
    if not shard:
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    for layer in model[::2]:
        fully_shard(layer)
    return fully_shard(model)


def train(model, device):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = torch.Generator().manual_seed(dist.get_rank())
    for step in range(1, STEPS + 1):
        x = torch.randn(BATCH, FEATURES, generator=data).to(device)
        loss = (model(x) - (x[:, :1] - x[:, 1:2]).abs()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 10 == 0:
            mean = loss.detach()
            dist.all_reduce(mean, dist.ReduceOp.AVG)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {mean.item():.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", action="store_true", help="shard the parameters")
    parser.add_argument("--checkpoint", metavar="FOLDER", help="save the trained model there")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")

    device = torch.device("custom", int(os.environ["LOCAL_RANK"]))
    torch.custom.set_device(device)
    dist.init_process_group()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
    model = wrapped(model, options.fsdp)
    with torch_custom.readback.track() as seen:
        train(model, device)
    if options.checkpoint:
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import get_model_state_dict

        checkpoint.save(get_model_state_dict(model), checkpoint_id=options.checkpoint)
    if dist.get_rank() == 0:
        print(seen.report())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
