"""DistributedDataParallel, with one rank for each device.

ctxbroker run --devices 4 -- torchrun --standalone --nproc-per-node 4 ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(dist.get_rank())  # Each rank draws its own batches.
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(50):
        x = torch.randn(64, 8, device="cuda")
        loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss.item() < 1e-4
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks, loss {loss.item():.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
