"""What the children that use PyTorch have in common."""

import torch
import torch.distributed as dist


def begin():
    """Makes results repeat."""
    torch.set_num_threads(1)
    torch.set_deterministic_debug_mode("error")
    torch.backends.cudnn.deterministic = True
    torch.manual_seed(0)


def join_pair(rank, store):
    """Makes this process one of two ranks, each on a virtual device of its own."""
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=2)


def capture(work):
    """Runs `work` once, and captures it. Returns the graph, and what `work` returned in it."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result
