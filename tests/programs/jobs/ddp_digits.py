"""Trains a small CNN on handwritten digits with DistributedDataParallel. Start it with torchrun."""

import copy
import itertools
import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

GLOBAL_BATCH, TRAIN_SIZE, EPOCHS, CHECKED_STEPS = 96, 1440, 20, 5


def train(model, dataset, rank, world):
    """Yields the parameters after each step. Every world size sees the same global batches."""
    like = next(model.parameters())
    sampler = DistributedSampler(dataset, num_replicas=world, rank=rank, seed=0)
    loader = DataLoader(dataset, batch_size=GLOBAL_BATCH // world, sampler=sampler)
    # SGD, because Adam would hide gradients that were summed instead of averaged.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.to(like)), labels.to(like.device)).backward()
            optimizer.step()
            yield parameters_to_vector(model.parameters()).detach()


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
assert GLOBAL_BATCH % world == 0, f"the number of ranks must divide {GLOBAL_BATCH}"
torch.backends.cudnn.allow_tf32 = False

digits = load_digits()
order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 8 - 1
labels = torch.tensor(digits.target)[order]
dataset = TensorDataset(images[:TRAIN_SIZE], labels[:TRAIN_SIZE])

torch.manual_seed(rank)  # The ranks start apart: DDP has to broadcast rank 0's parameters.
model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    nn.GELU(),
    nn.Conv2d(16, 32, 3),
    nn.GELU(),
    nn.Flatten(),
    nn.Linear(32 * 6 * 6, 10),
)
reference = copy.deepcopy(model).double()
ddp = nn.parallel.DistributedDataParallel(model.cuda())
history = list(train(ddp, dataset, rank, world))

if rank == 0:
    for got, want in zip(
        history, itertools.islice(train(reference, dataset, 0, 1), CHECKED_STEPS), strict=False
    ):
        torch.testing.assert_close(got.cpu().double(), want, rtol=0, atol=1e-4)
everyone = [torch.empty_like(history[-1]) for _ in range(world)]
dist.all_gather(everyone, history[-1])
assert all(torch.equal(other, history[-1]) for other in everyone), "the ranks' parameters differ"
with torch.no_grad():
    guesses = model(images[TRAIN_SIZE:].cuda()).argmax(1).cpu()
accuracy = (guesses == labels[TRAIN_SIZE:]).float().mean().item()
assert accuracy >= 0.95, f"accuracy is only {accuracy:.3f}"

dist.barrier()
dist.destroy_process_group()
if rank == 0:
    print(f"ok ddp_digits {accuracy:.3f}")
