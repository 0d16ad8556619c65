"""Trains one model with FSDP2, then as a two-stage pipeline.

Start an even number of ranks with torchrun.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss

STEPS, BATCH, WIDTH, MICROBATCHES = 6, 96, 131, 4  # The odd width makes FSDP pad its shards.


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(4))
    )


def train(model, backward):
    """Calls backward(model, x, y) on each global batch, steps, and returns the parameters."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    for x, y in torch.randn(STEPS, 2, BATCH, WIDTH, generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        backward(model, x, y)
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def first_stage(stage, x, _):
    outputs = [stage(part) for part in x.cuda().chunk(MICROBATCHES)]
    for output in outputs:
        dist.send(output.detach(), rank + 1)
    for output in outputs:
        dist.recv(gradient := torch.empty_like(output), rank + 1)
        output.backward(gradient)


def second_stage(stage, _, y):
    inputs = [torch.empty(BATCH // MICROBATCHES, WIDTH, device="cuda") for _ in range(MICROBATCHES)]
    for hidden in inputs:
        dist.recv(hidden, rank - 1)
    for hidden, target in zip(inputs, y.cuda().chunk(MICROBATCHES), strict=False):
        (mse_loss(stage(hidden.requires_grad_()), target) / MICROBATCHES).backward()
        dist.send(hidden.grad, rank - 1)


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
assert world % 2 == 0 and BATCH % world == 0, f"the number of ranks must be even and divide {BATCH}"
expected = train(
    make_model().double(), lambda model, x, y: mse_loss(model(x.double()), y.double()).backward()
)

sharded = make_model().cuda()
for module in [*sharded, sharded]:
    fully_shard(module)
shards = train(
    sharded,
    lambda model, x, y: mse_loss(model(x[rank::world].cuda()), y[rank::world].cuda()).backward(),
)
pairs = [(shard.full_tensor(), want) for shard, want in zip(shards, expected, strict=True)]

if rank % 2 == 0:
    pairs += zip(train(make_model()[:2].cuda(), first_stage), expected[:8], strict=True)
else:
    pairs += zip(train(make_model()[2:].cuda(), second_stage), expected[8:], strict=True)
errors = torch.stack([(got.cpu() - want).abs().max() for got, want in pairs])
assert errors.max() < 1e-5, f"rank {rank}: errors by parameter, FSDP's first: {errors}"

dist.barrier()
dist.destroy_process_group()
if rank == 0:
    print(f"ok fsdp_pipeline {errors.max():.1e}")
