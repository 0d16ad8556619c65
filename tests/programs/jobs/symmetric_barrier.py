"""Kernels of two ranks spin for each other, while one rank is late and a stranger loads code.

Start it with torchrun and two ranks.
"""

import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

ROUNDS = 4
# Loads a kernel that nobody has loaded before for each line that it reads.
STRANGER = """
import os, sys, torch
torch.zeros(1, device="cuda")
print("ready", flush=True)
for number, _ in enumerate(sys.stdin):
    value = os.getpid() * 100 + number
    source = f'extern "C" __global__ void put(int* out) {{ *out = {value}; }}'
    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    torch.cuda._compile_kernel(source, "put")(args=[out])
    assert out.item() == value
"""

rank = int(os.environ["LOCAL_RANK"])
if rank == 0:
    stranger = subprocess.Popen(
        [sys.executable, "-c", STRANGER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
host = dist.new_group(backend="gloo")
mine = symmetric.empty(1024, dtype=torch.int32, device=f"cuda:{rank}")
handle = symmetric.rendezvous(mine, dist.group.WORLD)
theirs = handle.get_buffer(1 - rank, mine.shape, mine.dtype)
if rank == 0:
    assert stranger.stdout.readline() == "ready\n"

longest = 0.0
for turn in range(ROUNDS):
    dist.barrier(host)
    start = time.monotonic()
    if rank == 0 and turn > 0:
        stranger.stdin.write("load\n")
        stranger.stdin.flush()
    # In the first round, the late rank has loaded none of the kernels below.
    time.sleep(1 if rank != turn % 2 else 0)
    mine.fill_(10 * turn + rank)
    handle.barrier(timeout_ms=60_000)
    seen = theirs.cpu()
    assert (seen == 10 * turn + 1 - rank).all(), seen
    longest = max(longest, time.monotonic() - start)

dist.barrier(host)
dist.destroy_process_group()
if rank == 0:
    stranger.stdin.close()
    assert stranger.wait() == 0
    print(f"ok symmetric_barrier {longest:.2f}")
