"""Makes the three usual mistakes that give every rank a context on cuda:0.

Start it with torchrun.
"""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

SAMPLES = 1536


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 1))


def backward(model, inputs, targets):
    nn.functional.mse_loss(model(inputs), targets, reduction="sum").div(SAMPLES).backward()


torch.manual_seed(0)
inputs, targets = torch.randn(SAMPLES, 64), torch.randn(SAMPLES, 1)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
checkpoint = Path(tempfile.gettempdir(), f"stray_context_{os.environ['MASTER_PORT']}.pt")
if rank == 0:
    torch.save(make_model(seed=1).to("cuda:0").state_dict(), checkpoint)

# Mistake 1: a barrier before set_device.
dist.barrier()

# Mistake 2: no map_location, so every rank loads the checkpoint onto cuda:0.
state = torch.load(checkpoint)
assert all(tensor.device == torch.device("cuda:0") for tensor in state.values())

# Mistake 3: the loader's pinning thread starts while cuda:0 is still the current device.
shard = TensorDataset(inputs[rank::world], targets[rank::world])
batches = iter(DataLoader(shard, batch_size=32, num_workers=2, pin_memory=True))

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
model = make_model(seed=2).cuda()
model.load_state_dict(state)  # Copies from cuda:0 to this rank's device.
assert all(parameter.device.index == local_rank for parameter in model.parameters())
for x, y in batches:
    assert x.is_pinned() and y.is_pinned()
    backward(model, x.cuda(non_blocking=True), y.cuda(non_blocking=True))
gradient = parameters_to_vector(parameter.grad for parameter in model.parameters())
dist.all_reduce(gradient)

reference = make_model(seed=1).double()
backward(reference, inputs.double(), targets.double())
expected = parameters_to_vector(parameter.grad for parameter in reference.parameters())
torch.testing.assert_close(gradient.cpu().double(), expected, rtol=0, atol=1e-5)

free, total = torch.cuda.mem_get_info(0)  # Read while every rank is still alive.
dist.barrier()
dist.destroy_process_group()
if rank == 0:
    checkpoint.unlink()
    print(f"ok stray_context {(total - free) >> 20}")
