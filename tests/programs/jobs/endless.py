"""Trains until it is stopped: torchrun ... endless.py FOLDER

Each rank makes FOLDER/training-RANK once it trains. Rank 1 raises when FOLDER/raise appears.
"""

import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from support import batches, make_model, share, step
from torch.nn.functional import mse_loss

folder = Path(sys.argv[1])
# A rank whose watchdog sees a peer leave sleeps for four times this, by default a minute.
os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank = dist.get_rank()
ballast = torch.ones(512 << 20, dtype=torch.uint8, device="cuda")  # Makes a leak plain to see.
model = torch.nn.parallel.DistributedDataParallel(make_model().cuda())
for number, (x, y) in enumerate(itertools.cycle(batches())):
    loss = mse_loss(model(share(x).cuda()), share(y).cuda())
    if rank == 1 and (folder / "raise").exists():
        raise RuntimeError("rank 1 gives up")  # The others go on into the gradients' all-reduce.
    loss.backward()
    step(model)
    assert loss.isfinite()
    if number == 10:
        (folder / f"training-{rank}").touch()
