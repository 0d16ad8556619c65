"""What the seven idle jobs hold.

Each is a generator, which does one round of work for each value that it yields. A round checks
what the rounds before it have left on the GPU, and changes that.
"""

import itertools

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch_setup import capture, join_pair

VARIABLES = """
__device__ int counter = 100;
__constant__ int table[32];

extern "C" __global__ void count_and_look_up(int* result) {
  result[threadIdx.x] = table[threadIdx.x] + counter;
  __syncthreads();
  if (threadIdx.x == 0) ++counter;
}
"""


def ramp(size):
    return torch.arange(size, dtype=torch.int32, device="cuda")


def tensors():
    held = [ramp(size) for size in [1, 1000, 1 << 18, 1 << 20, 1 << 23] * 8]
    for number in itertools.count():
        for tensor in held:
            assert torch.equal(tensor, ramp(len(tensor)) + number)
            tensor += 1
        torch.cuda.empty_cache()  # So each round allocates too.
        yield


def pinned_memory():
    start = torch.arange(1 << 20, dtype=torch.int32)
    host, side = start.pin_memory(), torch.cuda.Stream()
    for number in itertools.count(1):
        with torch.cuda.stream(side):
            host.copy_(host.cuda(non_blocking=True) + 1, non_blocking=True)
        side.synchronize()
        assert torch.equal(host, start + number)
        yield


def captured_graph():
    values = ramp(4096)
    graph, doubled = capture(lambda: values.add_(1) * 2)
    for number in itertools.count(2):
        graph.replay()
        assert torch.equal(doubled, (ramp(4096) + number) * 2)
        yield


def model():
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 14 * 14, 10)
    network, images = nn.Sequential(*layers).cuda(), torch.randn(32, 3, 16, 16).cuda()
    first = network(images).detach().cpu()
    while True:
        assert torch.equal(network(images).detach().cpu(), first)
        yield


def shared_tensor(side, pipe):
    """Side 0 makes it, and side 1 imports it. Each reads what the other wrote a round ago."""
    if side == 0:
        shared = torch.zeros(2, 2, 4096, dtype=torch.int32, device="cuda")
        torch.cuda.synchronize()
        pipe.send(shared)
    else:
        shared = pipe.recv()
    for number in itertools.count(1):
        assert shared[1 - side, (number - 1) % 2].eq(number - 1).all()
        shared[side, number % 2].fill_(number)
        yield


def communicator(rank, store):
    join_pair(rank, store)
    for number in itertools.count():
        values = ramp(1 << 16) + number * (rank + 1)
        dist.all_reduce(values)
        assert torch.equal(values, ramp(1 << 16) * 2 + number * 3)
        yield


def variables():
    import cupy as cp  # In the child alone, as it may start CUDA.

    module = cp.RawModule(code=VARIABLES)
    kernel, result = module.get_function("count_and_look_up"), cp.empty(32, np.int32)
    counter = cp.ndarray((1,), np.int32, module.get_global("counter"))
    table = cp.ndarray((32,), np.int32, module.get_global("table"))
    written = np.arange(32, dtype=np.int32) * 1000
    table.set(written)
    for number in itertools.count():
        kernel((1,), (32,), (result,))
        np.testing.assert_array_equal(result.get(), written + 100 + number)
        assert counter.get()[0] == 101 + number
        entry = slice(number % 32, number % 32 + 1)
        written[entry] += 7
        table[entry].set(written[entry])
        yield
