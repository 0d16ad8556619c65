"""nvidia-smi lists this process with its memory."""

import os
import subprocess

import torch


def listed():
    query = ["--query-compute-apps=pid,name,used_memory", "--format=csv,noheader,nounits"]
    rows = subprocess.check_output(["nvidia-smi", *query], text=True).splitlines()
    return {int(pid): (name, int(mib)) for pid, name, mib in (row.split(", ") for row in rows)}


tensor = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
name, mib = listed()[os.getpid()]
assert "python" in name, name
assert 256 <= mib < 300, mib
assert f" {os.getpid()} " in subprocess.check_output(["nvidia-smi"], text=True)
print("ok nvidia_smi", mib)
