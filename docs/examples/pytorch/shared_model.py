"""Four NCCL ranks on one GPU that train a single copy of the parameters.

ctxbroker run -- python shared_model.py
"""

import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

RANKS = 4


def train(rank: int, weights: torch.Tensor, rendezvous: str) -> None:
    dist.init_process_group("nccl", init_method=rendezvous, rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
    weights = weights.detach().requires_grad_()  # Still the parent's memory.
    for _ in range(50):
        x = torch.randn(64, 8, device="cuda")
        loss = (x @ weights - x.sum(1)).square().mean()
        (gradient,) = torch.autograd.grad(loss, weights)
        dist.all_reduce(gradient, dist.ReduceOp.AVG)
        if rank == 0:
            weights.detach().sub_(gradient, alpha=0.1)
        dist.barrier(device_ids=[0])  # No rank reads the weights until rank 0 has written them.
    dist.destroy_process_group()


def main() -> None:
    weights = torch.zeros(8, device="cuda")
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(train, args=(weights, f"file://{folder}/store"), nprocs=RANKS)
    error = (weights - 1).abs().max().item()
    assert error < 1e-2
    print(f"{RANKS} ranks, one copy of the weights, error {error:.1e}")


if __name__ == "__main__":
    main()
