"""Runs a job, and holds it just before it destroys its process group: paused.py FOLDER JOB

There each rank writes the MiB of its tensors to FOLDER/RANK.mib, and waits for FOLDER/release.
"""

import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

folder, job = Path(sys.argv[1]), sys.argv[2]
destroy = dist.destroy_process_group


def pause_and_destroy():
    torch.cuda.synchronize()
    draft = folder / f"{dist.get_rank()}.draft"
    draft.write_text(str(torch.cuda.memory_reserved() >> 20))
    draft.rename(draft.with_suffix(".mib"))
    while not (folder / "release").exists():
        time.sleep(0.05)
    destroy()


dist.destroy_process_group = pause_and_destroy
runpy.run_path(job, run_name="__main__")
