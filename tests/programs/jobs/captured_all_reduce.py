"""Replays a CUDA graph with an all-reduce between two kernels. Start it with torchrun."""

import os

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
source = torch.zeros(1021, device="cuda")


def forward():
    doubled = source * 2
    dist.all_reduce(doubled)
    return doubled + 1


forward()  # The communicator cannot be made during a capture.
torch.cuda.synchronize()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = forward()

torch.manual_seed(0)  # Every rank draws the same data. Small integers keep the sums exact.
for data in torch.randint(-9, 10, (5, world, len(source))).float():
    source.copy_(data[rank])
    graph.replay()
    assert torch.equal(result.cpu(), 2 * data.sum(0) + 1)

del graph  # NCCL does not destroy a communicator that a graph still uses.
dist.barrier()
dist.destroy_process_group()
if rank == 0:
    print("ok captured_all_reduce")
