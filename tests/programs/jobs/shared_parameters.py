"""Four NCCL ranks in two pairs. A pair shares one device and one copy of the parameters."""

import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.utils import parameters_to_vector

WORLD, STEPS, RATE = 4, 10, 0.1


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 4))


def gradients(model, x, y):
    return torch.autograd.grad(nn.functional.mse_loss(model(x), y), list(model.parameters()))


def descend(model, grads):
    for parameter, grad in zip(model.parameters(), grads, strict=False):
        parameter.detach().sub_(grad, alpha=RATE)


def worker(rank, queues, rendezvous):
    pair, seat = divmod(rank, 2)
    device = torch.device("cuda", pair % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", init_method=rendezvous, rank=rank, world_size=WORLD)
    model = make_model(seed=seat)
    if seat == 0:
        queues[pair].put(model.to(device).state_dict())
    else:
        model.load_state_dict(queues[pair].get(timeout=60), assign=True)  # No copy is made.
    assert all(parameter.device == device for parameter in model.parameters())

    reference = make_model(seed=0).double()
    for step in range(STEPS):
        x, y = torch.randn(64, 32), torch.randn(64, 4)  # The same global batch on every rank.
        grads = gradients(model, x[rank::WORLD].to(device), y[rank::WORLD].to(device))
        for grad in grads:
            dist.all_reduce(grad)
        if step % 2 == seat:  # The two take turns, so each must see what the other wrote.
            descend(model, [grad / WORLD for grad in grads])
        torch.cuda.synchronize()
        dist.barrier(device_ids=[device.index])
        descend(reference, gradients(reference, x.double(), y.double()))

    got = parameters_to_vector(model.parameters()).detach().cpu().double()
    error = (got - parameters_to_vector(reference.parameters())).abs().max().item()
    assert error < 1e-5, f"rank {rank}: the parameters are off by {error}"
    if seat == 1:
        del model  # The borrower lets go before the owner exits.
    dist.barrier(device_ids=[device.index])
    dist.destroy_process_group()
    queues[-1].put(error)


if __name__ == "__main__":
    queues = [mp.get_context("spawn").Queue() for _ in range(3)]  # One a pair, one for results.
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(worker, args=(queues, f"file://{folder}/store"), nprocs=WORLD)
    print(f"ok shared_parameters {max(queues[-1].get() for _ in range(WORLD)):.1e}")
